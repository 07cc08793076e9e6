"""The final: each team's chosen entry, judged afresh with the hidden cases."""

from collections.abc import Iterator
from concurrent.futures import as_completed
from typing import NamedTuple

import msgspec
from msgspec.structs import asdict, replace

from kernelcup.api import Judge
from kernelcup.contest.rules import Contest, Phase, in_words
from kernelcup.contest.scoreboard import Scoreboard
from kernelcup.contest.standings import Results, results_of
from kernelcup.contest.tickets import Tickets
from kernelcup.model.errors import InputError
from kernelcup.model.options import Limits, Options
from kernelcup.model.run import Run
from kernelcup.model.submission import name_key, now
from kernelcup.results.database import as_text
from kernelcup.results.store import Store, Summary


class Finalist(NamedTuple):
    task: str
    team: str
    submission: str
    run: str
    """The id of its run on the public cases, which is what `withdraw` takes until the final is published."""


class Final:
    """What was previewed is kept as a draft, and that very judging is what gets published."""

    def __init__(self, contest: Contest, store: Store) -> None:
        self._contest, self._store = contest, store
        self.scoreboard = Scoreboard(contest, store)
        self.finalists = self._finalists()

    def check_publishable(self) -> None:
        schedule = self._contest.schedule
        if schedule.deadline and not self.scoreboard.phase().is_over:
            raise InputError(
                f"A final gives the hidden cases away, and the deadline is at {in_words(schedule.deadline)}. "
                "Until then it can only be previewed, without --publish."
            )
        if unjudged := Tickets(self._store).unjudged():
            raise InputError(f"The queue still holds {len(unjudged)}. Let `serve` judge them first.")
        if self._finalists() != self.finalists:
            raise InputError("The entries have changed meanwhile. Run `finals` again.")

    def judge(self, judge: Judge, limits: Limits, again: bool) -> Iterator[Run]:
        """Yields one run for each finalist, as it finishes."""
        # An entry could note the hidden cases in its build folder, and print them when it is sent again.
        options = Options(**asdict(replace(limits, build_scope="final")))
        judging, devices = [], judge.capacity.devices
        for finalist in self.finalists:
            draft = None if again else self._draft(finalist)
            if draft and draft.environment.device in devices:
                yield draft
                continue
            submission = self._store.submission(finalist.submission)
            submission = replace(submission, entry=replace(submission.entry, author=finalist.team))
            judging.append(judge.submit(submission, options, task=self._contest.final_tasks[finalist.task]))
        for future in as_completed(judging):
            if (run := future.result()).verdict.is_judgement:
                query = "REPLACE INTO final_drafts VALUES (:task, :version, :submission, :document)"
                key = {"task": run.task, "version": run.task_version, "submission": run.submission}
                self._store.database.query(query, **key, document=as_text(run))
            yield run

    def results(self, runs: list[Run]) -> Results:
        return results_of(self._contest, self._store, Phase.FINAL, [*map(Summary.of, runs)])

    def publish(self, runs: list[Run]) -> None:
        with self._store.database.transaction():
            self.check_publishable()
            self._store.add((run, None) for run in runs)
            run_ids = as_text([run.id for run in runs])
            self._store.database.put("finals", contest=self._contest.name, published=now(), runs=run_ids)

    def _finalists(self) -> list[Finalist]:
        chosen = self._store.chosen()
        # Scores of another device or timer cannot be compared with theirs.
        scoring = {board.key for board in self.scoreboard.live().scoring.values()}
        runs = self.scoreboard.every_run(None, is_public=False)
        runs.sort(key=lambda run: (run.submission in chosen, run.board in scoring, -(run.score_us or 0)))
        finalists = {(run.task, name_key(run.author)): run for run in runs}
        return sorted(Finalist(run.task, run.author, run.submission, run.id) for run in finalists.values())

    def _draft(self, finalist: Finalist) -> Run | None:
        rows = self._store.database.query(
            """SELECT document FROM final_drafts
               WHERE task = :task AND task_version = :version AND submission = :submission""",
            task=finalist.task,
            version=self._contest.final_tasks[finalist.task].version,
            submission=finalist.submission,
        )
        return msgspec.json.decode(rows[0][0], type=Run) if rows else None
