"""The command line. Each command imports only what it needs, so that listings and `--help` are quick."""
