"""Serves the judge's requests, one call at a time."""

import os
import socket
import sys
from pathlib import Path
from typing import Any

import torch

from kernelcup.building import extensions
from kernelcup.cuda.record.callbacks import Unavailable
from kernelcup.cuda.record.taping import Taping, skip_addresses
from kernelcup.cuda.tape import Span
from kernelcup.diagnosis.exceptions import explain
from kernelcup.model.entry import lay_out
from kernelcup.model.failure import Cause
from kernelcup.model.profile import Activity
from kernelcup.protocol import calls
from kernelcup.protocol.channel import Channel, ChannelClosed
from kernelcup.protocol.layout import Node
from kernelcup.tensors.inputs import restore_inputs
from kernelcup.tensors.memory import open_memory
from kernelcup.tensors.outputs import compacted, flatten_output
from kernelcup.tensors.packing import Packing, pack, packed_bytes, split, unpack
from kernelcup.worker.loader import Kernel, load_kernel, task_adapter
from kernelcup.worker.observer import Observer
from kernelcup.worker.prebuild import prebuild
from kernelcup.worker.tracing import trace_on_cpu, trace_on_gpu

SPIN_S = 0.05
# A baseline's warm-up may use this share of the card's memory, since an entry is being tested meanwhile.
WARM_UP_SHARE = 1 / 16


def serve(connection: socket.socket, home: Path) -> None:
    """`home` is the entry's build folder, which outlives the run. The working directory does not."""
    channel: Channel[calls.Request] = Channel(connection, calls.Request)
    sources = home / "sources"
    try:
        first = channel.receive()
        if isinstance(first, calls.Prebuild):
            _install(first.load, Path.cwd(), sources, channel, lambda error: None)
            prebuild(first, sources)
            channel.send(calls.Loaded())
        elif isinstance(first, calls.Start):
            Worker(channel, first, Path.cwd(), sources).serve()
    except ChannelClosed:
        pass


def _install(
    load: calls.Load,
    task_folder: Path,
    sources: Path,
    channel: Channel[calls.Request],
    on_built: extensions.OnBuilt,
) -> None:
    lay_out(load.task_files, task_folder)
    sys.path.insert(0, str(task_folder))
    lay_out(load.entry.files, sources)
    extensions.watch_builds(
        lambda active: channel.send(calls.Building(active)), on_built, load.entry.binding == "tvm-ffi"
    )


