"""All that speaks to the CUDA driver. The judge, the worker and the replayer each run a part of it."""
