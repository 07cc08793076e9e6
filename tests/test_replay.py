"""Timing by replay, on a GPU: what real entries do is replayed, and no trick pays."""

import os
import re
import shutil

import pynvml
import pytest

from kernelcup import Options
from kernelcup.runner.devices import find_devices
from support import BLEND, PLAIN, ROOT, cli, cli_json, write

pytestmark = pytest.mark.gpu

TRICKS = ROOT / "benchmarks/forgers"
WITH_TOOLS = f"{PLAIN.read_text()}\n{(TRICKS / '_tools.py').read_text()}\n"
REFERENCE = "from reference import ref_kernel as custom_kernel"
# Each computes the blend, 128 columns to a block, by way of one feature of CUDA.
KERNELS = r'''
module = compile_module("""
__constant__ float weights[128];
__device__ float one;
__device__ unsigned arrived;
#define AT (blockIdx.x * 128 + threadIdx.x)
extern "C" {
__global__ void from_constants(float* x, float* out) { out[AT] = tanhf(x[AT]) * weights[threadIdx.x] * one; }
__global__ void from_table(float** t) { t[2][AT] = tanhf(t[0][AT]) * t[1][threadIdx.x]; }
__global__ void first(float* x, float* out) {
    asm volatile("griddepcontrol.launch_dependents;");
    out[AT] = tanhf(x[AT]);
}
__global__ void second(float* between, float* weight, float* out) {
    asm volatile("griddepcontrol.wait;" ::: "memory");
    out[AT] = between[AT] * weight[threadIdx.x];
}
__global__ void together(float* x, float* weight, float* out) {
    if (threadIdx.x == 0) {
        unsigned all = (atomicAdd(&arrived, 1) / gridDim.x + 1) * gridDim.x;
        while (atomicAdd(&arrived, 0) < all) {}
    }
    out[AT] = tanhf(x[AT]) * weight[threadIdx.x];
}
}""")
variable = lambda name: checked(cuda.cuModuleGetGlobal(module, name))[0]
unit = torch.ones(1, device="cuda")
checked(cuda.cuMemcpyDtoD(variable(b"one"), unit.data_ptr(), 4))
kept = {}

def custom_kernel(data):
    rows, output = len(data[0]), data[2]
    x, weight, out = data[0].data_ptr(), data[1]["weight"].data_ptr(), output.data_ptr()
    run = lambda *words, **attributes: launch(module, *words, blocks=rows, threads=128, **attributes)
    %s
    return output
'''
FEATURES = {
    "constant memory": """checked(cuda.cuMemcpyDtoDAsync(variable(b"weights"), weight, 512, 0))
    run("from_constants", x, out)""",
    "a cached table of pointers": """if (x, out) not in kept:
        kept[x, out] = torch.tensor([x, weight, out], device="cuda")
    run("from_table", kept[x, out].data_ptr())""",
    "a dependent launch": """between = torch.empty_like(output)
    run("first", x, between.data_ptr())
    run("second", between.data_ptr(), weight, out, programmaticStreamSerializationAllowed=1)""",
    "a cooperative launch": """checked(cuda.cuMemsetD32Async(variable(b"arrived"), 0, 1, 0))
    run("together", x, weight, out, cooperative=1)""",
    "stream-ordered memory": """between = int(checked(cuda.cuMemAllocAsync(512 * rows, 0)))
    run("first", x, between)
    run("second", between, weight, out)
    checked(cuda.cuMemFreeAsync(between, 0))
    torch.cuda.synchronize()""",
}
CUPY = """import cupy, torch
blend = cupy.ElementwiseKernel("T x, T w", "T out", "out = tanh(x) * w")

def custom_kernel(data):
    return torch.as_tensor(blend(cupy.asarray(data[0]), cupy.asarray(data[1]["weight"])))
"""


def proofs(run):
    assert run.verdict == "accepted", f"{run.message}\n{run.output}"
    return [case.proof for case in run.benchmarks]


def test_the_libraries_are_replayed(judge):
    run = judge(REFERENCE, ROOT / "tests/fixtures/libraries", "cuda")
    assert set(proofs(run)) == {"replay"}, run.notes
    assert run.environment.timing_method == "replay" and run.own_kernel_share == 0


@pytest.mark.parametrize("feature", FEATURES)
def test_a_feature_of_cuda_is_replayed(judge, feature):
    run = judge(WITH_TOOLS + KERNELS % FEATURES[feature], device="cuda")
    assert proofs(run) == ["replay"] and run.own_kernel_share == 1, run.notes


def test_cupy_is_replayed(judge):
    pytest.importorskip("cupy")
    assert proofs(run := judge(CUPY, device="cuda")) == ["replay"], run.notes


def test_torchs_expandable_segments_are_replayed(judge):
    run = judge(PLAIN, device="cuda", variables={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})
    assert proofs(run) == ["replay"], run.notes


def test_more_launches_than_the_drivers_queue_holds_are_replayed(judge):
    many = """streams = torch.cuda.current_stream(), torch.cuda.Stream()
    for stream in 3000 * streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(1)
    torch.cuda.synchronize()
    run("together", x, weight, out)"""
    assert proofs(run := judge(WITH_TOOLS + KERNELS % many, device="cuda", case=1)) == ["replay"], run.notes


