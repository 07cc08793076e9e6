"""Plain Python functions as entries and as tasks.

The judge runs `checker`, `drawing`, `trials` and `tolerances`. Both it and the worker run `loading` and
`calls`. All three run `parameters`, and the caller runs the rest.
"""
