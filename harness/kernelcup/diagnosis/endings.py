"""Decides whose fault it is when a process fails to start or dies, or when memory or the disk runs out."""

import contextlib
import signal
from collections.abc import Iterator

from kernelcup.model.failure import Cause, Failure, Rejection
from kernelcup.model.run import Verdict
from kernelcup.model.task import Case
from kernelcup.protocol.processes import MAX_OUTPUT_BYTES, MAX_PROCESSES, Ended

GIGABYTE = 1e9
JUDGE_OUT_OF_MEMORY = Failure(
    Cause.CASE_TOO_LARGE, "The judge ran out of memory, which is not the entry's fault."
)


def lost_worker(ended: Ended, case: Case | None, memory_limit_bytes: int) -> Failure:
    """Without a case, the entry was still being loaded."""
    limit_gb = memory_limit_bytes / GIGABYTE
    cause, event = {
        "memory": (
            Cause.HOST_MEMORY,
            f"used over {limit_gb:.3g} GB of the host's memory (see --memory-limit)",
        ),
        "processes": (Cause.TOO_MANY_PROCESSES, f"ran over {MAX_PROCESSES} processes at once"),
        "output": (Cause.TOO_MUCH_OUTPUT, f"printed over {MAX_OUTPUT_BYTES >> 20} MiB"),
        None: (Cause.CRASH if case else Cause.IMPORT_FAILED, describe_end(ended)),
    }[ended.exceeded]
    return Failure(cause, f"The entry's process {event}.", case)


def lost_judge(ended: Ended) -> Rejection:
    if ended.exceeded == "memory":
        message = "The task needs more of the host's memory than is free. The entry is not at fault."
        return Rejection(Cause.CASE_TOO_LARGE, message)
    return Rejection(Cause.JUDGE_FAILED, f"The judge {describe_end(ended)}.\n{ended.output}".rstrip())


def worker_not_started(details: str) -> Rejection:
    return Rejection(Cause.JUDGE_FAILED, f"The worker failed before it loaded the entry. {details}")


@contextlib.contextmanager
def blaming_the_machine() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Rejection(Cause.MACHINE_FAILED, f"The run could not be set up: {error}") from None


def failed_self_test(failure: Failure) -> Rejection:
    """The self-test's entry is ours, so what would be an entry's fault is the machine's."""
    return Rejection(Cause.MACHINE_FAILED if failure.verdict.is_judgement else failure.cause, failure.message)


@contextlib.contextmanager
def blaming_the_recorder() -> Iterator[None]:
    """An entry is recorded only after it has passed the same case, so the recorder is what is new."""
    try:
        yield
    except Rejection as rejection:
        if rejection.failure.cause is not Cause.CRASH:
            raise
        message = (
            "The worker crashed while it recorded a call that the entry had passed without the recorder."
        )
        raise Rejection(Cause.JUDGE_FAILED, message) from None


def minding_the_disk(failure: Failure, damage: str | None) -> Failure:
    """`damage` is what has happened to the build folder that would fail any build."""
    if damage and failure.verdict in (Verdict.COMPILE_ERROR, Verdict.RUNTIME_ERROR, Verdict.JUDGE_ERROR):
        return Failure(Cause.MACHINE_FAILED, f"{damage}, so the entry was not judged.\n{failure}")
    return failure


def out_of_gpu_memory(
    free_bytes: int, needed_bytes: int | None, is_still_held: bool, details: str
) -> Failure:
    """`needed_bytes` is what judging the reference takes, or None if even that does not fit."""
    if is_still_held or (needed_bytes is not None and needed_bytes <= free_bytes):
        return Failure(Cause.GPU_MEMORY, f"The entry used up the GPU's memory.\n{details}".rstrip())
    amount = f"about {needed_bytes / GIGABYTE:.1f} GB" if needed_bytes else "more than that"
    return Failure(
        Cause.CASE_TOO_LARGE,
        f"This card is too small for the case, which is not the entry's fault: it has "
        f"{free_bytes / GIGABYTE:.1f} GB free, and judging the case takes {amount}.",
    )


def describe_end(ended: Ended) -> str:
    if ended.returncode is None:
        return "closed its connection"
    if ended.returncode >= 0:
        return f"exited with status {ended.returncode}"
    number = -ended.returncode
    name = signal.Signals(number).name if number in tuple(signal.Signals) else f"signal {number}"
    return f"was killed by {name} ({signal.strsignal(number)})"
