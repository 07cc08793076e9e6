"""One run, in the terminal."""

from collections.abc import Iterator, Sequence

from kernelcup.model.profile import KernelTotal, Profile
from kernelcup.model.run import CaseResult, Run, Verdict
from kernelcup.model.submission import name_key
from kernelcup.model.task import Params, describe_params
from kernelcup.report import text
from kernelcup.report.terminal import Grid, Terminal, verdict_style
from kernelcup.results.contests import Phase
from kernelcup.results.counting import Exclusion, StoredRun
from kernelcup.results.ranking import Board
from kernelcup.results.store import Summary

SHOWN_OUTPUT_LINES = 20
KERNEL_NAME_CHARACTERS = 60


def show_run(terminal: Terminal, run: Run) -> None:
    terminal.line(f"{run.name} on {run.task}, {run.environment.device}", "bold")
    if passed := [case for case in run.tests if case.verdict is Verdict.ACCEPTED]:
        terminal.line(f"Passed {text.counted(len(passed), 'test')}{_tolerance_used(passed)}.")
    if timed := [case for case in run.benchmarks if case.time_us]:
        terminal.line()
        terminal.table(case_grid(timed))
        for footnote in case_footnotes(timed):
            terminal.line(footnote, "dim")
    elif checked := [case for case in run.benchmarks if case.verdict is Verdict.ACCEPTED]:
        terminal.line(f"Passed {text.counted(len(checked), 'benchmark')}, untimed{_tolerance_used(checked)}.")
    if run.profile:
        terminal.line()
        terminal.table(profile_grid(run.profile))
    if printed := run.output.splitlines():
        terminal.line()
        terminal.line("It printed" + (", at the end:" if len(printed) > SHOWN_OUTPUT_LINES else ":"), "dim")
        terminal.block("\n".join(printed[-SHOWN_OUTPUT_LINES:]), "dim")
    terminal.line()
    show_verdict(terminal, run)


def show_record(terminal: Terminal, stored: StoredRun) -> None:
    show_run(terminal, run := stored.run)
    if withdrawal := stored.withdrawn:
        terminal.line(f"Withdrawn on {text.date(withdrawal.created)}: {withdrawal.reason}", "bold red")
    elif stored.excluded:
        terminal.line(f"It does not count, because {stored.excluded.reason}.", "bold yellow")
    terminal.line()
    terminal.line(f"Run {run.id} by {run.author}, {text.date(run.created)} UTC, seed {run.seed}", "dim")
    versions = {"task version": run.task_version, **run.environment.versions}
    terminal.line(", ".join(f"{name} {version}" for name, version in versions.items()), "dim")
    for name, source in run.entry.files.items():
        terminal.line()
        terminal.line(name, "bold")
        terminal.block(source)


def show_verdict(terminal: Terminal, run: Run) -> None:
    terminal.line(f"{run.verdict}{_score(run)}", verdict_style(run.verdict))
    terminal.block(run.message)
    for note in run.notes:
        first, _, rest = note.partition("\n")
        terminal.line(f"Note: {first}", "yellow")
        terminal.block(rest, "yellow")


def placing(run: Run, team: str, boards: Sequence[Board], phase: Phase, excluded: Exclusion | None) -> str:
    """Says where a run has put its team on these boards, or why it is on none."""
    if not run.ranked:
        return f"Not ranked{': the seed, cases or variables were set' if run.altered else ''}."
    if excluded:
        return f"It is on no board, because {excluded.reason}."
    rows = next((board.rows for board in boards if board.key == Summary.of(run).board), [])
    words = []
    if own := next((row for row in rows if name_key(row.author) == name_key(team)), None):
        place = f"rank {own.rank} of {len(rows)}"
        if own.gap:
            place += f", {own.gap:.1%} behind the leader{' but within the noise' if own.rank == 1 else ''}"
        best = "" if own.id == run.id else f", with another run of {text.duration(own.score_us)}"
        words.append(f"{text.name(team)} holds {place}{best}.")
    if phase is Phase.FROZEN:
        words.append("The boards are frozen: what was sent since counts, and shows at the deadline.")
    return " ".join(words) or "It is on no public board."


