"""Turns the driver calls of one call of the entry into steps."""

import re
import threading
from typing import Any

from msgspec.structs import replace

from kernelcup.cuda.driver import attempt, cuda
from kernelcup.cuda.record.callbacks import DriverCall
from kernelcup.cuda.record.copies import copy_between, described_copy
from kernelcup.cuda.record.graphs import Graphs, add_graph
from kernelcup.cuda.record.kernels import Kernels, LeftOut
from kernelcup.cuda.record.ordering import LEGACY, Ordering, Stream
from kernelcup.cuda.structures import PROGRAMMATIC_SERIALIZATION, Copy2D, Copy3D, LaunchConfig, read_fields
from kernelcup.cuda.tape import (
    COOPERATIVE,
    LAUNCH_ATTRIBUTE_WORDS,
    MAX_OPERATIONS,
    Fill,
    Operation,
    Rows,
    Span,
)

WATCHED = (
    *(
        "cuLaunch",
        "cuGraphLaunch",
        "cuMemcpy",
        "cuMemset",
        "cuMemAlloc",
        "cuEventRecord",
        "cuEventSynchronize",
    ),
    *("cuEventQuery", "cuStreamWait", "cuStreamSynchronize", "cuStreamQuery", "cuCtxSynchronize"),
    # These are only named, in case the replay is wrong.
    *("cuStreamWriteValue", "cuStreamBatchMemOp", "cuTexObjectCreate", "cuSurfObjectCreate"),
    *("cuGraphExecKernelNodeSetParams", "cuGraphExecMem", "cuGraphExecUpdate", "cuGraphExecNodeSetParams"),
)
LEGACY_HANDLE, PER_THREAD_HANDLE, NON_BLOCKING = 1, 2, 1

_FILL = re.compile(r"cuMemset(D2)?D(8|16|32)(Async)?")
_COPY = re.compile(r"cuMemcpy(DtoD|HtoD|DtoH|2D|2DUnaligned|3D)?(Async)?")


