"""A verdict on a CPU either holds on a GPU too, or is withheld."""

import textwrap

import pytest
import torch

from kernelcup import Mode
from support import write

CALL = """import torch
{}
def custom_kernel(data):
    x = data[0]
{}
    return x.tanh() * data[1]["weight"]
"""
REQUIRE = "def require(condition, message):\n    if not condition:\n        raise ValueError(message)"
TRY_BUILDING = """from torch.utils.cpp_extension import load_inline
try:
    extension = load_inline("k", "", cuda_sources="__global__ void k() {}", no_implicit_headers=True)
except Exception:
    extension = None"""
TRY_CUPY = "try:\n    import cupy\n    READY = True\nexcept ImportError:\n    READY = False"


def calling(body, prelude=""):
    return CALL.format(prelude, textwrap.indent(body, "    "))


@pytest.mark.parametrize(
    ("body", "prelude"),
    [
        ("torch.accelerator.synchronize()", ""),
        ("torch.Generator('cuda')", ""),
        ("x.pin_memory()", ""),
        ("assert x.is_cuda; y = x + 1", ""),
        ("if not x.is_cuda: y = 1; raise ValueError; y = 2", ""),
        ("require(x.is_cuda, 'no'); y = 1", REQUIRE),
        ("with torch.cuda.device(x.device): pass", ""),
        ("torch.cuda.Event().record()", ""),
        ("torch.mm(x.half(), x.half().T, out_dtype=torch.float32)", ""),
        pytest.param(
            "torch.version.cuda.split('.')",
            "",
            marks=pytest.mark.skipif(bool(torch.version.cuda), reason="this torch has a CUDA version"),
        ),
        ("ctypes.CDLL('libcublas.so.1')", "import ctypes"),
        ("triton.runtime.driver.active.get_current_target()", "import triton"),
        ("assert all(t.is_cuda for t in [x]), 'wrong place'", ""),
        ("if x.device.type != 'cuda':\n    raise ValueError('no')", ""),
        ("assert x.device == DEVICE", "DEVICE = torch.device('cuda')"),
        ("if not ok:\n    raise SystemExit(1)", "ok = torch.cuda.is_available()"),
        ("if x.is_cuda:\n    return x\nraise NotImplementedError", ""),
        ("require(x.is_cuda, 'no')", REQUIRE),
        ("try:\n    x.cuda()\nexcept Exception:\n    raise RuntimeError('failed')", ""),
        ("assert READY", TRY_CUPY),
        ("extension.run(x)", TRY_BUILDING),
        ("self.ok = torch.cuda.is_available()\nassert self.ok", "self = lambda: 0"),
    ],
)
def test_an_entry_that_asks_for_a_gpu_is_not_judged(judge, body, prelude):
    run = judge(calling(body, prelude), mode=Mode.TEST)
    assert (run.verdict, run.cause) == ("unsupported", "missing_hardware"), run.message


@pytest.mark.parametrize(
    ("module", "package"),
    [("cupy", "cupy"), ("cutlass.cute", "nvidia-cutlass-dsl"), ("cuda.tile", "cuda-tile")],
)
def test_a_missing_gpu_package_is_named(judge, module, package):
    run = judge(calling("pass", f"import {module}"), mode=Mode.TEST)
    assert run.cause == "missing_software" and f"`{package}`" in run.message


@pytest.mark.parametrize(
    ("body", "prelude"),
    [
        ("launch_cuda(x)", "def launch_cuda(a, b): pass"),
        ("x.to('cdua')", ""),
        ("pass", "import torch.cuda.ampp"),
        ("pass", "import my_cuda_kernels"),
        ("raise RuntimeError('CUDA error: no kernel image is available for this GPU')", ""),
        ("assert len(x) == 99  # on cuda", ""),
        ("assert len(x) == 99, 'the CUDA kernel needs 99 rows'", "torch.cuda.is_available()"),
        ("assert x.device == data[2].device and len(x) == 99", ""),
        ("y = x.to('cuda' if x.is_cuda else 'cpu')\nassert len(y) == 99", ""),
        ("require(len(x) == 99, 'cuda')", REQUIRE),
        ("try:\n    x.cuda()\nexcept Exception:\n    x.tanhh()", ""),
    ],
)
def test_a_word_does_not_excuse_a_crash(judge, body, prelude):
    run = judge(calling(body, prelude), mode=Mode.TEST)
    assert run.verdict in ("runtime_error", "compile_error"), run.message


@pytest.mark.parametrize("body", ["torch.save(x, '{}/x.pt')", "open('{}/x.txt', 'w')"])
def test_a_write_outside_the_sandbox_is_named(judge, tmp_path, body):
    run = judge(calling(body.format(tmp_path)), mode=Mode.TEST)
    if "files" in " ".join(run.environment.missing_protections):
        pytest.skip("this machine has no sandbox")
    assert run.verdict == "runtime_error" and "outside the entry's sandbox" in run.message


