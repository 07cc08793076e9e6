"""Plain Python functions as entries and as tasks.

The judge runs `checker`, `trials` and `tolerances`, and both it and the worker run `loading` and `calls`.
All three run `parameters`, and the caller runs the rest.
"""
