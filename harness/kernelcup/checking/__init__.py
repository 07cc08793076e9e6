"""What a task's checker is written with."""
