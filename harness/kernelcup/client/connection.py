"""A server's routes as methods. A refusal is an `InputError` with the server's reason."""

import time
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import quote

import httpx
import msgspec
from msgspec.structs import replace
from typing_extensions import Self

from kernelcup.contest.messages import Boards, History, Status, Upload, WithdrawalReason
from kernelcup.formats.statements import TaskStatement
from kernelcup.formats.uploads import MAX_UPLOAD_BYTES
from kernelcup.model.errors import InputError
from kernelcup.protocol.http import PROXY_FAILURES, RESTART_S, Unreachable, connect
from kernelcup.results.counting import Change, StoredRun
from kernelcup.results.ranking import Standings

Answer = TypeVar("Answer")

JUDGING_POLL_S, QUEUED_POLL_S = 0.2, 1.0


class Server:
    def __init__(self, url: str) -> None:
        self.url, self._http = connect(url)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._http.close()

    def statements(self) -> list[TaskStatement]:
        return self._ask(list[TaskStatement], "tasks")

    def statement(self, task: str) -> TaskStatement:
        return self._ask(TaskStatement, f"tasks/{quote(task, safe='')}")

    def boards(self, task: str | None, every_run: bool = False) -> Boards:
        """Asks for page after page, until each board is whole."""
        first = self._ask(Boards, "boards", task=task, all=every_run)
        rows, cursors = {board.key: board.rows for board in first.boards}, list(first.next)
        while cursors:
            page = self._ask(Boards, "boards", all=every_run, after=cursors.pop())
            for board in page.boards:
                rows[board.key] += board.rows
            cursors += page.next
        return replace(first, next=[])

    def standings(self) -> Standings:
        whole = page = self._ask(Standings, "standings")
        while page.rows and len(whole.rows) < page.teams:
            page = self._ask(Standings, "standings", offset=len(whole.rows))
            whole.rows.extend(page.rows)
        return whole

    def history(self, task: str | None, author: str | None, limit: int) -> list[dict[str, Any]]:
        runs: list[dict[str, Any]] = []
        while (left := limit - len(runs)) and (
            page := self._ask(History, "runs", task=task, author=author, limit=left, offset=len(runs)).runs
        ):
            runs += page
        return runs

    def record(self, run_id: str) -> StoredRun:
        return self._ask(StoredRun, _run(run_id))

    def change(self, run_id: str, change: Change, reason: str) -> StoredRun:
        return self._ask(StoredRun, f"{_run(run_id)}/{change}", WithdrawalReason(reason))

    def submit(self, upload: Upload) -> Status:
        return self._ask(Status, "submissions", upload)

    def wait(self, status: Status, on_status: Callable[[Status | None], None]) -> StoredRun:
        """`on_status` gets None while the server does not answer."""
        last_answer = time.monotonic()
        while True:
            try:
                if not status.run:
                    time.sleep(QUEUED_POLL_S if (status.place or 0) > 1 else JUDGING_POLL_S)
                    status = self._ask(Status, f"submissions/{status.number}")
                    last_answer = time.monotonic()
                    on_status(status)
                if status.run:
                    return self.record(status.run)
            except Unreachable:
                if time.monotonic() - last_answer > RESTART_S:
                    raise
                on_status(None)
                time.sleep(QUEUED_POLL_S)

    def _ask(self, kind: type[Answer], path: str, body: object = None, **query: Any) -> Answer:
        content = None if body is None else msgspec.json.encode(body)
        if len(content or b"") > MAX_UPLOAD_BYTES:
            raise InputError(f"The upload is over the limit of {MAX_UPLOAD_BYTES >> 20} MiB.")
        params = {key: value for key, value in query.items() if value is not None}
        try:
            response = self._http.request("POST" if content else "GET", path, params=params, content=content)
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            raise Unreachable(f"The server {self.url} cannot be reached: {error}") from None
        if response.status_code in PROXY_FAILURES:
            raise Unreachable(f"The server {self.url} cannot be reached: {response.reason_phrase}")
        try:
            if response.is_success:
                return msgspec.json.decode(response.content, type=kind)
            raise InputError(msgspec.json.decode(response.content, type=dict[str, str])["detail"])
        except (msgspec.DecodeError, KeyError):
            moved = f" It points to {response.headers['location']}." if response.has_redirect_location else ""
            raise InputError(
                f"{self.url} does not answer as a kernelcup server of this release does "
                f"({response.status_code} {response.reason_phrase}).{moved}"
            ) from None


def _run(run_id: str) -> str:
    if not run_id.isalnum():
        raise InputError(f"'{run_id}' is not the id of a run.")
    return f"runs/{quote(run_id)}"
