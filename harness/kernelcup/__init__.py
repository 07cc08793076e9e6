"""A competition harness and leaderboard for GPU kernels. These names are the whole public API."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kernelcup.api import Cause, Comparison, InputError, Judge, Mode, Options, Run, Verdict, check

__all__ = ["Cause", "Comparison", "InputError", "Judge", "Mode", "Options", "Run", "Verdict", "check"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `--help` pays for none of them.
    if name in __all__:
        return getattr(importlib.import_module("kernelcup.api"), name)
    raise AttributeError(f"module 'kernelcup' has no attribute '{name}'")
