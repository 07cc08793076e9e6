"""The settings of a run: what an entrant may choose, and what an operator allows."""

from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import force_setattr

from kernelcup.model.errors import InputError, suggestion
from kernelcup.model.run import Mode
from kernelcup.model.submission import Submission
from kernelcup.model.task import Case, Params, Task

BUILD_TIMEOUT_S = 600.0


class Choices(Struct, frozen=True, kw_only=True):
    """What an entrant may choose. Any choice but the mode takes the run off the boards."""

    mode: Mode = Mode.LEADERBOARD
    seed: int | None = None
    overrides: Params = {}
    test: int | None = None
    """Runs only this test, counted from 1."""
    case: int | None = None
    """Times only this benchmark, counted from 1."""
    variables: dict[str, str] = {}
    """Added to the entry's environment."""
    command: str | None = None
    """What started this run, for a wrong answer to say how it is repeated."""

    @property
    def is_altered(self) -> bool:
        return (self.seed, self.test, self.case) != (None, None, None) or bool(
            self.overrides or self.variables
        )

    def cases(self, task: Task, on_gpu: bool) -> list[Case]:
        """The cases that this run takes, of all that the task offers."""
        tests, benchmarks = task.cases(on_gpu)
        if not tests and not benchmarks:
            raise InputError("The task has no cases for this device.")
        keys = {key for params in tests + benchmarks for key in params}
        for key in self.overrides.keys() - keys:
            raise InputError(f"The task's cases have no parameter '{key}'.{suggestion(key, keys)}")
        for key, value in self.overrides.items():
            usual = {type(params[key]) for params in tests + benchmarks if key in params}
            if isinstance(value, str) and usual <= {int, float}:
                raise InputError(f"'{key}' is a number in every case, and '{value}' is not a plain number.")
        case = 1 if self.case is None and self.mode is Mode.PROFILE else self.case
        # A chosen case keeps its number, and so with the same seed its inputs.
        tested, timed = dict(enumerate(tests, 1)), dict(enumerate(benchmarks, 1))
        if (self.test, case) != (None, None):
            tested, timed = _only(tested, self.test, "test"), _only(timed, case, "benchmark")
        if self.mode is Mode.TEST:
            tested, timed = tested or timed, {}
        return [
            *(Case("test", n, params | self.overrides) for n, params in tested.items()),
            *(Case("benchmark", n, params | self.overrides) for n, params in timed.items()),
        ]


def _only(cases: dict[int, Params], number: int | None, kind: str) -> dict[int, Params]:
    if number is not None and number not in cases:
        raise InputError(f"There is no {kind} {number}: the task has {len(cases)} here.")
    return {} if number is None else {number: cases[number]}


class Limits(Struct, frozen=True, kw_only=True):
    """What an operator allows a run."""

    timeout_s: float | None = None
    build_timeout_s: float = BUILD_TIMEOUT_S
    memory_limit_gb: float | None = None
    require_sandbox: bool = False
    build_scope: str = ""
    dump_folder: str | None = None


class Options(Choices, frozen=True, kw_only=True):
    """Both kinds together, as a caller gives them. It repeats the limits, since a struct has one base."""

    author: str | None = None
    """By default it is the author that the entry names, or else git's user."""
    timeout_s: float | None = None
    build_timeout_s: float = BUILD_TIMEOUT_S
    memory_limit_gb: float | None = None
    """The host's memory for the entry and all that it starts. By default it is half of the machine's."""
    require_sandbox: bool = False
    build_scope: str = ""
    """What an entry leaves in its build folder is found again only by runs of the same scope."""
    dump_folder: str | None = None
    """An existing folder on the judge's machine, for the tensors of a call that fails."""

    def __post_init__(self) -> None:
        """A script may pass the mode as text. What could not be sent to the judge is refused here."""
        try:
            force_setattr(self, "mode", Mode(self.mode))
            msgspec.convert(self.variables, dict[str, str])
            msgspec.msgpack.encode([self.seed, self.overrides])
        except (ValueError, TypeError, OverflowError, msgspec.ValidationError) as error:
            raise InputError(f"The options cannot be used: {error}.") from None

    @property
    def choices(self) -> Choices:
        return Choices(**{name: getattr(self, name) for name in Choices.__struct_fields__})

    @property
    def limits(self) -> Limits:
        return Limits(**{name: getattr(self, name) for name in Limits.__struct_fields__})


class Request(NamedTuple):
    """All that a device needs in order to judge one entry."""

    task: Task
    submission: Submission
    choices: Choices
    limits: Limits
