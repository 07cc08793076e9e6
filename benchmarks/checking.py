"""How long a warm `check` of four small cases takes, and how well the time of a whole call repeats.

python benchmarks/checking.py    (on a GPU)
"""

import statistics
import time
from collections.abc import Callable

import torch
import triton
import triton.language as tl

from kernelcup import check

FOUR_CASES = {"rows": [1, 256], "dtype": [torch.float32, torch.bfloat16]}
ONE_CASE = {"rows": [256], "dtype": [torch.float32]}
REPEATS, PROCESSES = 3, 20


@triton.jit
def kernel(gate, up, out, count, BLOCK: tl.constexpr):  # noqa: ANN001, ANN201
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    g, u = tl.load(gate + at, at < count).to(tl.float32), tl.load(up + at, at < count)
    tl.store(out + at, g * tl.sigmoid(g) * u, at < count)


def with_block(block: int) -> Callable[..., torch.Tensor]:
    def swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        gate, up = gate.contiguous(), up.contiguous()
        out = torch.empty_like(gate)
        kernel[(triton.cdiv(out.numel(), block),)](gate, up, out, out.numel(), block)
        return out

    return swiglu


def reference(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.silu(gate) * up


def inputs(rows: int, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.randn(rows, 1024, dtype=dtype), torch.randn(rows, 1024, dtype=dtype)


def checked(label: str, block: int) -> None:
    started = time.monotonic()
    run = check(with_block(block), reference, inputs, cases=FOUR_CASES)
    print(f"{label}: {time.monotonic() - started:.2f} s")
    run.raise_if_rejected()


def plain_loop_us(count: int = 300) -> float:
    swiglu, arguments = with_block(1024), [tensor.cuda() for tensor in inputs(256, torch.float32)]
    started = time.perf_counter()
    for _ in range(count):
        swiglu(*arguments)
        torch.cuda.synchronize()
    return (time.perf_counter() - started) / count * 1e6


def measure_warm() -> None:
    for _ in range(REPEATS):
        checked("The same function again", 1024)
    checked("An edited function, with empty build caches on the first run", 512)


def measure_whole_call() -> None:
    """A plain loop follows each check, and shows how steady the host itself is."""
    ours_us, plain_us = [], []
    for _ in range(PROCESSES):
        run = check(with_block(1024), reference, inputs, cases=ONE_CASE, skip=["huge"])
        ours_us.append(run.benchmarks[0].end_to_end_us or 0.0)
        plain_us.append(statistics.median(plain_loop_us() for _ in range(9)))
    for label, times_us in [
        (f"The whole call, in {PROCESSES} processes", ours_us),
        ("A plain loop", plain_us),
    ]:
        low, middle, high = min(times_us), statistics.median(times_us), max(times_us)
        print(f"{label}: {middle:.1f} µs, {low / middle - 1:+.1%} to {high / middle - 1:+.1%}")


if __name__ == "__main__":
    checked("The first check", 1024)
    measure_warm()
    measure_whole_call()
