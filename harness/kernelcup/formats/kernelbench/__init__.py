"""KernelBench. The runner reads and writes its files, and the judge and the worker build its models."""
