"""Writes a tape of one call. It runs beside the entry, so nothing that it says is trusted."""
