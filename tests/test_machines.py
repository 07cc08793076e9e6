"""Machines that are not this one: other cards, other kernels, other systems."""

import os
import platform
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest
import torch
from click.testing import CliRunner

from kernelcup import Judge, Mode, Options
from kernelcup.cli.main import kernelcup
from kernelcup.cuda import abilities
from kernelcup.model.failure import Rejection
from kernelcup.runner import gpus, processes
from kernelcup.runner.devices import find_devices
from support import BLEND, PLAIN, cli, cli_json, write


def card(name, uuid, capability=(8, 0), memory=80e9, mode=0, instances=None):
    return SimpleNamespace(**locals())


@pytest.fixture
def install(monkeypatch):
    """Puts cards behind NVML. As there, a missing answer is an error."""

    def answer(name, query):
        def ask(*arguments):
            if (result := query(*arguments)) is None:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
            return result

        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", ask)

    def install(*cards, visible=None, cudas_order=()):
        monkeypatch.setattr(gpus, "driver_version", lambda: "580")
        monkeypatch.setattr(gpus, "_uuids_from_cuda", lambda: cudas_order)
        for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
            monkeypatch.delenv(name, raising=False)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        answer("Count", lambda: len(cards))
        answer("HandleByIndex", cards.__getitem__)
        answer("HandleByUUID", lambda uuid: None)
        answer("Name", lambda card: card.name)
        answer("UUID", lambda card: card.uuid)
        answer("CudaComputeCapability", lambda card: card.capability)
        answer("MemoryInfo", lambda card: card.memory and SimpleNamespace(total=card.memory))
        answer("ComputeMode", lambda card: card.mode)
        answer("MigMode", lambda card: None if card.instances is None else [1, 1])
        answer("MaxMigDeviceCount", lambda card: 7)
        answer("MigDeviceHandleByIndex", lambda card, n: dict(enumerate(card.instances)).get(n))

    return install


def uuids(choice="auto"):
    return [device.uuid for device in find_devices(choice)]


def test_a_card_that_cannot_tell_its_memory_is_found_beside_one_that_is_forbidden(install):
    install(None, card("GB10", "GPU-1", (12, 1), memory=None))
    assert find_devices("cuda") == [gpus.Device("GB10", "GPU-1", (12, 1))]


@pytest.mark.parametrize(
    ("visible", "found"),
    [
        (None, ["MIG-aa", "MIG-ab", "GPU-2"]),
        ("MIG-ab", ["MIG-ab"]),
        ("1,MIG-aa,1", ["GPU-2", "MIG-aa"]),
        ("GPU-2,7,0", ["GPU-2"]),
        ("GPU-1", ["MIG-aa", "MIG-ab"]),
        ("MIG-a", [None]),
        ("-1", [None]),
        ("", [None]),
    ],
)
def test_visible_devices_choose_among_cards_and_instances(install, visible, found):
    instances = [card("A100 MIG 1g.10gb", uuid, capability=None) for uuid in ("MIG-aa", "MIG-ab")]
    install(card("A100", "GPU-1", memory=None, instances=instances), card("A100", "GPU-2"), visible=visible)
    assert uuids() == found


