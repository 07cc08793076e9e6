"""Two entries side by side: their times, and their sources."""

import difflib
import re
from collections.abc import Iterator

from kernelcup.model.entry import Entry
from kernelcup.model.run import Verdict
from kernelcup.report import text
from kernelcup.report.runs import case_columns, show_verdict
from kernelcup.report.terminal import Grid, Terminal
from kernelcup.results.compare import Comparison, Ratio

CONTEXT_LINES = 3
OUTCOME_STYLES = {"faster": "bold green", "slower": "bold red", "same": "bold", "inconclusive": "bold yellow"}
LINE_STYLES = {"+": "green", "-": "red", "@": "cyan", "=": "bold"}

_LINE = re.compile(r".*\n|.+")


def show_comparison(terminal: Terminal, comparison: Comparison) -> None:
    old, new = comparison.old, comparison.new
    terminal.line(f"{old.name} (old) and {new.name} (new) on {new.task}, {new.environment.device}", "bold")
    terminal.line()
    if comparison.ratio is None:
        for label, run in (("Old", old), ("New", new)):
            terminal.line(f"{label}:", "dim")
            show_verdict(terminal, run)
        are_timed = old.score_us and new.score_us and old.verdict is new.verdict is Verdict.ACCEPTED
        reason = "they are not on the same board and cases" if are_timed else "both must be timed"
        terminal.line(f"inconclusive: {reason}.", OUTCOME_STYLES["inconclusive"])
        return
    headers, labels = case_columns([case.params for case in comparison.cases])
    rows = [
        [*label, text.duration(case.old_us), text.duration(case.new_us), _ratio(case), case.outcome]
        for label, case in zip(labels, comparison.cases, strict=True)
    ]
    terminal.table(Grid([*headers, ">old", ">new", ">new / old", ""], rows))
    terminal.line()
    show_change(terminal, comparison)
    for note in dict.fromkeys(old.notes + new.notes):
        terminal.line(f"Note: {note}", "yellow")


def show_change(terminal: Terminal, comparison: Comparison, opening: str = "") -> None:
    if comparison.ratio is not None:
        scores = f"{text.duration(comparison.old.score_us)} to {text.duration(comparison.new.score_us)}"
        change = f"{comparison.outcome}: {scores}, a ratio of {_ratio(comparison)}"
        terminal.line(opening + change, OUTCOME_STYLES[comparison.outcome])


def show_source_diff(terminal: Terminal, lines: list[str]) -> None:
    for line in lines or ["The sources are the same."]:
        terminal.block(line, LINE_STYLES.get(line[0], ""))


def source_diff(old: Entry, new: Entry) -> list[str]:
    if len(old.files) == len(new.files) == 1:
        pairs = [(*old.files, *new.files)]
    else:
        pairs = [(name, name) for name in sorted(old.files.keys() | new.files.keys())]
    lines = []
    for old_name, new_name in pairs:
        before, after = old.files.get(old_name, ""), new.files.get(new_name, "")
        if before != after:
            lines.append(f"=== {new_name}" if old_name == new_name else f"=== {old_name} → {new_name}")
            lines += _folded_diff(_LINE.findall(before), _LINE.findall(after))
    return lines


def _folded_diff(before: list[str], after: list[str]) -> Iterator[str]:
    def fold(until: int) -> list[str]:
        return [f"@@ {text.counted(until - shown, 'unchanged line')} @@"] if until > shown else []

    shown = 0
    for group in difflib.SequenceMatcher(None, before, after).get_grouped_opcodes(CONTEXT_LINES):
        yield from fold(group[0][1])
        for kind, old_start, old_end, new_start, new_end in group:
            yield from _marked(" " if kind == "equal" else "-", before[old_start:old_end])
            if kind != "equal":
                yield from _marked("+", after[new_start:new_end])
        shown = group[-1][2]
    yield from fold(len(before))


def _marked(sign: str, lines: list[str]) -> Iterator[str]:
    yield from (f"{sign} {line}".removesuffix("\n") for line in lines)
    if sign != " " and lines and not lines[-1].endswith("\n"):
        yield "\\ No newline at the end of the file"


def _ratio(ratio: Ratio) -> str:
    assert ratio.interval is not None
    return f"{ratio.ratio:.3f} ({ratio.interval[0]:.3f} to {ratio.interval[1]:.3f})"
