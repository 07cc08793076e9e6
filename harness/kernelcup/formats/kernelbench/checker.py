"""Gives a KernelBench problem the functions of a task's reference.py, and the worker its adapter."""

import importlib.util
import sys
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import msgspec
import torch

from kernelcup.correctness.answers import sampled
from kernelcup.correctness.match import (
    BrokenReference,
    Tolerance,
    ToleranceCheck,
    match_outputs,
    require_comparable,
)
from kernelcup.correctness.seeding import Repeatable
from kernelcup.formats.kernelbench.models import DTYPES, BuiltModel, Inputs, placed
from kernelcup.formats.kernelbench.names import PROBLEM_MODULE, SETTINGS_FILE, Settings
from kernelcup.tensors.poison import poison, watching_allocations
from kernelcup.tensors.randomness import IMPORT_SEED, set_seed

# Two draws of the same weights add up to the same within this share of their norm, in any order.
WEIGHT_SUM_TOLERANCE = 1e-3
# A larger model is built again for its baseline, rather than held twice.
MOST_SPARE_BYTES = 1 << 30
# A call on larger inputs would seldom fit in the memory that a warm-up gets.
MOST_WARM_UP_BYTES = 512 << 20
# A model up to this size is built twice in about a tenth of a second.
QUICKLY_BUILT_BYTES = 32 << 20


