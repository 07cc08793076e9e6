"""Standings and finals, in the terminal."""

from collections.abc import Mapping, Sequence

from kernelcup.contest.rules import Phase
from kernelcup.contest.scoreboard import Copies
from kernelcup.contest.standings import Standings
from kernelcup.model.run import Run
from kernelcup.report import text
from kernelcup.report.boards import FORGEABLE
from kernelcup.report.terminal import Grid, Terminal, verdict_style

PHASE_NOTES = {
    Phase.UPCOMING: "The contest has not started.",
    Phase.FROZEN: "The boards are frozen: what was sent since shows at the deadline.",
    Phase.ENDED: "The deadline has passed, and the final has not been published.",
    Phase.FINAL: "These are the final's results.",
}


def show_phase(terminal: Terminal, phase: Phase) -> None:
    if phase in PHASE_NOTES:
        terminal.line(PHASE_NOTES[phase], "cyan")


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
            str(row.rank),
            *([_move(earlier.get(row.team), row.rank)] if before else []),
            text.name(row.team),
            text.points(row.points),
            *(text.points(row.tasks[task].points) if task in row.tasks else "-" for task in standings.tasks),
        ]
        for row in standings.rows
    ]
    headers = [">rank", *(["change"] if before else []), "team", ">points"]
    terminal.table(Grid([*headers, *(f">{task}" for task in standings.tasks)], rows))


def show_failures(terminal: Terminal, runs: Sequence[Run], stored_ids: Mapping[str, str]) -> None:
    """`stored_ids` gives, for each submission, the id of the run that `withdraw` takes."""
    for run in runs:
        if not run.ranked:
            entry = f"{run.name} ({stored_ids[run.submission][: text.SHORT_ID]})"
            terminal.line(f"{entry} by {run.author} on {run.task}: {run.verdict}", verdict_style(run.verdict))
            terminal.block(run.message or "\n".join(run.notes))


def show_copies(terminal: Terminal, found: Sequence[Copies]) -> None:
    for copies in found:
        senders = ", ".join(
            f"{text.name(team)} ({run[: text.SHORT_ID]})" for team, run in copies.runs.items()
        )
        terminal.line(f"Identical sources for {copies.task}: {senders}", "yellow")


def _move(old_rank: int | None, new_rank: int) -> str:
    if old_rank is None or old_rank == new_rank:
        return ""
    return f"{'up' if new_rank < old_rank else 'down'} from {old_rank}"
