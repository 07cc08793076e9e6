"""What a server and its clients say to each other. None of these has room for a secret."""

from typing import Any, Literal

from msgspec import Struct

from kernelcup.contest.rules import Phase, Quotas, Schedule
from kernelcup.model.entry import Entry
from kernelcup.model.options import Choices
from kernelcup.model.run import Run, Verdict, Withdrawal
from kernelcup.protocol.jobs import Progress
from kernelcup.results.ranking import Board


class Overview(Struct, frozen=True, kw_only=True):
    name: str
    phase: Phase
    schedule: Schedule
    limits: Quotas
    devices: list[str]


class Upload(Struct, frozen=True, kw_only=True):
    entry: Entry
    task: str | None = None
    """By default it is the task that the entry names."""
    choices: Choices = Choices()


class Status(Struct, frozen=True, kw_only=True):
    number: int
    submission: str
    received: str
    team: str
    member: str
    task: str
    name: str
    mode: str
    state: Literal["queued", "judging", "done"]
    withdrawn: bool
    place: int | None = None
    """Its place in the queue, counted from 1."""
    progress: Progress | None = None
    run: str | None = None
    verdict: Verdict | None = None
    score_us: float | None = None
    device: str | None = None


class StoredRun(Struct, frozen=True):
    run: Run
    withdrawn: Withdrawal | None


class History(Struct, frozen=True):
    runs: list[dict[str, Any]]
    """The runs are as `history --json` gives them."""


class Boards(Struct, frozen=True):
    boards: list[Board]
    phase: Phase


class WithdrawalReason(Struct, frozen=True):
    reason: str = ""
