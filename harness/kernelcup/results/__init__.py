"""Runs: how they are scored and stored, which of them count, and how they rank."""
