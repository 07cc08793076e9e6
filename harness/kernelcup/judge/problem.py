"""A task's own code, with its faults told apart from an entry's."""

import importlib
import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from kernelcup.correctness.exact import exact_answer
from kernelcup.correctness.match import BrokenReference, Match
from kernelcup.correctness.mutants import zeros
from kernelcup.diagnosis.exceptions import explain_task_error
from kernelcup.diagnosis.tracebacks import is_out_of_memory
from kernelcup.model.entry import lay_out
from kernelcup.model.failure import Cause, Rejection
from kernelcup.model.task import Params, Task, describe_params
from kernelcup.tensors.inputs import flatten_inputs, set_seed
from kernelcup.tensors.poison import poison, watching_allocations

SEED_BITS = 31
SMALL_SEED_BITS = 14
# In tolerances. No rounding explains a larger miss.
NEAR_MISS = 1000


class JudgeOutOfMemory(Exception):
    pass


class Problem:
    def __init__(self, task: Task, device: torch.device) -> None:
        self.task, self.device = task, device
        self._folder = Path.cwd()
        self._seed_bits: int | None = None
        self._zeros_pass: dict[str, bool] = {}
        self._exact_fails: dict[str, bool] = {}
        self._notes: list[str] = []
        lay_out(task.files, self._folder)
        sys.path.insert(0, str(self._folder))
        torch.set_float32_matmul_precision("highest")
        with self._task_code("Importing reference.py"):
            self._module = importlib.import_module("reference")
        for name in ("generate_input", "check_implementation"):
            if not callable(getattr(self._module, name, None)):
                raise Rejection(Cause.TASK_FAILED, f"The task's reference.py does not define `{name}`.")
        self._accepted = inspect.signature(self._module.generate_input).parameters

    @property
    def has_reference(self) -> bool:
        return hasattr(self._module, "ref_kernel")

    @property
    def _watches_its_checks(self) -> bool:
        """Such a task makes its own notes, and would take a made-up answer's check for a call."""
        return hasattr(self._module, "end_run")

    def begin_run(self, model_seed: int) -> None:
        if hasattr(self._module, "begin_run"):
            with self._task_code("begin_run"):
                self._module.begin_run(model_seed, str(self.device))

    def end_run(self) -> list[str]:
        """What there is to say of the task, after a run."""
        notes, self._notes = self._notes, []
        with self._task_code("end_run"):
            return [*notes, *map(str, getattr(self._module, "end_run", list)())]

    def generate(self, params: Params, seed: int, poisoned: bool = False) -> Any:
        """`poisoned` fills the buffers that the generator leaves empty."""
        extras: Params = {"device": str(self.device)} if "device" in self._accepted else {}
        if "seed" in self._accepted or any(p.kind is p.VAR_KEYWORD for p in self._accepted.values()):
            extras["seed"] = seed
        # Some generators draw from the global streams.
        set_seed(seed)
        filling = watching_allocations(self.device, poison) if poisoned else nullcontext()
        with self._task_code("generate_input"), filling:
            data = self._module.generate_input(**(params | extras))
        with self._task_code("Pickling the inputs, which is how they reach the entry,"):
            flatten_inputs(data)
        return data

    def seed_bits(self, params: Params) -> int:
        """Seeds are too many to try, unless the generator adds its seed to the values, as GPU MODE's sort
        does. Large values would then widen a relative tolerance until it passed anything.
        """
        if self._seed_bits is None:
            large = 1 << (SEED_BITS - 1)
            tensors = flatten_inputs(self.generate(params, large))[1]
            firsts = [
                t[(0,) * t.dim()].item()
                for t in tensors
                if t.numel() and t.dtype in (torch.float32, torch.float64)
            ]
            is_added = any(abs(first - large) < large / 1000 for first in firsts)
            self._seed_bits = SMALL_SEED_BITS if is_added else SEED_BITS
        return self._seed_bits

    def reference(self, data: Any) -> Any:
        with self._task_code("ref_kernel"):
            return self._module.ref_kernel(data)

    def exact_answer(self, data: Any, expected: Any) -> Any:
        """The reference's answer without its rounding errors, or None if it cannot run in fp64."""
        try:
            return exact_answer(self._module.ref_kernel, data, expected)
        except Exception:
            return None

    def work(self, params: Params) -> tuple[float, float] | None:
        """The operations and bytes that the task declares for a case."""
        if not hasattr(self._module, "work"):
            return None
        with self._task_code("work"):
            flops, nbytes = self._module.work(**params)
            return float(flops), float(nbytes)

    def check(self, data: Any, output: object) -> Match:
        with self._task_code("check_implementation"):
            result = self._module.check_implementation(data, output)
            if isinstance(result, Match):
                return result
            if isinstance(result, str):
                return Match(not result, result)
            passed, message = result
            return Match(bool(passed), str(message))

    def accepts(self, data: Any, answer: object) -> bool:
        """For an answer that is made up, on which a checker may well raise."""
        try:
            return self.check(data, answer).passed
        except Rejection:
            return False

    def judge_output(self, params: Params, seed: int, data: Any, output: object) -> Match:
        """Like `check`, but a hand-written checker's refusal stands only if the reference gets past it."""
        try:
            match = self.check(data, output)
            if match.passed:
                self._try_zeros(params, seed, output)
                return match
            if match.accuracy.tolerance_used is not None:
                return self._minding_own_error(params, seed, match)
        except Rejection as fault:
            if fault.failure.cause is not Cause.TASK_FAILED or not self.has_reference:
                raise
            message = f"The task's checker could not read the output. {fault.failure.message}"
            match = Match(False, message, cause=Cause.WRONG_STRUCTURE)
        if self.has_reference:
            expected = self.reference(self.generate(params, seed))
            passed, message = self.check(self.generate(params, seed), expected)
            if not passed:
                raise Rejection(
                    Cause.BROKEN_REFERENCE, f"The task's reference fails its own check: {message}"
                )
        return match

    def _try_zeros(self, params: Params, seed: int, output: object) -> None:
        """Once for a case, and only where zeros stand a chance: it takes another run of the reference."""
        if self._watches_its_checks:
            return
        if (key := repr(params)) not in self._zeros_pass:
            is_worth_trying = not self._zeros_pass or _is_faint(output)
            self._zeros_pass[key] = is_worth_trying and self.accepts(
                self.generate(params, seed), zeros(output)
            )
        if self._zeros_pass[key] and not self._notes:
            self._notes.append(
                f"Zeros pass this task with {describe_params(params)}: the tolerance is too loose for being "
                "accepted to prove anything there. See `check-task`."
            )

    def _minding_own_error(self, params: Params, seed: int, match: Match) -> Match:
        """An entry may miss the reference by being the more exact of the two."""
        if self._watches_its_checks or not self.has_reference:
            return match
        mismatch, used = match.mismatch, match.accuracy.tolerance_used or 0.0
        if not mismatch or mismatch.not_finite or used > NEAR_MISS:
            return match
        if (key := repr(params)) not in self._exact_fails:
            expected = self.reference(self.generate(params, seed))
            exact = self.exact_answer(self.generate(params, seed), expected)
            self._exact_fails[key] = exact is not None and not self.accepts(
                self.generate(params, seed), exact
            )
        if not self._exact_fails[key]:
            return match
        remark = "The reference's own error exceeds the tolerance: its answer in fp64 fails too."
        return Match(False, f"{match.message}\n{remark}", match.accuracy, match.cause, mismatch)

    @contextmanager
    def _task_code(self, doing: str) -> Iterator[None]:
        try:
            yield
        except BrokenReference as error:
            raise Rejection(Cause.BROKEN_REFERENCE, f"The task is at fault: {error}.") from None
        except (Exception, SystemExit) as error:
            if is_out_of_memory(error):
                raise JudgeOutOfMemory from None
            raise explain_task_error(error, doing, self._folder, self.device.type == "cuda") from None


def _is_faint(output: object) -> bool:
    """Whether no value reaches 1, which is beyond any usual `atol`."""
    parts = (part for part in tree_leaves(output) if isinstance(part, torch.Tensor) and part.numel())
    floats = (part for part in parts if part.is_floating_point() and part.itemsize > 1)
    return all(part.amax() < 1 and part.amin() > -1 for part in floats)
