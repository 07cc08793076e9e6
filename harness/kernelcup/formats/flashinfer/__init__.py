"""FlashInfer Trace and its dialect, SOL-ExecBench. The runner reads and writes, and the judge checks."""
