"""Plain Python functions as entries and as tasks.

The judge runs `checker`, `trials` and `tolerances`, and both it and the worker run `loading` and `calls`.
The caller runs the rest.
"""
