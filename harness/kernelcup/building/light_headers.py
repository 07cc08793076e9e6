"""Stand-ins for torch's umbrella headers, with only the operators that an extension names.

Parsing `torch/extension.h` is most of a build. The stand-ins are cut from the installed torch's own headers,
so a name means the same with them, or is undeclared. Sources where it could mean something else get none.
"""

import functools
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch

from kernelcup.model.entry import Files

INCLUDE = Path(torch.__file__).parent / "include"
if not (INCLUDE / "ATen").exists():
    # conda keeps torch's headers among those of every other package.
    INCLUDE = Path(sys.base_prefix, "include")
TYPES_HEADER = "torch/csrc/api/include/torch/types.h"
BASICS = (
    *("cfloat", "climits", "cmath", "iostream", "torch/version.h"),
    *("ATen/core/Tensor.h", "ATen/Dispatch.h", "ATen/TensorOperators.h"),
)
BINDINGS = ("torch/csrc/utils/pybind.h", "torch/csrc/Exceptions.h")
ON_MENTION = {"device_of": "ATen/DeviceGuard.h", "TORCH_LIBRARY": "torch/library.h"}
# These names in `torch::` are not operators, and mean the same without the rest of torch's headers.
PLAIN_NAMES = {"device", "dtype", "layout", "memory_format", "nullopt", "optional", "wrap_pybind_function"}
REDEFINED_OPERATORS = {"from_blob", "tensor"}

_NEEDS_ALL = re.compile(
    # torch's factories differ from ATen's in this option alone.
    r"requires_grad"
    r"|\busing\s+namespace\s+(at|torch)\b"
    # To the preprocessor, a macro that is missing is no error.
    r"|^\s*#\s*(el)?if.*\b(AT|C10|CAFFE2|TORCH)_",
    re.M,
)
_QUALIFIED = re.compile(r"\b(at|torch)\s*::\s*(\w+)")
_INCLUDED = re.compile(r'^\s*#\s*include\s*[<"]([^>"\0]{1,200})', re.M)
_INCLUDE_FLAG = re.compile(r"(?:^|\s)-(?:I|isystem|iquote)[\s=]*(/\S+)")
# These flags bring in a file that no `#include` names, or a folder by a path that we cannot resolve.
_UNSEEN_CODE = re.compile(r"(^|\s)(--?(pre-)?include|-imacros|@|-(I|isystem|iquote)[\s=]*[^/\s=])")
_USES_PYTHON = re.compile(r"pybind|PYBIND|\bpy\s*::|\bPy[A-Z_]")
_HEAVY_INCLUDE = re.compile(r"#include <ATen/(Context|DeviceGuard|TensorUtils|TracerMode)\.h>")


def light_headers(
    sources: Sequence[Path], include_paths: Sequence[Path], flags: Sequence[str]
) -> Files | None:
    """The files for a folder that is searched before torch's, or None if the sources need the real ones."""
    command = " ".join(flags)
    if _UNSEEN_CODE.search(command):
        return None
    include_paths = [*include_paths, *map(Path, _INCLUDE_FLAG.findall(command))]
    text = "\n".join([command, *_with_own_headers(sources, include_paths)])
    names = set(_QUALIFIED.findall(text))
    if _NEEDS_ALL.search(text) or not all(_is_offered(*name) for name in names):
        return None
    operators = sorted({"empty_like", *filter(None, (_operator_of(name) for _, name in names))})
    files = {header: _slimmed(header) for header in (f"ATen/ops/{operator}.h" for operator in operators)}
    mentioned = [header for word, header in ON_MENTION.items() if word in text]
    cuda_sources = [source for source in sources if source.suffix in (".cu", ".cuh")]
    binds_in_cuda = any(map(_USES_PYTHON.search, _with_own_headers(cuda_sources, include_paths)))
    bindings = (
        _including(BINDINGS) if binds_in_cuda else f"#ifndef __CUDACC__\n{_including(BINDINGS)}#endif\n"
    )
    aliases = _INCLUDED.sub("//", (INCLUDE / TYPES_HEADER).read_text())
    return files | {
        "ATen/ATen.h": "#define AT_PER_OPERATOR_HEADERS\n" + _including([*BASICS, *files, *mentioned]),
        "torch/types.h": _including(["ATen/ATen.h"]) + aliases,
        "torch/all.h": _including(["torch/types.h"]),
        "torch/extension.h": _including(["torch/types.h"]) + bindings,
    }


def _with_own_headers(sources: Sequence[Path], include_paths: Sequence[Path]) -> Iterator[str]:
    waiting, seen = list(sources), set()
    while waiting:
        if (path := waiting.pop().resolve()) not in seen and path.is_file():
            seen.add(path)
            if path.is_relative_to(INCLUDE.resolve()):
                continue
            yield (text := path.read_text(errors="replace"))
            waiting += [
                folder / name for name in _INCLUDED.findall(text) for folder in (path.parent, *include_paths)
            ]


def _is_offered(namespace: str, name: str) -> bool:
    if name in _hand_written_overloads():
        return False
    if namespace == "at" or name in PLAIN_NAMES or re.match("k?[A-Z]", name):
        return True
    return name not in REDEFINED_OPERATORS and _operator_of(name) is not None


@functools.cache
def _hand_written_overloads() -> set[str]:
    """Light headers lack these overloads, so that `at::var(x, 1)` would take its dimension for a flag."""
    return set(re.findall(r"^inline .*?(\w+)\(", (INCLUDE / "ATen/Functions.h").read_text(), re.M))


def _operator_of(function: str) -> str | None:
    operator = re.sub(r"(_symint)?(_outf?|_)?$", "", function[:100])
    return operator if (INCLUDE / f"ATen/ops/{operator}.h").is_file() else None


def _slimmed(header: str) -> str:
    """An operator's header, without the heavy includes that it does not use."""
    text = (INCLUDE / header).read_text()
    return _HEAVY_INCLUDE.sub("#include <ATen/core/IListRef.h>" if "ListRef" in text else "", text)


def _including(headers: Iterable[str]) -> str:
    return "".join(f"#include <{header}>\n" for header in headers)
