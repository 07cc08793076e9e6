"""Between the runner and the judge."""

from typing import Literal

from msgspec import Struct

from kernelcup.model.entry import Entry
from kernelcup.model.failure import Cause, Failure
from kernelcup.model.profile import Activity
from kernelcup.model.run import CaseResult, ProbeOutcome, TimingMethod
from kernelcup.model.task import TRIAL, Case, Params, Task, describe_params
from kernelcup.protocol.calls import Arguments, Message

Purpose = Literal["score", "quick score", "repeat", "baseline", "compare", "profile", "one call"]
Stage = Literal["waiting", "loading", "building", "testing", "timing", "baseline"]
DUMP_PARTS = ("inputs", "output", "expected")


class Start(Message, frozen=True):
    """Asks for a CUDA context. No code of a task runs until `Open`."""

    on_gpu: bool


class Open(Message, frozen=True):
    task: Task


class Overhead(Struct, frozen=True):
    """What a call costs on the judge's clock when the entry does nothing."""

    usual_ns: float
    ns_per_input_byte: float
    ns_per_output_byte: float


class Job(Message, frozen=True, kw_only=True):
    """Comes with a started worker's socket for each entry, then a started replayer's for each if it is timed
    by replay, and then a file for each of `DUMP_PARTS` if it dumps.

    Several entries take turns, call by call.
    """

    entries: list[Entry]
    cases: list[Case]
    purpose: Purpose
    method: TimingMethod | None = None
    """This is None if nothing is timed."""
    cannot_replay: str | None = None
    """Why this machine's GPU is timed by the clock."""
    seed: int
    timeout_s: float
    build_timeout_s: float
    overhead: Overhead | None = None
    """It was measured on this device a short while ago. Without it, the judge measures it."""
    dumps: bool = False
    precedes_baseline: bool = False
    """If its entry passes, the baseline's job will follow, with the same seed."""
    unfit_probes: frozenset[str] = frozenset()
    """The task's reference is known to fail on these probes and trials."""

    @property
    def is_scored(self) -> bool:
        """Whether it is one entry's own run, from which a score and a speedup follow."""
        return self.purpose in ("score", "quick score", "repeat")


class Audit(Message, frozen=True):
    """Asks whether the task itself is sound on these cases."""

    cases: list[Params]
    seed: int


class Outline(Message, frozen=True):
    """Asks for the shape of these cases' inputs, for a prebuild."""

    cases: list[Params]


class Quiet(Message, frozen=True):
    """Answers `EndLull`, once no other process uses the card."""


class Done(Message, frozen=True):
    """Answers `Start` and `Open`."""


class BeginLull(Message, frozen=True):
    """Nothing is timed from now until `EndLull`, so the runner may use the card to start other processes."""


class EndLull(Message, frozen=True):
    pass


class Progress(Message, frozen=True):
    """This is also the judge's sign of life."""

    stage: Stage
    done: int = 0
    total: int = 0
    detail: str = ""


class EntryResult(Struct, kw_only=True):
    """What the judge found out about one entry."""

    tests: list[CaseResult] = []
    benchmarks: list[CaseResult] = []
    failures: list[Failure] = []
    """The job went on after these failures."""
    profile: list[Activity] = []
    stand_in: str | None = None
    skipped_tuning: bool = False
    used: dict[str, set[str]] = {}
    """The names of the kernels and of the outside modules that the worker saw, by their kind."""
    as_published: bool = True
    probes: dict[str, ProbeOutcome] = {}
    own_kernel_share: float | None = None
    """Without a GPU this is 0 if no kernel of the entry's own had a part in its answer, and else unknown."""
    notes: list[str] = []

    def settles(self, case: Case) -> bool:
        """Whether a failure makes a case needless. An entry that fails a given case would fail trials too."""
        failed = [f.case.params for f in self.failures if f.case and TRIAL not in f.case.params]
        return bool(failed) if TRIAL in case.params else case.params in failed


class Finished(Struct, frozen=True, tag=True, kw_only=True):
    failure: Failure | None = None
    culprit: int | None = None
    """The entry whose turn it was when the job failed."""
    results: list[EntryResult] = []
    """There is one for each entry, unless the job never began."""
    overhead: Overhead | None = None
    dump_error: str | None = None
    benchmarks_as_published: list[CaseResult] = []
    """The times of an entry that was refused, and that the format's own rule then passed to the end."""
    unfit_probe: str | None = None
    """The reference failed on this probe, and the job must be done again without it."""


class Stopped(Message, frozen=True):
    """The judge's last words, in answer to any order."""

    cause: Cause
    message: str


class Finding(Struct, frozen=True):
    params: Params
    check: str
    passed: bool
    detail: str = ""
    tolerance_used: float | None = None

    def __str__(self) -> str:
        detail = f": {self.detail}" if self.detail else ""
        return (
            f"With {describe_params(self.params)}, it is {str(self.passed).lower()} that {self.check}{detail}"
        )


class Audited(Message, frozen=True):
    findings: list[Finding]
    notes: list[str]


class Outlined(Message, frozen=True):
    arguments: list[Arguments]


Request = Start | Open | Job | Audit | Outline | Quiet
Interim = Progress | BeginLull | EndLull
Answer = Interim | Done | Finished | Stopped | Audited | Outlined
