"""Turns files into tasks and entries, without running any of them."""
