"""Serves the judge's requests, one call at a time."""

import contextlib
import os
import socket
import sys
import time
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace

from kernelcup.building import extensions
from kernelcup.cuda.record.callbacks import Unavailable
from kernelcup.cuda.tape import Span
from kernelcup.diagnosis.exceptions import explain
from kernelcup.model.entry import lay_out
from kernelcup.protocol import calls
from kernelcup.protocol.channel import Channel, ChannelClosed
from kernelcup.protocol.layout import Node
from kernelcup.tensors.inputs import restore_inputs
from kernelcup.tensors.memory import open_memory
from kernelcup.tensors.outputs import compacted, flatten_output
from kernelcup.tensors.packing import Packing, pack, packed_bytes, split, unpack
from kernelcup.worker.loader import Kernel, load_kernel
from kernelcup.worker.prebuild import prebuild
from kernelcup.worker.scrutiny import Scrutiny
from kernelcup.worker.taping import Taping, skip_addresses
from kernelcup.worker.timers import Timer, open_timer

SPIN_S = 0.05
MIN_PATIENCE_NS = 1_000_000
MAX_PATIENCE_NS = 50_000_000


def serve(connection: socket.socket, home: Path) -> None:
    """`home` is the entry's build folder, which outlives the run. The working directory does not."""
    channel: Channel[calls.Request] = Channel(connection, calls.Request)
    sources = home / "sources"
    try:
        first = channel.receive()
        if isinstance(first, calls.Prebuild):
            _install(first.load, sources, channel)
            prebuild(first, sources)
            channel.send(calls.Loaded())
        elif isinstance(first, calls.Start):
            Worker(channel, first, sources).serve()
    except ChannelClosed:
        pass


def _install(load: calls.Load, sources: Path, channel: Channel[calls.Request]) -> None:
    lay_out(load.task_files, Path.cwd())
    sys.path.insert(0, str(Path.cwd()))
    lay_out(load.entry.files, sources)
    extensions.watch_builds(
        lambda active: channel.send(calls.Building(active)), load.entry.binding == "tvm-ffi"
    )


