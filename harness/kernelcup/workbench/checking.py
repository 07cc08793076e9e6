"""The workbench's first process: it makes the inputs and checks the outputs, as a judge would."""

import contextlib
import os
import pdb
import signal
import sys
import traceback
from functools import partial
from pathlib import Path

import torch
from msgspec.structs import replace

from kernelcup.judge.problem import JudgeOutOfMemory, Problem
from kernelcup.judge.seeds import Seeds, model_seed
from kernelcup.model.failure import Cause, Failure, Rejection
from kernelcup.model.task import Case
from kernelcup.protocol.processes import Ended
from kernelcup.runner.processes import describe_end
from kernelcup.sandbox.fork_server import CACHE_VARIABLES
from kernelcup.workbench.calling import LoadedEntry
from kernelcup.workbench.foreground import attend, ending_quietly, python_command
from kernelcup.workbench.orders import INPUTS_FILE, OUTPUT_FILE, Finding, Order, leave, take
from kernelcup.workbench.tools import Wrapper


def main(name: str) -> None:
    folder = Path(name)
    order = take(Order, folder)
    assert order
    os.environ.update({variable: str(Path(order.home, part)) for variable, part in CACHE_VARIABLES.items()})
    with ending_quietly():
        leave(_Session(order, folder).run(), folder)


class _Session:
    def __init__(self, order: Order, folder: Path) -> None:
        self._order, self._folder = order, folder
        self._seeds = Seeds(order.seed)
        self._passed: list[Case] = []
        self._case: Case | None = None
        self._tool_status = 0

    def run(self) -> Finding:
        try:
            self._check_cases()
            return Finding(self._passed, None, self._tool_status)
        except Rejection as rejection:
            failure = rejection.failure
        except JudgeOutOfMemory:
            failure = Failure(Cause.CASE_TOO_LARGE, "The task ran out of memory here.")
        return Finding(self._passed, replace(failure, case=self._case), self._tool_status)

    def _check_cases(self) -> None:
        order = self._order
        (self._folder / "task").mkdir()
        with contextlib.chdir(self._folder / "task"):
            problem = Problem(order.task, torch.device("cuda", 0) if order.on_gpu else torch.device("cpu"))
        problem.begin_run(model_seed(order.seed))
        call = (
            partial(self._call_wrapped, order.wrapper)
            if order.wrapper
            else LoadedEntry(order, _post_mortem).call
        )
        for case in order.cases:
            self._case = case
            # That of the case's first call in a run.
            seed = self._seeds.draw(case.kind, case.number, "plain", 0, bits=problem.seed_bits(case.params))
            output = call(problem.generate(case.params, seed, poisoned=case.kind == "test"))
            # The entry may have overwritten its inputs.
            match = problem.judge_output(case.params, seed, problem.generate(case.params, seed), output)
            if not match.passed:
                raise Rejection(match.cause, match.message)
            self._passed.append(case)

    def _call_wrapped(self, wrapper: Wrapper, data: object) -> object:
        torch.save(data, self._folder / INPUTS_FILE)
        self._tool_status = attend([*wrapper.command, *python_command("calling", self._folder)], {})
        if (finding := take(Finding, self._folder)) and finding.failure:
            raise Rejection(finding.failure.cause, finding.failure.message)
        if self._tool_status == -signal.SIGINT:
            raise KeyboardInterrupt
        if not (self._folder / OUTPUT_FILE).is_file():
            ending = describe_end(Ended(returncode=self._tool_status))
            raise Rejection(Cause.CRASH, f"{wrapper.command[0]} {ending} before the entry had returned.")
        return torch.load(self._folder / OUTPUT_FILE)


def _post_mortem(error: BaseException) -> None:
    print(*traceback.format_exception_only(error), sep="", end="", file=sys.stderr)
    pdb.post_mortem(error.__traceback__)
