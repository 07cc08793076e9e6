"""What Linux offers an ordinary user for keeping a process to itself."""
