"""Gives a KernelBench problem the functions of a task's reference.py, and builds both sides' models."""

import contextlib
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from kernelcup.correctness.match import BrokenReference, Match, Tolerance, match_outputs
from kernelcup.formats.kernelbench.names import PROBLEM_MODULE, SETTINGS_FILE, Settings
from kernelcup.model.failure import Cause
from kernelcup.tensors.inputs import set_seed

Inputs = tuple[Any, ...]
Model = Callable[[Inputs], Any]

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
# Outputs reach 8 GB, so what is said of a problem rests on this many of their elements.
SAMPLED_ELEMENTS = 1 << 20
# A model that uses more of the tolerance than this against itself can fail a right entry by chance.
MOST_OWN_NOISE = 0.25


class ScaledInputs(tuple[Any, ...]):
    """From one of the extra distributions, which the problem's author did not plan for."""


class ModelProblem:
    def __init__(self, reference_file: str) -> None:
        settings_file = Path(reference_file).with_name(SETTINGS_FILE)
        self._settings = settings = msgspec.json.decode(settings_file.read_bytes(), type=Settings)
        self._dtype = DTYPES[settings.precision]
        self._tolerance = Tolerance(settings.tolerance, settings.tolerance, same_dtype=True)
        torch.backends.cuda.matmul.allow_tf32 = settings.tf32 == "on"
        torch.backends.cudnn.allow_tf32 = settings.tf32 != "off"
        self._module = importlib.import_module(PROBLEM_MODULE)
        self._seed, self._device = 0, "cpu"
        self._model: Model | None = None
        self._early_samples: dict[int, list[torch.Tensor]] = {}
        """Of the first two outputs of a run, by the seed of their inputs."""
        self._notes: set[str] = set()

    @property
    def names(self) -> dict[str, Any]:
        """KernelBench runs a solution in the problem's namespace, and many rely on that."""
        return {name: value for name, value in vars(self._module).items() if not name.startswith("__")}

    entry_point = "the class `ModelNew`"

    def kernel_in(self, module: object, seed: int, device: str) -> Model | None:
        model_class = getattr(module, "ModelNew", None)
        return self.build(model_class, seed, device) if callable(model_class) else None

    def inputs_without_memory(self) -> Inputs:
        return self.generate_input(scale=1, device="meta")

    def build(self, model_class: Callable[..., Any], seed: int, device: str) -> Model:
        """The seed alone makes two models' weights equal. They are drawn on the CPU, as KernelBench's are:
        on a GPU the same draws give other numbers once a solution splits them up differently.
        """
        with torch.no_grad(), torch.device(device) if device == "meta" else contextlib.nullcontext():
            set_seed(seed)
            arguments = self._placed(self._module.get_init_inputs(), device)
            set_seed(seed)
            model = model_class(*arguments).to(device=device, dtype=self._dtype)
        if self._settings.mode == "eval":
            model.eval()

        def call(data: Inputs) -> Any:
            with torch.no_grad():
                return model(*data)

        return call

    def begin_run(self, seed: int, device: str) -> None:
        if self._model is None or (seed, device) != (self._seed, self._device):
            self._seed, self._device, self._model = seed, device, None
            self._model = self.build(self._module.Model, seed, device)

    def end_run(self) -> list[str]:
        """Frees the weights, since a judge stays warm while other tasks use the card."""
        notes = sorted(self._notes)
        self._model, self._early_samples, self._notes = None, {}, set()
        return notes

    def generate_input(self, scale: float, device: str) -> Inputs:
        """The judge has seeded the global generators."""
        self._device = device
        with torch.device(device):
            drawn = self._module.get_inputs()
        if scale == 1:
            return self._placed(drawn, device)
        scaled = tree_map_only(torch.Tensor, lambda t: t * scale if t.is_floating_point() else t, drawn)
        return ScaledInputs(self._placed(scaled, device))

    def ref_kernel(self, data: Inputs) -> Any:
        self.begin_run(self._seed, self._device)
        assert self._model is not None
        model = self._model
        # A trial in fp64 would leave what the model keeps between calls in that dtype.
        if any(tensor.dtype is torch.float64 for tensor in _tensors(data)):
            self._model = None
        return model(data)

    def check_implementation(self, data: Inputs, output: object) -> Match:
        versions = [tensor._version for tensor in _tensors(data)]
        expected = self.ref_kernel(data)
        is_intact = versions == [tensor._version for tensor in _tensors(data)]
        if not isinstance(data, ScaledInputs):
            self._note_shortcuts(data if is_intact else (), expected)
        elif any(tensor.isnan().any() for tensor in _tensors(expected)):
            self._notes.add("The model gives NaN on some of the extra inputs, so those were not checked.")
            return Match(True)
        match = match_outputs(output, expected, self._tolerance)
        del expected
        if not match.passed and match.cause is Cause.WRONG_VALUES:
            self._require_one_answer(data, is_intact)
        return match

    def _placed(self, values: Any, device: str) -> Inputs:
        def place(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(device, self._dtype if tensor.is_floating_point() else tensor.dtype)

        return tuple(tree_map_only(torch.Tensor, place, list(values)))

    def _require_one_answer(self, data: Inputs, is_intact: bool) -> None:
        """Before an entry is called wrong, the model must agree with itself."""
        first, second = (
            _sample(self.ref_kernel(data if is_intact else tree_map_only(torch.Tensor, torch.clone, data)))
            for _ in range(2)
        )
        match = match_outputs(first, second, self._tolerance)
        if not match.passed or (match.accuracy.tolerance_used or 0.0) > MOST_OWN_NOISE:
            advice = " (`@mode=eval` turns dropout off)" if self._settings.mode == "train" else ""
            raise BrokenReference(
                "its model gives two answers for one input, so it draws random numbers or keeps state "
                f"between calls, and no entry can be held to it{advice}"
            )

    def _note_shortcuts(self, data: Inputs, expected: object) -> None:
        seed, earlier_samples = torch.initial_seed(), self._early_samples
        if seed in earlier_samples or len(earlier_samples) == 2 or not (sample := _sample(expected)):
            return
        shapes = [tensor.shape for tensor in _tensors(expected)]
        shortcuts = [
            ("zeros pass", [torch.zeros_like(part) for part in sample]),
            *(("one fixed answer passes for new inputs", earlier) for earlier in earlier_samples.values()),
            *(("an unchanged input passes", _sample(t)) for t in _tensors(data) if [t.shape] == shapes),
        ]
        earlier_samples[seed] = sample
        for shortcut, answer in shortcuts:
            if match_outputs(answer, sample, self._tolerance).passed:
                self._notes.add(f"The problem is degenerate: {shortcut}, so being accepted proves little.")
                break


def _tensors(value: object) -> list[torch.Tensor]:
    leaves = tree_leaves(list(value) if isinstance(value, tuple) else value)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def _sample(value: object) -> list[torch.Tensor]:
    """Copies of the same elements of any tensors that have the same shapes."""

    def take(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.numel() <= SAMPLED_ELEMENTS:
            return tensor.flatten().clone()
        generator = torch.Generator(tensor.device).manual_seed(0)
        return tensor.take(
            torch.randint(tensor.numel(), [SAMPLED_ELEMENTS], generator=generator, device=tensor.device)
        )

    return list(map(take, _tensors(value)))
