"""The baseline's time for each case, measured once on a kind of machine and remembered."""

import contextlib
import threading
import time
from collections.abc import Iterable

import msgspec

from kernelcup.model.entry import digest_of
from kernelcup.model.options import Limits
from kernelcup.model.run import CaseResult, Environment
from kernelcup.model.task import Params, Task
from kernelcup.sandbox.folders import cache_folder

# A replay can fail for a passing reason, such as a full card, so a time on the clock is soon taken again.
CLOCK_TIME_LIFETIME_S = 600.0
# A training may bring a new task with every entry.
KEPT_TASKS = 10_000


def baseline_limits(task: Task, limits: Limits) -> Limits:
    """What was set for the entry is not meant for the baseline, unless that is a caller's code too."""
    return limits if task.is_untrusted else Limits(require_sandbox=limits.require_sandbox)


class BaselineTime(msgspec.Struct, frozen=True):
    time_us: float
    not_replayed: str | None
    measured_at: float


class BaselineTimes:
    def __init__(self, task: Task, environment: Environment) -> None:
        assert task.baseline is not None
        machine = [environment.device, environment.timing_method, environment.versions]
        key = digest_of([task.version, task.cache_scope, task.baseline.digest, machine])
        self._path = cache_folder() / "baselines" / f"{key}.json"
        try:
            self._times = msgspec.json.decode(self._path.read_bytes(), type=dict[str, BaselineTime])
        except (OSError, msgspec.DecodeError):
            self._times = {}

    def get(self, params: Params) -> BaselineTime | None:
        known = self._times.get(digest_of(params))
        is_stale = known and known.not_replayed and time.time() - known.measured_at > CLOCK_TIME_LIFETIME_S
        return None if is_stale else known

    def add(self, results: Iterable[CaseResult]) -> None:
        for case in results:
            if case.time_us:
                self._times[digest_of(case.params)] = BaselineTime(
                    case.time_us, case.not_replayed, time.time()
                )
        draft = self._path.with_suffix(f".{threading.get_native_id()}")
        # Times that cannot be written can be measured again.
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(msgspec.json.encode(self._times))
            draft.replace(self._path)
            if len(files := list(self._path.parent.iterdir())) > KEPT_TASKS:
                for oldest in sorted(files, key=lambda file: file.stat().st_mtime)[: -KEPT_TASKS * 9 // 10]:
                    oldest.unlink()