class Worker:
    def __init__(self, channel: Channel[calls.Request], start: calls.Start, sources: Path) -> None:
        self._channel, self._on_gpu, self._sources = channel, start.on_gpu, sources
        self._skipped = skip_addresses() if start.method == "replay" else None
        # The driver makes one context at a time, so this costs nothing while the replayer gets its own.
        extensions.import_extension_builder()
        self._memory = open_memory(start.on_gpu)
        self._taping: Taping | None = None
        self._timer: Timer | None = None
        if start.method == "replay":
            with contextlib.suppress(Unavailable):
                self._taping = Taping(self._memory)
        if start.method and not self._taping:
            self._timer = open_timer("cupti" if start.method == "replay" else start.method)
        self._method = self._timer.method if self._timer else start.method
        self._boxes: dict[calls.Box, torch.Tensor] = {}
        self._kernel: Kernel = _echo
        self._scrutiny = Scrutiny(self._memory, sources, channel.send)
        self._launch_ns = 0

    def serve(self) -> None:
        self._channel.send(calls.Started(self._method))
        while True:
            request = self._receive()
            try:
                self._handle(request)
            except ChannelClosed:
                raise
            except BaseException as error:
                # After a fault on the GPU this context is useless, so a worker never outlives a failure.
                loading = isinstance(request, calls.Load)
                self._channel.send(explain(error, self._sources, self._on_gpu, loading))
                return

    def _receive(self) -> calls.Request:
        # A core that sleeps between calls comes back cold, and launches several times slower.
        return self._channel.receive(spin_s=SPIN_S if self._on_gpu else 0.0)

    def _handle(self, request: calls.Request) -> None:
        match request:
            case calls.Map():
                self._map(request)
            case calls.Load():
                self._load(request)
            case calls.Prepare():
                self._call(request)
            case calls.Collect(with_activities):
                assert self._timer is not None
                readings = self._timer.collect()
                self._channel.send(readings if with_activities else replace(readings, activities=[]))
            case calls.SendTape():
                assert self._taping is not None
                boxes = [Span(box.data_ptr(), box.numel()) for box in self._boxes.values()]
                for reply in self._taping.pieces(request, boxes):
                    self._channel.send(reply)
            case calls.Save():
                assert self._taping is not None
                self._taping.save(self._boxes["outbox"].data_ptr())
                self._channel.send(calls.Saved())

    def _map(self, request: calls.Map) -> None:
        (descriptor,) = self._channel.take_descriptors()
        self._boxes.pop(request.box, None)
        self._boxes[request.box] = self._memory.map(descriptor, request.nbytes)
        os.close(descriptor)

    def _load(self, request: calls.Load) -> None:
        _install(request, self._sources, self._channel)
        self._scrutiny.install_stand_ins()
        self._kernel = load_kernel(
            request.entry, self._sources, can_build_cuda=self._on_gpu, model_seed=request.model_seed
        )
        self._memory.synchronize()
        self._channel.send(calls.Loaded())

    def _call(self, request: calls.Prepare) -> None:
        if request.starts_case:
            self._memory.release_cached()
        layout = request.arguments.layout
        shared = split(layout, self._boxes["inbox"], request.inbox_offset)
        storages = [
            torch.UntypedStorage(block.nbytes, device="cpu") if block.on_host else storage
            for block, storage in zip(layout.blocks, shared, strict=True)
        ]
        host_copies = [pair for pair in zip(storages, shared, strict=True) if pair[0] is not pair[1]]
        data = restore_inputs(request.arguments.pickled, unpack(layout, storages))

        self._channel.send(calls.Armed())
        self._receive()
        for on_host, on_device in host_copies:
            on_host.copy_(on_device)
        if request.style == "recorded":
            assert self._taping is not None
            # Compacting the output would put a copy of ours on the entry's tape.
            inputs = Span(self._boxes["inbox"].data_ptr() + request.inbox_offset, packed_bytes(layout))
            self._hand_over(
                *self._taping.record(lambda: self._packed(self._kernel(data), compact=False), inputs)
            )
        elif request.is_test or request.starts_case:
            with self._scrutiny.around(request):
                output = self._packed(self._run(data))
            self._hand_over(*output)
        else:
            self._hand_over(
                *self._packed(self._run_gated(data) if request.style == "gated" else self._run(data))
            )

    def _run(self, data: object) -> Any:
        started_ns = time.perf_counter_ns()
        output = self._kernel(data)
        self._launch_ns = time.perf_counter_ns() - started_ns
        return output

    def _run_gated(self, data: object) -> Any:
        assert self._timer is not None
        # Launching is slower while it is traced.
        patience_ns = min(MIN_PATIENCE_NS + 3 * self._launch_ns, MAX_PATIENCE_NS)
        return self._timer.time(lambda: self._kernel(data), patience_ns)

    def _packed(self, output: object, compact: bool = True) -> tuple[Node, Packing]:
        tree, tensors = flatten_output(output)
        return tree, pack(list(map(compacted, tensors)) if compact else tensors, self._memory.device)

    def _hand_over(self, tree: Node, packing: Packing) -> None:
        if (nbytes := packed_bytes(packing.layout)) > self._boxes["outbox"].numel():
            self._channel.send(calls.Overflow(nbytes))
            self._handle(self._channel.receive())
        self._memory.synchronize()
        packing.copy_into(self._boxes["outbox"].data_ptr(), self._memory)
        self._memory.synchronize()
        self._channel.send(calls.Returned(tree, packing.layout, self._scrutiny.remarks))


def _echo(data: tuple[torch.Tensor, int]) -> torch.Tensor:
    sent, returned_bytes = data
    return sent[:returned_bytes]
