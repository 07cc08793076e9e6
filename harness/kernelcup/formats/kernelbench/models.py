"""Builds either side's model, so that the seed alone makes the two sides' weights equal."""

import contextlib
import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import UninitializedBuffer, is_lazy
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.hooks import RemovableHandle

from kernelcup.formats.kernelbench.names import Settings
from kernelcup.tensors.randomness import generator_states, restore_generators, set_seed

Inputs = tuple[Any, ...]
Layers = dict[str, torch.nn.Module]
Copies = dict[int, Any]
"""Maps an object's `id` to what `deepcopy` puts in its place."""

UNCOPYABLE = (TypeError, RuntimeError)
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class BuiltModel:
    """A model, as a kernel. It may create weights in its first call, as well as before it."""

    def __init__(
        self,
        model_class: Callable[..., Any],
        get_init_inputs: Callable[[], Any],
        settings: Settings,
        seed: int,
        device: str,
    ) -> None:
        """The weights are drawn on the CPU, as KernelBench's are. On a GPU the same draws give other numbers
        once a solution splits them up differently.
        """
        dtype = DTYPES[settings.precision]
        with torch.no_grad(), torch.device(device) if device == "meta" else contextlib.nullcontext():
            set_seed(seed)
            arguments, keywords = _split_arguments(placed(get_init_inputs(), device, dtype))
            set_seed(seed)
            self._model = _moved(model_class(*arguments, **keywords), device, dtype)
        self._build_again = partial(BuiltModel, model_class, get_init_inputs, settings, seed, device)
        self._after_building: bytes | None = generator_states()
        draws = torch.get_rng_state()
        for layer in self._layers.values():
            if isinstance(layer, LazyModuleMixin) and device != "meta":
                vars(layer)["initialize_parameters"] = partial(_draw_late, layer, draws, device, dtype)
        if settings.mode == "eval":
            self._model.eval()

    def __call__(self, data: Inputs) -> Any:
        if self._after_building:
            # The draws go on where the constructor's ended, since the other side may make them all there.
            restore_generators(self._after_building)
            self._after_building = None
        with torch.no_grad():
            return self._model(*data)

    def spare(self) -> "BuiltModel":
        """A copy, whose calls leave no trace here. A model that cannot be copied whole is built again."""
        if not any(map(_closes_over_a_module, self._layers.values())):
            with contextlib.suppress(*UNCOPYABLE):
                return copy.deepcopy(self, self._lazy_buffers())
        spare = self._build_again()
        spare._after_building = self._after_building
        _copy_state(self._layers, spare._layers, self._lazy_buffers())
        return spare

    def weights(self) -> dict[str, torch.Tensor]:
        named = self._model.named_parameters() if self._layers else ()
        return {name: w.detach() for name, w in named if not is_lazy(w) and w.layout is torch.strided}

    @property
    def _layers(self) -> Layers:
        return dict(self._model.named_modules()) if isinstance(self._model, torch.nn.Module) else {}

    def _lazy_buffers(self) -> Copies:
        """Torch cannot copy a lazy norm's statistics before they exist."""
        buffers = (buffer for layer in self._layers.values() for buffer in layer.buffers(recurse=False))
        return {id(buffer): UninitializedBuffer() for buffer in buffers if is_lazy(buffer)}


def placed(values: Any, device: str, dtype: torch.dtype) -> Inputs:
    return tuple(tree_map_only(torch.Tensor, partial(_place, device=device, dtype=dtype), list(values)))


def _place(tensor: torch.Tensor, device: str, dtype: torch.dtype) -> torch.Tensor:
    return tensor.to(device, dtype if tensor.is_floating_point() else tensor.dtype)


def _moved(model: Any, device: str, dtype: torch.dtype) -> Any:
    """A solution may count on a `to` of its own, but torch's drops the imaginary part of complex weights."""
    tensors = [*model.parameters(), *model.buffers()] if isinstance(model, torch.nn.Module) else []
    if any(tensor.dtype.is_complex for tensor in tensors):
        return model._apply(partial(_place, device=device, dtype=dtype))
    return model.to(device=device, dtype=dtype)


def _closes_over_a_module(layer: torch.nn.Module) -> bool:
    """In a copy of the layer, such a hook or lambda would still work on the original."""
    held = [*vars(layer).values(), *layer._forward_hooks.values(), *layer._forward_pre_hooks.values()]
    closures = (inspect.getclosurevars(function).nonlocals for function in filter(inspect.isfunction, held))
    return any(isinstance(value, torch.nn.Module) for closure in closures for value in closure.values())


def _copy_state(used: Layers, rebuilt: Layers, copies: Copies) -> None:
    """Without what earlier calls have left, a spare's answer would differ, and pass for rounding.

    The rebuilt layers keep their own hooks and functions, and whatever else cannot be copied.
    """
    twins = [(layer, rebuilt[name]) for name, layer in used.items() if name in rebuilt]
    copies |= {id(layer): twin for layer, twin in twins}
    for layer, twin in twins:
        for name, value in vars(layer).items():
            is_for_hooks = name.startswith("_") and "hook" in name
            if not is_for_hooks and not any(map(_belongs_to_one_build, tree_leaves(value))):
                with contextlib.suppress(*UNCOPYABLE):
                    vars(twin)[name] = copy.deepcopy(value, copies)
        _drop_removed_hooks(layer._forward_pre_hooks, twin._forward_pre_hooks)
        _drop_removed_hooks(layer._forward_hooks, twin._forward_hooks)


def _belongs_to_one_build(value: object) -> bool:
    return inspect.isfunction(value) or isinstance(value, RemovableHandle)


def _drop_removed_hooks(used: dict[int, Any], rebuilt: dict[int, Any]) -> None:
    """A hook that sets a layer up from its first input removes itself, and must not run again."""

    def code_of(hook: object) -> object:
        return getattr(hook, "__code__", type(hook))

    left = set(map(code_of, used.values()))
    for key in [key for key, hook in rebuilt.items() if code_of(hook) not in left]:
        del rebuilt[key]


def _draw_late(
    layer: Any, draws: torch.Tensor, device: str, dtype: torch.dtype, /, *args: Any, **kwargs: Any
) -> None:
    """Lazy layers share `draws`, so nothing else that the first call draws can change their weights."""
    del layer.initialize_parameters
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(draws)
        layer.to("cpu", torch.float32).initialize_parameters(*args, **kwargs)
        draws.copy_(torch.get_rng_state())
    layer.to(device, dtype)


def _split_arguments(given: Inputs) -> tuple[Inputs, dict[str, Any]]:
    """The problems that KernelGYM is trained on give a constructor's keywords as `[[], {...}]`."""
    match given:
        case [[], dict(keywords)]:
            return (), keywords
    return given, {}
