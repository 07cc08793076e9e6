"""Boards a page at a time, so that no answer of a server grows with its store."""

import base64
from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from kernelcup.model.errors import InputError
from kernelcup.model.submission import moment
from kernelcup.results.contests import Phase
from kernelcup.results.counting import COUNTS
from kernelcup.results.ranking import Board, Row, ranked_rows
from kernelcup.results.scoreboard import Scoreboard
from kernelcup.results.store import BoardKey

ALL_ROWS = 1 << 40


class Cursor(Struct, frozen=True, array_like=True):
    """Where a page of a board ended, with all that the next needs in order to go on ranking."""

    board: BoardKey
    skipped: Annotated[int, Meta(ge=0, le=ALL_ROWS)]
    head: Row
    last: tuple[float, float, str]
    """The last row's score, time of receipt in seconds, and id, by which the rows are ordered."""

    def __str__(self) -> str:
        return base64.urlsafe_b64encode(msgspec.msgpack.encode(self)).decode()


def read_cursor(text: str) -> Cursor:
    try:
        return msgspec.msgpack.decode(base64.urlsafe_b64decode(text), type=Cursor)
    except (ValueError, msgspec.DecodeError):
        raise InputError("`after` takes one of the values that an earlier answer gave in `next`.") from None


def page_of(
    scoreboard: Scoreboard,
    board: Board,
    every_run: bool,
    live: bool = False,
    size: int = ALL_ROWS,
    after: Cursor | None = None,
) -> tuple[Board, Cursor | None]:
    """Gives some rows of a board, or of all the runs that count for it, and a cursor if more follow."""
    skipped = after.skipped if after else 0
    if every_run and not board.final:
        rows = _every_run(scoreboard, board, live, size + 1, after)
    else:
        rows = board.rows[skipped : skipped + size + 1]
    if len(rows) <= size:
        return replace(board, rows=rows), None
    last = rows[size - 1]
    head = next(row for row in ([after.head, *rows] if after else rows) if row.rank == last.rank)
    place = last.score_us, moment(last.created).timestamp(), last.id
    return replace(board, rows=rows[:size]), Cursor(board.key, skipped + size, head, place)


def _every_run(
    scoreboard: Scoreboard, board: Board, live: bool, size: int, after: Cursor | None
) -> list[Row]:
    is_frozen = not live and scoreboard.phase() is Phase.FROZEN
    freeze = scoreboard.rules.schedule.freeze if is_frozen and scoreboard.rules else None
    runs = scoreboard.counting.summaries(
        f"""(task, task_version, device, timing_method) = (:task, :task_version, :device, :timing_method)
            AND (score_us, received_s, id) > (:score_us, :received_s, :id)
            AND (:freeze_s IS NULL OR received_s < :freeze_s) AND {COUNTS}
            ORDER BY score_us, received_s, id LIMIT :size""",
        **board.key._asdict(),
        **dict(zip(("score_us", "received_s", "id"), after.last if after else (0, 0, ""), strict=True)),
        freeze_s=freeze and freeze.timestamp(),
        size=size,
    )
    earlier = (after.skipped, board.rows[0], after.head) if after else (0, None, None)
    return ranked_rows(scoreboard.under_team_names(runs), board.timing_method, *earlier)
