"""What a server and its clients say to each other. None of these has room for a secret."""

from typing import Any, Literal

from msgspec import Struct

from kernelcup.contest.rules import Quotas
from kernelcup.model.entry import Entry
from kernelcup.model.options import Choices
from kernelcup.model.run import Verdict
from kernelcup.protocol.jobs import Progress
from kernelcup.results.contests import Phase, Schedule
from kernelcup.results.counting import Exclusion
from kernelcup.results.ranking import Board


class Overview(Struct, frozen=True, kw_only=True):
    name: str
    phase: Phase
    schedule: Schedule
    limits: Quotas
    devices: list[str]


class Upload(Struct, frozen=True, kw_only=True):
    entry: Entry
    """`name` and `files` are enough. Without `main`, the files are read as a folder would be."""
    task: str | None = None
    """By default it is the task that the entry names, or the contest's only one."""
    choices: Choices = Choices()
    metadata: dict[str, Any] = {}
    """The sender's own keys, which come back with the run."""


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
    withdrawn: bool = False
    place: int | None = None
    """Its place in the queue, counted from 1."""
    progress: Progress | None = None
    run: str | None = None
    """The run that holds its latest judgement."""
    verdict: Verdict | None = None
    score_us: float | None = None
    device: str | None = None
    excluded: Exclusion | None = None
    """Why that run does not count."""
    chosen: bool = False
    for_final: bool = False
    """Whether it would go to the final now, as its team's choice or else as its best."""


class History(Struct, frozen=True):
    runs: list[dict[str, Any]]
    """The runs are as `history --json` gives them."""


class Boards(Struct, frozen=True):
    boards: list[Board]
    phase: Phase
    notices: list[str] = []
    next: list[str] = []
    """A value of `after` for each board that has more rows."""


class WithdrawalReason(Struct, frozen=True):
    reason: str = ""
