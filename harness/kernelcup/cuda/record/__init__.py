"""Writes a tape of one call. It runs in the worker, beside the entry, so nothing that it says is trusted."""
