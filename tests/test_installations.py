"""Pythons and packages as other installers lay them out, and environments as users set them."""

import fcntl
import os
import platform

import pytest

from kernelcup.cli import doctor
from kernelcup.model.run import CaseResult
from kernelcup.sandbox.weakness import cause_of_weakness
from kernelcup.tensors.memory import HostMemory
from support import BLEND, PLAIN, cli, cli_json, make_run, write


def test_a_python_without_memfd_shares_memory_that_cannot_be_resized(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    monkeypatch.delattr(fcntl, "F_ADD_SEALS", raising=False)
    with os.fdopen(HostMemory.create(None, 4096), "rb") as shared:
        assert len(shared.read()) == 4096
        for nbytes in (0, 8192):
            with pytest.raises(PermissionError):
                os.ftruncate(shared.fileno(), nbytes)


def test_an_entry_may_be_given_a_home_and_a_temporary_folder(judge):
    source = f"""{PLAIN.read_text()}
import os, tempfile
assert os.environ["HOME"] == os.environ["TMPDIR"] == "x"
tempfile.TemporaryFile().close()
"""
    run = judge(source, mode="test", variables={"HOME": "x", "TMPDIR": "x"})
    assert run.verdict == "accepted", run.message


def test_an_entry_reads_linked_packages_and_its_libraries_but_no_other_link(tmp_path):
    links = {
        "project/whole": write("store/a/whole/__init__.py", "").parent,
        "project/data": write("private/secret", "").parent,
        "site/by_file/__init__.py": write("store/b/by_file/__init__.py", ""),
        "site/by_file-1.dist-info/METADATA": write("store/b/by_file-1.dist-info/METADATA", ""),
        "site/namespace": write("store/c/namespace/part.py", "").parent,
    }
    for link, target in links.items():
        (tmp_path / link).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / link).symlink_to(tmp_path / target)
    write("kittens/include/kittens.cuh", "")
    source = f"""{PLAIN.read_text()}
import by_file, namespace.part, os, whole
assert by_file.__file__ and whole.__file__
open(os.environ["THUNDERKITTENS_ROOT"] + "/include/kittens.cuh").close()
print(os.system("cat {tmp_path}/project/data/secret 2>/dev/null") == 0)
"""
    words = ["--task", BLEND, "--sub", write("entry.py", source), "--mode", "test", "--device", "cpu"]
    import_path = os.pathsep.join(["project", "site"])

    run = cli_json(*words, PYTHONPATH=import_path, THUNDERKITTENS_ROOT="kittens")

    assert run["output"].strip() == str("files" in run["environment"]["missing_protections"])


def test_gvisor_is_not_taken_for_an_old_linux(monkeypatch):
    monkeypatch.setattr(platform, "release", lambda: "4.4.0")
    monkeypatch.setattr(platform, "version", lambda: "#1 SMP Sun Jan 10 15:06:54 PST 2016")
    assert "gVisor" in cause_of_weakness() and "Linux 5.12" not in cause_of_weakness()


def test_doctor_proves_each_step():
    report = cli_json("doctor", "--device", "cpu")
    found = report["findings"]
    assert found["trial"].startswith("accepted") and found["Triton kernel"].startswith("accepted")
    assert found["torch"].startswith("2.") and report["failures"] == {}


def test_doctor_names_the_step_that_fails_and_its_cure():
    write("broken/triton/__init__.py", "raise ImportError('libtriton.so is missing')")
    result = cli("doctor", "--device", "cpu", PYTHONPATH="broken", expect=3)
    assert "libtriton.so is missing" in result.stderr
    assert "The step `trial` failed." in result.stdout and "import torch, triton" in result.stdout


def test_doctor_finds_a_hole_in_a_sandbox_that_claims_to_be_whole(cpu, tmp_path):
    if cpu.run(PLAIN, task=BLEND).environment.missing_protections:
        pytest.skip("this machine claims no such thing")
    (folder := tmp_path / "temporary").mkdir()
    report = cli_json(
        "doctor", "--device", "cpu", TMPDIR=str(folder), KERNELCUP_READABLE=str(folder), expect=3
    )
    assert report["findings"]["sandbox"] == "did not confine files"
    assert list(report["failures"]) == ["sandbox"]


def test_doctor_fails_a_gpu_that_does_not_replay():
    case = CaseResult(params={}, verdict="accepted", proof="clock", not_replayed="Install 550 or newer.")
    assert "Install 550" in doctor._timer(make_run(benchmarks=(case,)), on_gpu=True).cure