def test_unlike_cards_come_in_cudas_order(install, monkeypatch):
    cards = card("L4", "GPU-1", (8, 9)), card("A100", "GPU-2")
    install(*cards, cudas_order=["GPU-2", "GPU-1"])
    assert uuids() == ["GPU-2", "GPU-1"] and uuids("cuda:1") == ["GPU-1"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert uuids() == ["GPU-2"]
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert uuids() == ["GPU-1"]


@pytest.mark.gpu
def test_cuda_and_nvml_agree_on_a_cards_uuid():
    assert uuids("cuda")[0] in gpus._uuids_from_cuda()


def test_exclusive_mode_is_named_by_doctor_and_by_a_run(install):
    install(card("A100", "GPU-1", memory=None, mode=pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS))
    for words in (["doctor"], ["--task", str(BLEND), "--sub", str(PLAIN)]):
        result = CliRunner().invoke(kernelcup, words)
        assert result.exit_code == 3 and "exclusive-process mode" in result.output, result.output


def test_a_driver_that_shares_no_memory_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(abilities, "call", lambda function, *arguments: 0)
    with pytest.raises(Rejection, match="by file descriptor") as raised:
        abilities.require_usable_gpu()
    assert raised.value.failure.verdict == "unsupported"


@pytest.mark.parametrize(("system", "name"), [("darwin", "macOS"), ("win32", "Windows")])
def test_another_system_is_named(monkeypatch, system, name):
    monkeypatch.setattr("kernelcup.runner.devices.sys", SimpleNamespace(platform=system))
    for words in (["doctor"], ["--task", str(BLEND), "--sub", str(PLAIN)]):
        result = CliRunner().invoke(kernelcup, words)
        assert result.exit_code == 2 and f"only on Linux, and this is {name}" in result.output


def test_every_command_loads_without_unix():
    program = """
import ctypes, importlib, subprocess, sys
import click, filelock, psutil
sys.modules.update(dict.fromkeys(["fcntl", "resource", "triton", "cuda"]))
ctypes.CDLL = None
from kernelcup.cli.main import COMMANDS
for module, _ in COMMANDS.values():
    importlib.import_module(f"kernelcup.cli.{module}")
"""
    package = {"PYTHONPATH": str(Path(gpus.__file__).parents[2])}
    subprocess.run([sys.executable, "-c", program], check=True, env=os.environ | package)


def test_a_mistyped_setting_is_refused_with_its_choices():
    error = cli("--task", BLEND, "--sub", PLAIN, expect=2, KERNELCUP_SANDBOX="landloc").stderr
    assert "KERNELCUP_SANDBOX" in error and "landlock" in error


def test_an_entrys_output_holds_its_own_warnings_and_none_of_ours(judge):
    run = judge(f"import logging\nlogging.warning('mine')\n{PLAIN.read_text()}", mode="test")
    assert run.output.splitlines() == ["WARNING:root:mine"]


def test_an_old_kernel_is_named(monkeypatch):
    monkeypatch.setenv("KERNELCUP_SANDBOX", "none")
    with Judge(BLEND, device="cpu") as judge:
        assert "SANDBOX is set to none" in judge.run(PLAIN, Options(require_sandbox=True)).message
        monkeypatch.delenv("KERNELCUP_SANDBOX")
        monkeypatch.setattr(platform, "release", lambda: "5.4.0-150-generic")
        assert "Linux 5.12 or newer, and this is 5.4.0" in judge.run(PLAIN, Options(mode=Mode.TEST)).notes[-1]


@pytest.mark.parametrize(("capability", "target"), [((8, 9), "8.9"), ((9, 0), "9.0a"), ((10, 0), "10.0a")])
def test_builds_are_for_the_cards_own_target(capability, target):
    environment = processes.environment_for(gpus.Device("card", "GPU-1", capability))
    assert environment["TORCH_CUDA_ARCH_LIST"] == environment["TVM_FFI_CUDA_ARCH_LIST"] == target


@pytest.mark.parametrize("sandbox", ["namespaces", "landlock"])
def test_an_entry_has_its_headers_and_its_locks(sandbox):
    write("cutlass/README", "")
    write("headers/library.h", "")
    source = f"""{PLAIN.read_text()}
import concurrent.futures, multiprocessing, os, subprocess
assert os.listdir(os.environ["CUTLASS_PATH"]) == ["README"]
subprocess.run(["c++", "-E", "-xc++", "-"], input=b"#include <library.h>", capture_output=True, check=True)
with multiprocessing.Lock(), concurrent.futures.ProcessPoolExecutor(1) as pool:
    assert pool.submit(abs, -1).result() == 1
"""
    words = ["--task", BLEND, "--sub", write("entry.py", source), "--mode", "test", "--device", "cpu"]
    run = cli_json(*words, KERNELCUP_SANDBOX=sandbox, CUTLASS_PATH="cutlass", CPLUS_INCLUDE_PATH="headers")
    assert run["verdict"] == "accepted"


@pytest.mark.parametrize(
    ("name", "capability", "multiprocessors", "mhz", "dtype", "tflops"),
    [
        ("NVIDIA GeForce RTX 4090", (8, 9), 128, 2520, torch.float32, 165.2),
        ("NVIDIA GeForce RTX 5090", (12, 0), 170, 2407, torch.float32, 209.5),
        ("NVIDIA L40S", (8, 9), 142, 2490, torch.float32, 362),
        ("NVIDIA GB10", (12, 1), 48, 2540, torch.float32, 125),
        ("NVIDIA GeForce RTX 4090", (8, 9), 128, 2520, torch.float8_e4m3fn, 330.3),
        ("NVIDIA GeForce RTX 5090", (12, 0), 170, 2407, torch.float4_e2m1fn_x2, 1676),
        ("NVIDIA L40S", (8, 9), 142, 2490, torch.float4_e2m1fn_x2, 362),
    ],
)
def test_peak_rates_are_the_data_sheets(monkeypatch, name, capability, multiprocessors, mhz, dtype, tflops):
    attributes = {"CLOCK_RATE": 1000 * mhz, "MULTIPROCESSOR_COUNT": multiprocessors}
    monkeypatch.setattr(abilities, "attribute", lambda name: attributes.get(name, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: name)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    assert abilities.speed_of_light({dtype}).flops_per_s == pytest.approx(1e12 * tflops, rel=0.01)


WGMMA = """#include <pybind11/pybind11.h>
__global__ void fence() { asm volatile("wgmma.fence.sync.aligned;"); }
PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.def("run", [](pybind11::object x, pybind11::dict settings, pybind11::object) {
    fence<<<1, 128>>>();
    return x.attr("tanh")() * settings["weight"];
  });
}
"""


@pytest.mark.gpu
def test_hoppers_own_instructions_build(judge):
    if find_devices("cuda")[0].capability != (9, 0):
        pytest.skip("wgmma needs Hopper")
    run = judge(write("entry/kernel.cu", WGMMA).parent, device="cuda", mode=Mode.TEST)
    assert run.verdict == "accepted", run.message