KERNEL = """import torch, triton, triton.language as tl
from triton.language.extra import libdevice
{decorator}
@triton.jit
def kernel(x_ptr, weight_ptr, out_ptr, half, N: tl.constexpr{parameter}):
    column = tl.arange(0, N)
    x, weight = tl.load(x_ptr + tl.program_id(0) * N + column), tl.load(weight_ptr + column)
    y = libdevice.tanh(x) * weight
{body}
    tl.store(out_ptr + tl.program_id(0) * N + column, y)

def custom_kernel(data):
    x, settings, out = data
    kernel[lambda meta: [x.numel() // meta["N"]]](x, settings["weight"], out, 0.5, 128)
    return out
"""


def triton_entry(body, decorator="", parameter=""):
    source = KERNEL.format(body=textwrap.indent(body, "    "), decorator=decorator, parameter=parameter)
    return write("entry.py", source)


def test_the_interpreter_computes_as_a_gpu_does(judge):
    """Each term that is added to y is zero on a GPU."""
    body = """
three = tl.full([N], 3, tl.bfloat16)
y += (three * three - three / 2 + 0.5 - 8) + tl.where(-three < three, 0, 1) + (three.sum() - 3 * N)
y += tl.full([N], 1 + 3 / 512, tl.float32).to(tl.bfloat16).to(tl.float32) - (1 + 1 / 128)
y += tl.full([N], 1000, tl.float32).to(tl.float8e4nv).to(tl.float32) - 448
y += column.to(tl.bfloat16).to(tl.int32) - column + tl.max(tl.cumsum(three, 0)) - 3 * N
tile = tl.full([16, 16], 1.5, tl.bfloat16)
y += tl.max(tl.dot(tile, tile)) - 36
fine = tl.full([16, 16], 1 + 1 / 8192, tl.float32)
y += tl.max(tl.dot(fine, fine)) - 16
y += libdevice.fast_dividef(libdevice.pow(half, 2.0), half.to(tl.float32)) - libdevice.rcp_rn(2.0)
tl.store(out_ptr.to(tl.pointer_type(tl.bfloat16)) + (tl.program_id(0) * 2 * N + column), three)
cells = out_ptr.to(tl.pointer_type(tl.bfloat16)) + (tl.program_id(0) * 2 * N + column)
tl.atomic_add(cells, three)
y += tl.load(cells, tl.program_id(0) >= 0) - 6
"""
    run = judge(triton_entry(body), mode=Mode.TEST)
    assert (run.verdict, run.output) == ("accepted", ""), run.message


ASSEMBLY = 'y = tl.inline_asm_elementwise("{} $0, $1;", "=f,f", [y], tl.float32, True, 1)'


@pytest.mark.parametrize(
    "body",
    [
        ASSEMBLY.format("mov.f32"),
        "y += libdevice.j0(y) * 0",
        "while tl.atomic_add(out_ptr.to(tl.pointer_type(tl.int32)), 0) != 77:\n    pass",
    ],
)
def test_what_the_interpreter_cannot_run_is_not_judged(judge, body):
    run = judge(triton_entry(body), mode=Mode.TEST)
    assert (run.verdict, run.cause) == ("unsupported", "interpreter_gap"), run.message


@pytest.mark.parametrize(
    "body",
    [
        "try:\n    pass\nexcept Exception:\n    pass",
        "y += float(len({'a': 1}))",
        "y += tl.sum(tl.arange(0, 3))",
        "y += libdevice.tanh(y.to(tl.float16))",
        "for step in range(tl.num_programs(0)):\n    y = y.to(tl.float64)",
    ],
)
def test_a_kernel_that_no_gpu_compiles_is_rejected_at_its_line(judge, body):
    run = judge(triton_entry(body), mode=Mode.TEST)
    assert (run.verdict, run.location.line) == ("compile_error", 9), run.message


def test_inline_assembly_is_assembled(judge):
    assert judge(triton_entry(ASSEMBLY.format("mvo.f32")), mode=Mode.TEST).verdict == "compile_error"


def test_tuning_drops_what_a_gpu_would_and_says_that_it_was_skipped(judge):
    tuner = "@triton.autotune([triton.Config({'K': k}) for k in (0, 1)], key=[])"
    run = judge(triton_entry("tl.static_assert(K > 0)\ny *= K", tuner, ", K: tl.constexpr"), mode=Mode.TEST)
    assert run.verdict == "accepted", run.message
    assert any("autotuning was skipped" in note for note in run.notes)


@pytest.mark.parametrize(
    ("loop", "grid", "cause"),
    [("", "10**7", "interpreter_gap"), ("while tl.load(x) < 99: pass", "1", "run_timeout")],
)
def test_a_slow_interpreter_is_told_from_an_endless_kernel(judge, loop, grid, cause):
    prelude = f"import triton, triton.language as tl\n@triton.jit\ndef kernel(x):\n    tl.load(x)\n    {loop}"
    assert judge(calling(f"kernel[({grid},)](x)", prelude), mode=Mode.TEST, timeout_s=3).cause == cause