def case_footnotes(cases: Sequence[CaseResult]) -> Iterator[str]:
    """Explains the marks that `case_grid` makes."""
    if any(case.stopped == "budget" for case in cases):
        yield "* Sampling stopped at its budget, before the time was as precise as wanted."
    if any(case.bounded for case in cases):
        yield "† Timed by the judge's clock: see the note."


def case_columns(cases: Sequence[Params]) -> tuple[list[str], list[list[str]]]:
    """Makes a column for each parameter that tells the cases apart."""
    keys = list(dict.fromkeys(key for params in cases for key in params if key != "workload"))
    varying = [key for key in keys if any(params.get(key) != cases[0].get(key) for params in cases)]
    if not varying:
        return ["case"], [[describe_params(params)] for params in cases]
    return [f">{key}" for key in varying], [
        [str(params.get(key, "-")) for key in varying] for params in cases
    ]


def case_grid(cases: Sequence[CaseResult]) -> Grid:
    headers, labels = case_columns([case.params for case in cases])
    rows = []
    for label, case in zip(labels, cases, strict=True):
        assert case.time_us
        low_us, high_us = case.interval_us or (case.time_us, case.time_us)
        rows.append(
            [
                *label,
                text.duration(case.time_us) + ("†" if case.bounded else ""),
                text.error((high_us - low_us) / 2, case.time_us),
                text.duration(case.end_to_end_us),
                text.times(case.baseline_us and case.baseline_us / case.time_us),
                text.share(case.floor_us and case.floor_us / case.time_us),
                f"{len(case.samples_us)}{'*' if case.stopped == 'budget' else ' '}",
            ]
        )
    return Grid([*headers, ">time", ">", ">end to end", ">speedup", ">of light", ">samples"], rows)


def profile_grid(profile: Profile) -> Grid:
    total_us = sum(kernel.time_us + kernel.gap_us for kernel in profile.kernels) or 1.0
    has_launches = any(kernel.grid for kernel in profile.kernels)
    rows = [
        [
            kernel.name.removeprefix("void ")[:KERNEL_NAME_CHARACTERS],
            str(kernel.count),
            text.duration(kernel.time_us),
            text.share(kernel.time_us / total_us),
            text.duration(kernel.gap_us),
            *(_launch_cells(kernel) if has_launches else []),
        ]
        for kernel in profile.kernels
    ]
    launch_headers = [">grid", ">block", ">registers", ">shared"] if has_launches else []
    return Grid(["kernel", ">count", ">time", ">share", ">gap before", *launch_headers], rows)


def _launch_cells(kernel: KernelTotal) -> list[str]:
    if kernel.grid is None or kernel.block is None:
        return ["-"] * 4
    shapes = [
        "×".join(map(str, shape)).removesuffix("×1").removesuffix("×1")
        for shape in (kernel.grid, kernel.block)
    ]
    return [*shapes, str(kernel.registers), f"{kernel.shared_bytes:,} B"]


def _tolerance_used(cases: Sequence[CaseResult]) -> str:
    worst = max((case.accuracy for case in cases), key=lambda accuracy: accuracy.share_outside or 0.0)
    if worst.share_outside and worst.share_allowed_outside:
        matched, required = 1 - worst.share_outside, 1 - worst.share_allowed_outside
        return f", with {matched:.2%} of the elements within the tolerance, where {required:.0%} must be"
    shares = [case.accuracy.tolerance_used for case in cases if case.accuracy.tolerance_used is not None]
    return f", using {text.share(max(shares))} of the tolerance" if shares else ""


def _score(run: Run) -> str:
    if run.score_us is None:
        return ""
    parts = [f"{text.duration(run.score_us)} {text.error(run.uncertainty_us, run.score_us)}"]
    if run.speedup:
        parts.append(f"{text.times(run.speedup)} the baseline's speed")
    if run.speed_of_light:
        parts.append(f"{text.share(run.speed_of_light)} of the speed of light")
    if run.own_kernel_share is not None and run.own_kernel_share < 1:
        parts.append(f"{run.own_kernel_share:.0%} in its own kernels")
    return f": {', '.join(parts)}"
