"""CuTe DSL, cuTile, TileLang and Helion. Their packages are optional, so stand-ins play the unfit ones."""

import importlib.util
from pathlib import Path

import pytest
import torch

from kernelcup import Judge, Mode, Options
from kernelcup.diagnosis.exceptions import explain, is_built_for_newer_gpus
from support import BLEND, ROOT, cli, write

TASK = "rmsnorm_h2048"
MODULES = {"cute": "cutlass", "cutile": "cuda.tile", "helion": "helion", "tilelang": "tilelang"}
PACKAGES = {"cute": "nvidia-cutlass-dsl", "cutile": "cuda-tile", "helion": "helion", "tilelang": "tilelang"}


def starter(language):
    return ROOT / f"reference/{TASK}/starter_{language}.py"


def test_a_starter_is_written_in_the_language_that_is_asked_for():
    assert cli("starter", TASK, "-", "--language", "cutile").stdout == starter("cutile").read_text()
    assert TASK in cli("starter", "trimul", "--language", "cutile", expect=2).stderr


@pytest.mark.parametrize("language", MODULES)
def test_a_missing_package_is_named(judge, language):
    if importlib.util.find_spec(MODULES[language]):
        pytest.skip("it is installed")
    run = judge(starter(language), TASK, mode="test")
    assert (run.verdict, run.cause) == ("unsupported", "missing_software")
    assert f"`{PACKAGES[language]}`" in run.message


def test_a_package_that_does_not_fit_this_torch_is_the_machines_fault(monkeypatch):
    unfit = "from torch import what_a_later_release_has\n"
    write("site/helion/__init__.py", unfit)
    write("own/helion.py", unfit), write("own/submission.py", "import helion\ncustom_kernel = None\n")
    monkeypatch.setenv("PYTHONPATH", "site")
    with Judge(BLEND, device="cpu") as judge:
        installed, own = (
            judge.run(entry, Options(mode=Mode.TEST)) for entry in ("import helion\n", Path("own"))
        )
    assert installed.verdict == "unsupported" and "another release of `helion`" in installed.message
    assert own.verdict == "compile_error"


@pytest.mark.parametrize(
    ("words", "wanted"),
    [
        ("'tileiras' compiler not found, make sure it is available", "nvidia-cuda-tileiras"),
        (
            "tileiras: for the --gpu-name option: Cannot find option named 'sm_90'!",
            "a later nvidia-cuda-tileiras",
        ),
    ],
)
def test_a_compiler_that_is_missing_or_does_not_know_the_card_is_named(tmp_path, words, wanted):
    failed = explain(RuntimeError(words), tmp_path, on_gpu=True, loading=False)
    assert failed.cause.verdict == "unsupported" and wanted in failed.message


@pytest.mark.parametrize(("targets", "is_newer"), [(["100a"], True), (["90", "100"], False), ([], False)])
def test_a_build_for_newer_cards_only_is_noticed(tmp_path, monkeypatch, targets, is_newer):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    flags = " ".join(f"-gencode=arch=compute_{target},code=sm_{target}" for target in targets)
    write("extensions/scan/build.ninja", f"cuda_cflags = {flags}")
    assert is_built_for_newer_gpus(tmp_path) == is_newer


@pytest.mark.gpu
@pytest.mark.parametrize("language", MODULES)
def test_a_starter_is_replayed_and_credited(judge, language):
    if not importlib.util.find_spec(MODULES[language]):
        pytest.skip(f"the extra `{language}` is not installed")
    run = judge(starter(language), TASK, device="cuda", mode="benchmark", case=2)
    assert [case.proof for case in run.benchmarks] == ["replay"] and run.own_kernel_share == 1, run.message
