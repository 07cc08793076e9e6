"""Many entries, on every GPU at hand."""
