"""Gives a KernelBench problem the functions of a task's reference.py, and builds both sides' models."""

import contextlib
import copy
import importlib.util
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import UninitializedBuffer, is_lazy
from torch.utils._pytree import tree_map_only

from kernelcup.correctness.match import Tolerance, ToleranceCheck, match_outputs
from kernelcup.formats.kernelbench.names import PROBLEM_MODULE, SETTINGS_FILE, Settings
from kernelcup.tensors.inputs import set_seed

Inputs = tuple[Any, ...]
Kernel = Callable[[Inputs], Any]

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
# Two draws of the same weights add up to the same within this share of their norm, in any order.
WEIGHT_SUM_TOLERANCE = 1e-3
# A larger model is built again for its baseline, rather than held twice.
MOST_SPARE_BYTES = 1 << 30
# A call on larger inputs would seldom fit in the memory that a warm-up gets.
MOST_WARM_UP_BYTES = 512 << 20


class BuiltModel:
    """Either side's model, as a kernel. It may create weights in its first call, as well as before it."""

    def __init__(self, model: Any, seed: int) -> None:
        self._model = model
        self._next_draws: tuple[int, torch.Tensor] | None = seed, torch.get_rng_state()

    def __call__(self, data: Inputs) -> Any:
        if self._next_draws:
            # The draws go on where the constructor's ended, since the other side may make them all there.
            (seed, state), self._next_draws = self._next_draws, None
            set_seed(seed)
            torch.set_rng_state(state)
        with torch.no_grad():
            return self._model(*data)

    def copy(self) -> "BuiltModel":
        # Torch cannot copy a lazy norm's statistics before they exist.
        buffers = self._model.buffers() if isinstance(self._model, torch.nn.Module) else ()
        lazy = {id(buffer): UninitializedBuffer() for buffer in buffers if is_lazy(buffer)}
        return copy.deepcopy(self, lazy)

    def weights(self) -> list[tuple[str, torch.Tensor]]:
        named = self._model.named_parameters() if isinstance(self._model, torch.nn.Module) else ()
        return [(name, weight.detach()) for name, weight in named if not is_lazy(weight)]


