"""The server of `serve --evaluate`, which judges entries against references that its callers bring."""
