"""Pickles a function of a running program, with all that it needs, for a process that sees none of it."""

import contextlib
import functools
import gc
import inspect
import io
import linecache
import marshal
import operator
import pickle
import pkgutil
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch
from torch._library.custom_ops import CustomOpDef

from kernelcup.formats.functions import loading
from kernelcup.formats.functions.modules import NeededModules, is_loose_extension
from kernelcup.formats.functions.tasks import loader_entry
from kernelcup.model.entry import Entry, digest_of
from kernelcup.model.errors import InputError

Function = Callable[..., Any]

# The tensors that a reference holds are sent twice in one message, and a message may have 1 GiB.
MAX_CAPTURED_BYTES = 384 << 20
JIT_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline", "launch_metadata")


class Parcel(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickled function, with the files that it needs."""

    def __init__(self, function: Function, registrations: contextlib.ExitStack) -> None:
        self._stream = io.BytesIO()
        super().__init__(self._stream)
        self._name = _name_of(function)
        self._files: dict[str, str] = {}
        self._assets: dict[str, bytes] = {}
        self._copies: dict[str, str] = {}
        """For each file that the pickle mentions, the name of its copy."""
        self._modules = NeededModules(registrations)
        self._registrars: list[object] = []
        self._trained: list[torch.Tensor] = []
        self._buffers: list[torch.Tensor] = []
        self._parameter_names: dict[int, str] = {}
        self._captured_bytes = 0
        self._add(function)
        self.parameters = {
            self._parameter_names.get(id(tensor), f"number {number}"): tensor
            for number, tensor in enumerate(self._trained, 1)
        }
        self.buffers = {self._parameter_names[id(tensor)]: tensor for tensor in self._buffers}

    def entry(self, module: str, finish: Function, *arguments: object) -> Entry:
        """Whoever loads it gets what `finish` makes of the function and the arguments."""
        self._add((finish, arguments, self._registrars.copy()))
        self._assets[f"{module}.pickle"] = self._stream.getvalue()
        own, libraries = Entry(name="", files=self._files, assets=self._assets), self._modules.libraries
        roots = {str(library.module).partition(".")[0]: str(library.import_root) for library in libraries}
        return loader_entry(self._name, module, f"unpickled(__file__, {roots!r})", [own, *libraries])

    def persistent_id(self, value: object) -> str | None:
        return self._copies.get(value) if type(value) is str else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            self._modules.add_imports_of(value)
            # Later versions of the format differ with the objects' reference counts.
            return loading.code, (marshal.dumps(value, 2), self._add_source(value.co_filename))
        if isinstance(value, ModuleType):
            if is_loose_extension(vars(value)):
                return loading.extension, self._add_binary(vars(value))
            self._modules.add(value.__name__)
            # Cloudpickle knows only plain modules, which `torch.ops` and `torch.backends.cudnn` are not.
            if type(value) is not ModuleType:
                return pkgutil.resolve_name, (value.__name__,)
        elif isinstance(value, torch.Tensor):
            return self._reduce_tensor(value)
        elif isinstance(value, torch.nn.Module):
            self._buffers += value.buffers(recurse=False)
            for name, parameter in [*value.named_parameters(), *value.named_buffers()]:
                self._name_parameter(parameter, name.replace("_orig_mod.", ""))
        elif (reduced := self._reduce_decorated(value)) is not None:
            return reduced
        if isinstance(value, FunctionType | type):
            self._modules.add(value.__module__)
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
            return pkgutil.resolve_name, (f"torch:ops.{value}",)
        if isinstance(value, functools._lru_cache_wrapper):
            made_from = "functools:lru_cache", value.cache_parameters(), value.__wrapped__
            return self._by_name(value, value.__wrapped__) or (loading.decorated, made_from)
        if isinstance(value, BuiltinFunctionType) and is_loose_extension(namespace := _namespace_of(value)):
            return loading.extension, (*self._add_binary(namespace), value.__name__)
        if not isinstance(value, FunctionType):
            return None
        if getattr(value, "_torchdynamo_wrapper_id", None) == id(value):
            original = vars(value)["_torchdynamo_orig_callable"]
            context = inspect.getclosurevars(value).nonlocals["self"]
            return self._by_name(value, original) or (operator.methodcaller("__call__", original), (context,))
        if "ops" in value.__code__.co_names and not self._modules.is_importable(value.__module__):
            # `torch.ops` finds an operator by its name, so whatever may have registered it must come along.
            for registrar in value.__globals__.values():
                if isinstance(registrar, ModuleType | CustomOpDef):
                    self._registrars.append(registrar)
        return None

    def _by_name(self, value: object, inner: Any) -> Any:
        home, name = getattr(inner, "__module__", ""), getattr(inner, "__name__", "")
        is_there = self._modules.is_importable(home) and getattr(sys.modules[home], name, None) is value
        return (getattr, (sys.modules[home], name)) if is_there else None

    def _add_source(self, path: str) -> str:
        if path not in self._copies and (lines := linecache.getlines(path)):
            source = "".join(lines)
            # A cell's name changes with each kernel, and two files may have one name.
            name = Path(path).name if Path(path).is_file() else "cell.py"
            copy = self._copies[path] = f"{digest_of(source)[:6]}/{name}"
            self._files[copy] = source
        return path

    def _add_binary(self, namespace: dict[str, Any]) -> tuple[str, str]:
        name, path = namespace["__name__"], namespace["__file__"]
        copy = self._copies[path] = f"{digest_of(name)[:6]}/{Path(path).name}"
        self._assets[copy] = Path(path).read_bytes()
        return name, path


def _name_of(function: object) -> str:
    wrapped = (getattr(function, name, None) for name in ("_orig_mod", "_init_fn", "func"))
    inner = next((found for found in wrapped if found is not None), function)
    return str(getattr(inner, "__name__", type(inner).__name__))


def _reduce_triton_function(kernel: Any) -> Any:
    # Triton reads the source, whose annotations need names that the function's code never uses.
    words = sorted(set(re.findall(r"\w+", inspect.getsource(kernel.fn))) & kernel.fn.__globals__.keys())
    names = {
        w: kernel.fn.__globals__[w] for w in words if isinstance(kernel.fn.__globals__[w], ModuleType | type)
    }
    options = getattr(kernel, "kwargs", {name: getattr(kernel, name, None) for name in JIT_OPTIONS})
    decorator = "triton:constexpr_function" if type(kernel).__name__ == "ConstexprFunction" else "triton:jit"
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
    return loading.decorated, ("triton:autotune", options, tuner.fn)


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
