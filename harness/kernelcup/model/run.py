"""The one result type."""

from typing import TYPE_CHECKING, Any, Literal

from msgspec import Struct
from msgspec.structs import force_setattr, replace

from kernelcup.model.entry import Entry
from kernelcup.model.feedback import feedback_on
from kernelcup.model.profile import KernelUse, Profile
from kernelcup.model.python import StrEnum
from kernelcup.model.reward import reward_of
from kernelcup.model.submission import Submission
from kernelcup.model.task import Params

if TYPE_CHECKING:
    from kernelcup.report.scaling import Plot

RUN_FORMAT = 1
NO_DEVICE = "none"

# Only stored runs have "cupti" and "events", which were timers in the entry's own process.
TimingMethod = Literal["replay", "cupti", "events", "clock"]
Proof = Literal["replay", "clock"]
ProbeOutcome = Literal["passed", "failed", "skipped"]


class Mode(StrEnum):
    TEST = "test"
    QUICK = "quick"
    BENCHMARK = "benchmark"
    LEADERBOARD = "leaderboard"
    PROFILE = "profile"


class Verdict(StrEnum):
    ACCEPTED = "accepted"
    WRONG_ANSWER = "wrong_answer"
    COMPILE_ERROR = "compile_error"
    RUNTIME_ERROR = "runtime_error"
    TIMEOUT = "timeout"
    OUT_OF_MEMORY = "out_of_memory"
    VIOLATION = "violation"
    UNSUPPORTED = "unsupported"
    TASK_ERROR = "task_error"
    JUDGE_ERROR = "judge_error"

    @property
    def is_judgement(self) -> bool:
        """Is false where the verdict says nothing about the entry."""
        return self not in (Verdict.UNSUPPORTED, Verdict.TASK_ERROR, Verdict.JUDGE_ERROR)

    @property
    def exit_code(self) -> int:
        if self is Verdict.ACCEPTED:
            return 0
        return 1 if self.is_judgement else 3


