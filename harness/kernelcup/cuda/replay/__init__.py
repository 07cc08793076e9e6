"""The process that times an entry: it plays its tapes, and never runs its host code."""
