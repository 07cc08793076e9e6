"""What the store already knows of a sweep's entries, so that no source is judged or stored twice."""

from msgspec.structs import replace

from kernelcup.formats.imports import outside_imports
from kernelcup.formats.kernelbench.names import RUN_FOLDER
from kernelcup.model.options import Request
from kernelcup.model.run import NO_DEVICE, Run, Verdict
from kernelcup.model.submission import Submission, now
from kernelcup.results.scoring import lent_run
from kernelcup.results.store import Store, Summary
from kernelcup.sweep.pool import Timer


class KnownRuns:
    """Each method gives the id of a stored run. It looks and writes in one transaction, since another sweep
    may be at the same entry.
    """

    def __init__(self, store: Store, timers: set[Timer], again: bool) -> None:
        """With `again`, only runs from now on count."""
        self._store, self._timers, self._again = store, timers, again
        self._devices = {timer.device for timer in timers} | {NO_DEVICE}
        self._began = now()
        self._own_altered: set[str] = set()

    def reuse(self, request: Request) -> str | None:
        """Finds the entry's own earlier run, or saves a copy of one that the same source got before."""
        task, submission, choices, _ = request
        with self._store.transaction():
            if own := self._own(request):
                return own
            if submission.unreadable:
                return None
            for run in self._store.lendable(submission.entry.digest, task.name):
                if self._answers(run, request):
                    return self._save(lent_run(self._store.load(run.id), submission, choices), submission)
        return None

    def keep(self, run: Run, request: Request) -> str:
        with self._store.transaction():
            return self._own(request) or self._save(run, request.submission)

    def _own(self, request: Request) -> str | None:
        task, submission, _, _ = request
        runs = [run for run in self._store.runs_like(submission, task.name) if self._answers(run, request)]
        if submission.unreadable:
            runs = [run for run in runs if self._store.load(run.id).message == submission.unreadable]
        return next((run.id for run in reversed(runs) if not self._is_superseded(run, submission)), None)

    def _answers(self, run: Summary, request: Request) -> bool:
        is_same_board = run.score_us is None or (run.device, run.timing_method) in self._timers
        return (
            Verdict(run.verdict).is_judgement
            and (run.task_version, run.mode) == (request.task.version, request.choices.mode)
            and run.device in self._devices
            and is_same_board
            # Any other altered run may have been altered in another way.
            and (run.id in self._own_altered if request.choices.is_altered else not run.altered)
            and self._is_current(self._store.load(run.id))
        )

    def _is_current(self, run: Run) -> bool:
        if run.as_published is None:
            # It was judged by the tolerance alone, even if its task has kept its version.
            return False
        # The gate times calls in its own way, and code from outside the entry may have changed since.
        return run.created >= self._began or not (
            self._again or run.commit or outside_imports(run.entry, loaded=run.imported)
        )

    def _is_superseded(self, run: Summary, submission: Submission) -> bool:
        """Tells whether a sample's file has held other code since, which an export would take for its own."""
        if RUN_FOLDER not in submission.metadata:
            return False
        others = self._store.history(run.task, run.author)
        later = (
            o for o in others if o.name == run.name and o.digest != run.digest and o.received > run.received
        )
        return any(self._store.submission(o.submission).metadata == submission.metadata for o in later)

    def _withdrawn_without_folder(self, submission: Submission, task: str) -> list[Summary]:
        """Release 0.2 stored a sample without its folder. It stays withdrawn when that folder is swept."""
        metadata = {key: value for key, value in submission.metadata.items() if key != RUN_FOLDER}
        runs = self._store.runs_like(replace(submission, metadata=metadata), task)
        return [run for run in runs if self._store.withdrawal(run.submission)]

    def _save(self, run: Run, submission: Submission) -> str:
        """An entry that was sent before stays the same submission, with its time and its withdrawal."""
        earlier = self._store.runs_like(submission, run.task) or self._withdrawn_without_folder(
            submission, run.task
        )
        same = [other for other in earlier if (other.mode, other.altered) == (run.mode, run.altered)]
        same = [other for other in same if not self._is_superseded(other, submission)]
        if same and all(other.submission != submission.id for other in same):
            run = replace(run, submission=same[0].submission, received=same[0].received)
        self._store.save(run)
        if run.altered:
            self._own_altered.add(run.id)
        return run.id
