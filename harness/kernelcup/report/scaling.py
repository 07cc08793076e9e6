"""A plot of time against size, with the reference beside the function."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kernelcup.model.errors import InputError, suggestion
from kernelcup.model.run import CaseResult, Run
from kernelcup.model.task import PASS, Params, describe_params
from kernelcup.report import text
from kernelcup.report.charts import LogAxis, Mark
from kernelcup.report.html import TEMPLATES
from kernelcup.results.every_case import forward_of

MOST_PANELS = 24
# Closer than this, in percent of the plot, the labels of two sizes would overlap.
LEAST_LABEL_DISTANCE = 14


class Plot(NamedTuple):
    """An SVG picture, which a notebook shows by itself and a script can save."""

    svg: str

    def save(self, path: str | Path) -> None:
        Path(path).write_text(self.svg, encoding="utf-8")

    def __repr__(self) -> str:
        return "<A plot of time against size. Save it with .save('plot.svg')>"

    def _repr_svg_(self) -> str:
        return self.svg


class Panel(NamedTuple):
    title: str
    lines: list[list[Mark]]
    """The function's line comes first, and then the reference's."""
    sizes: list[tuple[float, str]]
    times: list[tuple[float, str]]


def pass_times(case: CaseResult, cases: Sequence[CaseResult]) -> tuple[float | None, float | None]:
    """Gives the function's time and the reference's, for the case's pass alone."""
    if PASS not in case.params:
        return case.time_us, case.baseline_us
    forward = forward_of(case, cases)
    if not (forward and forward.baseline_us and case.baseline_us and case.baseline_us > forward.baseline_us):
        return case.backward_us, None
    return case.backward_us, case.baseline_us - forward.baseline_us


def plot(run: Run, size: str | None) -> Plot:
    sizes = _size_keys(run)
    if size is not None and size not in sizes and sizes:
        raise InputError(f"'{size}' is no size that differs between timed cases.{suggestion(size, sizes)}")
    if (drawn := scaling_plot(run, size)) is None:
        raise InputError("A plot takes timed cases of at least two sizes, and this run has none.")
    return drawn


def scaling_plot(run: Run, size: str | None = None) -> Plot | None:
    """Each combination of the other keys has a panel. By default the size with most values is used."""
    if not (sizes := _size_keys(run)):
        return None
    key = size or sizes[0]
    timed = [case for case in run.benchmarks if case.time_us and _extent(case.params.get(key))]
    groups = _grouped(timed, [key])
    if all(len(group) == 1 for group in groups.values()):
        # The sizes grow together, as those of square matrices do.
        groups = _grouped(timed, sizes)
    panels = [_panel(title, key, group, run) for title, group in list(groups.items())[:MOST_PANELS]]
    if not (drawn := [panel for panel in panels if panel]):
        return None
    template = TEMPLATES.get_template("scaling.svg")
    return Plot(template.render(panels=drawn, key=key, names=[text.name(run.name), text.name(run.task)]))


def _size_keys(run: Run) -> list[str]:
    extents: dict[str, set[float]] = {}
    for key, value in (pair for case in run.benchmarks if case.time_us for pair in case.params.items()):
        if extent := _extent(value):
            extents.setdefault(key, set()).add(extent)
    return sorted((key for key in extents if len(extents[key]) > 1), key=lambda key: -len(extents[key]))


def _extent(value: object) -> float:
    """A shape counts as its number of elements, and what is no size as 0."""
    sizes = value if isinstance(value, list) else [value]
    return math.prod(sizes) if all(type(size) is int and size > 0 for size in sizes) else 0  # type: ignore[arg-type]


def _grouped(cases: Sequence[CaseResult], along: Sequence[str]) -> dict[str, list[CaseResult]]:
    groups: dict[str, list[CaseResult]] = {}
    for case in cases:
        others: Params = {key: value for key, value in case.params.items() if key not in along}
        groups.setdefault(describe_params(others) if others else "", []).append(case)
    return groups


def _panel(title: str, key: str, cases: list[CaseResult], run: Run) -> Panel | None:
    points = sorted(
        ((_extent(case.params[key]), case.params[key], pass_times(case, run.benchmarks)) for case in cases),
        key=lambda point: point[0],
    )
    if not (every_time := [time_us for *_, times in points for time_us in times if time_us]):
        return None
    axis, least, span = LogAxis(every_time), points[0][0], math.log(points[-1][0] / points[0][0])

    def place(extent: float) -> float:
        return round(6 + 88 * math.log(extent / least) / span, 2) if span else 50.0

    lines = [
        [
            Mark(place(extent), 100 - axis.place(time_us), f"{key}={value}: {text.duration(time_us)}")
            for extent, value, times in points
            if (time_us := times[side])
        ]
        for side in (0, 1)
    ]
    sizes: list[tuple[float, str]] = []
    for extent, value, _ in points:
        if not sizes or place(extent) - sizes[-1][0] >= LEAST_LABEL_DISTANCE:
            sizes.append(
                (place(extent), "×".join(map(str, value)) if isinstance(value, list) else str(value))
            )
    return Panel(title, lines, sizes, [(100 - y, label) for y, label in axis.ticks])
