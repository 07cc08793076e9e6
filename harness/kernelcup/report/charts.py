"""Where the marks of the page's charts go. The template draws them."""

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from kernelcup.model.run import Run
from kernelcup.model.submission import moment
from kernelcup.report import text
from kernelcup.report.runs import case_columns
from kernelcup.results.ranking import Row

MOST_TICKS = 7
MOST_MARKS = 200


class Mark(NamedTuple):
    x: float
    y: float
    """`x` and `y` are in percent of the plot."""
    label: str
    series: int = 0


class LogAxis:
    """The axis is logarithmic, since the times on a board differ by factors."""

    def __init__(self, times_us: Sequence[float]) -> None:
        self._low, self._high = math.log10(min(times_us)) - 0.2, math.log10(max(times_us)) + 0.2

    def place(self, time_us: float) -> float:
        return round(100 * (math.log10(time_us) - self._low) / (self._high - self._low), 2)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        decades = range(math.floor(self._low), math.ceil(self._high) + 1)
        for steps in ((1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,)):
            values = [step * 10.0**decade for decade in decades for step in steps]
            values = [value for value in values if 0 <= self.place(value) <= 100]
            if len(values) <= MOST_TICKS:
                break
        return [(self.place(value), f"{value:,.10g} µs") for value in values]


class CaseChart(NamedTuple):
    cases: list[tuple[str, list[Mark]]]
    ticks: list[tuple[float, str]]


class RecordChart(NamedTuple):
    marks: list[Mark]
    steps: str
    ticks: list[tuple[float, str]]
    first: str
    last: str


def case_chart(runs: Sequence[Run]) -> CaseChart | None:
    times_us = [case.time_us for run in runs for case in run.benchmarks if case.time_us]
    if not times_us:
        return None
    axis = LogAxis(times_us)
    headers, rows = case_columns([case.params for case in runs[0].benchmarks])
    names = [f"{header[1:]}=" if header[0] == ">" else "" for header in headers]
    cases = [(" ".join(map(operator.add, names, row)), list[Mark]()) for row in rows]
    for series, run in enumerate(runs):
        for (_, marks), case in zip(cases, run.benchmarks, strict=False):
            if case.time_us:
                label = f"{text.name(run.author)}: {text.duration(case.time_us)}"
                marks.append(Mark(axis.place(case.time_us), 50, label, series))
    return CaseChart(cases, axis.ticks)


def record_chart(records: list[Row], until: str) -> RecordChart:
    axis, start = LogAxis([row.score_us for row in records]), moment(records[0].created)
    span_s = max((moment(until) - start).total_seconds(), 1.0)
    marks = [
        Mark(
            round(2 + 94 * (moment(row.created) - start).total_seconds() / span_s, 2),
            100 - axis.place(row.score_us),
            f"{text.name(row.author)}: {text.duration(row.score_us)} on {text.date(row.created)}",
        )
        for row in records[:: math.ceil(len(records) / MOST_MARKS)][:-1] + records[-1:]
    ]
    steps = f"M{marks[0].x} {marks[0].y} " + " ".join(f"H{mark.x} V{mark.y}" for mark in marks[1:]) + " H100"
    ticks = [(100 - place, label) for place, label in axis.ticks]
    return RecordChart(marks, steps, ticks, text.date(records[0].created), text.date(until))
