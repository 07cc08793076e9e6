"""A run as a short text for whoever makes the next attempt, usually a model.

It holds no seed and nothing that the entry printed, so it gives no way to the inputs of any call.
"""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kernelcup.model.run import Run

MAX_CHARACTERS = 2000
MESSAGE_CHARACTERS = 1200
LINE_CHARACTERS = 300

_CASE = re.compile(r"\AIn (?:test|benchmark) \d+ \((.*?)\): ")
_HOW_TO_REPEAT = re.compile(r"\nTo replay it: .*")
_CONTROLS = re.compile(r"\x1b\[[\d;]*m|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def feedback_on(run: "Run") -> str:
    lines = _on_success(run) if run.verdict == "accepted" else _on_failure(run)
    return _shortened(_CONTROLS.sub("", "\n".join(lines)), MAX_CHARACTERS)


def _on_failure(run: "Run") -> Iterator[str]:
    message = _HOW_TO_REPEAT.sub("", _CASE.sub("", run.message))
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
    *passed, failed = [case.params for case in (*run.tests, *run.benchmarks)] or [{}]
    if (case := _CASE.match(run.message)) and any(params != failed for params in passed):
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


def _shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 4]} ..."
