"""Imports or builds an entry, and finds the function to call."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol

from kernelcup.building.extensions import mark_unfinished_builds, speed_up_builds
from kernelcup.building.search_paths import include_folders, linker_flags
from kernelcup.model.entry import COMPILED_SUFFIXES, CompileOptions, Entry
from kernelcup.model.failure import Cause, Rejection
from kernelcup.model.task import ADAPTER_MODULE
from kernelcup.tensors.randomness import IMPORT_SEED, set_seed
from kernelcup.worker.calling import spreading
from kernelcup.worker.own_packages import import_library

Kernel = Callable[[Any], Any]

MODULE_NAME = "submission"
INIT_FILE = "__init__.py"


class Adapter(Protocol):
    """A format's own way of loading entries. The task brings it, so the worker knows no format."""

    names: dict[str, Any]
    """The globals that an entry finds defined."""
    entry_point: str
    """What an entry must define, in words."""

    def kernel_in(self, module: object, function: str | None, seed: int, device: str) -> Kernel | None: ...

    def inputs_without_memory(self) -> object: ...


def task_adapter() -> Adapter | None:
    is_there = importlib.util.find_spec(ADAPTER_MODULE)
    return importlib.import_module(ADAPTER_MODULE).adapter if is_there else None


def load_kernel(
    entry: Entry, folder: Path, can_build_cuda: bool, model_seed: int = 0, is_prebuild: bool = False
) -> Kernel:
    """`folder` holds the entry's files."""
    speed_up_builds(is_prebuild)
    mark_unfinished_builds(folder.parent)
    adapter = task_adapter()
    set_seed(IMPORT_SEED)
    module: object
    if entry.module:
        module = import_library(entry, folder)
    elif entry.binding == "python":
        module = _import(entry, folder, adapter.names if adapter else {})
    elif not can_build_cuda and any(name.endswith(".cu") for name in entry.files):
        raise Rejection(Cause.MISSING_HARDWARE, "The entry has CUDA sources, and needs a CUDA GPU.")
    elif entry.binding == "torch":
        module = _build_with_torch(entry, folder, can_build_cuda)
    else:
        module = _build_with_tvm_ffi(entry, folder)

    device = "meta" if is_prebuild else "cuda" if can_build_cuda else "cpu"
    if adapter and (adapted := adapter.kernel_in(module, entry.function, model_seed, device)):
        return adapted
    if entry.function is None and callable(kernel := getattr(module, "custom_kernel", None)):
        return kernel  # type: ignore[no-any-return]
    function = getattr(module, entry.function or "run", None)
    if not callable(function):
        usual = adapter.entry_point if adapter else "`custom_kernel(data)` or `run(*inputs)`"
        wanted = f"`{entry.function}`" if entry.function else usual
        raise Rejection(
            Cause.NO_ENTRY_POINT, f"{entry.main or entry.name} has no entry point: it must define {wanted}."
        )
    return spreading(function, entry)


def _import(entry: Entry, folder: Path, given_names: dict[str, Any]) -> object:
    path = folder / entry.main
    # A lone file stays off the path: called `triton.py` or `reference.py`, it would import itself.
    if len(entry.files) > 1:
        sys.path[:0] = [str(path.parent), str(folder)]
    # A solution's folder is a package, so `from ..common import x` works and its `__init__.py` runs first.
    has_package = entry.function and INIT_FILE in entry.files and entry.main != INIT_FILE
    if path.parent == folder and not has_package:
        return _execute(path, given_names)
    if INIT_FILE in entry.files:
        _execute(folder / INIT_FILE, {})
    else:
        package = sys.modules[MODULE_NAME] = ModuleType(MODULE_NAME)
        package.__path__ = [str(folder)]
    parts = Path(entry.main).with_suffix("").parts
    return importlib.import_module(".".join([MODULE_NAME, *parts]).removesuffix(".__init__"))


def _execute(path: Path, given_names: dict[str, Any]) -> ModuleType:
    spec = importlib.util.spec_from_file_location(
        MODULE_NAME,
        path,
        loader=SourceFileLoader(MODULE_NAME, str(path)),
        # As a package, it can import its siblings relatively too.
        submodule_search_locations=[str(path.parent)],
    )
    assert spec is not None and spec.loader is not None
    module = sys.modules[MODULE_NAME] = importlib.util.module_from_spec(spec)
    vars(module).update(given_names)
    spec.loader.exec_module(module)
    return module


def _sources(entry: Entry, folder: Path) -> list[str]:
    return [str(folder / name) for name in sorted(entry.files) if name.endswith(COMPILED_SUFFIXES)]


def _build_with_torch(entry: Entry, folder: Path, can_build_cuda: bool) -> object:
    from torch.utils import cpp_extension

    options = entry.compile_options or CompileOptions()
    return cpp_extension.load(
        MODULE_NAME,
        _sources(entry, folder),
        extra_cflags=list(options.cflags),
        extra_cuda_cflags=list(options.cuda_cflags),
        extra_ldflags=linker_flags(options.ld_flags, can_build_cuda),
        extra_include_paths=[str(folder), *include_folders(options.ld_flags, can_build_cuda)],
        with_cuda=can_build_cuda,
    )


def _build_with_tvm_ffi(entry: Entry, folder: Path) -> object:
    try:
        import tvm_ffi.cpp
    except ModuleNotFoundError:
        message = "The entry needs apache-tvm-ffi: install the `tvm-ffi` extra."
        raise Rejection(Cause.MISSING_SOFTWARE, message) from None

    sources = _sources(entry, folder)
    cuda_sources = [source for source in sources if source.endswith(".cu")]
    return tvm_ffi.cpp.load(
        MODULE_NAME,
        cpp_files=[source for source in sources if source not in cuda_sources],
        cuda_files=cuda_sources,
        extra_include_paths=[str(folder)],
        extra_ldflags=["-lcuda", "-lcublas"] if cuda_sources else [],
        build_directory=str(folder.parent / "tvm_ffi"),
    )
