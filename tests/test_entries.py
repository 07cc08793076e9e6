"""Reading entries, building them, and the ones that ship with the project."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from kernelcup import InputError, Mode, Options
from kernelcup.formats.entries import read_entry
from support import BLEND, DEVICES, PLAIN, ROOT, RUNNER, SAMPLES, needs_samples, wait_until, write

SOURCE = f"#!POPCORN leaderboard blend\n# café\n{PLAIN.read_text()}"
# The starters in other languages need their packages, and test_languages.py has them.
BUNDLED = sorted(
    {*ROOT.glob("reference/*/*.py"), *ROOT.glob("submissions/*/*.py")}
    - {*ROOT.glob("reference/*/starter_*.py")}
)
CUDA_ENTRIES = sorted({path.parent for path in ROOT.glob("submissions/*/*/*.cu")})

# Pybind11 alone compiles in seconds, where all of torch's headers take a minute.
EXTENSION = """#include <pybind11/pybind11.h>
#include "blend.h"
PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.def("run", [](pybind11::object x, pybind11::dict settings, pybind11::object) {
    return x.attr(ACTIVATION)() * settings["weight"];
  });
}
"""
SLOW_BUILD = f"""{PLAIN.read_text()}
from torch.utils.cpp_extension import load_inline
load_inline("slow", "int unused;", is_python_module=False, no_implicit_headers=True)
"""


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + SOURCE.replace("\n", "\r\n").encode(),
        SOURCE.encode("utf-16"),
        SOURCE.replace("\n", "\r").encode(),
    ],
    ids=["bom-crlf", "utf-16", "cr"],
)
def test_an_entry_saved_another_way_is_the_same_entry(content):
    entry = read_entry(write("mes entrées/v 2.py", content))
    assert entry.digest == read_entry(write("clean.py", SOURCE)).digest
    assert entry.task_hint == "blend"


@pytest.mark.parametrize(
    ("files", "complaint"),
    [
        ({"a.py": "#" * (5 << 20)}, "over the limit of 4,096 KiB"),
        ({f"{number}.py": "" for number in range(201)}, "over the limit of 200 files"),
        ({"a.py": "\0\1\2 binary"}, "not a text file"),
        ({"a.py": SOURCE, "b.py": SOURCE}, "could be a.py or b.py"),
        ({"notes.txt": ""}, "no Python, C.. or CUDA file"),
    ],
)
def test_a_folder_that_is_no_entry_is_refused(files, complaint):
    for name, content in files.items():
        write(f"entry/{name}", content)
    with pytest.raises(InputError, match=complaint):
        read_entry(Path("entry"))


def test_a_link_cannot_bring_another_file_into_an_entry():
    write("entry/submission.py", SOURCE)
    Path("entry/extra.py").symlink_to(write("private.py", "token = 1").absolute())
    with pytest.raises(InputError, match="leaves the entry's folder"):
        read_entry(Path("entry"))


def test_a_folder_of_cpp_is_built_once_and_its_first_error_is_shown(judge, judge_on):
    write("extension/main.cpp", EXTENSION)
    missing = judge(Path("extension"), mode=Mode.TEST)
    assert missing.verdict == "compile_error" and "main.cpp:2:10: fatal error: blend.h" in missing.message
    assert (missing.cause, missing.location.file, missing.location.line) == ("build_failed", "main.cpp", 2)

    write("extension/blend.h", '#define ACTIVATION "tanh"\n')
    steps = []
    built = judge_on("cpu").submit(
        Path("extension"), Options(mode="test"), task=BLEND, on_progress=steps.append
    )
    assert built.result().verdict == "accepted" and "building" in [step.stage for step in steps]
    headers = Path(os.environ["KERNELCUP_CACHE"]).glob("builds/*/home/sources/blend.h")
    (library,) = (path for header in headers for path in header.parents[1].glob("extensions/submission/*.so"))
    built_ns = library.stat().st_mtime_ns
    assert judge(Path("extension"), mode=Mode.TEST).verdict == "accepted"
    assert library.stat().st_mtime_ns == built_ns


def test_building_has_a_deadline_of_its_own_and_a_killed_build_blocks_nothing(judge):
    late = judge(SLOW_BUILD, mode=Mode.TEST, build_timeout_s=0.001)
    assert late.verdict == "timeout" and "still building" in late.message
    assert judge(SLOW_BUILD, mode=Mode.TEST, timeout_s=20).verdict == "accepted"


@pytest.mark.parametrize(
    ("ending", "is_kept"),
    [
        # As torch leaves it, from 2.14 on.
        ("(folder / 'lock').touch()", True),
        (
            "stalled = threading.Event()\n"
            "cpp_extension._run_ninja_build = lambda *args, **kwargs: (stalled.set(), time.sleep(60))\n"
            "threading.Thread(target=cpp_extension.load_inline, args=('late', ''), daemon=True).start()\n"
            "stalled.wait()",
            False,
        ),
    ],
    ids=["finished", "under way"],
)
def test_a_build_folder_is_kept_unless_a_build_was_under_way(judge, ending, is_kept):
    source = f"""{PLAIN.read_text()}