class Transcript:
    def __init__(self, kernels: Kernels, graphs: Graphs) -> None:
        self.ordering, self.kernels = Ordering(), kernels
        self.allocations: list[Span] = []
        """Made during the call, and perhaps freed before its end."""
        self._graphs = graphs

    def add(self, call: DriverCall) -> None:
        if len(self.ordering.steps) >= MAX_OPERATIONS:
            raise LeftOut(f"more than {MAX_OPERATIONS:,} kernels and copies")
        if fill := _FILL.fullmatch(call.name):
            self._fill(call, is_2d=bool(fill[1]), element_bytes=int(fill[2]) // 8)
        elif copy := _COPY.fullmatch(call.name):
            self._copy(call, copy[1] or "")
        elif call.name.startswith("cuLaunch"):
            self._launch(call)
        elif call.name == "cuGraphLaunch":
            executable, handle = call.arguments("PP")
            stream, graph = _stream(call, handle), self._graphs.source_of(executable)
            self.ordering.hold(
                stream, add_graph(graph, self.ordering.ahead_of(stream), self.ordering, self.kernels)
            )
        elif call.name in ("cuMemAlloc", "cuMemAllocAsync", "cuMemAllocFromPoolAsync"):
            result, nbytes = call.arguments("PN")
            self.allocations.append(Span(read_fields(result, "P")[0], nbytes))
        elif not call.name.startswith("cuMemAlloc"):
            self._order(call)

    def _order(self, call: DriverCall) -> None:
        # A query that succeeds has shown the host that the work is done.
        match call.name:
            case "cuEventRecord" | "cuEventRecordWithFlags":
                event, handle = call.arguments("PP")
                self.ordering.record_event(event, _stream(call, handle))
            case "cuStreamWaitEvent":
                handle, event = call.arguments("PP")
                self.ordering.wait_for_event(event, _stream(call, handle))
            case "cuEventSynchronize" | "cuEventQuery":
                self.ordering.wait_for_event(call.arguments("P")[0], None)
            case "cuStreamSynchronize" | "cuStreamQuery":
                self.ordering.synchronize(_stream(call, call.arguments("P")[0]))
            case "cuCtxSynchronize":
                self.ordering.synchronize(None)
            case _:
                raise LeftOut(call.name)

    def _launch(self, call: DriverCall) -> None:
        attributes: dict[int, list[int]] = {}
        match call.name:
            case "cuLaunchKernel":
                function, *dimensions, handle, arguments, extra = call.arguments("P7IPPP")
            case "cuLaunchCooperativeKernel":
                function, *dimensions, handle, arguments = call.arguments("P7IPP")
                attributes, extra = {COOPERATIVE: [1]}, 0
            case "cuLaunchKernelEx":
                address, function, arguments, extra = call.arguments("PPPP")
                config = LaunchConfig.from_address(address)
                dimensions, handle = list(config.dimensions), config.stream
                attributes = {a.number: a.words[:3] for a in config.attributes[: config.attribute_count]}
            case _:
                raise LeftOut(call.name)
        kept = {n: attributes[n][:words] for n, words in LAUNCH_ATTRIBUTE_WORDS.items() if n in attributes}
        overlaps = bool(attributes.get(PROGRAMMATIC_SERIALIZATION, [0])[0])
        if not _is_captured(call, handle):
            kernel = self.kernels.describe(function, dimensions, arguments, extra, kept)
            self.ordering.enqueue(replace(kernel, overlaps=overlaps), _stream(call, handle))

    def _fill(self, call: DriverCall, is_2d: bool, element_bytes: Any) -> None:
        element = {1: "B", 2: "H", 4: "I"}[element_bytes]
        if is_2d:
            (address, pitch_bytes, value, width, count), handle = _with_stream(call, f"PN{element}NN")
        else:
            (address, value, width), handle = _with_stream(call, f"P{element}N")
            pitch_bytes, count = 0, 1
        if width and count:
            self._enqueue(
                Fill(Rows(address, width * element_bytes, count, pitch_bytes), value, element_bytes),
                call,
                handle,
            )

    def _copy(self, call: DriverCall, kind: str) -> None:
        if kind[:2] in ("2D", "3D"):
            (address,), handle = _with_stream(call, "P")
            operation = described_copy((Copy3D if kind == "3D" else Copy2D).from_address(address))
        else:
            (destination, source, nbytes), handle = _with_stream(call, "PPN")
            operation = copy_between(Rows(destination, nbytes), Rows(source, nbytes)) if nbytes else None
        if operation:
            self._enqueue(operation, call, handle)
        if not call.name.endswith("Async") and kind != "DtoD":
            self.ordering.synchronize(_stream(call, handle))

    def _enqueue(self, operation: Operation, call: DriverCall, handle: int) -> None:
        if not _is_captured(call, handle):
            self.ordering.enqueue(operation, _stream(call, handle))


def _with_stream(call: DriverCall, layout: str) -> tuple[tuple[int, ...], int]:
    if not call.name.endswith("Async"):
        return call.arguments(layout), 0
    *arguments, handle = call.arguments(f"{layout}P")
    return tuple(arguments), handle


def _stream(call: DriverCall, handle: int) -> Stream:
    if handle == PER_THREAD_HANDLE or (handle == 0 and call.is_per_thread):
        return Stream(threading.current_thread(), is_blocking=True)
    if handle <= LEGACY_HANDLE:
        return LEGACY
    return Stream(handle, is_blocking=attempt(cuda.cuStreamGetFlags, handle) != NON_BLOCKING)


def _is_captured(call: DriverCall, handle: int) -> bool:
    """Then it runs when its graph does, and not now."""
    handle = handle or (PER_THREAD_HANDLE if call.is_per_thread else LEGACY_HANDLE)
    return handle != LEGACY_HANDLE and bool(attempt(cuda.cuStreamIsCapturing, handle))
