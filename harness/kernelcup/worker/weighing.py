"""Finds the most memory that a call holds at once in torch's allocator, beyond what was held before it."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch


@contextlib.contextmanager
def weighing(on_gpu: bool, report: Callable[[int], None]) -> Iterator[None]:
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        yield
        report(max(torch.cuda.max_memory_allocated() - before, 0))
        return
    # The host's allocator keeps no count, and tells only a profiler. The older one starts in no time.
    autograd: Any = torch.autograd
    extras = torch._C._profiler._ExperimentalConfig()
    config = autograd.ProfilerConfig(autograd.ProfilerState.CPU, False, True, False, False, False, extras)
    autograd._enable_profiler_legacy(config)
    try:
        yield
    finally:
        threads = autograd._disable_profiler_legacy()
    changes = (
        event.cpu_memory_usage() for events in threads for event in events if event.kind() == "memory_alloc"
    )
    report(max(itertools.accumulate(changes, initial=0)))