class ModelProblem:
    def __init__(self, reference_file: str) -> None:
        settings_file = Path(reference_file).with_name(SETTINGS_FILE)
        self._settings = settings = msgspec.json.decode(settings_file.read_bytes(), type=Settings)
        self._dtype = DTYPES[settings.precision]
        tolerance = Tolerance(settings.tolerance, settings.tolerance, same_dtype=True)
        torch.backends.cuda.matmul.allow_tf32 = settings.tf32 == "on"
        torch.backends.cudnn.allow_tf32 = settings.tf32 != "off"
        self._module = importlib.import_module(PROBLEM_MODULE)
        self._seed, self._device = 0, "cpu"
        self._model: BuiltModel | None = None
        self._unused: BuiltModel | None = None
        self.check_implementation = ToleranceCheck(
            self.ref_kernel,
            lambda data, got, expected: match_outputs(got, expected, tolerance),
            spare_reference=lambda: self._built().copy(),
            advice_on_noise=" (`@mode=eval` turns dropout off)" if settings.mode == "train" else "",
        )

    @property
    def names(self) -> dict[str, Any]:
        """KernelBench runs a solution in the problem's namespace, and many rely on that."""
        return {name: value for name, value in vars(self._module).items() if not name.startswith("__")}

    entry_point = "the class `ModelNew`"

    def kernel_in(self, module: object, function: str | None, seed: int, device: str) -> Kernel | None:
        if not callable(model_class := getattr(module, "ModelNew", None)):
            return None
        self._model = self._build(model_class, seed, device)
        return self._model

    def warm_up(self, device: str) -> None:
        """A first call loads the libraries' kernels. It is a copy's, since a model may keep state."""
        data = self.generate_input(device)
        if sum(getattr(value, "nbytes", 0) for value in data) <= MOST_WARM_UP_BYTES:
            self._built().copy()(data)

    def inputs_without_memory(self) -> Inputs:
        return self.generate_input(device="meta")

    def weight_sums(self) -> list[tuple[int, float]]:
        """The size and the sum of each of the model's weights, which no renaming or transposing changes."""
        weights = self._built().weights()
        return [(weight.numel(), weight.sum(dtype=torch.float32).item()) for _, weight in weights]

    def explain_weights(self, entry_sums: list[tuple[int, float]]) -> str:
        """Names the weights for which the entry has some of the same size, and none of the same sum."""
        differing = []
        for (name, weight), (size, total) in zip(self._built().weights(), self.weight_sums(), strict=True):
            misses = [abs(other - total) for other_size, other in entry_sums if other_size == size]
            if misses and min(misses) > WEIGHT_SUM_TOLERANCE * weight.norm(dtype=torch.float32).item():
                differing.append(f"`{name}`")
        if not differing:
            return ""
        return (
            f"The two models' weights differ: `ModelNew` has nothing like {', '.join(differing[:3])}. Only a "
            "common seed makes them equal, so it must create the same layers as `Model`, in the same order, "
            "initialise them in the same way on the CPU, and draw no other random numbers before them."
        )

    def _build(self, model_class: Callable[..., Any], seed: int, device: str) -> BuiltModel:
        """The seed alone makes two models' weights equal. They are drawn on the CPU, as KernelBench's are:
        on a GPU the same draws give other numbers once a solution splits them up differently.
        """
        with torch.no_grad(), torch.device(device) if device == "meta" else contextlib.nullcontext():
            set_seed(seed)
            arguments, keywords = _split_arguments(self._placed(self._module.get_init_inputs(), device))
            set_seed(seed)
            model = model_class(*arguments, **keywords).to(device=device, dtype=self._dtype)
        for layer in model.modules() if isinstance(model, torch.nn.Module) else ():
            if isinstance(layer, LazyModuleMixin) and device != "meta":
                vars(layer)["initialize_parameters"] = partial(_draw_on_the_cpu, layer, device, self._dtype)
        if self._settings.mode == "eval":
            model.eval()
        return BuiltModel(model, seed)

    def begin_run(self, seed: int, device: str) -> None:
        """A run's baseline begins again with the same seed, and must meet a model that was never called."""
        if (seed, device) == (self._seed, self._device) and self._unused is not None:
            self._model, self._unused = self._unused, None
            return
        self._seed, self._device, self._model, self._unused = seed, device, None, None
        model = self._built()
        if sum(weight.nbytes for _, weight in model.weights()) <= MOST_SPARE_BYTES:
            self._unused = model.copy()

    def end_run(self) -> None:
        """Frees the weights, since a judge stays warm while other tasks use the card."""
        self._model = self._unused = None

    def generate_input(self, device: str) -> Inputs:
        """The judge has seeded the global generators."""
        self._device = device
        with torch.device(device):
            drawn = self._module.get_inputs()
        return self._placed(drawn, device)

    def ref_kernel(self, data: Inputs) -> Any:
        return self._built()(data)

    def _built(self) -> BuiltModel:
        if self._model is None:
            self._model = self._build(self._module.Model, self._seed, self._device)
        return self._model

    def _placed(self, values: Any, device: str) -> Inputs:
        def place(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(device, self._dtype if tensor.is_floating_point() else tensor.dtype)

        return tuple(tree_map_only(torch.Tensor, place, list(values)))


def _draw_on_the_cpu(layer: Any, device: str, dtype: torch.dtype, /, *args: Any, **kwargs: Any) -> None:
    """A lazy layer gets its weights in its first call, by which time it has moved to the device."""
    del layer.initialize_parameters
    layer.to("cpu", torch.float32).initialize_parameters(*args, **kwargs)
    layer.to(device, dtype)


def _split_arguments(given: Inputs) -> tuple[Inputs, dict[str, Any]]:
    """The problems that KernelGYM is trained on give a constructor's keywords as `[[], {...}]`."""
    match given:
        case [[], dict(keywords)]:
            return (), keywords
    return given, {}
