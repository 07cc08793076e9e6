"""Between the runner and the judge."""

from typing import Literal

from msgspec import Struct

from kernelcup.model.entry import Entry
from kernelcup.model.profile import Activity
from kernelcup.model.run import CaseResult, TimingMethod, Verdict
from kernelcup.model.task import Params, Task, describe_params
from kernelcup.protocol.calls import Message, Parcel

Purpose = Literal["score", "replay", "baseline", "compare", "profile"]
Stage = Literal["waiting", "loading", "building", "testing", "timing", "baseline"]


class Open(Message, frozen=True):
    task: Task
    on_gpu: bool


class Job(Message, frozen=True, kw_only=True):
    """Comes with one worker's socket for each entry. Several entries take turns, call by call."""

    entries: list[Entry]
    tests: list[Params]
    benchmarks: list[Params]
    purpose: Purpose
    seed: int
    timeout_s: float
    build_timeout_s: float


class Audit(Message, frozen=True):
    """Asks whether the task itself is sound on these cases."""

    cases: list[Params]
    seed: int


class Outline(Message, frozen=True):
    """Asks for the shape of these cases' inputs, for a rehearsal."""

    cases: list[Params]


class Opened(Message, frozen=True):
    pass


class Progress(Message, frozen=True):
    """Also the judge's sign of life."""

    stage: Stage
    done: int = 0
    total: int = 0
    detail: str = ""


class Outcome(Struct, kw_only=True):
    """What the judge found out about one entry."""

    tests: list[CaseResult] = []
    benchmarks: list[CaseResult] = []
    profile: list[Activity] = []
    stand_in: str | None = None


class Finished(Struct, frozen=True, tag=True, kw_only=True):
    verdict: Verdict
    message: str = ""
    culprit: int | None = None
    """The entry that the verdict is about, if it is about only one."""
    worker_lost: bool = False
    """The worker went away without a word. The runner knows how it ended."""
    outcomes: list[Outcome] = []
    method: TimingMethod | None = None
    allowance_us: float | None = None
    hand_over_us: float | None = None


class Finding(Struct, frozen=True):
    params: Params
    check: str
    passed: bool
    detail: str = ""

    def __str__(self) -> str:
        detail = f": {self.detail}" if self.detail else ""
        return (
            f"With {describe_params(self.params)}, it is {str(self.passed).lower()} that {self.check}{detail}"
        )


class Audited(Message, frozen=True):
    findings: list[Finding]


class Outlined(Message, frozen=True):
    parcels: list[Parcel]


Order = Open | Job | Audit | Outline
Answer = Opened | Progress | Finished | Audited | Outlined
