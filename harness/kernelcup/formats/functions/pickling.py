"""Packs the functions of a running program, with all that they need, for a process that sees none of it.

Installed packages go by name. The program's other modules go as sources. What cannot be imported, such as a
notebook's cells, a closure, or the script that is running, goes by value through cloudpickle.
"""

import contextlib
import dis
import functools
import gc
import importlib.machinery
import inspect
import io
import linecache
import operator
import pickle
import re
import sys
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import msgspec
import numpy
import torch
from torch._library.custom_ops import CustomOpDef

from kernelcup.formats.functions import loading
from kernelcup.formats.functions.cases import INPUTS_MODULE, REFERENCE_MODULE, Operator, combinations
from kernelcup.formats.functions.libraries import project_around, read_library
from kernelcup.formats.functions.tasks import function_task, loader_entry
from kernelcup.formats.imports import holds_installed_packages, imported_names, syntax_nodes
from kernelcup.model.entry import Entry, digest_of
from kernelcup.model.errors import InputError
from kernelcup.model.task import Params, Task

Function = Callable[..., Any]
Cases = Mapping[str, Any] | Sequence[Mapping[str, Any]]

ENTRY_MODULE = "_function"
# The reference's are sent twice in one message, which may have 1 GiB.
MAX_CAPTURED_BYTES = 384 << 20
JIT_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline", "launch_metadata")
# The judge runs on these itself, even where they are a checkout.
ALWAYS_INSTALLED = ("kernelcup", "numpy", "torch", "triton")

# The modules that go by value are one setting of cloudpickle for the whole process.
_pickling = threading.Lock()


def task_and_entry(
    mine: Function, reference: Function, inputs: Function, cases: Cases, **settings: Any
) -> tuple[Task, Entry]:
    """`settings` are the other fields of an `Operator`."""
    for role, function in (("mine", mine), ("reference", reference), ("inputs", inputs)):
        if not callable(function):
            raise InputError(f"`{role}` must be a function or a module, and is a {type(function).__name__}.")
    labelled, values = _labelled(combinations(cases))
    _require_fitting(inputs, labelled)
    try:
        described = msgspec.convert(settings | {"cases": labelled}, Operator)
    except msgspec.ValidationError as error:
        raise InputError(f"The settings cannot be used: {error}.") from None
    tf32 = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
    as_subject = functools.partial(functools.partial, loading.subject, tf32=tf32)
    with _pickling, contextlib.ExitStack() as registrations:
        own, right, drawing = (Parcel(function, registrations) for function in (mine, reference, inputs))
        pairs = None if inspect.isclass(mine) or inspect.isclass(reference) else _pairs(own, right)
        own_parameters = None if pairs is None else {name: own.parameters[pairs[name]] for name in pairs}
        right_parameters = None if pairs is None else {name: right.parameters[name] for name in pairs}
        entry = own.entry(ENTRY_MODULE, as_subject(parameters=own_parameters))
        baseline = right.entry(REFERENCE_MODULE, as_subject(parameters=right_parameters))
        drawn = drawing.entry(INPUTS_MODULE, functools.partial(loading.with_values, values=values))
    task = function_task(baseline.name, baseline, drawn, described)
    if pairs is not None and (alone := [name for name in right.parameters if name not in pairs]):
        note = (
            f"The function has no parameter like the reference's {', '.join(alone)}, by name or by value. So "
            "each side keeps its own values, and these gradients are not checked."
        )
        task = msgspec.structs.replace(task, notes=(note,))
    return task, entry


