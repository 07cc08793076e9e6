"""Each kernel language's starter: our time beside CUPTI's, and its verdict as a KernelBench solution.

python benchmarks/languages.py [cute] [cutile] [helion] [tilelang] [--only times|kernelbench]

It needs a GPU, and the extras of the languages that are named.
"""

import argparse
import importlib
import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from kernelcup import Judge, Mode, Options, Run
from kernelcup.cuda.driver import call, cuda
from kernelcup.cuda.programs import L2Flush, Program
from kernelcup.cuda.record.recorder import Recorder
from kernelcup.cuda.replay.addresses import HeldRange
from kernelcup.cuda.replay.context import Context
from kernelcup.cuda.replay.launches import Launches
from kernelcup.cuda.tape import Span, Tape

ROOT = Path(__file__).parents[1]
TASK = "rmsnorm_h2048"
STARTERS = {path.stem.removeprefix("starter_"): path for path in ROOT.glob(f"reference/{TASK}/starter_*.py")}
PLACES, LAUNCHES_PER_PLACE = 20, 4
ROWS_IN_A_PAGE = 512
MOST_DIFFERENCE = 0.03

PROBLEM = """import torch

class Model(torch.nn.Module):
    def forward(self, x, weight):
        values = x.float()
        return (values * torch.rsqrt(values.square().mean(-1, keepdim=True) + 1e-6) * weight).to(x.dtype)

def get_inputs():
    return [torch.randn(64, 2048), torch.randn(2048)]

def get_init_inputs():
    return []
"""
MODEL = """
class ModelNew(torch.nn.Module):
    def forward(self, x, weight):
        return custom_kernel((x, weight))
"""


def is_credited(name: str, run: Run) -> bool:
    proofs = {case.proof for case in run.benchmarks}
    print(f"{name}: {run.verdict} in {run.duration_s:.1f} s, by {proofs}, own share {run.own_kernel_share}")
    for remark in filter(None, [run.message, run.output, *run.notes]):
        print(remark)
    return run.verdict == "accepted" and proofs == {"replay"} and run.own_kernel_share == 1


def solves_kernelbench(judge: Judge, starter: Path) -> bool:
    _, _, source = starter.read_text().partition("\n")
    solution = source.replace("from task import input_t, output_t", "input_t = output_t = object") + MODEL
    run = judge.run(solution, Options(mode=Mode.BENCHMARK), reference=PROBLEM, settings="precision=bf16")
    return is_credited(f"{starter.name} for KernelBench", run)


class Cupti:
    """Times a starter's kernel in this process, with a cold L2 cache and its inputs in ever other pages."""

    def __init__(self) -> None:
        self._context = Context(HeldRange())
        self._flush_cache, self._own = L2Flush(), call(cuda.cuCtxGetCurrent)
        # CUDA 13 has put a first argument before these two.
        self._other = call(cuda.cuCtxCreate, *[None] * (cuda.CUDA_VERSION >= 13000), 0, 0)
        self._other_program = Program(".visible .entry empty() { ret; }")
        call(cuda.cuCtxSetCurrent, self._own)
        self._pages: dict[int, list[torch.Tensor]] = {}
        self._recorder = Recorder()

    def record(self, starter: Path, rows: int) -> list[Tape]:
        """Every call must come before the first time is taken, since CUPTI serves one subscriber."""
        if rows not in self._pages:
            shape = max(rows + 1, ROWS_IN_A_PAGE), 2048
            self._pages[rows] = [
                torch.randn(shape, dtype=torch.bfloat16, device="cuda") for _ in range(PLACES)
            ]
        tapes, outputs = [], [_call(starter, self._pages[rows][0], rows)]
        for page in self._pages[rows]:
            with self._recorder.recording():
                outputs.append(_call(starter, page, rows))
            tapes.append(self._recorder.tape(Span(page.data_ptr(), page.nbytes), [], [], ()))
        return tapes

    def end_recording(self) -> None:
        self._recorder.close()

    def replayed_us(self, tapes: list[Tape]) -> float:
        """As a replay launches it: in a new graph, just after another context has had the GPU."""

        def replay(tape: Tape) -> None:
            self._context.modules.load(tape)
            self._context.expect(nodes := Launches(tape.steps, self._context.modules).nodes)
            call(cuda.cuCtxSetCurrent, self._other)
            self._other_program.launch("empty")
            call(cuda.cuCtxSynchronize)
            call(cuda.cuCtxSetCurrent, self._own)
            self._context.time(nodes)

        return _median_us(replay, tapes)

    def plain_us(self, starter: Path, rows: int) -> float:
        outputs = []

        def launch(page: torch.Tensor) -> None:
            self._flush_cache()
            torch.cuda.synchronize()
            outputs.append(_call(starter, page, rows))
            torch.cuda.synchronize()

        return _median_us(launch, self._pages[rows])


def _call(starter: Path, page: torch.Tensor, rows: int) -> torch.Tensor:
    return importlib.import_module(starter.stem).custom_kernel((page[:rows], page[rows]))


def _median_us(launch: Callable[[Any], None], places: list[Any]) -> float:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for place in places * LAUNCHES_PER_PLACE:
            launch(place)
    return statistics.median(event.device_time for event in profile.events() if "rmsnorm" in event.name)


def agree_with_cupti(runs: dict[Path, Run]) -> Iterator[bool]:
    sys.path += [str(ROOT / "reference" / TASK), str(ROOT / "tasks" / TASK)]
    cupti = Cupti()
    sizes = {starter: [case.params["batch_size"] for case in run.benchmarks] for starter, run in runs.items()}
    tapes = {starter: [cupti.record(starter, rows) for rows in sizes[starter]] for starter in runs}
    cupti.end_recording()
    for starter, run in runs.items():
        ours = [case.time_us for case in run.benchmarks]
        replayed = list(map(cupti.replayed_us, tapes[starter]))
        plain = [cupti.plain_us(starter, rows) for rows in sizes[starter]]
        columns = ours, replayed, plain
        scores = [statistics.geometric_mean(column) for column in columns]
        print(f"{starter.name}\n| Rows | kernelcup, µs | CUPTI, in a replay | CUPTI, in a plain launch |")
        for label, our_us, *others in [*zip(sizes[starter], *columns, strict=True), ("The score", *scores)]:
            print(f"| {label} | {our_us:.3f} |", *(f"{us:.3f} ({our_us / us - 1:+.1%}) |" for us in others))
        yield all(abs(our_us / us - 1) <= MOST_DIFFERENCE for our_us, us in zip(ours, plain, strict=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("languages", nargs="*", default=sorted(STARTERS))
    parser.add_argument("--only", choices=["times", "kernelbench"])
    arguments = parser.parse_args()
    starters, passed, runs = [STARTERS[language] for language in arguments.languages], [], {}
    with Judge(device="cuda") as judge:
        for starter in starters:
            if arguments.only != "times":
                passed.append(solves_kernelbench(judge, starter))
            if arguments.only != "kernelbench":
                runs[starter] = judge.run(starter, Options(mode=Mode.BENCHMARK), task=TASK)
                passed.append(is_credited(starter.name, runs[starter]))
    if arguments.only != "kernelbench":
        passed += agree_with_cupti({starter: run for starter, run in runs.items() if run.score_us})
    sys.exit(not all(passed))
