"""Where a compiler finds the headers and libraries that an entry counts on."""

import os
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

CUTLASS_HEADERS = ("include", "tools/util/include")


def include_folders(entry_flags: Iterable[str], can_build_cuda: bool) -> list[str]:
    cutlass = os.environ.get("CUTLASS_DIR") or os.environ.get("CUTLASS_PATH") or "/usr/local/cutlass"
    folders = [Path(cutlass, name) for name in CUTLASS_HEADERS]
    if "-lcudnn" in entry_flags and (cudnn := _cudnn_of_torch()):
        folders.append(cudnn.parents[1] / "include")
    # With the toolkit's headers at hand, even a machine without a GPU finds the entry's own errors.
    if not can_build_cuda and (toolkit := _toolkit()):
        folders.append(toolkit / "include")
    return [str(folder) for folder in folders if folder.is_dir()]


def linker_flags(entry_flags: Iterable[str], can_build_cuda: bool) -> list[str]:
    flags = []
    for flag in entry_flags:
        if flag == "-lcudnn" and (cudnn := _cudnn_of_torch()):
            flags += [str(cudnn), f"-Wl,-rpath,{cudnn.parent}"]
        elif flag != "-lcuda":
            flags.append(flag)
        elif can_build_cuda:
            # A container often has the driver's library only under its versioned name.
            flags += [f"-L{toolkit}/lib64/stubs", flag] if (toolkit := _toolkit()) else [flag]
    return flags


def _cudnn_of_torch() -> Path | None:
    """A CUDA build of torch brings its own cuDNN, and has already loaded it."""
    return next(
        (path for root in sys.path for path in Path(root).glob("nvidia/cudnn/lib/libcudnn.so*")), None
    )


def _toolkit() -> Path | None:
    nvcc = shutil.which("nvcc")
    homes = [*([Path(nvcc).resolve().parents[1]] if nvcc else []), *sorted(Path("/usr/local").glob("cuda*"))]
    return next((home for home in homes if (home / "include/cuda.h").is_file()), None)
