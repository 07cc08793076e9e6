"""The final: each team's chosen entry, judged afresh with the hidden cases."""

from collections import Counter
from collections.abc import Iterator
from concurrent.futures import as_completed

import msgspec
from msgspec.structs import asdict, replace

from kernelcup.api import Judge
from kernelcup.contest.rules import Contest, in_words
from kernelcup.contest.tickets import Tickets
from kernelcup.model.errors import InputError
from kernelcup.model.options import Limits, Options
from kernelcup.model.run import Run, Verdict
from kernelcup.model.submission import now
from kernelcup.results.contests import Phase, record_rules, stored_rules
from kernelcup.results.ranking import Results, results_of
from kernelcup.results.scoreboard import Scoreboard
from kernelcup.results.store import Store, Summary

NAMED_RUNS = 5


def has_result(run: Run) -> bool:
    """An entry that was accepted and not timed, as in Triton's interpreter, has no result yet."""
    return run.ranked or (run.verdict.is_judgement and run.verdict is not Verdict.ACCEPTED)


class Final:
    """What was previewed is kept as a draft, and those very runs are what gets published."""

    def __init__(self, contest: Contest, store: Store) -> None:
        self._contest, self._store = contest, store
        # The final of an earlier round must not take the store from the round that has followed it.
        known = stored_rules(store) or contest.rules
        is_current = (known.name, known.schedule.start) == (contest.name, contest.schedule.start)
        record_rules(store, contest.rules if is_current else known, contest.file)
        self.scoreboard = Scoreboard(store, contest.rules)
        self._check_whole()
        self.finalists = self.scoreboard.finalists()
        if not self.finalists:
            raise InputError(f"{store.path} has no ranked run that counts for {contest.name}.")

    def check_publishable(self) -> None:
        schedule = self._contest.schedule
        if schedule.deadline and not self.scoreboard.phase().is_over:
            raise InputError(
                f"A final gives the hidden cases away, and the deadline is at {in_words(schedule.deadline)}. "
                "Until then it can only be previewed, without --publish."
            )
        if unjudged := Tickets(self._store).unjudged():
            raise InputError(f"The queue still holds {len(unjudged)}. Let `serve` judge them first.")
        self._check_whole()
        if self.scoreboard.finalists() != self.finalists:
            raise InputError("The entries have changed meanwhile. Run `finals` again.")

    def judge(self, judge: Judge, limits: Limits, again: bool) -> Iterator[Run]:
        """Yields one run for each finalist, as it finishes."""
        # An entry could note the hidden cases in its build folder, and print them when it is sent again.
        options = Options(**asdict(replace(limits, build_scope="final")))
        judging, devices = [], judge.capacity.devices
        for finalist in self.finalists.values():
            draft = None if again else self._draft(finalist)
            if draft and draft.environment.device in devices:
                yield draft
                continue
            submission = self._store.submission(finalist.submission)
            submission = replace(submission, entry=replace(submission.entry, author=finalist.author))
            judging.append(judge.submit(submission, options, task=self._contest.final_tasks[finalist.task]))
        for future in as_completed(judging):
            if has_result(run := future.result()):
                query = "REPLACE INTO final_drafts VALUES (:task, :version, :id, :run)"
                self._store.write(query, task=run.task, version=run.task_version, id=run.submission, run=run)
            yield run

    def results(self, runs: list[Run]) -> Results:
        summaries = self.scoreboard.under_team_names(map(Summary.of, runs))
        return results_of(self._store, self._contest.rules, Phase.FINAL, summaries)

    def publish(self, runs: list[Run]) -> None:
        for task, count in Counter(board.task for board in self.results(runs).boards).items():
            if count > 1:
                raise InputError(
                    f"The final of {task} was timed in {count} ways, which cannot be ranked together. "
                    "Judge it on one kind of machine, with --again."
                )
        with self._store.transaction():
            self.check_publishable()
            self._store.save(*runs)
            self._store.put(
                "finals", contest=self._contest.name, published=now(), runs=[run.id for run in runs]
            )

    def _check_whole(self) -> None:
        if unjudged := self.scoreboard.counting.unjudged():
            named = ", ".join(f"{run.id[:8]} by {run.author}" for run in unjudged[:NAMED_RUNS])
            commands = " and ".join(
                f"`rejudge --task {task}`" for task in sorted({run.task for run in unjudged})
            )
            raise InputError(
                f"The final would leave out entries that have no judgement on their task's present version: "
                f"{len(unjudged):,} in all, such as {named}. Run {commands}, "
                "and withdraw any that cannot be judged."
            )

    def _draft(self, finalist: Summary) -> Run | None:
        version = self._contest.final_tasks[finalist.task].version
        query = """SELECT document FROM final_drafts
                   WHERE task = :task AND task_version = :version AND submission = :id"""
        rows = self._store.query(query, task=finalist.task, version=version, id=finalist.submission)
        return msgspec.json.decode(rows[0][0], type=Run) if rows else None
