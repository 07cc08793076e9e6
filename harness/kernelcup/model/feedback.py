"""A run as a short text for whoever makes the next attempt, usually a model.

It holds no seed and nothing that the entry printed. A value that it quotes belongs to inputs that were drawn
for one call, and never come again.
"""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from kernelcup.model.profile import KernelUse
from kernelcup.model.reward import lacks_own_kernels

if TYPE_CHECKING:
    from kernelcup.model.run import CaseResult, Run

MAX_CHARACTERS = 2000
MESSAGE_CHARACTERS = 1500
LINE_CHARACTERS = 300
NAME_CHARACTERS = 60
SHOWN_KERNELS = 8
NEVER_COMPILED = "A kernel never compiled, and the entry went on without it."

_CASE = re.compile(r"\AIn (?:test|benchmark) \d+(?: \((.*?)\))?: ")
# Runs that were stored before release 0.3 say "replay".
HOW_TO_REPEAT = re.compile(r"\nTo (?:repeat|replay) it: .*", re.S)
_CONTROLS = re.compile(r"\x1b\[[\d;]*m|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def feedback_on(run: "Run") -> str:
    lines = _on_success(run) if run.verdict == "accepted" else _on_failure(run)
    return _shortened(_CONTROLS.sub("", "\n".join(lines)), MAX_CHARACTERS)


def _on_failure(run: "Run") -> Iterator[str]:
    message = HOW_TO_REPEAT.sub("", _CASE.sub("", run.message))
    verdict = run.verdict.replace("_", " ").capitalize()
    opening = f"{verdict}." if run.verdict.is_judgement else "It could not be judged here."
    # The telling line of a traceback is its last, and may be lost when the message is shortened.
    if run.headline and not message.startswith(run.headline):
        opening += f" {_shortened(run.headline, LINE_CHARACTERS)}"
    yield opening
    if run.location:
        lines = run.entry.files.get(run.location.file, "").split("\n")
        code = "".join(lines[run.location.line - 1 : run.location.line]).strip()
        yield f"At line {run.location.line} of {run.location.file}: {_shortened(code, LINE_CHARACTERS)}"
    yield _shortened(message, MESSAGE_CHARACTERS)
    # Which case failed matters only if the entry got another one right.
    cases = (*run.tests, *run.benchmarks)
    failed = [case.params for case in cases if case.verdict != "accepted"]
    if (case := _CASE.match(run.message)) and case[1] and any(other.params not in failed for other in cases):
        yield f"It was right on other cases, and failed with {case[1]}."


def _on_success(run: "Run") -> Iterator[str]:
    if run.score_us is None:
        yield "Correct. It was not timed."
    elif run.speedup is None:
        yield f"Correct, in {run.score_us:,.1f} µs."
    else:
        yield f"Correct, in {run.score_us:,.1f} µs: {run.speedup:.3g} times the speed of the reference."
    if run.own_kernel_share == 0:
        yield "No kernel of its own computes the answer: torch does all the work that counts."
    yield from (_shortened(note, LINE_CHARACTERS) for note in run.notes if note.startswith(NEVER_COMPILED))
    if reason := next((case.not_replayed for case in run.benchmarks if case.not_replayed), None):
        unproven = " Without that, its own kernels earn no credit." if lacks_own_kernels(run) else ""
        yield f"It could not be timed by replay.{unproven} {_shortened(reason, LINE_CHARACTERS)}"
    if run.score_us:
        yield from _where_the_time_goes(
            max(run.benchmarks, key=lambda case: case.time_us or 0.0, default=None)
        )


def _where_the_time_goes(case: "CaseResult | None") -> Iterator[str]:
    if case is None or not case.time_us:
        return
    if case.floor_us:
        yield f"Its slowest case reaches {case.floor_us / case.time_us:.0%} of the card's speed of light."
    # An entry that need not read all of its inputs can be quicker than this floor.
    if case.traffic_floor_us and case.traffic_floor_us <= case.time_us:
        yield (
            f"Reading the inputs and writing the output once takes {case.traffic_floor_us:,.1f} µs at the "
            f"card's peak bandwidth, which is {case.traffic_floor_us / case.time_us:.0%} of its time."
        )
    if case.kernels:
        yield "Its kernels, the longest first:"
        yield from map(_on_kernel, case.kernels[:SHOWN_KERNELS])
    if others := case.kernels[SHOWN_KERNELS:]:
        yield f"- The next {len(others)}: {sum(kernel.time_us for kernel in others):,.1f} µs."


def _on_kernel(kernel: KernelUse) -> str:
    launches = f" in {kernel.count} launches" if kernel.count > 1 else ""
    name = _shortened(kernel.name.removeprefix("void "), NAME_CHARACTERS)
    if not kernel.is_own:
        return f"- {name} (a library's): {kernel.time_us:,.1f} µs{launches}."
    facts = [
        f"{kernel.blocks:,} blocks of {kernel.threads} threads",
        f"{kernel.registers} registers",
        f"{kernel.local_bytes} bytes of spills or local arrays" if kernel.local_bytes else "no spills",
        f"{kernel.shared_bytes:,} bytes of shared memory",
    ]
    if kernel.occupancy and kernel.waves:
        facts += [f"occupancy up to {kernel.occupancy:.0%}", f"{kernel.waves:,.2f} waves"]
    if counted := kernel.counters:
        facts.append(
            f"counted at {counted.memory_bandwidth:.0%} of peak bandwidth, {counted.instruction_issue:.0%} "
            f"of instruction issue, {counted.tensor_cores:.0%} of the tensor cores and "
            f"{counted.achieved_occupancy:.0%} occupancy"
        )
    return f"- {name}: {kernel.time_us:,.1f} µs{launches}; {', '.join(facts)}."


def _shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 4]} ..."