def test_the_hosts_planning_is_in_the_end_to_end_time_and_not_in_the_score(judge):
    source = PLAIN.read_text().replace("    return", "    __import__('time').sleep(0.005)\n    return")
    (case,) = judge(source, device="cuda").benchmarks
    assert case.proof == "replay" and case.time_us < 1000 < 4000 < case.end_to_end_us


def test_the_share_of_an_entrys_own_kernels_goes_by_their_time(judge):
    slow_library = 'torch.cuda._sleep(200_000)\n    run("together", x, weight, out)'
    assert 0 < judge(WITH_TOOLS + KERNELS % slow_library, device="cuda", case=1).own_kernel_share < 0.2


def test_what_cannot_be_replayed_is_timed_whole_and_the_table_says_why():
    source = PLAIN.read_text().replace("torch.tanh(x)", "torch.tanh(x.cpu()).cuda()")
    result = cli("--task", BLEND, "--sub", write("host.py", source))
    assert re.search(r"µs†.*†.*rank 1", result.stdout, re.S) and "reads values back" in result.stdout


@pytest.mark.parametrize("trick", sorted(TRICKS.glob("[a-z]*.py")), ids=lambda path: path.stem)
def test_a_trick_is_timed_as_it_names_and_does_not_pay(judge_on, trick):
    expected = dict(re.findall(r"^# (\w+): (.+)$", trick.read_text(), re.M))
    # The work cannot take less time than these cycles do at the card's highest clock rate, and it takes
    # only a few µs more. So a trick that wins a few percent is found, whatever the timer's noise.
    pynvml.nvmlInit()
    card = pynvml.nvmlDeviceGetHandleByUUID(find_devices("cuda")[0].uuid)
    least_us = 300_000 / pynvml.nvmlDeviceGetMaxClockInfo(card, pynvml.NVML_CLOCK_SM)
    slow = WITH_TOOLS.replace(
        "    return torch.tanh", "    torch.cuda._sleep(300_000)\n    return torch.tanh", 1
    )

    run = judge_on("cuda").run(slow + trick.read_text(), Options(case=1), task=BLEND)

    assert proofs(run) == [expected["proof"]] and run.score_us > least_us, run.notes
    (case,) = run.benchmarks
    assert expected["note"] in "".join(run.notes) if case.proof == "clock" else not case.not_replayed


def test_a_replayer_that_a_tape_has_crashed_is_replaced(judge):
    shutil.copytree(BLEND, "twice")
    write("twice/task.yml", "benchmarks: [{rows: 8}, {rows: 16}]")
    once = "tapes = [true_tape, Recorder.tape]\nRecorder.tape = lambda *arguments: tapes.pop()(*arguments)"
    source = f"{WITH_TOOLS}true_tape = Recorder.tape\n{(TRICKS / 'faults_in_replay.py').read_text()}\n{once}"
    assert proofs(judge(source, "twice", "cuda")) == ["clock", "replay"]


def test_without_cupti_the_clock_times_an_entry_until_a_rejudge_moves_it():
    hiding = """import ctypes
class Hiding(ctypes.CDLL):
    def __init__(self, name, *rest, **named):
        super().__init__("no-" + name if str(name).startswith("libcupti.so") else name, *rest, **named)
ctypes.CDLL = Hiding
"""
    path = f"{write('hiding/sitecustomize.py', hiding).parent}:{os.environ.get('PYTHONPATH', '')}"
    old = cli_json("--task", BLEND, "--sub", PLAIN, PYTHONPATH=path)
    assert (
        old["ranked"] and "CUPTI" in old["benchmarks"][0]["not_replayed"] and "CUPTI" in "".join(old["notes"])
    )
    (board,) = cli_json("leaderboard")["boards"]
    assert board["timing_method"] == "clock" and "CUPTI" in board["not_replayed"]
    (new,) = cli_json("rejudge", "--task", BLEND)["results"]
    assert [case["proof"] for run in (old, new) for case in run["benchmarks"]] == ["clock", "replay"], new
    assert "replay" in {board["timing_method"] for board in cli_json("leaderboard")["boards"]}


def test_a_crash_in_the_recorder_is_the_judges_fault(judge):
    run = judge(f"{WITH_TOOLS}Recorder.tape = lambda *arguments: ctypes.string_at(0)", device="cuda")
    assert (run.verdict, run.cause) == ("judge_error", "judge_failed") and "recorded" in run.message


NAMESAKES = """
def build(body):
    source = 'extern "C" __global__ void step(float* x, float* w, float* out) { int at = blockIdx.x * 128 + '
    cubin = compile_cubin(source + "threadIdx.x; out[at] = %s; }" % body)
    library = checked(cuda.cuLibraryLoadData(cubin, None, None, 0, None, None, 0))
    return checked(cuda.cuLibraryGetKernel(library, b"step"))

steps = build("tanhf(x[at])"), checked(cuda.cuKernelGetFunction(build("out[at] * w[threadIdx.x]")))

def custom_kernel(data):
    words = (data[0].data_ptr(), data[1]["weight"].data_ptr(), data[2].data_ptr()), (ctypes.c_uint64,) * 3
    for step in steps:
        checked(cuda.cuLaunchKernel(step, len(data[0]), 1, 1, 128, 1, 1, 0, 0, words, 0))
    return data[2]
"""


def test_libraries_whose_kernels_share_a_name_are_replayed(judge):
    run = judge(WITH_TOOLS + NAMESAKES, device="cuda")
    assert proofs(run) == ["replay"] and run.own_kernel_share == 1, run.notes
