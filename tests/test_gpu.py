"""What only a GPU can show, beyond the verdict fixtures."""

import subprocess
from pathlib import Path

import pytest

from kernelcup import Mode, Options
from kernelcup.runner.devices import find_devices, reserved
from support import BLEND, PLAIN, ROOT, RUNNER, VERDICTS, write

pytestmark = pytest.mark.gpu

SPIN = ROOT / "benchmarks/spin"
SPINNER = ROOT / "benchmarks/spinner.py"


def test_a_kernel_never_reads_shorter_than_it_is(judge):
    run = judge(SPINNER, SPIN, "cuda")
    assert {case.proof for case in run.benchmarks} == {"replay"}, run.message
    assert all(case.time_us >= case.params["length_us"] for case in run.benchmarks)


def test_a_profile_names_the_kernels_and_their_launches(judge):
    kernels = judge(PLAIN, device="cuda", mode=Mode.PROFILE).profile.kernels
    assert [kernel.count for kernel in kernels] == [1, 1] and "tanh" in kernels[0].name
    assert all(kernel.grid[0] > 1 and kernel.registers and kernel.shared_bytes == 0 for kernel in kernels)


def test_a_side_stream_that_does_not_wait_for_its_inputs_is_still_accepted(judge):
    source = """import time, torch
side = torch.cuda.Stream()

def custom_kernel(data):
    x, settings, out = data
    with torch.cuda.stream(side):
        torch.mul(torch.tanh(x), settings["weight"], out=out)
    torch.cuda.current_stream().wait_stream(side)
    time.sleep(0.0003)
    return out
"""
    assert judge(source, device="cuda").verdict == "accepted"


def test_data_pinned_in_the_l2_cache_gains_nothing(judge_on):
    options = Options(case=1, overrides={"rows": 16384})
    comparison = judge_on("cuda").compare(
        PLAIN, VERDICTS / "no_reward/pins_the_l2_cache.py", options, task=BLEND
    )
    assert comparison.ratio > 0.97 and comparison.outcome != "faster", comparison.ratio


def test_a_case_that_is_too_large_for_the_card_is_not_the_entrants_fault(judge):
    run = judge(PLAIN, device="cuda", mode=Mode.TEST, overrides={"rows": 1 << 32})
    assert run.verdict == "unsupported" and "too small for the case" in run.message


def test_a_second_runner_waits_for_the_gpu():
    words = ["--task", BLEND, "--sub", write("entry.py", PLAIN.read_text()), "--json", "run.json"]
    with reserved(find_devices("cuda")[0], lambda: None):
        runner = subprocess.Popen([*RUNNER, *words])
        with pytest.raises(subprocess.TimeoutExpired):
            runner.wait(10)
        assert not Path("run.json").exists()
    assert runner.wait() == 0
