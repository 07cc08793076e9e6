"""What a sweep amounted to."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from kernelcup.formats.kernelbench.summary import SPEEDUPS, Level
from kernelcup.model.run import Verdict
from kernelcup.model.statistics import pass_at_k
from kernelcup.report import text
from kernelcup.report.terminal import Grid, Terminal
from kernelcup.sweep.summary import FAST_P_SPEEDUPS, SweepCounts, TaskCounts, fast_p

COMMONEST_ERRORS = 5
SHOWN_K = (1, 5, 10, 100)
SHOWN_TASKS = SHOWN_DIFFERENCES = 20


def show_counts(terminal: Terminal, counts: SweepCounts, duration_s: float) -> None:
    summary, levels = _summary(counts.tasks.values()), counts.levels()
    verdicts = ", ".join(f"{count:,} {verdict}" for verdict, count in summary["verdicts"].items())
    terminal.line(
        f"{text.counted(counts.entries, 'entry', 'entries')} in {duration_s:,.0f} s: {verdicts}", "bold"
    )
    # Side by side, two definitions of fast_p would only confuse.
    is_by_level = levels and len(counts.tasks) > 1
    if not is_by_level:
        shown = _measured(FAST_P_SPEEDUPS, counts)
        shares = [f"fast_{p} {share:.0%}" for p, share in summary["fast_p"].items() if float(p) in shown]
        shares += [f"pass@{k} {share:.0%}" for k, share in summary["pass_at_k"].items() if int(k) in SHOWN_K]
        terminal.line(", ".join(shares))
        if counts.difference_count:
            published = summary["fast_p_as_published"].items()
            shares = [f"fast_{p} {share:.0%}" for p, share in published if float(p) in shown]
            terminal.line(f"By the format's own rule alone: {', '.join(shares)}")
    if counts.reused:
        terminal.line(f"The store had the results of {counts.reused:,} already. --again judges them anew.")
    if is_by_level:
        terminal.line()
        _show_levels(terminal, levels, _measured(SPEEDUPS, counts))
    elif len(counts.tasks) > 1:
        terminal.line()
        _show_tasks(terminal, counts.tasks, _measured(FAST_P_SPEEDUPS[2:], counts))
    if constant := [name for name, task in counts.tasks.items() if task.is_constant]:
        terminal.line(f"fast_p and pass@k leave out what has a constant answer: {', '.join(constant)}.")
    if counts.differences:
        terminal.line()
        _show_differences(terminal, counts)
    if summary["errors"]:
        terminal.line()
        rows = [[str(count), kind] for kind, count in summary["errors"].items()]
        terminal.table(Grid([">count", "commonest errors"], rows))


def summary_of(counts: SweepCounts) -> dict[str, Any]:
    by_task = {name: _summary([task]) for name, task in counts.tasks.items()}
    by_level = {
        name: level._asdict() | _shares(level.fast_p, level.fast_p_as_published, level.pass_at_k)
        for name, level in counts.levels().items()
    }
    differences = [difference._asdict() for difference in counts.differences]
    return _summary(counts.tasks.values()) | {
        "tasks": by_task,
        "levels": by_level,
        "differences": differences,
    }


def _measured(speedups: Sequence[float], counts: SweepCounts) -> list[float]:
    """Where nothing was timed, a share of 0% would read as if every entry were slow."""
    return [p for p in speedups if p == 0 or counts.has_speedups]


def _show_levels(terminal: Terminal, levels: dict[str, Level], speedups: list[float]) -> None:
    columns = levels.values()
    rows = [
        ["attempted", *(f"{level.attempted} of {level.problems}" for level in columns)],
        ["entries not judged", *(f"{level.unjudged:,}" for level in columns)],
        *([f"fast_{p:g}", *(f"{level.fast_p[p]:.0%}" for level in columns)] for p in speedups),
        *(
            [f"fast_{p:g} as published", *(f"{level.fast_p_as_published[p]:.0%}" for level in columns)]
            for p in speedups
        ),
        *(
            [f"pass@{k}", *(f"{level.pass_at_k[k]:.0%}" if k in level.pass_at_k else "" for level in columns)]
            for k in SHOWN_K
        ),
    ]
    terminal.table(Grid(["", *(f">{name}" for name in levels)], [row for row in rows if any(row[1:])]))


def _show_differences(terminal: Terminal, counts: SweepCounts) -> None:
    entries = text.counted(counts.difference_count, "entry", "entries")
    terminal.line(f"The format's own rule gives another verdict on {entries}:")
    rows = [
        [found.name, found.task, "accepted" if found.as_published else "refused", found.verdict, found.why]
        for found in counts.differences[:SHOWN_DIFFERENCES]
    ]
    terminal.table(Grid(["entry", "task", "as published", "here", "why"], rows), counts.difference_count)


def _show_tasks(terminal: Terminal, tasks: dict[str, TaskCounts], speedups: list[float]) -> None:
    rows = [
        [
            name or "(none)",
            f"{task.verdicts.total():,}",
            f"{task.verdicts[Verdict.ACCEPTED]:,}",
            *(f"{fast_p([task])[p]:.0%}" for p in speedups),
        ]
        for name, task in list(tasks.items())[:SHOWN_TASKS]
    ]
    headers = ["task", ">entries", ">accepted", *(f">fast_{p:g}" for p in speedups)]
    terminal.table(Grid(headers, rows), len(tasks))


def _summary(tasks: Collection[TaskCounts]) -> dict[str, Any]:
    verdicts: Counter[Verdict] = Counter()
    errors: Counter[str] = Counter()
    for task in tasks:
        verdicts.update(task.verdicts)
        errors.update(task.errors)
    # One line that names no task would otherwise weigh as much as a whole task.
    found = [task for task in tasks if task.version]
    tries = [
        (task.verdicts.total(), task.verdicts[Verdict.ACCEPTED]) for task in found if not task.is_constant
    ]
    return {
        "verdicts": dict(verdicts.most_common()),
        "errors": dict(errors.most_common(COMMONEST_ERRORS)),
        **_shares(fast_p(found), fast_p(found, as_published=True), pass_at_k(tries)),
    }


def _shares(
    fast: dict[float, float], published: dict[float, float], passing: dict[int, float]
) -> dict[str, dict[str, float]]:
    return {
        "fast_p": {f"{p:g}": share for p, share in fast.items()},
        "fast_p_as_published": {f"{p:g}": share for p, share in published.items()},
        "pass_at_k": {str(k): share for k, share in passing.items()},
    }
