"""The final: each team's chosen entry, judged afresh with the hidden cases."""

from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import NamedTuple

import msgspec
from msgspec.structs import asdict, replace

from kernelcup.api import Judge
from kernelcup.contest.picks import Picks
from kernelcup.contest.rules import Contest, Phase, in_words
from kernelcup.contest.scoreboard import Scoreboard
from kernelcup.contest.standings import Results, results_of
from kernelcup.contest.tickets import Tickets
from kernelcup.model.errors import InputError
from kernelcup.model.options import Limits, Options
from kernelcup.model.run import Run
from kernelcup.model.submission import name_key, now
from kernelcup.results.store import Store, Summary


class Finalist(NamedTuple):
    task: str
    team: str
    submission: str
    run: str
    """On the public cases. Until the final is published, this is the id that `withdraw` takes."""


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
        """One run for each finalist, as it finishes."""
        capacity = judge.capacity
        # An entry could note the hidden cases in its build folder, and print them when it is sent again.
        options = Options(**asdict(replace(limits, build_scope="final")))
        judging: set[Future[Run]] = set()
        for finalist in self.finalists:
            draft = None if again else self._draft(finalist)
            if draft and draft.environment.device in capacity.devices:
                yield draft
                continue
            submission = self._store.submission(finalist.submission)
            submission = replace(submission, entry=replace(submission.entry, author=finalist.team))
            judging.add(judge.submit(submission, options, task=self._contest.final_tasks[finalist.task]))
            if len(judging) >= capacity.width:
                yield from self._collect(judging)
        while judging:
            yield from self._collect(judging)

    def results(self, runs: list[Run]) -> Results:
        return results_of(self._contest, Phase.FINAL, map(Summary.of, runs))

    def publish(self, runs: list[Run]) -> None:
        with self._store.database.transaction():
            self.check_publishable()
            self._store.add((run, None) for run in runs)
            run_ids = msgspec.json.encode([run.id for run in runs]).decode()
            self._store.database.put("finals", contest=self._contest.name, published=now(), runs=run_ids)

    def _finalists(self) -> list[Finalist]:
        picked = Picks(self._store).submissions()
        # Scores of another device or timer cannot be compared with theirs.
        scoring = {board.key for board in self.scoreboard.live().scoring.values()}
        runs = self.scoreboard.every_run(None, is_public=False)
        runs.sort(key=lambda run: (run.submission in picked, run.board in scoring, -(run.score_us or 0)))
        chosen = {(run.task, name_key(run.author)): run for run in runs}
        return sorted(Finalist(run.task, run.author, run.submission, run.id) for run in chosen.values())

    def _draft(self, finalist: Finalist) -> Run | None:
        rows = self._store.database.query(
            """SELECT document FROM final_drafts
               WHERE task = :task AND task_version = :version AND submission = :submission""",
            task=finalist.task,
            version=self._contest.final_tasks[finalist.task].version,
            submission=finalist.submission,
        )
        return msgspec.json.decode(rows[0][0], type=Run) if rows else None

    def _collect(self, judging: set[Future[Run]]) -> Iterator[Run]:
        for future in wait(judging, return_when=FIRST_COMPLETED).done:
            judging.remove(future)
            if (run := future.result()).verdict.is_judgement:
                self._store.database.query(
                    "REPLACE INTO final_drafts VALUES (:task, :version, :submission, :document)",
                    task=run.task,
                    version=run.task_version,
                    submission=run.submission,
                    document=msgspec.json.encode(run).decode(),
                )
            yield run
