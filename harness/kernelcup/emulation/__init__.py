"""Stands in for hardware that this machine lacks. It runs in the worker."""
