"""What the user may choose about a run."""

from msgspec import Struct

from kernelcup.model.run import Mode
from kernelcup.model.task import Params


class Options(Struct, frozen=True, kw_only=True):
    mode: Mode = Mode.LEADERBOARD
    author: str = "anonymous"
    seed: int | None = None
    overrides: Params = {}
    case: int | None = None
    """Times only this benchmark, counted from 1."""
    timeout_s: float | None = None
    build_timeout_s: float = 600.0
    variables: dict[str, str] = {}
    """Added to the entry's environment."""
    require_sandbox: bool = False

    @property
    def can_rank(self) -> bool:
        altered = self.seed is not None or self.overrides or self.case is not None or self.variables
        return self.mode is Mode.LEADERBOARD and not altered
