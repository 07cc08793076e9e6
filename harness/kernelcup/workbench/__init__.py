"""Judges an entry whose worker runs unconfined on the user's terminal, for a debugger or a profiler."""
