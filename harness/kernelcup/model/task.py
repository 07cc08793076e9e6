"""A problem, in whichever format it was written."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from kernelcup.model.entry import Entry, Files, digest_of
from kernelcup.model.errors import InputError

Params = dict[str, Any]
RankingBy = Literal["last", "mean", "geom"]

DEFAULT_TIMEOUT_S = 180.0
# Each case costs the judge some milliseconds, which a far longer list would take out of an entry's time.
MAX_CASES = 1000
UTILS_SHIM = "from kernelcup.formats.gpumode.utils import *\n"
# A task whose entries are no plain functions has a module of this name, which the worker loads them with.
ADAPTER_MODULE = "entry_adapter"
# Keys that the check of a function adds to its cases. As Python's keywords, they name no parameter.
# A trial is a test that nobody asked for, and that may be declined.
PASS, TRIAL = "pass", "try"


class Case(Struct, frozen=True):
    kind: Literal["test", "benchmark"]
    number: int
    params: Params

    def __str__(self) -> str:
        return f"{self.kind} {self.number}" + (f" ({describe_params(self.params)})" if self.params else "")


class Task(Struct, frozen=True, kw_only=True):
    name: str
    aliases: tuple[str, ...] = ()
    """Other names by which an entry may ask for it."""
    version: str
    """Changes with the task's meaning, and not with its comments or layout."""
    description: str = ""
    files: Files
    """`reference.py` and whatever it imports."""
    assets: dict[str, bytes] = {}
    """Further files, which only the judge gets."""
    tests: list[Params]
    benchmarks: list[Params]
    hints: dict[str, str] = {}
    """What to tell an entry that has failed, by the kind of trial or else by the cause."""
    judges_every_case: bool = False
    """A run goes on after a case has failed."""
    times_loops: bool = False
    """Whole calls are timed in loops. That is precise, but such calls are not checked."""
    cpu_tests: list[Params] | None = None
    cpu_benchmarks: list[Params] | None = None
    ranking_by: RankingBy = "last"
    probes: bool = False
    """Whether an entry must also be right on transformed inputs, which the generator would never draw."""
    timeouts_s: dict[str, float] = {}
    """An entry's deadline in each mode."""
    baseline: Entry | None = None
    warms_up_baseline: bool = False
    """Its adapter has `warm_up`, which calls the baseline within seconds and leaves it unchanged."""
    starter: Entry | None = None
    data_folders: tuple[str, ...] = ()
    """Where the judge finds inputs that are stored rather than drawn."""
    unsupported: str | None = None
    """Why no machine can judge this task."""
    notes: tuple[str, ...] = ()
    is_untrusted: bool = False
    """Its code came from a caller and not from the operator, so it is confined as an entry is."""

    @property
    def cache_scope(self) -> str:
        """What an untrusted task's code leaves in a cache is found again only by the very same task."""
        return digest_of(msgspec.to_builtins(self)) if self.is_untrusted else ""

    def __post_init__(self) -> None:
        lists = (self.tests, self.benchmarks, self.cpu_tests or [], self.cpu_benchmarks or [])
        if (count := max(map(len, lists))) > MAX_CASES:
            raise InputError(f"{self.name} has a list of {count:,} cases, and the limit is {MAX_CASES:,}.")

    def timeout_s(self, mode: str) -> float:
        return self.timeouts_s.get("benchmark" if mode == "quick" else mode, DEFAULT_TIMEOUT_S)

    def cases(self, on_gpu: bool) -> tuple[list[Params], list[Params]]:
        """The tests and the benchmarks that such a machine runs."""
        if on_gpu:
            return self.tests, self.benchmarks
        return (
            self.tests if self.cpu_tests is None else self.cpu_tests,
            self.benchmarks if self.cpu_benchmarks is None else self.cpu_benchmarks,
        )


def describe_params(params: Params) -> str:
    # A FlashInfer workload carries its id and its input specifications beside its axes.
    shown = {key: value for key, value in params.items() if key != "workload"}
    return " ".join(f"{key}={value}" for key, value in shown.items()) or "(no parameters)"
