"""What a sweep amounts to, kept in constant memory."""

import re
from collections import Counter
from datetime import UTC, datetime

from kernelcup.model.run import Run, Verdict

FAST_P_SPEEDUPS = (0.0, 0.5, 1.0, 1.5, 2.0)
MOST_ERROR_KINDS = 1000

_PLACE = re.compile(r"^In (test|benchmark) \d+ \(.*?\): ")
_EXCEPTION = re.compile(r"^[\w.]*(Error|Exception|Exit)\b.*", re.M)


class Tally:
    def __init__(self) -> None:
        self.verdicts: Counter[Verdict] = Counter()
        self.errors: Counter[str] = Counter()
        self.recalled = 0
        self._fast: Counter[float] = Counter()
        self._started = datetime.now(UTC).isoformat()

    def add(self, run: Run) -> None:
        self.verdicts[run.verdict] += 1
        self.recalled += run.created < self._started
        if run.verdict is Verdict.ACCEPTED:
            self._fast.update(p for p in FAST_P_SPEEDUPS if (run.speedup or 0.0) >= p)
        elif (kind := _error_kind(run)) in self.errors or len(self.errors) < MOST_ERROR_KINDS:
            self.errors[kind] += 1

    @property
    def fast_p(self) -> dict[float, float]:
        """The share of entries that are correct, and at least p times as fast as the baseline."""
        return {p: self._fast[p] / max(self.verdicts.total(), 1) for p in FAST_P_SPEEDUPS}


def _error_kind(run: Run) -> str:
    """The telling line of a message, without the numbers that make each one unique."""
    message = _PLACE.sub("", run.message).removeprefix("The build failed:\n")
    exception = _EXCEPTION.search(message)
    line = exception[0] if exception else message.partition("\n")[0]
    line = re.sub(r"\b\d[\d,.]*(e[-+]\d+)?", "N", line.removesuffix(" The worst:"))
    return f"{run.verdict}: {line[:120]}"