class ModelProblem:
    entry_point = "the class `ModelNew`"

    def __init__(self, reference_file: str) -> None:
        settings_file = Path(reference_file).with_name(SETTINGS_FILE)
        self._settings = settings = msgspec.json.decode(settings_file.read_bytes(), type=Settings)
        tolerance = Tolerance(settings.tolerance, settings.tolerance, same_dtype=True)
        torch.backends.cuda.matmul.allow_tf32 = settings.tf32 == "on"
        torch.backends.cudnn.allow_tf32 = settings.tf32 != "off"
        set_seed(IMPORT_SEED)
        self._module = importlib.import_module(PROBLEM_MODULE)
        self._seed, self._device = 0, "cpu"
        self._model: BuiltModel | None = None
        self._unused: BuiltModel | None = None
        self._inputs: Repeatable[Inputs] | None = None
        self.check_implementation = ToleranceCheck(
            self.ref_kernel,
            lambda data, got, expected: match_outputs(got, expected, tolerance),
            spare_reference=lambda: partial(_comparable_answer, self._built().spare()),
            advice_on_noise=" (`@mode=eval` turns dropout off)" if settings.mode == "train" else "",
        )

    @property
    def names(self) -> dict[str, Any]:
        """KernelBench runs a solution in the problem's namespace, and many rely on that."""
        return {name: value for name, value in vars(self._module).items() if not name.startswith("__")}

    def kernel_in(self, module: object, function: str | None, seed: int, device: str) -> BuiltModel | None:
        if not callable(model_class := getattr(module, "ModelNew", None)):
            return None
        self._model = self._build(model_class, seed, device)
        return self._model

    def warm_up(self, device: str) -> None:
        """A first call loads the libraries' kernels. It is a copy's, since a model may keep state."""
        data = self._draw(0, device)
        if sum(getattr(value, "nbytes", 0) for value in data) <= MOST_WARM_UP_BYTES:
            self._built().spare()(data)

    def inputs_without_memory(self) -> Inputs:
        return self._draw(0, "meta")

    def weight_sums(self) -> list[tuple[int, float]]:
        """The size and the sum of each of the model's weights, which no renaming or transposing changes."""
        weights = self._model.weights().values() if self._model else ()
        return [(weight.numel(), _sum_of(weight)) for weight in weights]

    def explain_weights(self, entry_sums: list[tuple[int, float]]) -> str:
        """After a miss, says whether the two sides' weights differ, and which side is at fault for that."""
        weights = self._built().weights()
        differing = [name for name, weight in weights.items() if _has_no_twin(weight, entry_sums)]
        # A larger model is built twice more only where there is a sign that its weights may follow no seed.
        most_bytes = MOST_SPARE_BYTES if differing else QUICKLY_BUILT_BYTES
        if _bytes_of(weights) <= most_bytes and not self._follows_its_seed:
            raise BrokenReference(
                "no seed fixes the weights of `Model`, so no solution can have the same. It must initialise "
                "each of them, from the global generators"
            )
        if not differing:
            return ""
        names = ", ".join(f"`{name}`" for name in differing[:3])
        return (
            f"The two models' weights differ: `ModelNew` has nothing like {names}. Only a "
            "common seed makes them equal, so it must create the same layers as `Model`, in the same order, "
            "initialise them in the same way on the CPU, and draw no other random numbers before them."
        )

    def begin_run(self, seed: int, device: str) -> None:
        """A run's baseline begins again with the same seed, and must meet a model that was never called."""
        if (seed, device) == (self._seed, self._device) and self._unused is not None:
            self._model, self._unused = self._unused, None
            return
        self._seed, self._device, self._model, self._unused = seed, device, None, None
        # Each worker imports the problem anew, so no earlier run may linger in its globals here.
        self._module = sys.modules[PROBLEM_MODULE] = self._imported_again()
        model = self._built()
        if _bytes_of(model.weights()) <= MOST_SPARE_BYTES:
            self._unused = model.spare()

    def end_run(self) -> None:
        """Frees the weights, since a judge stays warm while other tasks use the card."""
        self._model = self._unused = None
        if self._inputs:
            self._inputs.forget()

    def generate_input(self, seed: int, device: str) -> Inputs:
        self._device = device
        self._inputs = self._inputs or Repeatable(partial(self._draw, device=device), device)
        return self._inputs(seed)

    def ref_kernel(self, data: Inputs) -> Any:
        return self._built()(data)

    def _draw(self, seed: int, device: str) -> Inputs:
        set_seed(seed)
        with torch.device(device):
            drawn = self._module.get_inputs()
        return placed(drawn, device, DTYPES[self._settings.precision])

    @cached_property
    def _follows_its_seed(self) -> bool:
        """Whether two workers' models would agree, whatever lies in the memory that they leave empty."""

        def answer(fill: Callable[[torch.Tensor], Any]) -> Any:
            with watching_allocations(torch.device("cpu"), fill):
                module = self._imported_again()
                model = BuiltModel(
                    module.Model, module.get_init_inputs, self._settings, self._seed, self._device
                )
            return sampled(model(self.generate_input(0, self._device)))

        return self.check_implementation.compare(None, answer(poison), answer(torch.zero_)).passed

    def _imported_again(self) -> Any:
        spec: Any = self._module.__spec__
        module = importlib.util.module_from_spec(spec)
        set_seed(IMPORT_SEED)
        try:
            spec.loader.exec_module(module)
        except Exception:
            # Some files can run only once in a process, such as one that defines an operator.
            return self._module
        return module

    def _built(self) -> BuiltModel:
        if self._model is None:
            self._model = self._build(self._module.Model, self._seed, self._device)
        return self._model

    def _build(self, model_class: Callable[..., Any], seed: int, device: str) -> BuiltModel:
        return BuiltModel(model_class, self._module.get_init_inputs, self._settings, seed, device)


def _comparable_answer(model: BuiltModel, data: Inputs) -> Any:
    """A survey asks for this before any entry is called, so none is blamed for returning the same."""
    answer = model(data)
    # A mutant would take these operations for the model's own.
    with torch._C.DisableTorchFunction():
        require_comparable(answer, "solution", "`Model`")
    if answer is None:
        raise BrokenReference("`Model` returns nothing")
    return answer


def _has_no_twin(weight: torch.Tensor, entry_sums: list[tuple[int, float]]) -> bool:
    """Whether the entry has some weights of this one's size, and none of them has its sum."""
    total, allowed = _sum_of(weight), WEIGHT_SUM_TOLERANCE * float(weight.abs().float().norm())
    matches = [abs(other - total) <= allowed for size, other in entry_sums if size == weight.numel()]
    return bool(matches) and not any(matches)


def _bytes_of(weights: dict[str, torch.Tensor]) -> int:
    return sum(weight.nbytes for weight in weights.values())


def _sum_of(weight: torch.Tensor) -> float:
    return float((weight.real if weight.is_complex() else weight).sum(dtype=torch.float32))
