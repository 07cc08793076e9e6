"""What an export says beside each run, and what an import makes of it."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from kernelcup.model.errors import InputError
from kernelcup.model.run import Run, Withdrawal
from kernelcup.results import early_runs
from kernelcup.results.contests import Rules, Team, Time, record_rules, stored_rules
from kernelcup.results.counting import Counting, Exclusion
from kernelcup.results.store import Store, Summary


class ExportedContest(Struct, frozen=True):
    """All that decides which runs count, as the rows of the store's tables. It holds no token."""

    rules: Rules | None
    teams: list[Team]
    members: list[tuple[str, str, str]]
    chosen_entries: list[tuple[str, str, str]]
    finals: list[tuple[str, Time, list[str]]]


class Additions(Struct, frozen=True):
    """The keys that an export adds to a run's JSON. Only the first line has the contest."""

    withdrawn: Withdrawal | None = None
    excluded: Exclusion | None = None
    contest: ExportedContest | None = None


class Imported(NamedTuple):
    added: int
    known: int
    kept_out: int
    """How many of the added runs were withdrawn, because they did not count where they came from."""
    has_adopted: bool


def counted_runs(store: Store, task: str | None) -> Iterator[Run]:
    """Gives the runs that count, oldest first. Unranked and rejected ones are among them."""
    return (store.load(run.id) for run, exclusion in _oldest_first(store, task) if not exclusion)


def export_lines(store: Store, task: str | None) -> Iterator[dict[str, Any]]:
    contest = _contest_of(store)
    first = {"contest": contest} if contest.rules or contest.teams or contest.chosen_entries else {}
    for run, exclusion in _oldest_first(store, task):
        additions = {"withdrawn": store.withdrawal(run.submission), "excluded": exclusion}
        yield msgspec.to_builtins(store.load(run.id)) | additions | first
        first = {}


def import_lines(store: Store, lines: Iterable[tuple[Run, Additions]], runs_only: bool) -> Imported:
    """An empty store becomes the export's contest. In any other, what did not count arrives withdrawn."""
    added = known = 0
    contests: list[ExportedContest] = []
    excluded: list[tuple[str, Exclusion]] = []
    with store.transaction():
        is_empty = not (
            store.query("SELECT 1 FROM runs UNION ALL SELECT 1 FROM teams LIMIT 1") or stored_rules(store)
        )
        for run, additions in lines:
            is_new = store.insert(run, additions.withdrawn)
            added, known = added + is_new, known + 1 - is_new
            if additions.contest and additions.contest not in contests:
                contests.append(additions.contest)
            exclusion = additions.excluded
            if is_new and exclusion and exclusion.is_lasting and not additions.withdrawn:
                excluded.append((run.submission, exclusion))
        if has_adopted := is_empty and len(contests) == 1 and not runs_only:
            _adopt(store, contests[0])
            excluded = []
        for submission, exclusion in dict(excluded).items():
            reason = f"It did not count in the store that it came from, because {exclusion.reason}."
            if not store.withdrawal(submission):
                store.withdraw(submission, reason)
        for statement in early_runs.MARK_SUBMISSIONS:
            store.query(statement)
    return Imported(added, known, len(excluded), has_adopted)


def _oldest_first(store: Store, task: str | None) -> Iterator[tuple[Summary, Exclusion | None]]:
    runs = store.history(task)
    excluded = Counting(store, stored_rules(store)).exclusions(run.id for run in runs)
    return ((run, excluded.get(run.id)) for run in reversed(runs))


def _contest_of(store: Store) -> ExportedContest:
    tables = ("teams", "members", "chosen_entries")
    teams, members, chosen = (store.query(f"SELECT * FROM {table} ORDER BY rowid") for table in tables)
    rows = store.query("SELECT contest, published, runs FROM finals ORDER BY number")
    finals = [(name, published, msgspec.json.decode(runs)) for name, published, runs in rows]
    return ExportedContest(stored_rules(store), teams, members, chosen, finals)


def _adopt(store: Store, contest: ExportedContest) -> None:
    if (rules := contest.rules) and rules.versions.keys() != rules.final_versions.keys():
        raise InputError("The export's contest has other tasks in its final than on its boards.")
    record_rules(store, rules)
    for team in contest.teams:
        store.put("teams", **team._asdict())
    for key, name, team_key in contest.members:
        store.put("members", key=key, name=name, team=team_key)
    for team_key, task, submission in contest.chosen_entries:
        store.put("chosen_entries", team=team_key, task=task, submission=submission)
    for name, published, runs in contest.finals:
        store.put("finals", contest=name, published=published, runs=runs)
