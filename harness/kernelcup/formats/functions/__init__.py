"""Plain Python functions as entries and as tasks.

The caller runs `tasks`, `cases`, `libraries` and `pickling`. The judge runs `checker`, `trials` and
`tolerances`, and both it and the worker run `loading` and `calls`.
"""
