"""Moves tensors between the judge and a worker through memory that both map."""
