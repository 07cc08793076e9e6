"""The one place that decides a failure's cause, unless it is evident. Each process brings what it saw."""
