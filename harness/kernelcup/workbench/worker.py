"""A worker in the foreground. Its process holds the entry alone, so a tool sees none of the task's work."""

import bdb
import contextlib
import pdb
import signal
import socket
import sys
import traceback
from pathlib import Path

import torch

from kernelcup.diagnosis.tracebacks import causes
from kernelcup.protocol import calls
from kernelcup.protocol.channel import Channel, ChannelClosed
from kernelcup.protocol.layout import Node
from kernelcup.tensors.inputs import flatten_inputs, restore_inputs
from kernelcup.tensors.packing import Packing, pack, unpack
from kernelcup.worker.main import Worker


class ForegroundWorker(Worker):
    is_debugged = True

    def _explain(self, error: BaseException, loading: bool) -> calls.Failed:
        # Triton's interpreter wraps what a kernel raises.
        *_, root = causes(error)
        if isinstance(root, bdb.BdbQuit | KeyboardInterrupt):
            raise KeyboardInterrupt from None
        return super()._explain(error, loading)


class DebuggedWorker(ForegroundWorker):
    def _explain(self, error: BaseException, loading: bool) -> calls.Failed:
        failed = super()._explain(error, loading)
        *_, root = causes(error)
        if failed.location and not isinstance(error, SyntaxError):
            raised = root if root.__traceback__ else error
            print(*traceback.format_exception_only(raised), sep="", end="", file=sys.stderr)
            pdb.post_mortem(raised.__traceback__)
        return failed


class WrappedWorker(ForegroundWorker):
    """A tool sees an overrun only at an allocation's edge, so no tensor shares one or has guard zones."""

    def _answer(self, request: calls.Prepare, data: object) -> tuple[Node, Packing]:
        return self._packed(self._kernel(self._copied(data)))

    def _copied(self, data: object) -> object:
        pickled, tensors = flatten_inputs(data)
        packed = pack(tensors, self._memory.device)
        storages = []
        for address, block in zip(packed.addresses, packed.layout.blocks, strict=True):
            device = torch.device("cpu") if block.on_host else self._memory.device
            storages.append(torch.UntypedStorage(block.nbytes, device=device))
            self._memory.copy(storages[-1].data_ptr(), address, block.nbytes)
        self._memory.synchronize()
        return restore_inputs(pickled, unpack(packed.layout, storages))


class ProfiledWorker(WrappedWorker):
    """A first call builds and autotunes out of the tool's view."""

    def _answer(self, request: calls.Prepare, data: object) -> tuple[Node, Packing]:
        super()._answer(request, data)
        data = self._copied(data)
        with torch.cuda.profiler.profile() if self._on_gpu else contextlib.nullcontext():
            output = self._kernel(data)
            self._memory.synchronize()
        return self._packed(output)


def main(kind: str, address: str, home: str) -> None:
    """The judge is reached by a path, since a tool such as sudo closes the descriptors that it inherits."""
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    channel: Channel[calls.Request] = Channel(connection, calls.Request)
    worker = {"debugged": DebuggedWorker, "wrapped": WrappedWorker, "profiled": ProfiledWorker}[kind]
    try:
        start = channel.receive()
        assert isinstance(start, calls.Start)
        worker(channel, start, Path(address).with_name("task"), Path(home, "sources")).serve()
    except ChannelClosed:
        pass
    except KeyboardInterrupt:
        # Ending by the signal tells the runner what happened, and prints no traceback.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
