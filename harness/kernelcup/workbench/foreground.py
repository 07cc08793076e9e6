"""Runs the usual judge against a worker that is started on the user's terminal."""

import contextlib
import functools
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from pathlib import Path
from typing import NoReturn

from msgspec.structs import replace

from kernelcup.diagnosis.endings import describe_end
from kernelcup.model.entry import Entry
from kernelcup.model.errors import InputError
from kernelcup.model.failure import Cause, Rejection
from kernelcup.model.options import Limits, Options
from kernelcup.model.python import python_command
from kernelcup.model.run import Mode
from kernelcup.model.task import Case, Task
from kernelcup.protocol.jobs import Finished, Purpose
from kernelcup.protocol.processes import Ended
from kernelcup.report.terminal import STAGES, Terminal, verdict_style
from kernelcup.runner.builds import BuildFolder
from kernelcup.runner.devices import find_devices
from kernelcup.runner.executor import Executor
from kernelcup.runner.gpus import Device
from kernelcup.runner.judges import Caller
from kernelcup.runner.processes import Launcher, WorkerProcess, environment_for
from kernelcup.sandbox.folders import CACHE_VARIABLES
from kernelcup.workbench.tools import Wrapper, read_wrapper

# It is one line, since debuggers print it.
PROGRAM = "from kernelcup.workbench.worker import main; main(*sys.argv[1:])"
# A kernel's fault is then raised at the line that launched it.
DEBUG_VARIABLES = {"CUDA_LAUNCH_BLOCKING": "1"}
# A person may sit at a breakpoint for as long as they like.
A_YEAR_S = 365 * 86400.0


def debug_entry(task: Task, entry: Entry, options: Options, device_choice: str, wrap: str | None) -> NoReturn:
    """Without a command to `wrap` it in, pdb is the tool."""
    if options.require_sandbox:
        raise InputError("--debug and --wrap run the entry unsandboxed, which --require-sandbox forbids.")
    wrapper, choices = None if wrap is None else read_wrapper(wrap), options.choices
    # Standard output is the tool's, for `ncu --csv > FILE`.
    terminal, device = Terminal(stderr=True), find_devices(device_choice)[0]
    terminal.line(f"{entry.name} on {task.name}, {device.name}", "bold")
    terminal.line(
        "It runs unsandboxed, with your rights and no limits. Nothing is timed or ranked.", "yellow"
    )
    say_waiting = functools.cache(lambda: terminal.line(STAGES["waiting"], "dim"))
    cases = replace(choices, mode=Mode.BENCHMARK).cases(task, device.is_gpu)
    usual = [case for case in cases if case.kind == ("benchmark" if wrapper else "test")] or cases
    cases = usual[:1] if wrapper else usual
    purpose: Purpose = "one call" if wrapper else "score"
    limits = Limits(timeout_s=A_YEAR_S, build_timeout_s=A_YEAR_S)
    with (
        contextlib.closing(ForegroundLauncher(device, wrapper)) as launcher,
        contextlib.closing(Executor(launcher)) as executor,
        contextlib.suppress(CancelledError),
    ):
        caller = Caller(
            on_progress=lambda at: say_waiting() if at.stage == "waiting" else None,
            has_left=lambda: launcher.status == -signal.SIGINT,
        )
        report = executor.execute(task, [entry], cases, purpose, choices, limits, caller, is_timed=False)
        caller.check()
        sys.exit(_conclude(terminal, cases, report.finished, wrapper, launcher.status))
    raise KeyboardInterrupt


def _conclude(
    terminal: Terminal, cases: list[Case], finished: Finished, wrapper: Wrapper | None, status: int | None
) -> int:
    """Says how the cases went, and gives the exit code. `status` is the tool's own."""
    for case in cases[: sum(len(result.tests + result.benchmarks) for result in finished.results)]:
        terminal.line(f"Passed {case}.")
    if failure := finished.failure:
        terminal.line(failure.verdict, verdict_style(failure.verdict))
        terminal.block(str(failure))
        return failure.verdict.exit_code
    if wrapper and status:
        terminal.line(f"But {wrapper.command[0]} ended with status {status}.", "bold red")
    return 1 if status else 0


class ForegroundLauncher(Launcher):
    def __init__(self, device: Device, wrapper: Wrapper | None) -> None:
        super().__init__(device, secret_files=())
        self._wrapper = wrapper
        self._started: ForegroundProcess | None = None

    @property
    def status(self) -> int | None:
        return self._started.process.poll() if self._started else None

    @contextlib.contextmanager
    def worker(
        self, task: Task, entry: Entry, variables: dict[str, str], limits: Limits, sees_gpu: bool = True
    ) -> Iterator[WorkerProcess]:
        wrapper = self._wrapper
        variables = (wrapper.variables if wrapper else DEBUG_VARIABLES) | variables
        kind = "debugged" if wrapper is None else "profiled" if wrapper.warms_up else "wrapped"
        with (
            BuildFolder(entry, ["workbench", sys.prefix, self.device.capability, variables]) as builds,
            tempfile.TemporaryDirectory(prefix="kernelcup-") as scratch,
            contextlib.ExitStack() as stack,
        ):
            # Ctrl-C is the child's to handle: to a debugger it means "stop here".
            stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, lambda *_: None))
            address, home = str(Path(scratch, "judge").resolve()), str(builds.path)
            python = python_command(PROGRAM, kind, address, home)
            caches = {variable: f"{home}/{name}" for variable, name in CACHE_VARIABLES.items()}
            environment = os.environ | environment_for(self.device) | caches | variables
            process = ForegroundProcess(
                [*(wrapper.command if wrapper else ()), *python], environment, address
            )
            self._started = process
            stack.callback(process.end)
            process.await_connection()
            yield WorkerProcess(process, builds)


class ForegroundProcess:
    def __init__(self, command: Sequence[str], environment: dict[str, str], address: str) -> None:
        self.connection = socket.create_server(address, family=socket.AF_UNIX)
        self.process, self._program = subprocess.Popen(command, env=environment), command[0]

    def await_connection(self) -> None:
        with self.connection as listener:
            while not select.select([listener], [], [], 0.1)[0]:
                if self.process.poll() is not None:
                    ending = describe_end(self.end())
                    raise Rejection(Cause.CRASH, f"{self._program} {ending} before the entry had started.")
            self.connection = listener.accept()[0]

    def end(self, grace_s: float = 0.0) -> Ended:
        """It is never killed, since a tool may still be writing its report."""
        self.connection.close()
        return Ended(returncode=self.process.wait())
