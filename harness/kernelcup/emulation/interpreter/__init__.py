"""Runs an entry's Triton kernels without a GPU: compiled for one, then interpreted as one would compute."""
