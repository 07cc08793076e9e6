"""What a sweep amounted to."""

from typing import Any

from kernelcup.report import text
from kernelcup.report.terminal import Grid, Terminal
from kernelcup.sweep.tally import Tally

COMMONEST_ERRORS = 5


def show_tally(terminal: Terminal, tally: Tally, duration_s: float) -> None:
    entries = text.counted(tally.verdicts.total(), "entry", "entries")
    verdicts = ", ".join(f"{count:,} {verdict}" for verdict, count in tally.verdicts.most_common())
    terminal.line(f"{entries} in {duration_s:,.0f} s: {verdicts}", "bold")
    terminal.line(", ".join(f"fast_{p:g} {fraction:.0%}" for p, fraction in tally.fast_p.items()))
    if tally.recalled:
        terminal.line(f"The store had the results of {tally.recalled:,} already. --again judges them anew.")
    if tally.errors:
        terminal.line()
        rows = [[str(count), kind] for kind, count in tally.errors.most_common(COMMONEST_ERRORS)]
        terminal.table(Grid([">count", "commonest errors"], rows))


def summary_of(tally: Tally) -> dict[str, Any]:
    return {
        "verdicts": dict(tally.verdicts),
        "errors": dict(tally.errors.most_common(COMMONEST_ERRORS)),
        "fast_p": {f"{p:g}": fraction for p, fraction in tally.fast_p.items()},
    }
