"""The server's side of `Judge(server=URL)`."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import msgspec
from msgspec.structs import replace

from kernelcup.model import VERSION
from kernelcup.model.errors import InputError
from kernelcup.protocol.jobs import Progress
from kernelcup.server.evaluate.queue import Queue
from kernelcup.sweep.pool import Order
from kernelcup.sweep.remote import HEARTBEAT_S, Line

ENTRIES_BY_KIND = {"run": 1, "compare": 2, "check": 0}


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
    work = queue.hold(queue.judge.pool.submit(_admitted(order, queue), on_progress))
    return lines()


def encode(line: Line[Any]) -> bytes:
    return msgspec.json.encode(line) + b"\n"


def _admitted(order: Order, queue: Queue) -> Order:
    if order.release != VERSION:
        raise InputError(f"The server runs kernelcup {VERSION}, and this is {order.release}. Use the same.")
    if order.task.data_folders:
        raise InputError(f"The inputs of {order.task.name} are files, and a server reads none for a caller.")
    if len(order.submissions) != ENTRIES_BY_KIND[order.kind]:
        raise InputError(f"An order to {order.kind} cannot have {len(order.submissions)} entries.")
    timeout_s = order.limits.timeout_s or order.task.timeout_s(order.choices.mode)
    options = queue.options(order.choices, replace(order.limits, timeout_s=timeout_s))
    return replace(order, task=replace(order.task, is_untrusted=True), limits=options.limits)
