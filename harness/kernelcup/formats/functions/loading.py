"""Brings a function to life in the judge or a worker, from its name or from its pickle."""

import importlib
import importlib.util
import marshal
import pickle
import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from types import CodeType
from typing import Any, BinaryIO

import torch

from kernelcup.formats.functions.calls import Subject, device
from kernelcup.model.failure import Cause, Rejection
from kernelcup.worker.own_packages import prefer_own_modules


def imported(loader_file: str, module: str, function: str, root: str | None, *further_roots: str) -> Any:
    """Without a `root` among the loader's files, the module is an installed one."""
    for further in further_roots:
        prefer_own_modules(Path(loader_file).parent / further)
    if root is not None:
        prefer_own_modules(Path(loader_file).parent / root, module)
    if not callable(found := getattr(importlib.import_module(module), function, None)):
        raise Rejection(Cause.TASK_FAILED, f"The module {module} has no function `{function}`.")
    return found


def unpickled(loader_file: str, roots: dict[str, str]) -> Any:
    """`roots` has the folder of each package that came as sources."""
    for package, root in roots.items():
        prefer_own_modules(Path(loader_file).parent / root, package)
    with Path(loader_file).with_suffix(".pickle").open("rb") as stream:
        unpickler = _Unpickler(stream, Path(loader_file).parent)
        function, (finish, arguments, _) = unpickler.load(), unpickler.load()
    return finish(function, *arguments)


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: BinaryIO, folder: Path) -> None:
        super().__init__(stream)
        self._folder = folder

    def persistent_load(self, name: str) -> str:
        """Code names the copy of its source, where tracebacks and Triton can read it."""
        return str(self._folder / name)


# A pickle calls the functions below.


def subject(function: Any, parameters: dict[str, torch.Tensor] | None, tf32: tuple[bool, bool]) -> Subject:
    torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = tf32
    return Subject(function, parameters)


def with_values(function: Callable[..., Any], values: dict[tuple[str, str], Any]) -> Callable[..., Any]:
    def inputs(**case: Any) -> Any:
        return function(**case)

    vars(inputs).update(__wrapped__=function, values_of_cases=values)
    return inputs


def code(marshalled: bytes, path: str) -> CodeType:
    def moved(block: Any) -> Any:
        if not isinstance(block, CodeType):
            return block
        return block.replace(co_filename=path, co_consts=tuple(map(moved, block.co_consts)))

    return moved(marshal.loads(marshalled))  # type: ignore[no-any-return]


def tensor(content: bytes, dtype: torch.dtype, shape: Any, strides: Any, requires_grad: bool) -> torch.Tensor:
    storage = (
        torch.UntypedStorage.from_buffer(content, dtype=torch.uint8) if content else torch.UntypedStorage()
    )
    on_host = torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, strides)
    return on_host.to(device()).requires_grad_(requires_grad)


def decorated(decorator: str, options: dict[str, Any], function: Any) -> Any:
    return pkgutil.resolve_name(decorator)(**options)(function)


def triton_function(decorator: str, function: Any, names: dict[str, Any], options: dict[str, Any]) -> Any:
    function.__globals__.update(names)
    return pkgutil.resolve_name(decorator)(function, **options)


def custom_operator(name: str, schema: str, function: Any) -> Any:
    arguments = torch._C.parse_schema(name + schema).arguments
    written = [
        argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write
    ]
    return torch.library.custom_op(name, function, mutates_args=written, schema=schema)


def register(operator: Any, state: dict[str, Any]) -> None:
    """This comes apart from making the operator, since its backward pass may well call it."""
    for device_type, kernel in state["kernels"].items():
        operator.register_kernel(device_type, kernel)
    if state["fake"]:
        operator.register_fake(state["fake"])
    if state["backward"]:
        operator.register_autograd(state["backward"], setup_context=state["setup_context"])


def extension(name: str, path: str, function: str | None = None) -> Any:
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return getattr(sys.modules[name], function) if function else sys.modules[name]
