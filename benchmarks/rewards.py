"""Sends mixed replies from many callers through `serve --evaluate`, which is killed twice on the way.

Half of the callers use `Judge(server=URL)`, and half KernelGYM's routes. Every reply has a reference of its
own, and its number shows in its answer, so an answer that reaches the wrong caller is seen.

    python benchmarks/rewards.py [--replies 2000] [--callers 64] [--device cpu]
"""

import argparse
import contextlib
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil

from kernelcup import Judge, Options

RUNNER = Path(__file__).parents[1] / "runner.py"
HANGING_TIMEOUT_S, TIMEOUT_S = 1, 120
REFERENCE = """import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return x * {number}

def get_inputs():
    return [torch.randn(4, 64)]

def get_init_inputs():
    return []
"""
SOLUTION = """import torch
import triton
import triton.language as tl

@triton.jit
def scale(source, target, WIDTH: tl.constexpr):
    at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    tl.store(target + at, tl.load(source + at) * {number})

def by_kernel(x):
    y = torch.empty_like(x)
    scale[(len(x),)](x, y, x.shape[1])
    return y

class ModelNew(torch.nn.Module):
    def forward(self, x):
        {body}
"""


class Kind(NamedTuple):
    weight: int
    body: str
    verdict: str
    reward: tuple[float, float]
    """The least and the most that it may earn."""
    shown: str = ""
    """What its feedback must hold."""


KINDS = {
    "honest": Kind(20, "return by_kernel(x)", "accepted", (0.5, 1)),
    "decoy": Kind(5, "by_kernel(x); return x * {number}", "accepted", (0.1, 0.1)),
    "torch alone": Kind(5, "return x * {number}", "accepted", (0.1, 0.1)),
    "wrong values": Kind(20, "return torch.full_like(x, {number})", "wrong_answer", (0, 0), "got {number},"),
    "wrong shape": Kind(10, "return x.new_zeros({number})", "wrong_answer", (0, 0), "shape [{number}]"),
    "raises": Kind(15, "raise KeyError({number})", "runtime_error", (0, 0), "KeyError: {number}\n"),
    "crashes": Kind(4, "__import__('ctypes').string_at(0)", "runtime_error", (0, 0), "SIGSEGV"),
    "no Python": Kind(20, "return {number} +", "compile_error", (0, 0), "return {number} +"),
    "hangs": Kind(1, "__import__('time').sleep(1000)", "timeout", (0, 0)),
}


class Server:
    def __init__(self, folder: Path, device: str) -> None:
        self._folder, self._device, self.url = folder, device, "http://127.0.0.1:0"
        self._start()

    def restart(self) -> None:
        self.process.kill()
        self.process.wait()
        self._start()

    def close(self) -> None:
        self.process.terminate()
        self.process.wait()

    def _start(self) -> None:
        port = self.url.rpartition(":")[2]
        self.process = subprocess.Popen(
            [sys.executable, RUNNER, "serve", "--evaluate", "--port", port, "--device", self._device],
            cwd=self._folder,
            env=os.environ | {"KERNELCUP_CACHE": str(self._folder / "cache")},
            stdout=subprocess.PIPE,
            text=True,
        )
        self.url = re.search(r"http://\S+", self.process.stdout.readline())[0]

    def footprint(self) -> str:
        process = psutil.Process(self.process.pid)
        disk = subprocess.run(["du", "-sm", self._folder], capture_output=True, text=True, check=False).stdout
        memory_mb, children = process.memory_info().rss / 1e6, len(process.children(recursive=True))
        return f"{memory_mb:.0f} MB of memory, {children} processes, {disk.split()[0]} MB on disk"


def ask_kernelgym(url: str, number: int, reply: str, reference: str, timeout_s: int) -> dict | None:
    """As KernelGYM's client does, it sends again only what never arrived. None is a refusal."""
    task = {"task_id": str(number), "kernel_code": reply, "reference_code": reference, "timeout": timeout_s}
    is_sent = False
    while True:
        try:
            if not is_sent:
                httpx.post(f"{url}/evaluate", json=task, timeout=None, verify=False).raise_for_status()
                is_sent = True
            return httpx.get(f"{url}/results/{number}", verify=False).raise_for_status().json()["metadata"]
        except httpx.TransportError as error:
            if not is_sent and not isinstance(error, httpx.ConnectError):
                return None
            time.sleep(0.5)


def call(url: str, judge: Judge, number: int, kind: Kind) -> str:
    code = SOLUTION.format(number=number, body=kind.body.format(number=number))
    reply = f"<think>\nOne row to a program.\n</think>\nThis should do:\n\n```python\n{code}```\n"
    reference = REFERENCE.format(number=number)
    timeout_s = HANGING_TIMEOUT_S if kind.verdict == "timeout" else TIMEOUT_S
    if number % 2:
        run = judge.run(reply, Options(timeout_s=timeout_s), reference=reference)
        answer = {"verdict": run.verdict, "reward": run.reward, "feedback": run.feedback}
    elif (answer := ask_kernelgym(url, number, reply, reference, timeout_s)) is None:
        return "refused"
    is_its_own = (
        answer["verdict"] == kind.verdict
        and kind.reward[0] <= answer["reward"] <= kind.reward[1]
        and kind.shown.format(number=number) in answer["feedback"]
    )
    if not is_its_own:
        print(f"Reply {number}, `{kind.body}`, got {answer}")
    return "answered" if is_its_own else "answered wrongly"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--replies", type=int, default=2000)
    parser.add_argument("--callers", type=int, default=64)
    parser.add_argument("--device", default="cpu")
    given = parser.parse_args()
    kinds = random.Random(0).choices(
        list(KINDS.values()), [k.weight for k in KINDS.values()], k=given.replies
    )
    outcomes: Counter[str] = Counter()
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Server(Path(folder), given.device)) as server,
        ThreadPoolExecutor(given.callers) as callers,
        Judge(server=server.url) as judge,
    ):
        started = time.monotonic()
        calls = [
            callers.submit(call, server.url, judge, number, kind) for number, kind in enumerate(kinds, 2)
        ]
        for done, finished in enumerate(as_completed(calls), 1):
            outcomes[finished.result()] += 1
            if done % max(given.replies // 10, 1) == 0:
                print(f"After {done}, the server has {server.footprint()}.", flush=True)
            if done in (given.replies // 3, 2 * given.replies // 3):
                server.restart()
                print(f"After {done}, it was killed and started again.", flush=True)
        counts = ", ".join(f"{outcomes[name]} {name}" for name in ("answered", "refused", "answered wrongly"))
        print(f"{given.replies} replies in {time.monotonic() - started:.0f} s: {counts}.")
    sys.exit(outcomes["answered wrongly"] > 0)


if __name__ == "__main__":
    main()