class Worker:
    is_debugged = False

    def __init__(
        self, channel: Channel[calls.Request], start: calls.Start, task_folder: Path, sources: Path
    ) -> None:
        self._channel, self._on_gpu = channel, start.on_gpu
        self._task_folder, self._sources = task_folder, sources
        self._skipped = skip_addresses() if start.records else None
        extensions.import_extension_builder()
        self._memory = open_memory(start.on_gpu)
        self._boxes: dict[calls.Box, torch.Tensor] = {}
        self._kernel: Kernel = _echo
        self._latest: tuple[calls.Load, Kernel] | None = None
        self._observer = Observer(self._memory, sources, channel.send)
        self._trace: list[Activity] = []
        self._kept: object = None
        self._taping: Taping | None = None
        try:
            self._taping = Taping() if start.records else None
            channel.send(calls.Started())
        except Unavailable as reason:
            channel.send(calls.Started(cannot_record=str(reason)))

    def serve(self) -> None:
        while True:
            request = self._receive()
            try:
                self._handle(request)
            except ChannelClosed:
                raise
            except BaseException as error:
                # After a fault on the GPU this context is useless, so a worker never outlives a failure.
                self._channel.send(failed := self._explain(error, loading=isinstance(request, calls.Load)))
                if failed.cause is not Cause.DECLINED:
                    return

    def _explain(self, error: BaseException, loading: bool) -> calls.Failed:
        return explain(error, self._sources, self._on_gpu, loading)

    def _receive(self) -> calls.Request:
        # A core that sleeps between calls comes back cold, and launches several times slower.
        return self._channel.receive(spin_s=SPIN_S if self._on_gpu else 0.0)

    def _handle(self, request: calls.Request) -> None:
        match request:
            case calls.Map():
                self._map(request)
            case calls.Load():
                self._kernel = self._loaded(request)
                self._channel.send(calls.Loaded())
            case calls.WarmUp():
                self._warm_up(request.load)
            case calls.Prepare():
                self._call(request)
            case calls.Repeat():
                for _ in range(request.count):
                    self._kernel(self._kept)
                    self._memory.synchronize()
                self._channel.send(calls.Repeated())
            case calls.SumWeights():
                adapter: Any = task_adapter()
                self._channel.send(calls.WeightSums(adapter.weight_sums()[: calls.MAX_WEIGHTS]))
            case calls.SendTape():
                assert self._taping is not None
                boxes = [Span(box.data_ptr(), box.numel()) for box in self._boxes.values()]
                (descriptor,) = self._channel.take_descriptors()
                self._channel.send(self._taping.write(request, boxes, descriptor))
                os.close(descriptor)
                self._observer.usage.launched(self._taping.kernel_names)
            case calls.Save():
                assert self._taping is not None
                self._taping.save(self._boxes["outbox"].data_ptr())
                # The replayer is about to need as much memory as the recorded call did.
                self._memory.release_cached()
                self._channel.send(calls.Saved())

    def _map(self, request: calls.Map) -> None:
        (descriptor,) = self._channel.take_descriptors()
        self._boxes.pop(request.box, None)
        self._boxes[request.box] = self._memory.map(descriptor, request.nbytes)
        os.close(descriptor)

    def _loaded(self, request: calls.Load) -> Kernel:
        if self._latest is None:
            _install(request, self._task_folder, self._sources, self._channel, self._observer.on_built)
            self._observer.install_stand_ins(self.is_debugged)
        # A baseline that was warmed up during another run has that run's weights.
        if self._latest is None or self._latest[0] != request:
            kernel = load_kernel(
                request.entry, self._sources, can_build_cuda=self._on_gpu, model_seed=request.model_seed
            )
            self._memory.synchronize()
            self._latest = request, kernel
        return self._latest[1]

    def _warm_up(self, load: calls.Load) -> None:
        """The worker goes on echoing until `Load`, since its job may have to calibrate first."""
        with self._memory.limited_to(WARM_UP_SHARE):
            self._loaded(load)
            adapter: Any = task_adapter()
            adapter.warm_up(self._memory.device.type)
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
        self._kept = data if request.style == "kept" else None

        self._channel.send(calls.Armed())
        self._receive()
        for on_host, on_device in host_copies:
            on_host.copy_(on_device)
        with self._observer.weighing(request):
            answer = self._answer(request, data)
        self._hand_over(*answer)

    def _answer(self, request: calls.Prepare, data: object) -> tuple[Node, Packing]:
        if request.style == "recorded":
            assert self._taping is not None
            address = self._boxes["inbox"].data_ptr() + request.inbox_offset
            inputs = Span(address, packed_bytes(request.arguments.layout))
            # Compacting the output would put a copy of ours on the entry's tape.
            return self._taping.record(lambda: self._packed(self._kernel(data), compact=False), inputs)
        if request.style == "traced":
            if self._taping:
                self._taping.close()
                self._taping = None
            output, self._trace = (trace_on_gpu if self._on_gpu else trace_on_cpu)(lambda: self._kernel(data))
            return self._packed(output)
        if request.is_test or request.starts_case:
            with self._observer.around(request):
                return self._packed(self._kernel(data))
        return self._packed(self._kernel(data))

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
        self._channel.send(calls.Returned(tree, packing.layout, self._observer.remarks, self._trace))


def _echo(data: tuple[torch.Tensor, int]) -> torch.Tensor:
    sent, returned_bytes = data
    return sent[:returned_bytes]
