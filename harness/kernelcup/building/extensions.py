"""Builds torch extensions with light headers where that works, and with torch's own where it does not."""

import contextlib
import ctypes
import functools
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kernelcup.building.light_headers import light_headers
from kernelcup.model.entry import UNFINISHED_SUFFIX, digest_of, lay_out

Build = Callable[..., None]


def speed_up_builds(is_prebuild: bool) -> None:
    from torch.utils import cpp_extension

    build = functools.partial(_build_lightly, cpp_extension._write_ninja_file_and_build_library)
    cpp_extension._write_ninja_file_and_build_library = functools.partial(
        _build_ahead if is_prebuild else _build_unless_failed, build
    )


def mark_unfinished_builds(home: Path) -> None:
    """torch's own lock file does not tell: from 2.14 on, it outlasts the build."""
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
            if headers := light_headers(
                list(map(Path, request["sources"])), list(map(Path, include_paths)), flags
            ):
                lay_out(headers, light := folder / "light_headers")
                changes = {
                    "extra_include_paths": [*include_paths, str(light)],
                    # torch appends to this list.
                    "extra_ldflags": list(request["extra_ldflags"]),
                    "verbose": False,
                }
                build(**request | changes)
                # A function that was declared and never defined shows only now.
                ctypes.CDLL(str(folder / f"{request['name']}.so"))
                return
        tried.touch()
    build(**request)


def _build_ahead(build: Build, **request: Any) -> None:
    """A compiler's error is left for the real run, which would otherwise hold the GPU to meet it again."""
    if any("native" in flag for flag in request["extra_cuda_cflags"]):
        raise RuntimeError("Without a GPU, nvcc would take another architecture for the native one.")
    note = _note(request, "error")
    try:
        build(**request)
    except RuntimeError as error:
        # With a line of source, unlike a compiler that ran out of memory or of disk.
        if re.search(r"(:\d+|\(\d+\)): error", str(error)):
            note.write_text(str(error))
        raise


def _build_unless_failed(build: Build, **request: Any) -> None:
    if (note := _note(request, "error")).exists():
        log = note.read_text()
        note.unlink()
        raise RuntimeError(log)
    build(**request)


def _note(request: dict[str, Any], kind: str) -> Path:
    """In the entry's own folder, and about these sources and flags alone."""
    sources = [Path(source) for source in request["sources"]]
    texts = [source.read_text(errors="replace") for source in sources if source.is_file()]
    return Path(request["build_directory"], f"{digest_of([texts, repr(request)])}.{kind}")
