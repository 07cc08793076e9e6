"""Reward functions in the shapes that trainers call. They run in the trainer's process, and ask a server."""
