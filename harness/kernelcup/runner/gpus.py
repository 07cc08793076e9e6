"""The GPUs that CUDA would show, in its order, read through NVML so that this process stays free of CUDA."""

import functools
import os
import subprocess
from collections.abc import Callable
from typing import Any, NamedTuple

import pynvml

from kernelcup.model.python import python_command

LIST_PROGRAM = """
from uuid import UUID
from cuda.bindings import driver
driver.cuInit(0)
for number in range(driver.cuDeviceGetCount()[1]):
    print(f"GPU-{UUID(bytes=driver.cuDeviceGetUuid(number)[1].bytes)}")
"""
OBSTACLES = {
    pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS: "is in exclusive-process mode",
    pynvml.NVML_COMPUTEMODE_PROHIBITED: "is in prohibited mode",
}


class Device(NamedTuple):
    name: str
    uuid: str | None = None
    capability: tuple[int, int] | None = None
    memory_bytes: int | None = None
    obstacle: str | None = None
    """Why nothing can be judged on it as it is set up."""

    @property
    def is_gpu(self) -> bool:
        return self.uuid is not None


def optional(query: Callable[..., Any], *arguments: object) -> Any:
    """None where the driver has no answer: MIG instances and cards with unified memory lack many."""
    try:
        return query(*arguments)
    except pynvml.NVMLError:
        return None


@functools.cache
def driver_version() -> str | None:
    try:
        pynvml.nvmlInit()
        return str(pynvml.nvmlSystemGetDriverVersion())
    except pynvml.NVMLError:
        return None


def visible_gpus() -> list[Device]:
    if driver_version() is None:
        return []
    # A scheduler may forbid this job some of the machine's cards.
    handles = (optional(pynvml.nvmlDeviceGetHandleByIndex, n) for n in range(pynvml.nvmlDeviceGetCount()))
    cards = _in_cudas_order([_Card.of(handle) for handle in handles if handle is not None])
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return [gpu for card in cards for gpu in card.usable]
    chosen: list[Device] = []
    for word in map(str.strip, visible.split(",")):
        # As CUDA does, stop at the first word that names nothing.
        if not (named := _named(word, cards)):
            break
        chosen += named
    return list(dict.fromkeys(chosen))


class _Card(NamedTuple):
    whole: Device
    usable: list[Device]
    """Itself, or the instances that MIG has cut it into."""

    @classmethod
    def of(cls, handle: object) -> "_Card":
        whole, mig_modes = _describe(handle, handle), optional(pynvml.nvmlDeviceGetMigMode, handle)
        if not mig_modes or mig_modes[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
            return cls(whole, [whole])
        places = range(optional(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0)
        instances = (optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, n) for n in places)
        usable = [_describe(instance, handle) for instance in instances if instance is not None]
        return cls(whole, usable or [whole._replace(obstacle="has MIG on, and no instance. Create one")])


def _named(word: str, cards: list[_Card]) -> list[Device]:
    if word.isdecimal():
        return [gpu for card in cards[int(word) :][:1] for gpu in card.usable]
    choices = {card.whole.uuid: card.usable for card in cards}
    choices |= {gpu.uuid: [gpu] for card in cards for gpu in card.usable}
    if len(named := [gpus for uuid, gpus in choices.items() if word and str(uuid).startswith(word)]) == 1:
        return named[0]
    # A container may be given an instance, and not be allowed to list it.
    handle = optional(pynvml.nvmlDeviceGetHandleByUUID, word) if word.startswith("MIG-") else None
    if handle is None:
        return []
    return [
        _describe(handle, optional(pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle, handle) or handle)
    ]


def _describe(handle: object, card: object) -> Device:
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(card)
    memory = optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
    mode = OBSTACLES.get(optional(pynvml.nvmlDeviceGetComputeMode, card))
    advice = "and the judge and the entry each need a context on it. See `nvidia-smi --compute-mode=DEFAULT`"
    name, uuid = pynvml.nvmlDeviceGetName(handle), pynvml.nvmlDeviceGetUUID(handle)
    return Device(name, uuid, (major, minor), memory and memory.total, mode and f"{mode}, {advice}")


def _in_cudas_order(cards: list[_Card]) -> list[_Card]:
    """NVML goes by the bus. CUDA puts first the card that it takes for the fastest, by a rule of its own."""
    if os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or len({card.whole.name for card in cards}) < 2:
        return cards
    newest_first = sorted(cards, key=lambda card: card.whole.capability or (), reverse=True)
    places = {uuid: place for place, uuid in enumerate(_uuids_from_cuda())}
    return sorted(newest_first, key=lambda card: places.get(str(card.whole.uuid), len(places)))


@functools.cache
def _uuids_from_cuda() -> list[str]:
    """Empty if CUDA does not work here."""
    environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    return subprocess.run(
        python_command(LIST_PROGRAM), env=environment, capture_output=True, text=True, check=False
    ).stdout.split()