class Parcel(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickled function, with the files that it needs."""

    def __init__(self, function: Function, registrations: contextlib.ExitStack) -> None:
        self._stream, self._registrations = io.BytesIO(), registrations
        super().__init__(self._stream)
        self._name = _name_of(function)
        self._files: dict[str, str] = {}
        self._assets: dict[str, bytes] = {}
        self._copies: dict[str, str] = {}
        """For each file that the pickle mentions, the name of its copy."""
        self._known: set[str] = set()
        self._libraries: list[Entry] = []
        self._registrars: list[object] = []
        self._trained: list[torch.Tensor] = []
        self._parameter_names: dict[int, str] = {}
        self._captured_bytes = 0
        self._add(function)
        self.parameters = {
            self._parameter_names.get(id(tensor), f"number {number}"): tensor
            for number, tensor in enumerate(self._trained, 1)
        }

    def entry(self, module: str, finish: Callable[[Any], Any]) -> Entry:
        """Whoever loads it gets what `finish` makes of the function."""
        self._add((finish, *self._registrars))
        roots = {str(entry.module).partition(".")[0]: str(entry.import_root) for entry in self._libraries}
        own = Entry(
            name="", files=self._files, assets=self._assets | {f"{module}.pickle": self._stream.getvalue()}
        )
        return loader_entry(self._name, module, f"unpickled(__file__, {roots!r})", [own, *self._libraries])

    def persistent_id(self, value: object) -> str | None:
        return self._copies.get(value) if type(value) is str else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            self._add_source(value)
        elif isinstance(value, ModuleType):
            if _is_loose_extension(vars(value)):
                return loading.extension, self._add_binary(vars(value))
            self._add_module(value.__name__)
        elif isinstance(value, torch.Tensor):
            return self._reduce_tensor(value)
        elif isinstance(value, torch.nn.Module):
            for name, parameter in value.named_parameters():
                self._name_parameter(parameter, name.replace("_orig_mod.", ""))
        elif (reduced := self._reduce_decorated(value)) is not None:
            return reduced
        if isinstance(value, FunctionType | type):
            self._add_module(value.__module__)
        return super().reducer_override(value)

    def _add(self, value: object) -> None:
        try:
            self.dump(value)
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
            raise InputError(
                f"{self._name} cannot be sent to the judge: {error}. Create that object inside the function, "
                "or define both in a module that you import."
            ) from error

    def _name_parameter(self, parameter: torch.Tensor, name: str) -> None:
        """The outermost module comes first, and its name for a parameter is the fullest."""
        if id(parameter) not in self._parameter_names:
            while name in self._parameter_names.values():
                name += "'"
            self._parameter_names[id(parameter)] = name

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        """Torch's own pickle names the device and an address, and would differ from one call to the next."""
        if isinstance(tensor, torch.nn.Parameter) or (tensor.requires_grad and tensor.is_leaf):
            self._trained.append(tensor)
        if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided:
            return NotImplemented
        self._captured_bytes += tensor.nbytes
        if self._captured_bytes > MAX_CAPTURED_BYTES:
            raise InputError(
                f"{self._name} holds over {MAX_CAPTURED_BYTES >> 20} MiB of tensors. Draw them in "
                "`inputs`, or pass a module's class in place of the module."
            )
        copy = tensor.detach().to("cpu", copy=True)
        content = (
            torch.empty(0, dtype=torch.uint8, device="cpu").set_(copy.untyped_storage()).numpy().tobytes()
        )
        return loading.tensor, (content, copy.dtype, tuple(copy.shape), copy.stride(), tensor.requires_grad)

    def _reduce_decorated(self, value: Any) -> Any:
        """These hold locks, caches and registrations, so they are made anew from the function within."""
        kinds = {
            kind.__name__ for kind in type(value).__mro__ if kind.__module__.startswith(("triton.", "torch."))
        }
        if kinds & {"JITCallable", "InterpretedFunction"}:
            return self._by_name(value, value.fn) or _reduce_triton_function(value)
        if "Autotuner" in kinds:
            return self._by_name(value, value.base_fn) or _reduce_autotuner(value)
        if isinstance(value, CustomOpDef):
            return self._by_name(value, value._init_fn) or _reduce_custom_operator(value)
        if kinds & {"OpOverloadPacket", "OpOverload"}:
            return operator.call, (operator.attrgetter(f"ops.{value}"), torch)
        if isinstance(value, BuiltinFunctionType) and _is_loose_extension(namespace := _namespace_of(value)):
            return loading.extension, (*self._add_binary(namespace), value.__name__)
        if not isinstance(value, FunctionType):
            return None
        if getattr(value, "_torchdynamo_wrapper_id", None) == id(value):
            original = vars(value)["_torchdynamo_orig_callable"]
            context = inspect.getclosurevars(value).nonlocals["self"]
            return self._by_name(value, original) or (operator.call, (context, original))
        if "ops" in value.__code__.co_names and not self._is_importable(value.__module__):
            # `torch.ops` finds an operator by its name, so whatever may have registered it must come along.
            for registrar in value.__globals__.values():
                if isinstance(registrar, ModuleType | CustomOpDef):
                    self._registrars.append(registrar)
        return None

    def _by_name(self, value: object, inner: Any) -> Any:
        home, name = getattr(inner, "__module__", ""), getattr(inner, "__name__", "")
        is_there = self._is_importable(home) and getattr(sys.modules[home], name, None) is value
        return (getattr, (sys.modules[home], name)) if is_there else None

    def _add_source(self, code: CodeType) -> None:
        for step in dis.get_instructions(code):
            if step.opname == "IMPORT_NAME":
                self._add_module(step.argval)
        if code.co_filename not in self._copies and (lines := linecache.getlines(code.co_filename)):
            source = "".join(lines)
            # A cell's name changes with each kernel, and two files may have one name.
            name = Path(code.co_filename).name if Path(code.co_filename).is_file() else "cell.py"
            copy = self._copies[code.co_filename] = f"{digest_of(source)[:6]}/{name}"
            self._files[copy] = source

    def _add_binary(self, namespace: dict[str, Any]) -> tuple[str, str]:
        name, path = namespace["__name__"], namespace["__file__"]
        copy = self._copies[path] = f"{digest_of(name)[:6]}/{Path(path).name}"
        self._assets[copy] = Path(path).read_bytes()
        return name, path

    def _add_module(self, name: str | None) -> None:
        """Decides how a module travels, before cloudpickle does."""
        module = sys.modules.get(name or "")
        if not name or module is None or name in self._known or _is_installed(module):
            return
        self._known.add(name)
        file = Path(getattr(module, "__file__", None) or "").resolve()
        if name == "__main__" or file.suffix != ".py":
            return
        parts = file.with_suffix("").parts[: -1 if file.stem == "__init__" else None]
        depth = name.count(".") + 1
        # Importing a module that is running would run it again, and with it this very check.
        if name in _running_modules() or ".".join(parts[-depth:]) != name:
            if name not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                self._registrations.callback(cloudpickle.unregister_pickle_by_value, module)
            return
        root = Path(*parts[:-depth])
        tree = project_around(root)
        library = read_library(tree, str(root.relative_to(tree)), name, "function")
        self._libraries.append(library)
        self._known |= {_module_name(tree / path, root) for path in library.files}
        # It may import a package that lies in another of the user's folders.
        for imported in sorted(
            {n for text in library.files.values() for n in imported_names(syntax_nodes(text))}
        ):
            self._add_module(imported if imported in sys.modules else imported.rpartition(".")[0])

    def _is_importable(self, name: str) -> bool:
        self._add_module(name)
        return name in sys.modules and name not in ("__main__", *cloudpickle.list_registry_pickle_by_value())


def _pairs(mine: Parcel, reference: Parcel) -> dict[str, str]:
    """For each of the reference's parameters, the function's of the same name, or else of the same values."""
    free = dict(mine.parameters)
    pairs = {name: name for name, right in reference.parameters.items() if _is_like(free.get(name), right)}
    for name, right in reference.parameters.items():
        equal = (
            other
            for other, tensor in free.items()
            if other not in pairs.values()
            and _is_like(tensor, right)
            and torch.equal(tensor.detach().to(right), right.detach())
        )
        if name not in pairs and (other := next(equal, None)):
            pairs[name] = other
    return pairs


def _is_like(tensor: torch.Tensor | None, right: torch.Tensor) -> bool:
    return tensor is not None and tensor.shape == right.shape


def _labelled(cases: list[Params]) -> tuple[list[Params], dict[tuple[str, str], Any]]:
    """A run shows its cases as plain data. The second result has the values that those stand for."""
    values: dict[tuple[str, str], Any] = {}

    def labelled(key: str, value: Any) -> Any:
        value = value.item() if isinstance(value, numpy.generic) else value
        label = _label(value)
        while not _is_same(values.setdefault((key, repr(label)), value), value):
            label = f"{label}'"
        return label

    return [{key: labelled(key, value) for key, value in case.items()} for case in cases], values


def _label(value: Any) -> Any:
    if type(value) in (bool, int, float, str) or value is None:
        return value
    if isinstance(value, tuple | list) and all(type(size) is int for size in value):
        return list(value)
    return re.sub(r"\Atorch\.| at 0x\w+", "", getattr(value, "__name__", None) or str(value))


def _is_same(one: object, other: object) -> bool:
    return one is other or (isinstance(one, int | float | str | tuple | list) and repr(one) == repr(other))


def _require_fitting(inputs: Function, cases: list[Params]) -> None:
    signature = inspect.signature(inputs)
    given = {name: None for name in ("seed", "device") if name in signature.parameters}
    for case in cases:
        try:
            signature.bind(**case, **given)
        except TypeError as error:
            raise InputError(
                f"`inputs` cannot be called with the keys {list(case)} of a case: {error}."
            ) from None


def _name_of(function: object) -> str:
    inner = getattr(function, "_orig_mod", getattr(function, "func", function))
    return str(getattr(inner, "__name__", type(inner).__name__))


def _reduce_triton_function(kernel: Any) -> Any:
    # Triton reads the source, whose annotations need names that the function's code never uses.
    words = sorted(set(re.findall(r"\w+", inspect.getsource(kernel.fn))) & kernel.fn.__globals__.keys())
    names = {
        w: kernel.fn.__globals__[w] for w in words if isinstance(kernel.fn.__globals__[w], ModuleType | type)
    }
    options = getattr(kernel, "kwargs", {name: getattr(kernel, name, None) for name in JIT_OPTIONS})
    decorator = "constexpr_function" if type(kernel).__name__ == "ConstexprFunction" else "jit"
    return loading.triton_function, (decorator, kernel.fn, names, {k: v for k, v in options.items() if v})


def _reduce_autotuner(tuner: Any) -> Any:
    options = {
        "configs": tuner.configs,
        "key": tuner.keys,
        "reset_to_zero": tuner.reset_to_zero,
        "restore_value": tuner.restore_value,
        "pre_hook": tuner.pre_hook if tuner.user_defined_pre_hook else None,
        "post_hook": tuner.post_hook if tuner.user_defined_post_hook else None,
        "prune_configs_by": {
            "perf_model": tuner.perf_model,
            "top_k": tuner.configs_top_k,
            "early_config_prune": tuner.early_config_prune,
        },
    }
    return loading.autotuned, (tuner.fn, options)


def _reduce_custom_operator(defined: Any) -> Any:
    made_from = defined._qualname, defined._schema, defined._init_fn
    state = {
        "kernels": {
            kind: inspect.getclosurevars(inspect.unwrap(wrapper)).nonlocals["fn"]
            for kind, wrapper in defined._backend_fns.items()
        },
        "fake": defined._abstract_fn,
        "backward": defined._backward_fn,
        "setup_context": defined._setup_context_fn,
    }
    return loading.custom_operator, made_from, state, None, None, loading.register


def _namespace_of(function: BuiltinFunctionType) -> dict[str, Any]:
    """An extension that torch has just built is not among the imported modules."""
    if (module := sys.modules.get(function.__module__ or "builtins")) is not None:
        return vars(module)
    holders = (holder for holder in gc.get_referrers(function) if isinstance(holder, dict))
    return next((holder for holder in holders if holder.get("__name__") == function.__module__), {})


def _is_loose_extension(namespace: dict[str, Any]) -> bool:
    file = namespace.get("__file__") or ""
    is_binary = file.endswith(tuple(importlib.machinery.EXTENSION_SUFFIXES))
    return (
        is_binary and not _is_installed_file(namespace["__name__"], file) and "." not in namespace["__name__"]
    )


def _is_installed(module: ModuleType) -> bool:
    return _is_installed_file(module.__name__, vars(module).get("__file__"))


def _is_installed_file(name: str, file: str | None) -> bool:
    package = name.partition(".")[0]
    if package in sys.stdlib_module_names or package in ALWAYS_INSTALLED:
        return True
    folders = Path(file).resolve().parents if file and name != "__main__" else ()
    return any(holds_installed_packages(folder) for folder in list(folders)[: name.count(".") + 2][-2:])


def _running_modules() -> set[object]:
    return {frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None)}


def _module_name(file: Path, root: Path) -> str:
    parts = file.relative_to(root).with_suffix("").parts if file.is_relative_to(root) else ()
    return ".".join(parts).removesuffix(".__init__")
