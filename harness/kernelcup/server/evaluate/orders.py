"""The server's side of `Judge(server=URL)`."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import Future
from typing import Any

import msgspec
from msgspec.structs import replace

from kernelcup.model import VERSION
from kernelcup.model.errors import InputError
from kernelcup.protocol.jobs import Progress
from kernelcup.runner.judges import OnProgress
from kernelcup.server.evaluate.queue import Queue
from kernelcup.sweep.remote import HEARTBEAT_S, Line, Order


def answer(order: Order, queue: Queue) -> AsyncIterator[bytes]:
    """Refuses the order at once, or gives the lines of its answer. Closing them stops the work."""
    latest = Progress("waiting")

    def on_progress(progress: Progress) -> None:
        nonlocal latest
        latest = progress

    async def lines() -> AsyncIterator[bytes]:
        try:
            while not work.done():
                yield encode(Line(progress=latest))
                await asyncio.wait([work], timeout=HEARTBEAT_S)
            yield encode(Line(result=work.result()))
        except Exception as error:
            yield encode(Line(refusal=str(error) if isinstance(error, InputError) else repr(error)))
        finally:
            work.cancel()

    queue.require_room(1)
    work = queue.hold(_begin(order, queue, on_progress))
    return lines()


def encode(line: Line[Any]) -> bytes:
    return msgspec.json.encode(line) + b"\n"


def _begin(order: Order, queue: Queue, on_progress: OnProgress) -> Future[Any]:
    if order.release != VERSION:
        raise InputError(f"The server runs kernelcup {VERSION}, and this is {order.release}. Use the same.")
    if order.task.data_folders:
        raise InputError(f"The inputs of {order.task.name} are files, and a server reads none for a caller.")
    task = replace(order.task, is_untrusted=True)
    timeout_s = order.limits.timeout_s or task.timeout_s(order.choices.mode)
    options = queue.options(order.choices, replace(order.limits, timeout_s=timeout_s))
    match order.kind, order.submissions:
        case "run", [submission]:
            return queue.judge.submit(submission, options, task=task, on_progress=on_progress)
        case "compare", [old, new]:
            return queue.judge.submit_comparison(old, new, options, task=task)
        case "check", []:
            return queue.judge.submit_check(task, options)
    raise InputError(f"An order to {order.kind} cannot have {len(order.submissions)} entries.")
