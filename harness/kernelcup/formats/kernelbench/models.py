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
from torch.utils._pytree import tree_map_only

from kernelcup.formats.kernelbench.names import Settings
from kernelcup.tensors.randomness import generator_states, restore_generators, set_seed

Inputs = tuple[Any, ...]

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
        for layer in self._layers:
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
        """A copy, whose calls leave no trace here. A model that cannot be copied is built again."""
        if any(
            _closes_over_a_module(hook) for layer in self._layers for hook in layer._forward_hooks.values()
        ):
            return self._build_again()
        # Torch cannot copy a lazy norm's statistics before they exist.
        buffers = (buffer for layer in self._layers for buffer in layer.buffers(recurse=False))
        try:
            return copy.deepcopy(self, {id(b): UninitializedBuffer() for b in buffers if is_lazy(b)})
        except (TypeError, RuntimeError):
            return self._build_again()

    def weights(self) -> dict[str, torch.Tensor]:
        named = self._model.named_parameters() if self._layers else ()
        return {name: w.detach() for name, w in named if not is_lazy(w) and w.layout is torch.strided}

    @property
    def _layers(self) -> list[torch.nn.Module]:
        return list(self._model.modules()) if isinstance(self._model, torch.nn.Module) else []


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


def _closes_over_a_module(hook: object) -> bool:
    """In a copy of the model, such a hook would still write to the original."""
    values = inspect.getclosurevars(hook).nonlocals.values() if inspect.isfunction(hook) else ()
    return any(isinstance(value, torch.nn.Module) for value in values)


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
