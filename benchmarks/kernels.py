"""Each bundled entry beside its rival, in one `compare`. On a GPU.

python benchmarks/kernels.py [TASK...] [--trimul-rival ENTRY]

With empty caches, allow several minutes for a rival that tunes Triton kernels for every shape.
"""

import argparse
from pathlib import Path

from msgspec.structs import replace

from kernelcup import Judge
from kernelcup.formats.catalog import find_task
from kernelcup.model.task import Task
from kernelcup.report.comparisons import show_comparison
from kernelcup.report.terminal import Terminal

ROOT = Path(__file__).parents[1]
ENTRIES = {
    "trimul": "overlapped",
    "rmsnorm_h2048": "one_trip.py",
    "gemm_n128_k2048": "spread_out.py",
    "nvfp4_dual_gemm": "overlapped_decode",
}

# The FP4 entry's rival is not an entry: it is handed decoded operands and the answer, and only multiplies.
# They take the place of A's blocked scales, which no bundled entry reads.
DECODED_INPUTS = """
import baseline

packed_inputs = generate_input


def generate_input(device, **case):
    data = packed_inputs(device=device, **case)
    decoded = [baseline.decode(values, scales) for values, scales in zip(data[:3], data[3:6])]
    return *data[:6], (*decoded, ref_kernel(data)), *data[7:]
"""
PRODUCTS_ONLY = """
def custom_kernel(data):
    a, b1, b2, answer = data[6]
    a[0] @ b1[0].T, a[0] @ b2[0].T
    return answer
"""
# A copy is not an answer either, so beside it nothing is checked but the shape.
ANY_VALUES = """
def check_implementation(data, output):
    return output.shape == data[0].shape, "the shape differs"
"""
PLAIN_COPY = """
def custom_kernel(data):
    return data[0].clone()
"""


def amended(task: Task, addition: str) -> Task:
    assert task.baseline is not None
    reference = task.files["reference.py"] + addition
    return replace(task, files=task.files | task.baseline.files | {"reference.py": reference})


def rivals(name: str, trimul_rival: Path | None) -> list[tuple[Task, Path | str]]:
    task, baseline = find_task(name), ROOT / "reference" / name / "baseline.py"
    if name == "nvfp4_dual_gemm":
        return [(amended(task, DECODED_INPUTS), PRODUCTS_ONLY)]
    if name == "rmsnorm_h2048":
        return [(task, baseline.with_name("starter.py")), (amended(task, ANY_VALUES), PLAIN_COPY)]
    return [(task, trimul_rival if name == "trimul" and trimul_rival else baseline)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(ENTRIES))
    parser.add_argument("--trimul-rival", type=Path)
    arguments = parser.parse_args()
    for name in arguments.tasks:
        for task, rival in rivals(name, arguments.trimul_rival):
            with Judge(task) as judge:
                show_comparison(Terminal(), judge.compare(rival, ROOT / "submissions" / name / ENTRIES[name]))
