"""Starts, confines and ends the judge and the workers."""
