"""Gives a run to whoever asked for it, wherever it was judged."""

import json
import re
from pathlib import Path
from typing import Any

from kernelcup.cli.output import Output, write
from kernelcup.model.profile import Profile
from kernelcup.model.run import Mode, Run
from kernelcup.report.runs import show_run


def present(output: Output, run: Run, trace: Path | None) -> None:
    show_run(output.terminal, run)
    output.json(run)
    if run.mode is Mode.PROFILE and run.profile:
        trace = trace or Path(re.sub(r"[^\w.]+", "-", f"{run.task}-{Path(run.name).stem}") + ".trace.json")
        write(trace, json.dumps(_perfetto_trace(run.profile, run.environment.device)))
        output.terminal.line(f"Wrote {trace}, which Perfetto opens.")
    elif run.mode is Mode.PROFILE and not run.verdict.exit_code:
        output.terminal.line(
            "There is no profile, since it needs a timed call and, on a GPU, CUPTI.", "yellow"
        )


def _perfetto_trace(profile: Profile, device: str) -> dict[str, Any]:
    def named(kind: str, name: str, stream: int = 0) -> dict[str, Any]:
        return {"ph": "M", "name": f"{kind}_name", "pid": 1, "tid": stream, "args": {"name": name}}

    streams = sorted({activity.stream for activity in profile.activities})
    events = [named("process", device), *(named("thread", f"stream {stream}", stream) for stream in streams)]
    for activity in profile.activities:
        times_us = {"ts": activity.start_ns / 1000, "dur": (activity.end_ns - activity.start_ns) / 1000}
        events.append({"ph": "X", "name": activity.name, "pid": 1, "tid": activity.stream, **times_us})
    return {"traceEvents": events, "displayTimeUnit": "ns"}
