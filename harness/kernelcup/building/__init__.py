"""Builds an entry's C++ and CUDA extensions. It runs in the worker."""
