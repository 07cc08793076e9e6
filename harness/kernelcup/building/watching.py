"""Watches the libraries that an entry uses, for builds."""

import functools
import importlib.util
import logging
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any

OnBuilt = Callable[[Exception | None], None]
"""Hears of the end of each build, with its error if it failed."""


def import_extension_builder() -> None:
    """The fork server cannot, since this starts the CUDA driver."""
    # Without a GPU it warns, which would show as something that the entry printed.
    logging.disable(logging.WARNING)
    importlib.import_module("torch.utils.cpp_extension")
    logging.disable(logging.NOTSET)


def watch_builds(notify: Callable[[bool], None], on_built: OnBuilt, with_tvm_ffi: bool) -> None:
    """Calls `notify(True)` when a compiler starts, and `notify(False)` when the last one ends."""
    import_extension_builder()
    import triton.compiler
    from torch.utils import cpp_extension

    lock, running = threading.Lock(), 0

    def count(change: int) -> None:
        nonlocal running
        with lock:
            running += change
            if running == max(change, 0):
                notify(running > 0)

    def watched(build: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(build)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            count(+1)
            try:
                built = build(*args, **kwargs)
            except Exception as error:
                on_built(error)
                raise
            finally:
                count(-1)
            on_built(None)
            return built

        return wrapper

    run_ninja = cpp_extension._run_ninja_build

    def run_ninja_quietly(build_directory: str, verbose: bool, error_prefix: str) -> None:
        # A verbose build prints the compiler's error, and leaves it out of the exception.
        try:
            run_ninja(build_directory, False, error_prefix)
        except RuntimeError as error:
            if verbose and isinstance(error.__cause__, subprocess.CalledProcessError):
                print(error, file=sys.stderr)
            raise

    cpp_extension._run_ninja_build = watched(run_ninja_quietly)
    triton.compiler.compile = watched(triton.compiler.compile)
    if with_tvm_ffi and importlib.util.find_spec("tvm_ffi"):
        import tvm_ffi.cpp

        tvm_ffi.cpp.load = watched(tvm_ffi.cpp.load)
