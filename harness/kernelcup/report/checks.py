"""A run with a row for every case: as text, in the terminal, and in a notebook."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kernelcup.model.feedback import HOW_TO_REPEAT
from kernelcup.model.run import CaseResult, Run, Verdict
from kernelcup.model.task import PASS, TRIAL, describe_params
from kernelcup.report import text
from kernelcup.report.html import TEMPLATES
from kernelcup.report.runs import SHOWN_OUTPUT_LINES, case_columns
from kernelcup.report.scaling import pass_times, scaling_plot
from kernelcup.report.terminal import Grid, Terminal, verdict_style

# One bug tends to fail many cases in the same way, so the later ones get only their first line.
FAILURES_IN_FULL = 2
BACKWARD = (
    "A backward time is that of both passes, less the forward one's. Its whole call and memory are for both."
)


class Paragraph(NamedTuple):
    heading: str
    body: str = ""
    style: str = ""


def show_check(terminal: Terminal, run: Run) -> None:
    terminal.line(_title(run), "bold")
    if cases := _cases(run):
        terminal.table(_grid(cases))
    for heading, body, style in _paragraphs(run):
        terminal.line(heading, style)
        terminal.block(body)


def check_text(run: Run) -> str:
    lines = [text.one_line(_title(run))]
    if cases := _cases(run):
        lines.append(_grid(cases).plain().rstrip("\n"))
    for heading, body, _ in _paragraphs(run):
        lines += [text.one_line(heading), *(f"  {line}" for line in text.printable(body).splitlines())]
    return "\n".join(lines)


def check_html(run: Run) -> str:
    cases = _cases(run)
    return TEMPLATES.get_template("check.html").render(
        title=_title(run),
        grid=_grid(cases) if cases else None,
        cases=cases,
        paragraphs=[paragraph for paragraph in _paragraphs(run) if paragraph.heading],
        plot=scaling_plot(run),
    )


def _title(run: Run) -> str:
    return f"{run.name} against {run.task}, on {run.environment.device}" if run.task else run.name


def _cases(run: Run) -> list[CaseResult]:
    """A case that is both a test and a benchmark has one row, and the trials come last."""
    rows = {repr(case.params): case for case in (*run.tests, *run.benchmarks)}
    return sorted(rows.values(), key=lambda case: TRIAL in case.params)


def _grid(cases: Sequence[CaseResult]) -> Grid:
    given = [{key: value for key, value in case.params.items() if key not in (PASS, TRIAL)} for case in cases]
    headers, labels = case_columns(given) if any(given) else ([], [[] for _ in cases])
    times = [pass_times(case, cases) for case in cases]
    columns = {
        "pass": [case.params.get(PASS, "forward") for case in cases],
        "trial": [case.params.get(TRIAL, "") for case in cases],
        "verdict": [case.verdict.value for case in cases],
        ">error": [_error(case.accuracy.max_absolute_error) for case in cases],
        ">time": [text.duration(own) + "†" * c.bounded for c, (own, _) in zip(cases, times, strict=True)],
        ">speedup": [text.times(other / own if own and other else None) for own, other in times],
        ">whole call": [
            text.duration(c.end_to_end_us if c.proof == "replay" or c.bounded else None) for c in cases
        ],
        ">peak memory": [text.memory(case.peak_memory_bytes) for case in cases],
    }
    shown = {header: cells for header, cells in columns.items() if set(cells) - {"forward", "", "-"}}
    rows = [[*label, *cells] for label, *cells in zip(labels, *shown.values(), strict=True)]
    return Grid([*headers, *shown], rows)


def _paragraphs(run: Run) -> Iterator[Paragraph]:
    cases = _cases(run)
    if any(case.backward_us is not None for case in cases):
        yield Paragraph(BACKWARD, style="dim")
    if any(case.bounded for case in cases):
        yield Paragraph("† Timed by the judge's clock: see the note.", style="dim")
    if printed := run.output.splitlines():
        ending = ", at the end:" if len(printed) > SHOWN_OUTPUT_LINES else ":"
        yield Paragraph("")
        yield Paragraph(f"It printed{ending}", "\n".join(printed[-SHOWN_OUTPUT_LINES:]), "dim")
    failed = [case for case in cases if case.message]
    for number, case in enumerate(failed):
        body = case.message if number < FAILURES_IN_FULL else _telling_line(case.message)
        yield from [Paragraph("")] * (number <= FAILURES_IN_FULL)
        where = f" with {describe_params(case.params)}" if case.params else ""
        yield Paragraph(f"{case.verdict}{where}:", body, "red")
    yield Paragraph("")
    is_told = any(case.message in run.message for case in failed)
    body = "".join(HOW_TO_REPEAT.findall(run.message)).strip() if is_told else run.message
    yield Paragraph(f"{run.verdict}{_tally(run, cases)}", body, verdict_style(run.verdict))
    for note in run.notes:
        first, _, rest = note.partition("\n")
        yield Paragraph(f"Note: {first}", rest, "yellow")


def _tally(run: Run, cases: Sequence[CaseResult]) -> str:
    passed = sum(case.verdict is Verdict.ACCEPTED for case in cases)
    speedup = f", at {text.times(run.speedup)} the reference's speed" if run.speedup else ""
    return f": {passed} of {text.counted(len(cases), 'case')} passed{speedup}" if cases else ""


def _telling_line(message: str) -> str:
    """Gives the line that names the fault, which in a traceback is the first after the frames."""
    lines = (line for line in message.splitlines() if not line.startswith(("Traceback", " ")))
    return next(lines, "")


def _error(error: float | None) -> str:
    return "-" if error is None else f"{error:.1e}" if error else "0"
