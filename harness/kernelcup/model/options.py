"""What the user may choose about a run."""

import msgspec
from msgspec import Struct
from msgspec.structs import force_setattr

from kernelcup.model.errors import InputError, suggestion
from kernelcup.model.run import Mode
from kernelcup.model.task import Params


class Options(Struct, frozen=True, kw_only=True):
    mode: Mode = Mode.LEADERBOARD
    author: str | None = None
    """By default the one that the entry names, else git's user."""
    seed: int | None = None
    overrides: Params = {}
    case: int | None = None
    """Times only this benchmark, counted from 1."""
    timeout_s: float | None = None
    build_timeout_s: float = 600.0
    memory_limit_gb: float | None = None
    """Of the host's memory, for the entry and all that it starts. Half of the machine's by default."""
    variables: dict[str, str] = {}
    """Added to the entry's environment."""
    require_sandbox: bool = False
    command: str | None = None
    """What started this run, for a wrong answer to say how it is replayed."""

    def __post_init__(self) -> None:
        """A script may pass the mode as text. What could not be sent to the judge is refused here."""
        try:
            force_setattr(self, "mode", Mode(self.mode))
            msgspec.convert(self.variables, dict[str, str])
            msgspec.msgpack.encode([self.seed, self.overrides])
        except (ValueError, TypeError, OverflowError, msgspec.ValidationError) as error:
            raise InputError(f"The options cannot be used: {error}.") from None

    @property
    def is_altered(self) -> bool:
        return self.seed is not None or self.case is not None or bool(self.overrides or self.variables)

    def select(self, tests: list[Params], benchmarks: list[Params]) -> tuple[list[Params], list[Params]]:
        """The cases that this run takes, of those that the task offers."""
        if not tests and not benchmarks:
            raise InputError("The task has no cases for this device.")
        keys = {key for params in tests + benchmarks for key in params}
        for key in self.overrides.keys() - keys:
            raise InputError(f"The task's cases have no parameter '{key}'.{suggestion(key, keys)}")
        case = 1 if self.case is None and self.mode is Mode.PROFILE else self.case
        if case is not None:
            if not 1 <= case <= len(benchmarks):
                raise InputError(f"There is no benchmark {case}: the task has {len(benchmarks)} here.")
            tests, benchmarks = [], [benchmarks[case - 1]]
        if self.mode is Mode.TEST:
            tests, benchmarks = tests or benchmarks, []
        return [params | self.overrides for params in tests], [
            params | self.overrides for params in benchmarks
        ]
