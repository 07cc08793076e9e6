"""Boards, standings and histories, as tables, Markdown and CSV."""

import csv
import io
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import astuple

from kernelcup.model.run import Run
from kernelcup.report import text
from kernelcup.report.terminal import Grid, Terminal, verdict_style
from kernelcup.results.contests import Phase
from kernelcup.results.ranking import Board, Row, Standings
from kernelcup.results.scoreboard import Copies
from kernelcup.results.store import BoardKey, Summary

FORGEABLE = "An entry can forge this board's timer: read the sources before you trust a time."
PHASE_NOTES = {
    Phase.UPCOMING: "The contest has not started.",
    Phase.FROZEN: "The boards are frozen: what was sent since shows at the deadline.",
    Phase.ENDED: "The deadline has passed, and the final has not been published.",
    Phase.FINAL: "These are the final's results.",
}


def board_warning(board: Board) -> str | None:
    if board.not_replayed:
        return f"The judge's clock timed whole calls here, with the host's time. {board.not_replayed}"
    return FORGEABLE if board.forgeable else None


def board_title(board: Board) -> str:
    version = board.task_version[: text.SHORT_ID]
    task = f"The final of {board.task}" if board.final else board.task
    return f"{task} on {board.device} (version {version}, timed by {board.timing_method})"


def board_grid(rows: Sequence[Row]) -> Grid:
    headers = [">rank", "author", "entry", ">score", ">", ">gap", ">speedup", ">of light", "run"]
    cells = [
        [
            str(row.rank),
            text.name(row.author),
            text.name(row.name),
            text.duration(row.score_us),
            text.error(row.uncertainty_us, row.score_us),
            text.gap(row.gap),
            text.times(row.speedup),
            text.share(row.speed_of_light),
            row.id[: text.SHORT_ID],
        ]
        for row in rows
    ]
    return Grid(headers, cells)


def show_boards(terminal: Terminal, boards: Sequence[Board], top: int) -> None:
    for number, board in enumerate(boards):
        if number:
            terminal.line()
        terminal.line(board_title(board), "bold")
        if warning := board_warning(board):
            terminal.line(warning, "yellow")
        terminal.table(board_grid(board.rows[:top]), len(board.rows), "--top")


def boards_as_markdown(boards: Sequence[Board], notices: Sequence[str]) -> str:
    blocks = [text.markdown(notice) for notice in notices]
    for board in boards:
        warning = [text.markdown(words)] if (words := board_warning(board)) else []
        blocks += [f"### {text.markdown(board_title(board))}", *warning, board_grid(board.rows).markdown()]
    return "\n".join(f"{block}\n" for block in blocks)


def boards_as_csv(boards: Sequence[Board], notices: Sequence[str]) -> str:
    stream = io.StringIO()
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow([*BoardKey._fields, *Row.__struct_fields__, "forgeable", "final", "notices"])
    for board in boards:
        caveats = " ".join(filter(None, [*notices, board_warning(board)]))
        for row in board.rows:
            values = [*board.key, *astuple(row), board.forgeable, board.final, caveats]
            writer.writerow(
                [text.spreadsheet(value) if isinstance(value, str) else value for value in values]
            )
    return stream.getvalue()


def history_grid(runs: Sequence[dict[str, Any]]) -> Grid:
    rows = [
        [
            run["id"][: text.SHORT_ID],
            text.date(run["created"]),
            run["task"],
            text.name(run["author"]),
            text.name(run["name"]),
            run["verdict"],
            text.duration(run["score_us"]),
            run.get("excluded") or ("ranked" if run["ranked"] else ""),
        ]
        for run in runs
    ]
    return Grid(["run", "date (UTC)", "task", "author", "entry", "verdict", ">score", ""], rows)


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