import os, pathlib, threading, time
from torch.utils import cpp_extension
folder = pathlib.Path(os.environ["TORCH_EXTENSIONS_DIR"], "early")
print("kept:", folder.exists())
folder.mkdir(parents=True, exist_ok=True)
{ending}
"""
    runs = [judge(source, mode=Mode.TEST) for _ in range(2)]
    assert [run.output.strip() for run in runs] == ["kept: False", f"kept: {is_kept}"]


def test_what_a_killed_runner_left_half_built_is_not_used(judge):
    source = f"""{PLAIN.read_text()}
import os, pathlib, time
half_built = pathlib.Path(os.environ["TRITON_CACHE_DIR"] + ".half")
assert not half_built.exists()
half_built.touch()
time.sleep(2)
half_built.unlink()
"""
    words = ["--task", BLEND, "--sub", write("entry.py", source), "--device", "cpu"]
    with subprocess.Popen([*RUNNER, *words]) as runner:
        builds = Path(os.environ["KERNELCUP_CACHE"], "builds")
        (left,) = wait_until(lambda: list(builds.glob("*/home/triton.half")))
        runner.send_signal(signal.SIGKILL)
    assert left.exists()
    assert judge(source, mode=Mode.TEST).verdict == "accepted"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("path", BUNDLED, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_every_bundled_entry_is_accepted(judge, path, device):
    run = judge(path, path.parent.name, device, mode=Mode.TEST)
    assert run.verdict == "accepted", run.message


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("path", CUDA_ENTRIES, ids=lambda path: path.name)
def test_a_bundled_cuda_entry_needs_a_gpu_and_is_replayed_on_one(judge, path, device):
    run = judge(path, path.parent.name, device)
    expected = ("accepted", True, {"replay"}) if device == "cuda" else ("unsupported", False, set())
    assert (run.verdict, run.ranked, {case.proof for case in run.benchmarks}) == expected, run.message


@pytest.mark.parametrize("device", DEVICES)
def test_a_trimul_that_ignores_the_mask_is_wrong(judge, device):
    source = "from reference import ref_kernel\n"
    source += "def run(x, mask, *rest):\n    return ref_kernel((x, mask * 0 + 1, *rest))\n"
    run = judge(source, "trimul", device, mode=Mode.TEST)
    assert run.verdict == "wrong_answer" and "nomask=False" in run.message


@pytest.mark.parametrize("device", DEVICES)
def test_blackwells_fp4_product_is_emulated_and_then_not_timed(judge, device):
    source = """import torch

def run(a, b1, b2, sfa, sfb1, sfb2, a_scales, b1_scales, b2_scales, c):
    def product(b, b_scales, batch):
        blocked = [scales[..., batch].permute(2, 4, 0, 1, 3).flatten() for scales in (a_scales, b_scales)]
        return torch._scaled_mm(a[..., batch], b[..., batch].T, *blocked, out_dtype=torch.float32)

    for batch in range(c.shape[2]):
        gate = torch.nn.functional.silu(product(b1, b1_scales, batch))
        c[..., batch] = gate * product(b2, b2_scales, batch)
    return c
"""
    run = judge(source, "nvfp4_dual_gemm", device)
    assert (run.verdict, run.score_us, run.ranked) == ("accepted", None, False), run.message
    assert any("emulated" in note for note in run.notes)


@needs_samples
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "task", "on_cpu"),
    [
        ("trimul_407538.py", "trimul", "accepted"),
        ("trimul_407538_previous.py", "trimul", "accepted"),
        ("rmsnorm_h2048_triton.py", "rmsnorm_h2048", "unsupported"),
        ("gemm_n128_k2048_triton.py", "gemm_n128_k2048", "unsupported"),
        ("nvfp4_dual_gemm_364761.py", "nvfp4_dual_gemm", "unsupported"),
    ],
)
def test_a_sample_gets_its_verdict(judge, name, task, on_cpu, device):
    run = judge(SAMPLES / name, task, device, mode=Mode.TEST)
    assert run.verdict == (on_cpu if device == "cpu" else "accepted"), run.message


@needs_samples
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("siblings", "verdict", "cause"),
    [
        ([], "compile_error", "kernel.h"),
        (["kernel.h", "kernel.cu"], "compile_error", "at::cuda::getCurrentCUDAStream()"),
        (["kernel.h", "kernel.cu", "stream.cpp"], "accepted", ""),
    ],
)
def test_the_cuda_sample_is_told_what_it_lacks(judge, siblings, verdict, cause):
    shutil.copytree(SAMPLES / "rmsnorm_h2048_cuda", "entry", copy_function=shutil.copyfile)
    Path("entry").chmod(0o755)
    for name in siblings:
        shutil.copy(ROOT / "tests/fixtures/rmsnorm_siblings" / name, "entry")
    run = judge(Path("entry"), "rmsnorm_h2048", "cuda", mode=Mode.TEST)
    assert run.verdict == verdict and cause in run.message, run.message
