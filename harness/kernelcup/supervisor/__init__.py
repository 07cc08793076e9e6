"""Starts, confines and ends the judge and the workers. Only the fork server imports torch."""
