"""Judges what a change to a git repository did to its entries."""
