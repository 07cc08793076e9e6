"""Wraps the builders that an entry uses, to watch them and to make torch's extensions build sooner."""

import contextlib
import ctypes
import functools
import importlib.util
import logging
import os
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType
from typing import Any

from kernelcup.building.light_headers import light_headers
from kernelcup.model.entry import UNFINISHED_SUFFIX, digest_of, lay_out

BUILDER = "torch.utils.cpp_extension"

Build = Callable[..., None]
OnBuilt = Callable[[Exception | None], None]
"""Hears of the end of each build, with its error if it failed."""


@functools.cache
def compile_extension_builder() -> tuple[ModuleSpec, CodeType]:
    """The fork server cannot import the builder, which starts the CUDA driver, but it can do this much.

    Where torch was installed without bytecode, as uv does it, compiling is most of the import's time.
    """
    spec: Any = importlib.util.find_spec(BUILDER)
    return spec, spec.loader.get_code(BUILDER)


def import_extension_builder() -> None:
    if BUILDER not in sys.modules:
        spec, code = compile_extension_builder()
        module = sys.modules[BUILDER] = importlib.util.module_from_spec(spec)
        vars(sys.modules["torch.utils"])["cpp_extension"] = module
        # Without a GPU it warns, which would show as something that the entry printed.
        logging.disable(logging.WARNING)
        exec(code, vars(module))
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


def speed_up_builds(is_prebuild: bool) -> None:
    """Tries light headers before torch's own, and does not repeat a build that failed in the prebuild."""
    from torch.utils import cpp_extension

    build = cpp_extension._write_ninja_file_and_build_library
    cpp_extension._write_ninja_file_and_build_library = functools.partial(_build_once, build, is_prebuild)


def mark_unfinished_builds(home: Path) -> None:
    """A mark shows that a build was interrupted. torch's lock file cannot: from 2.14 on, it always stays."""
    from torch.utils import cpp_extension

    load = cpp_extension._jit_compile

    def marked(*args: Any, **kwargs: Any) -> Any:
        with tempfile.NamedTemporaryFile(dir=home, suffix=UNFINISHED_SUFFIX):
            return load(*args, **kwargs)

    cpp_extension._jit_compile = marked


def _build_lightly(build: Build, **request: Any) -> None:
    folder, include_paths = Path(request["build_directory"]), request["extra_include_paths"]
    tried = _note(request, "needs_full_headers")
    if not (tried.exists() or request["is_standalone"] or os.environ.get("KERNELCUP_HEADERS") == "full"):
        # Whatever goes wrong here, the errors that count are those with the real headers.
        with contextlib.suppress(RuntimeError, OSError):
            flags = [*request["extra_cflags"], *request["extra_cuda_cflags"]]
            sources = list(map(Path, request["sources"]))
            if headers := light_headers(sources, list(map(Path, include_paths)), flags):
                lay_out(headers, light := folder / "light_headers")
                changes = {
                    "extra_include_paths": [*include_paths, str(light)],
                    # torch appends to this list, so the first try gets a copy.
                    "extra_ldflags": list(request["extra_ldflags"]),
                    "verbose": False,
                }
                build(**request | changes)
                # A function that was declared and never defined shows only now.
                ctypes.CDLL(str(folder / f"{request['name']}.so"))
                return
        tried.touch()
    build(**request)


def _build_once(build: Build, is_prebuild: bool, **request: Any) -> None:
    """A prebuild leaves its compiler's error for the real run, which would hold the GPU to meet it again."""
    if is_prebuild and any("native" in flag for flag in request["extra_cuda_cflags"]):
        raise RuntimeError("Without a GPU, nvcc would take another architecture for the native one.")
    if (note := _note(request, "error")).exists() and not is_prebuild:
        log = note.read_text()
        note.unlink()
        raise RuntimeError(log)
    try:
        _build_lightly(build, **request)
    except RuntimeError as error:
        # Only an error in a line of source is kept. A compiler that ran out of memory may succeed next time.
        if is_prebuild and re.search(r"(:\d+|\(\d+\)): error", str(error)):
            note.write_text(str(error))
        raise


def _note(request: dict[str, Any], kind: str) -> Path:
    """The path of a note about exactly these sources and flags, in the entry's own build folder."""
    sources = [Path(source) for source in request["sources"]]
    texts = [source.read_text(errors="replace") for source in sources if source.is_file()]
    return Path(request["build_directory"], f"{digest_of([texts, repr(request)])}.{kind}")
