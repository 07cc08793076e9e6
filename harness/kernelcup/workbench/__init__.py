"""Work on one entry: judging it at each save, or unconfined under a debugger or a profiler."""
