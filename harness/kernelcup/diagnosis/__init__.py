"""The one place that decides a failure's cause. Each process brings it what that process saw."""
