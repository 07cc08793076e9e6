"""Imports torch once, and forks every other process. It never touches CUDA, and never sees a secret."""

import contextlib
import ctypes
import gc
import importlib
import os
import platform
import signal
import socket
from pathlib import Path

import torch
import triton
from triton.runtime.cache import triton_key

from kernelcup.model import VERSION
from kernelcup.protocol.channel import Channel, ChannelClosed
from kernelcup.protocol.processes import Ready, Spawn
from kernelcup.sandbox.launch import Launch, fork
from kernelcup.sandbox.strength import Sandbox, strongest_sandbox, succeeds_in_child

# What most workers would otherwise import for themselves.
PRELOADED = ("setuptools", "triton.language", "triton.runtime.interpreter", "triton.testing")


def serve(descriptor: int) -> None:
    channel: Channel[Spawn] = Channel(socket.socket(fileno=descriptor), Spawn)
    _prepare()
    sandbox = strongest_sandbox()
    # Nobody waits for the cleaners.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with contextlib.suppress(ChannelClosed):
        channel.send(Ready(_versions(), sandbox.missing_protections))
        while True:
            _launch(channel, channel.receive(), sandbox)


def _launch(channel: Channel[Spawn], spawn: Spawn, sandbox: Sandbox) -> None:
    def start() -> None:
        channel.close()
        Launch(spawn, sandbox, connection, lifeline).run()

    connection, lifeline = channel.take_descriptors()
    fork(start)
    os.close(connection)
    os.close(lifeline)


def _prepare() -> None:
    for name in PRELOADED:
        importlib.import_module(name)
    if os.environ["CUDA_VISIBLE_DEVICES"]:
        # Triton imports this at a process's first launch.
        importlib.import_module("triton.experimental.gluon.nvidia.hopper")
        # Hashes all of Triton, which takes most of a second, and is remembered.
        triton_key()
        # The driver makes this device on first use, which it cannot do from inside the sandbox.
        if not Path("/dev/nvidia-uvm").exists():
            succeeds_in_child(lambda: ctypes.CDLL("libcuda.so.1").cuInit(0))
    # A collection in a child would copy every page that holds one of these objects.
    gc.freeze()


def _versions() -> dict[str, str]:
    versions = {"kernelcup": VERSION, "python": platform.python_version(), "torch": str(torch.__version__)}
    versions["triton"] = triton.__version__
    if torch.version.cuda:
        versions["cuda"] = torch.version.cuda
    return versions
