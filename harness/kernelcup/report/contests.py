"""Standings and finals, in the terminal."""

from collections.abc import Mapping, Sequence

from kernelcup.model.run import Run
from kernelcup.report import text
from kernelcup.report.boards import FORGEABLE
from kernelcup.report.terminal import Grid, Terminal, verdict_style
from kernelcup.results.contests import Phase
from kernelcup.results.ranking import Standings
from kernelcup.results.scoreboard import Copies
from kernelcup.results.store import Summary

PHASE_NOTES = {
    Phase.UPCOMING: "The contest has not started.",
    Phase.FROZEN: "The boards are frozen: what was sent since shows at the deadline.",
    Phase.ENDED: "The deadline has passed, and the final has not been published.",
    Phase.FINAL: "These are the final's results.",
}


def phase_note(phase: Phase, notices: Sequence[str], live: bool) -> list[str]:
    """A live view has a notice of its own where it differs from the public one."""
    return [PHASE_NOTES[phase]] if phase in PHASE_NOTES and not (live and notices) else []


def show_notices(terminal: Terminal, phase: Phase, notices: Sequence[str], live: bool = False) -> None:
    for note in phase_note(phase, notices, live):
        terminal.line(note, "cyan")
    for notice in notices:
        terminal.line(notice, "bold yellow")


def show_standings(terminal: Terminal, standings: Standings, before: Standings | None = None) -> None:
    terminal.line(standings.contest, "bold")
    if not standings.rows:
        terminal.line("No run has been ranked yet.")
        return
    if standings.forgeable:
        terminal.line(FORGEABLE, "yellow")
    earlier = {row.team: row.rank for row in before.rows} if before else {}
    rows = [
        [
            str(row.rank or "-"),
            *([_move(earlier.get(row.team), row.rank)] if before else []),
            text.name(row.team),
            text.points(row.points),
            *(text.points(row.tasks[task].points) if task in row.tasks else "-" for task in standings.tasks),
        ]
        for row in standings.rows
    ]
    headers = [">rank", *(["change"] if before else []), "team", ">points"]
    terminal.table(Grid([*headers, *(f">{task}" for task in standings.tasks)], rows))


def show_failures(terminal: Terminal, runs: Sequence[Run], finalists: Mapping[str, Summary]) -> None:
    """Names each entry by its run on the public cases, whose id `withdraw` takes even before publication."""
    for run in runs:
        if not run.ranked:
            entry = f"{run.name} ({finalists[run.submission].id[: text.SHORT_ID]})"
            terminal.line(f"{entry} by {run.author} on {run.task}: {run.verdict}", verdict_style(run.verdict))
            terminal.block(run.message or "\n".join(run.notes))


def show_copies(terminal: Terminal, found: Sequence[Copies]) -> None:
    for copies in found:
        senders = ", ".join(
            f"{text.name(team)} ({run[: text.SHORT_ID]})" for team, run in copies.runs.items()
        )
        terminal.line(f"Identical sources for {copies.task}: {senders}", "yellow")


def _move(old_rank: int | None, new_rank: int | None) -> str:
    if old_rank is None or new_rank is None or old_rank == new_rank:
        return ""
    return f"{'up' if new_rank < old_rank else 'down'} from {old_rank}"
