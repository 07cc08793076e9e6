"""The plain data that every process shares. Nothing here imports torch."""

VERSION = "0.3.0"
