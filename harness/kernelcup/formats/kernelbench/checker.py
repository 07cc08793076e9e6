"""Gives a KernelBench problem the functions of a task's reference.py, and the worker its adapter."""

import importlib.util
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import torch

from kernelcup.correctness.match import BrokenReference, Tolerance, ToleranceCheck, match_outputs
from kernelcup.correctness.seeding import drawn_twice, repeatable
from kernelcup.formats.kernelbench.models import DTYPES, BuiltModel, Inputs, dense_tensors, placed
from kernelcup.formats.kernelbench.names import PROBLEM_MODULE, SETTINGS_FILE, Settings
from kernelcup.tensors.outputs import BadOutput, flatten_output
from kernelcup.tensors.poison import is_unwritten
from kernelcup.tensors.randomness import IMPORT_SEED, set_seed

# Two draws of the same weights add up to the same within this share of their norm, in any order.
WEIGHT_SUM_TOLERANCE = 1e-3
# A larger model is built again for its baseline, rather than held twice.
MOST_SPARE_BYTES = 1 << 30
# A call on larger inputs would seldom fit in the memory that a warm-up gets.
MOST_WARM_UP_BYTES = 512 << 20
# A model up to this size is built in some hundredths of a second.
QUICKLY_BUILT_BYTES = 8 << 20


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
        self._inputs: Callable[[int], Inputs] | None = None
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
        return [(weight.numel(), _sum_of(weight)) for weight in self._built().weights().values()]

    def explain_weights(self, entry_sums: list[tuple[int, float]]) -> str:
        """Names the weights for which the entry has some of the same size, and none of the same sum."""
        differing, weights = [], self._built().weights()
        for name, weight in weights.items():
            total, allowed = _sum_of(weight), WEIGHT_SUM_TOLERANCE * float(weight.abs().float().norm())
            matches = [abs(other - total) <= allowed for size, other in entry_sums if size == weight.numel()]
            if matches and not any(matches):
                differing.append(name)
        if differing or _bytes_of(weights) <= QUICKLY_BUILT_BYTES:
            self._require_seeded_weights()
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
        self._import_again()
        model = self._built()
        if _bytes_of(model.weights()) <= MOST_SPARE_BYTES:
            spare = model.spare()
            self._unused = None if spare is model else spare

    def end_run(self) -> None:
        """Frees the weights, since a judge stays warm while other tasks use the card."""
        self._model = self._unused = None

    def generate_input(self, seed: int, device: str) -> Inputs:
        self._device = device
        self._inputs = self._inputs or repeatable(partial(self._draw, device=device), device)
        return self._inputs(seed)

    def ref_kernel(self, data: Inputs) -> Any:
        return self._built()(data)

    def _draw(self, seed: int, device: str) -> Inputs:
        set_seed(seed)
        with torch.device(device):
            drawn = self._module.get_inputs()
        return placed(drawn, device, DTYPES[self._settings.precision])

    def _require_seeded_weights(self) -> None:
        """Builds the model twice more, as two workers would. Its buffers and globals count as weights too."""

        def draw() -> tuple[dict[str, torch.Tensor], list[torch.Tensor]]:
            self._import_again()
            model = self._build(self._module.Model, self._seed, "cpu")
            return model.weights(), [*model.tensors(), *dense_tensors(self.names)]

        draws = drawn_twice(draw, "cpu")
        weights = draws[0][0].values() if draws else ()
        if not draws or any(weight.numel() and is_unwritten(weight).all() for weight in weights):
            raise BrokenReference(
                "no seed fixes the weights of `Model`, so no solution can have the same. It must initialise "
                "each of them, from the global generators"
            )

    def _import_again(self) -> None:
        """Each worker imports the problem anew, so nothing earlier may linger in its globals here."""
        set_seed(IMPORT_SEED)
        importlib.reload(self._module)

    def _built(self) -> BuiltModel:
        if self._model is None:
            self._model = self._build(self._module.Model, self._seed, self._device)
        return self._model

    def _build(self, model_class: Callable[..., Any], seed: int, device: str) -> BuiltModel:
        return BuiltModel(model_class, self._module.get_init_inputs, self._settings, seed, device)


def _comparable_answer(model: BuiltModel, data: Inputs) -> Any:
    """A survey asks for this before any entry is called, so none is blamed for returning the same."""
    answer = model(data)
    try:
        flatten_output(answer)
    except BadOutput as error:
        raise BrokenReference(f"no solution can be compared with `Model`, since {error}") from None
    if answer is None:
        raise BrokenReference("`Model` returns nothing")
    return answer


def _bytes_of(weights: dict[str, torch.Tensor]) -> int:
    return sum(weight.nbytes for weight in weights.values())


def _sum_of(weight: torch.Tensor) -> float:
    return float((weight.real if weight.is_complex() else weight).sum(dtype=torch.float32))
