"""A task's own code, with its faults told apart from an entry's."""

import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch

from kernelcup.correctness import rules
from kernelcup.correctness.answers import copied
from kernelcup.correctness.exact import Draw, Question
from kernelcup.correctness.match import BrokenReference, Match, Reference, ToleranceCheck
from kernelcup.correctness.probes import PROBES, UnfitProbe, apply_probe
from kernelcup.correctness.survey import Survey, survey_case
from kernelcup.diagnosis.exceptions import explain_task_error
from kernelcup.diagnosis.tracebacks import is_out_of_memory
from kernelcup.model.entry import lay_out
from kernelcup.model.failure import Cause, Rejection
from kernelcup.model.task import TRIAL, Params, Task
from kernelcup.tensors.inputs import flatten_inputs
from kernelcup.tensors.poison import poison, watching_allocations
from kernelcup.tensors.randomness import set_seed

SEED_BITS = 31
SMALL_SEED_BITS = 14


class JudgeOutOfMemory(MemoryError):
    pass


class Problem:
    def __init__(self, task: Task, device: torch.device) -> None:
        self.task, self.device = task, device
        self._folder = Path.cwd()
        self._seed_bits: int | None = None
        self._model_seed: int | None = None
        self._surveys: dict[str, Survey] = {}
        self.reuses_memory = False
        self.steady_on: set[str | None] = set()
        self.unfit_probes: frozenset[str] = frozenset()
        self._input_dtypes: dict[str, set[torch.dtype]] = {}
        lay_out({**task.files, **task.assets}, self._folder)
        sys.path.insert(0, str(self._folder))
        torch.set_float32_matmul_precision("highest")
        with self._task_code("Importing reference.py"):
            _adopt_own_utils()
            self._module = importlib.import_module("reference")
        for name in ("generate_input", "check_implementation"):
            if not callable(getattr(self._module, name, None)):
                raise Rejection(Cause.TASK_FAILED, f"The task's reference.py does not define `{name}`.")
        self._accepted = inspect.signature(self._module.generate_input).parameters
        checker = self._module.check_implementation
        self.tolerance = checker if isinstance(checker, ToleranceCheck) else None

    @property
    def has_reference(self) -> bool:
        return hasattr(self._module, "ref_kernel") or self.tolerance is not None

    def begin_run(self, model_seed: int) -> None:
        if hasattr(self._module, "begin_run"):
            # The task's answers depend on this run's weights, which its baseline shares.
            if model_seed != self._model_seed:
                self._surveys.clear()
            self._model_seed = model_seed
            self.steady_on.clear()
            with self._task_code("begin_run"):
                self._module.begin_run(model_seed, str(self.device))

    def end_run(self) -> None:
        with self._task_code("end_run"):
            getattr(self._module, "end_run", lambda: None)()

    def generate(self, draw: Draw) -> Any:
        params, seed, poisoned, probe = draw
        extras: Params = {"device": str(self.device)} if "device" in self._accepted else {}
        if "seed" in self._accepted or any(p.kind is p.VAR_KEYWORD for p in self._accepted.values()):
            extras["seed"] = seed
        # Some generators draw from the global streams.
        set_seed(seed)
        filling = watching_allocations(self.device, poison) if poisoned else nullcontext()
        with self._task_code("generate_input"), filling:
            data = self._module.generate_input(**(params | extras))
        if (key := repr(params)) not in self._input_dtypes:
            with self._task_code("Pickling the inputs, which is how they reach the entry,"):
                self._input_dtypes[key] = {tensor.dtype for tensor in flatten_inputs(data)[1]}
        if probe:
            apply_probe(probe, data, seed)
        return data

    def input_dtypes(self, params: Params) -> set[torch.dtype]:
        """The case's inputs must have been generated."""
        return self._input_dtypes[repr(params)]

    def seed_bits(self, params: Params) -> int:
        """Seeds are too many to try, unless the generator adds its seed to the values, as GPU MODE's sort
        does. Large values would then widen a relative tolerance until it passed anything.
        """
        if self._seed_bits is None:
            large = 1 << (SEED_BITS - 1)
            tensors = flatten_inputs(self.generate(Draw(params, large)))[1]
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
            return copied(self.spare_reference()(data))

    def spare_reference(self) -> Reference:
        if self.tolerance is None:
            return self._module.ref_kernel  # type: ignore[no-any-return]
        return (
            self.tolerance.spare_reference() if self.tolerance.spare_reference else self.tolerance.reference
        )

    def work(self, params: Params) -> tuple[float, float] | None:
        """The operations and bytes that the task declares for a case."""
        if not hasattr(self._module, "work"):
            return None
        with self._task_code("work"):
            flops, nbytes = self._module.work(**params)
            return float(flops), float(nbytes)

    def explain_weights(self, ask_entry: Callable[[], list[tuple[int, float]]]) -> str:
        if not hasattr(self._module, "explain_weights"):
            return ""
        entry_sums = ask_entry()
        with self._task_code("explain_weights"):
            return str(self._module.explain_weights(entry_sums))

    def check(self, data: Any, output: object) -> Match:
        """Applies the task's own checker alone."""
        with self._task_code("check_implementation"):
            return _as_match(self._module.check_implementation(data, output))

    def check_inputs(self, before: Any, after: Callable[[], Any]) -> Match:
        """Most tasks let an entry do as it likes with its inputs."""
        if not hasattr(self._module, "check_inputs"):
            return Match(True)
        with self._task_code("check_inputs"):
            return _as_match(self._module.check_inputs(before, after()))

    def survey(self, params: Params) -> Survey:
        if (key := repr(params)) not in self._surveys:
            is_probed = self.task.probes and TRIAL not in params
            probes = [probe for probe in PROBES if is_probed and probe not in self.unfit_probes]
            with self._task_code("ref_kernel"):
                self._surveys[key] = survey_case(self, params, probes) if self.has_reference else Survey()
        return self._surveys[key]

    def ranks_nobody(self, params: Params) -> bool:
        """One case may well have a constant answer, as an empty batch does. All of them may not."""
        tests, benchmarks = self.task.cases(self.device.type == "cuda")
        return all(
            self.survey(case).is_constant for case in [params, *tests, *benchmarks] if TRIAL not in case
        )

    def judge(self, question: Question, output: object, as_published: bool = False) -> Match:
        """A hand-written checker's refusal stands only if the reference gets past it."""
        survey = Survey() if as_published else self.survey(question.draw.params)
        try:
            with self._task_code("check_implementation"):
                if as_published:
                    match = rules.judge_as_published(question, output)
                else:
                    match = rules.judge_output(question, survey, output)
            if match.passed or match.as_published or self.tolerance:
                return match
        except Rejection as fault:
            if fault.failure.cause is not Cause.TASK_FAILED or not self.has_reference:
                raise
            message = f"The task's checker could not read the output. {fault.failure.message}"
            match = Match(False, message, cause=Cause.WRONG_STRUCTURE)
        if self.has_reference:
            passed, message = self.check(
                self.generate(question.draw), self.reference(self.generate(question.draw))
            )
            if not passed:
                raise Rejection(
                    Cause.BROKEN_REFERENCE, f"The task's reference fails its own check: {message}"
                )
        return match

    def accepts(self, question: Question, answer: object) -> bool:
        """Judges an answer that is made up. A checker may well raise on it, and that blames nobody."""
        with suppress(Rejection), self._task_code("check_implementation"):
            return rules.accepts(question, self.survey(question.draw.params), answer)
        return False

    @contextmanager
    def _task_code(self, doing: str) -> Iterator[None]:
        try:
            yield
        except (Rejection, UnfitProbe):
            raise
        except BrokenReference as error:
            raise Rejection(Cause.BROKEN_REFERENCE, f"The task is at fault: {error}.") from None
        except (Exception, SystemExit) as error:
            if is_out_of_memory(error):
                raise JudgeOutOfMemory from None
            raise explain_task_error(error, doing, self._folder, self.device.type == "cuda") from None


def _as_match(result: Any) -> Match:
    if isinstance(result, Match):
        return result
    if isinstance(result, str):
        return Match(not result, result)
    passed, message = result
    return Match(bool(passed), str(message))


def _adopt_own_utils() -> None:
    """A task may bring its own `make_match_reference`, as GPU MODE's do. That is a tolerance all the same."""
    if not Path("utils.py").is_file() or "def make_match_reference" not in Path("utils.py").read_text():
        return
    utils: Any = importlib.import_module("utils")
    make_theirs: Callable[..., Callable[[Any, Any], Any]] = utils.make_match_reference

    def make_ours(reference: Reference, *settings: Any, **named: Any) -> ToleranceCheck:
        def compare(data: Any, got: Any, expected: Any) -> Match:
            return _as_match(make_theirs(lambda _: expected, *settings, **named)(data, got))

        return ToleranceCheck(reference, compare)

    utils.make_match_reference = make_ours
