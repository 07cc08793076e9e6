"""Starts and confines the runner's children. It runs in the fork server and in what that forks."""
