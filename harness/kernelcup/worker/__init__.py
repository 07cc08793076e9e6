"""The process that runs an entry. Nothing that it says after loading one is trusted."""
