"""Gives each entry of a sweep its task."""

import functools
from collections.abc import Sequence
from pathlib import Path

from kernelcup.formats.catalog import find_hinted, find_task
from kernelcup.formats.kernelbench.names import task_hint_in
from kernelcup.formats.kernelbench.problems import read_reference
from kernelcup.model.errors import InputError
from kernelcup.model.failure import Cause, Failure
from kernelcup.model.options import Options, Request
from kernelcup.model.run import Run
from kernelcup.model.submission import Submission
from kernelcup.model.task import Task
from kernelcup.results.scoring import unjudged_run

KEPT_TASKS = 1024


class TaskChooser:
    """A line's own `reference` or `task` decides, else the sweep's, else the entry's directive."""

    def __init__(self, given: Task | None, collections: Sequence[Path], options: Options) -> None:
        self._given, self._collections, self._options = given, collections, options
        self._find = functools.lru_cache(KEPT_TASKS)(self._look_up)

    def request(self, submission: Submission) -> Request | Run:
        """Gives a failed run for an entry whose task is not found, so that the sweep goes on."""
        if submission.reference:
            return request_with_reference(submission, self._options)
        choices, named = self._options.choices, submission.task
        # A sample that cannot be read still counts against its problem.
        hint = submission.entry.task_hint or task_hint_in(submission.entry.name)
        if self._given and (named is None or named.casefold() == self._given.name.casefold()):
            return Request(self._given, submission, choices, self._options.limits)
        task = self._find(named, None if named else hint)
        if isinstance(task, Task):
            return Request(task, submission, choices, self._options.limits)
        failure = Failure(Cause.UNREADABLE, submission.unreadable) if submission.unreadable else task
        return unjudged_run(submission, choices, failure, named or hint or "", version="")

    def _look_up(self, named: str | None, hint: str | None) -> Task | Failure:
        try:
            return find_task(named, self._collections) if named else find_hinted(hint, self._collections)
        except InputError as error:
            return Failure(Cause.UNKNOWN_TASK, str(error))


def request_with_reference(submission: Submission, options: Options) -> Request | Run:
    """Gives a failed run for a reference that cannot be read, so that one bad row does not end a training."""
    assert submission.reference is not None
    try:
        return Request(read_reference(submission.reference), submission, options.choices, options.limits)
    except InputError as error:
        return unjudged_run(submission, options.choices, Failure(Cause.UNKNOWN_TASK, str(error)), "", "")


def unreadable_run(request: Request) -> Run:
    task, submission, choices, _ = request
    failure = Failure(Cause.UNREADABLE, submission.unreadable or "")
    return unjudged_run(submission, choices, failure, task.name, task.version)