class Accuracy(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The worst errors over a case's calls. A task's own checker reports none of these."""

    tolerance_used: float | None = None
    max_absolute_error: float | None = None
    max_relative_error: float | None = None
    share_outside: float | None = None
    """The share of the elements outside the tolerance, under a rule that allows some."""
    share_allowed_outside: float | None = None


class WrongElement(Struct, frozen=True):
    index: tuple[int, ...]
    got: float | str
    """A value is text where JSON has no such number: NaN, infinities and complex numbers."""
    expected: float | str
    tolerance_used: float | None


class IndexRange(Struct, frozen=True):
    """The wrong elements' indices on one axis: all lie from `first` to `last`, once taken modulo `period`."""

    axis: int
    first: int
    last: int
    period: int | None = None


class Pattern(Struct, frozen=True):
    description: str
    spans: tuple[IndexRange, ...]


class Mismatch(Struct, frozen=True, kw_only=True):
    output: str
    """The part of the output that is wrong."""
    elements: int
    mismatched: int
    not_finite: int
    worst: tuple[WrongElement, ...]
    pattern: Pattern | None = None
    """Where the wrong elements lie, if that is too orderly to be chance."""


class Location(Struct, frozen=True):
    file: str
    """One of the entry's files."""
    line: int


class CaseResult(Struct, frozen=True, kw_only=True):
    params: Params
    verdict: Verdict
    cause: str | None = None
    message: str = ""
    """These two are set in the check of a function, where many cases may fail."""
    accuracy: Accuracy = Accuracy()
    time_us: float | None = None
    backward_us: float | None = None
    """In a case with a backward pass, this is `time_us` less that of the forward pass alone."""
    interval_us: tuple[float, float] | None = None
    """This interval holds the true median with 95% confidence."""
    end_to_end_us: float | None = None
    peak_memory_bytes: int | None = None
    """The most that a call holds at once in torch's allocator, with its output and without its inputs."""
    proof: Proof | None = None
    """What vouches for `time_us`. A stored run whose timer was in the entry's own process has None."""
    not_replayed: str | None = None
    """Why the judge's clock timed this case on a GPU, and not a replay."""
    bounded: bool = False
    """Whether the judge's clock set `time_us` on a GPU."""
    timed_on: str | None = None
    """The probe whose inputs the timed calls got, where the usual ones hardly move the answer."""
    own_kernel_share: float | None = None
    stopped: Literal["precise", "budget"] | None = None
    samples_us: tuple[float, ...] = ()
    end_to_end_samples_us: tuple[float, ...] = ()
    baseline_us: float | None = None
    floor_us: float | None = None
    """The time at the card's speed of light."""
    traffic_floor_us: float | None = None
    """The time to read the inputs and write the output once, at the card's peak bandwidth."""
    kernels: tuple[KernelUse, ...] = ()
    """A case that was replayed lists the kernels that take longest."""


class Environment(Struct, frozen=True, kw_only=True):
    device: str
    timing_method: TimingMethod | None = None
    hand_over_us: float | None = None
    """The judge's clock around a call that does nothing, which end-to-end times leave out."""
    versions: dict[str, str] = {}
    sm_clock_mhz: int | None = None
    memory_clock_mhz: int | None = None
    throttling: tuple[str, ...] = ()
    other_processes: int | None = None
    missing_protections: tuple[str, ...] = ()


class Run(Struct, frozen=True, kw_only=True):
    format: int = RUN_FORMAT
    id: str
    created: str
    """When it was judged: ISO 8601, in UTC."""
    submission: str
    """The id that all runs of one submission share."""
    received: str
    task: str
    task_version: str
    name: str
    author: str
    mode: Mode
    verdict: Verdict
    cause: str | None = None
    """The word of a `Cause`. It is plain text, so that a run with a later release's cause still opens."""
    message: str
    headline: str | None = None
    """The line of the message that says most, such as the exception."""
    location: Location | None = None
    mismatch: Mismatch | None = None
    as_published: bool | None = None
    """Whether the format's own rule alone passes the entry. It is None if the entry was not judged by it."""
    probes: dict[str, ProbeOutcome] = {}
    """A probe is skipped if the reference has no finite answer to it."""
    score_us: float | None = None
    uncertainty_us: float | None = None
    speedup: float | None = None
    """The baseline's score over this one."""
    speedup_as_published: float | None = None
    """The speedup of an entry that the format's own rule passes, even if it is refused here."""
    speed_of_light: float | None = None
    """The score at the card's limits over this one."""
    own_kernel_share: float | None = None
    """The share of the kernels' time that is spent in the entry's own, and not in a library's."""
    ranked: bool = False
    altered: bool = False
    """The user chose the seed, a case, a parameter or a variable, so this is not the task as it was set."""
    seed: int
    overrides: Params = {}
    tests: tuple[CaseResult, ...] = ()
    benchmarks: tuple[CaseResult, ...] = ()
    profile: Profile | None = None
    notes: tuple[str, ...] = ()
    output: str = ""
    """The start and the end of what the entry printed."""
    launched: tuple[str, ...] = ()
    """The names of the kernels that the entry's own process saw it launch."""
    imported: tuple[str, ...] = ()
    """The paths of the modules that it loaded from outside itself and outside Python's own folders."""
    commit: str | None = None
    """The commit that `gate --all` judged. It ends in `-dirty` if code had been edited since."""
    duration_s: float = 0.0
    environment: Environment
    entry: Entry
    metadata: dict[str, Any] = {}
    retired: dict[str, Any] = {}
    """Readings that an earlier release stored, and this one no longer takes."""
    reward: float | None = None
    feedback: str = ""
    """This and the reward follow from the other fields, whatever is given for them."""

    def __post_init__(self) -> None:
        force_setattr(self, "reward", reward_of(self))
        force_setattr(self, "feedback", feedback_on(self))

    def raise_if_rejected(self) -> None:
        """Raises `AssertionError` with the whole table. A run that was not judged has not passed."""
        __tracebackhide__ = True
        if self.verdict is not Verdict.ACCEPTED:
            raise AssertionError(f"{self.verdict}: {self.headline}\n\n{self}")

    # Python and notebooks ask the object itself how it looks, so the model has to call upwards for that.
    def __str__(self) -> str:
        from kernelcup.report.checks import check_text

        return check_text(self)

    def _repr_mimebundle_(self, **wishes: object) -> dict[str, str]:
        from kernelcup.report.checks import check_html

        return {"text/plain": str(self), "text/html": check_html(self)}

    def plot(self, size: str | None = None) -> "Plot":
        """Time against that key of the cases, beside the reference's."""
        from kernelcup.report.scaling import plot

        return plot(self, size)

    def as_submission(self) -> Submission:
        entry = replace(self.entry, author=self.author)
        return Submission(entry=entry, id=self.submission, received=self.received, metadata=self.metadata)


class Withdrawal(Struct, frozen=True):
    reason: str
    created: str
