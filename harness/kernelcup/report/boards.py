"""Boards and histories, as tables, Markdown and CSV."""

import csv
import io
from collections.abc import Sequence
from typing import Any

from msgspec.structs import astuple

from kernelcup.report import text
from kernelcup.report.terminal import Grid, Terminal
from kernelcup.results.ranking import Board, Row

FORGEABLE = "An entry can forge this board's timer: read the sources before you trust a time."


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
        terminal.table(board_grid(board.rows[:top]))
        if len(board.rows) > top:
            terminal.line(f"and {len(board.rows) - top:,} more (see --top)", "dim")


def boards_as_markdown(boards: Sequence[Board], notices: Sequence[str]) -> str:
    blocks = [text.markdown(notice) for notice in notices]
    for board in boards:
        warning = [text.markdown(words)] if (words := board_warning(board)) else []
        blocks += [f"### {text.markdown(board_title(board))}", *warning, board_grid(board.rows).markdown()]
    return "\n".join(f"{block}\n" for block in blocks)


def boards_as_csv(boards: Sequence[Board], notices: Sequence[str]) -> str:
    stream = io.StringIO()
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(
        [
            "task",
            "task_version",
            "device",
            "timing_method",
            *Row.__struct_fields__,
            "forgeable",
            "final",
            "notices",
        ]
    )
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
