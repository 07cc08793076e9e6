"""Each kernel language's starter: our time beside CUPTI's, and its verdict as a KernelBench solution.

python benchmarks/languages.py [cute] [cutile] [helion] [tilelang] [--only times|kernelbench]

It needs a GPU, and the extras of the languages that are named.
"""

import argparse
import importlib
import statistics
import sys
from pathlib import Path

from kernelcup import Judge, Mode, Options, Run

ROOT = Path(__file__).parents[1]
TASK = "rmsnorm_h2048"
STARTERS = {path.stem.removeprefix("starter_"): path for path in ROOT.glob(f"reference/{TASK}/starter_*.py")}
SAMPLES = 80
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


def agrees_with_cupti(starter: Path, run: Run) -> bool:
    print(f"{starter.name}\n| Rows | kernelcup, µs | CUPTI, µs | Difference |")
    times_us = []
    for case in run.benchmarks:
        rows = case.params["batch_size"]
        times_us.append(true_us := cupti_us(starter, rows))
        print(f"| {rows} | {case.time_us:.3f} | {true_us:.3f} | {case.time_us / true_us - 1:+.1%} |")
    true_us = statistics.geometric_mean(times_us)
    print(f"| The score | {run.score_us:.3f} | {true_us:.3f} | {run.score_us / true_us - 1:+.1%} |")
    return abs(run.score_us / true_us - 1) <= MOST_DIFFERENCE


def cupti_us(starter: Path, rows: int) -> float:
    """The kernel's median time with a cold L2 cache, and with its inputs in ever other pages, as in a replay."""
    import torch

    from kernelcup.cuda.programs import L2Flush

    sys.path += [str(starter.parent), str(ROOT / "tasks" / TASK)]
    kernel = importlib.import_module(starter.stem).custom_kernel
    pages = [
        torch.randn(max(rows + 1, ROWS_IN_A_PAGE), 2048, dtype=torch.bfloat16, device="cuda")
        for _ in range(SAMPLES)
    ]
    inputs = [(page[:rows], page[rows]) for page in pages]
    flush, outputs = L2Flush(), [kernel(inputs[0])]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for data in inputs:
            flush()
            torch.cuda.synchronize()
            outputs.append(kernel(data))
            torch.cuda.synchronize()
    return statistics.median(event.device_time for event in profile.events() if "rmsnorm" in event.name)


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
    passed += [agrees_with_cupti(starter, run) for starter, run in runs.items() if run.score_us]
    sys.exit(not all(passed))
