"""The entry that each team has chosen for a task's final."""

from kernelcup.contest.roster import Roster
from kernelcup.model.errors import InputError
from kernelcup.model.run import Run
from kernelcup.model.submission import name_key
from kernelcup.results.store import Store


class Picks:
    def __init__(self, store: Store) -> None:
        self._store = store

    def choose(self, run: Run) -> None:
        """In place of the team's earlier choice for that task."""
        if not run.ranked or self._store.withdrawal(run.id):
            raise InputError("Only a ranked run that is not withdrawn can go to the final.")
        key = name_key(run.author)
        team = Roster(self._store).teams().get(key)
        with self._store.database.transaction():
            self._store.database.query(
                "REPLACE INTO picks VALUES (:team, :task, :submission)",
                team=team.key if team else key,
                task=run.task,
                submission=run.submission,
            )

    def submissions(self) -> set[str]:
        """With their authors' other submissions of the same source, of which `rejudge` keeps only one."""
        query = """SELECT twin.submission FROM picks CROSS JOIN runs AS chosen USING (submission)
                   JOIN runs AS twin ON twin.digest = chosen.digest AND twin.task = chosen.task
                   WHERE twin.author_key = chosen.author_key AND twin.ranked
                   AND picks.submission NOT IN (SELECT submission FROM withdrawn)"""
        return {submission for (submission,) in self._store.database.query(query)}
