"""Turns what one call of the entry asks of the driver into a tape's steps."""

import ctypes
import graphlib
import re
import struct
import threading
from typing import Any

from kernelcup.cuda.driver import attempt, call, cuda, libcuda, read_fields
from kernelcup.cuda.record.callbacks import DriverCall
from kernelcup.cuda.record.kernels import EVENT_ATTRIBUTES, Kernels, LeftOut
from kernelcup.cuda.record.ordering import LEGACY, Ordering, Stream
from kernelcup.cuda.tape import (
    COOPERATIVE,
    LAUNCH_ATTRIBUTE_WORDS,
    MAX_OPERATIONS,
    OVERLAP,
    Copy,
    Download,
    Fill,
    Kernel,
    Operation,
    Rows,
    Span,
    Upload,
)

# The driver's functions whose names begin so are recorded. A tape cannot hold those of the last two lines,
# which are watched only so that they can be named if a replay is wrong.
WATCHED = (
    *("cuLaunch", "cuGraphLaunch", "cuMemcpy", "cuMemset", "cuMemAlloc", "cuCtxSynchronize", "cuStreamWait"),
    *("cuEventRecord", "cuEventSynchronize", "cuEventQuery", "cuStreamSynchronize", "cuStreamQuery"),
    *("cuStreamWriteValue", "cuStreamBatchMemOp", "cuTexObjectCreate", "cuSurfObjectCreate"),
    *("cuGraphExecKernelNodeSetParams", "cuGraphExecMem", "cuGraphExecUpdate", "cuGraphExecNodeSetParams"),
)

_FILL = re.compile(r"cuMemset(D2)?D(8|16|32)(Async)?")
_COPY = re.compile(r"cuMemcpy(DtoD|HtoD|DtoH|2D|2DUnaligned|3D)?(Async)?")


class Transcript:
    def __init__(self, kernels: Kernels, graphs: dict[int, Any]) -> None:
        """`graphs` holds a readable copy of each graph that is ready to launch."""
        self.ordering, self.kernels, self._graphs = Ordering(), kernels, graphs
        self.allocations: list[Span] = []
        """The memory that the call allocated, some of which it may have freed again."""

    def add(self, made: DriverCall) -> None:
        if len(self.ordering.steps) >= MAX_OPERATIONS:
            raise LeftOut(f"more than {MAX_OPERATIONS:,} kernels and copies")
        if fill := _FILL.fullmatch(made.name):
            self._fill(made, is_2d=bool(fill[1]), element_bytes=int(fill[2]) // 8)
        elif copy := _COPY.fullmatch(made.name):
            self._copy(made, copy[1] or "")
        elif made.name.startswith("cuLaunch"):
            self._launch(made)
        elif made.name == "cuGraphLaunch":
            executable, handle = made.arguments("PP")
            if (graph := self._graphs.get(executable)) is None:
                raise LeftOut("a CUDA graph with allocations or conditions")
            stream = _stream(made, handle)
            self.ordering.hold(stream, self._add_graph(graph, self.ordering.ahead_of(stream)))
        elif made.name in ("cuMemAlloc", "cuMemAllocAsync", "cuMemAllocFromPoolAsync"):
            result, nbytes = made.arguments("PN")
            self.allocations.append(Span(read_fields(result, "P")[0], nbytes))
        elif not made.name.startswith("cuMemAlloc"):
            self._order(made)

    def _order(self, made: DriverCall) -> None:
        # A query that succeeds has shown the host that the work is done, just as waiting would have.
        match made.name:
            case "cuEventRecord" | "cuEventRecordWithFlags":
                event, handle = made.arguments("PP")
                self.ordering.record_event(event, _stream(made, handle))
            case "cuStreamWaitEvent":
                handle, event = made.arguments("PP")
                self.ordering.wait_for_event(event, _stream(made, handle))
            case "cuEventSynchronize" | "cuEventQuery":
                self.ordering.wait_for_event(made.arguments("P")[0], None)
            case "cuStreamSynchronize" | "cuStreamQuery":
                self.ordering.synchronize(_stream(made, made.arguments("P")[0]))
            case "cuCtxSynchronize":
                self.ordering.synchronize(None)
            case _:
                raise LeftOut(made.name)

    def _launch(self, made: DriverCall) -> None:
        attributes: dict[int, list[int]] = {}
        match made.name:
            case "cuLaunchKernel":
                function, *dimensions, handle, arguments, extra = made.arguments("P7IPPP")
            case "cuLaunchCooperativeKernel":
                function, *dimensions, handle, arguments = made.arguments("P7IPP")
                attributes, extra = {COOPERATIVE: [1]}, 0
            case "cuLaunchKernelEx":
                address, function, arguments, extra = made.arguments("PPPP")
                config = cuda.CUlaunchConfig(address)
                dimensions, handle, attributes = _dimensions(config), int(config.hStream), _attributes(config)
            case _:
                raise LeftOut(made.name)
        if not _is_captured(made, handle):
            kernel = self.kernels.describe(function, dimensions, arguments, extra, attributes)
            self.ordering.enqueue(kernel, stream := _stream(made, handle))
            # Such an event fires while the kernel runs. In a replay, what waits for it waits for the kernel.
            for words in filter(None, map(attributes.get, EVENT_ATTRIBUTES)):
                self.ordering.record_event(struct.unpack("P", struct.pack("2i", *words[:2]))[0], stream)

    def _fill(self, made: DriverCall, is_2d: bool, element_bytes: Any) -> None:
        element = {1: "B", 2: "H", 4: "I"}[element_bytes]
        if is_2d:
            address, pitch_bytes, value, width, count, handle = _with_stream(made, f"PN{element}NN")
        else:
            address, value, width, handle = _with_stream(made, f"P{element}N")
            pitch_bytes, count = 0, 1
        if width and count and not _is_captured(made, handle):
            rows = Rows(address, width * element_bytes, count, pitch_bytes)
            self.ordering.enqueue(Fill(rows, value, element_bytes), _stream(made, handle))

    def _copy(self, made: DriverCall, kind: str) -> None:
        if kind[:2] in ("2D", "3D"):
            address, handle = _with_stream(made, "P")
            operation = _described_copy((cuda.CUDA_MEMCPY3D if kind == "3D" else cuda.CUDA_MEMCPY2D)(address))
        else:
            destination, source, nbytes, handle = _with_stream(made, "PPN")
            operation = _copy_between(Rows(destination, nbytes), Rows(source, nbytes)) if nbytes else None
        if operation and not _is_captured(made, handle):
            self.ordering.enqueue(operation, _stream(made, handle))
        if not made.name.endswith("Async") and kind != "DtoD":
            self.ordering.synchronize(_stream(made, handle))

    def _add_graph(self, graph: Any, after: int) -> int:
        """Adds a graph's nodes as steps, and returns the set that whatever follows the graph waits for."""
        _, count = call(cuda.cuGraphGetNodes, graph, 0)
        nodes = call(cuda.cuGraphGetNodes, graph, count)[0] if count else []
        earlier: dict[int, list[int]] = {int(node): [] for node in nodes}
        overlapping = set()
        for source, target, is_programmatic in _edges(graph):
            earlier[target].append(source)
            if is_programmatic:
                overlapping.add(target)
        reached, everything = {}, after
        for node in graphlib.TopologicalSorter(earlier).static_order():
            reached[node] = after
            for source in earlier[node]:
                reached[node] |= reached[source]
            kind = call(cuda.cuGraphNodeGetType, node).name.removeprefix("CU_GRAPH_NODE_TYPE_")
            if kind == "GRAPH":
                reached[node] = self._add_graph(call(cuda.cuGraphChildGraphNodeGetGraph, node), reached[node])
            elif kind == "KERNEL":
                reached[node] = self.ordering.add(self._kernel_of(node, node in overlapping), reached[node])
            elif operation := _memory_operation_of(node, kind):
                reached[node] = self.ordering.add(operation, reached[node])
            everything |= reached[node]
        return everything

    def _kernel_of(self, node: int, overlaps: bool) -> Kernel:
        attributes = {OVERLAP: [int(overlaps)]}
        for number, words in LAUNCH_ATTRIBUTE_WORDS.items():
            value = cuda.CUlaunchAttributeValue()
            libcuda().cuGraphKernelNodeGetAttribute(
                ctypes.c_void_p(node), number, ctypes.c_void_p(value.getPtr())
            )
            # The value stays zero for an attribute that was never set, or that the driver does not have.
            if any(given := read_fields(value.getPtr(), f"{words}i")):
                attributes[number] = list(given)
        launch = call(cuda.cuGraphKernelNodeGetParams, node)
        function, dimensions = int(launch.func) or int(launch.kern), _dimensions(launch)
        return self.kernels.describe(function, dimensions, launch.kernelParams, launch.extra, attributes)


def _with_stream(made: DriverCall, layout: str) -> tuple[int, ...]:
    """The arguments and then the stream, which is the default one for a function that takes none."""
    return made.arguments(f"{layout}P") if made.name.endswith("Async") else (*made.arguments(layout), 0)


def _stream(made: DriverCall, handle: int) -> Stream:
    if handle == cuda.CU_STREAM_PER_THREAD or (handle == 0 and made.is_per_thread):
        return Stream(threading.current_thread(), is_blocking=True)
    if handle in (0, cuda.CU_STREAM_LEGACY):
        return LEGACY
    flags = attempt(cuda.cuStreamGetFlags, handle)
    return Stream(handle, is_blocking=flags != cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)


def _is_captured(made: DriverCall, handle: int) -> bool:
    """Work on a stream that is being captured does not run now. It is recorded when its graph is launched."""
    handle = handle or (cuda.CU_STREAM_PER_THREAD if made.is_per_thread else cuda.CU_STREAM_LEGACY)
    return handle != cuda.CU_STREAM_LEGACY and bool(attempt(cuda.cuStreamIsCapturing, handle))


def _dimensions(launch: Any) -> list[int]:
    sizes = [getattr(launch, f"{level}Dim{axis}") for level in ("grid", "block") for axis in "XYZ"]
    return [*sizes, launch.sharedMemBytes]


def _attributes(config: Any) -> dict[int, list[int]]:
    # The bindings list only attributes that they were given themselves, and cannot read an ID that is newer
    # than they are. The pointer to the list follows the stream, and each attribute begins with its ID.
    (_, listed), size = read_fields(config.hStream.getPtr(), "PP"), cuda.sizeof(cuda.CUlaunchAttribute)
    return {
        read_fields(address, "i")[0]: list(read_fields(cuda.CUlaunchAttribute(address).value.getPtr(), "3i"))
        for address in range(listed, listed + config.numAttrs * size, size)
    }


def _edges(graph: Any) -> list[tuple[int, int, bool]]:
    # The bindings' own function cannot be used, since it frees the edges' data before returning it.
    get_edges = libcuda().cuGraphGetEdges_v2
    edge_data = ctypes.c_ubyte * cuda.sizeof(cuda.CUgraphEdgeData)
    handle, count = ctypes.c_void_p(int(graph)), ctypes.c_size_t()
    get_edges(handle, None, None, None, ctypes.byref(count))
    lists: Any = [(kind * count.value)() for kind in (ctypes.c_uint64, ctypes.c_uint64, edge_data)]
    if count.value:
        get_edges(handle, *lists, ctypes.byref(count))
    return [
        (source, target, bool(cuda.CUgraphEdgeData(ctypes.addressof(data)).type))
        for source, target, data in zip(*lists, strict=True)
    ]


def _memory_operation_of(node: int, kind: str) -> Operation | None:
    if kind == "MEMCPY":
        return _described_copy(call(cuda.cuGraphMemcpyNodeGetParams, node))
    if kind == "MEMSET":
        fill = call(cuda.cuGraphMemsetNodeGetParams, node)
        rows = Rows(int(fill.dst), fill.width * fill.elementSize, fill.height, fill.pitch)
        return Fill(rows, fill.value % (1 << 8 * fill.elementSize), fill.elementSize)
    if kind not in ("EMPTY", "EVENT_RECORD"):
        raise LeftOut("a CUDA graph with a node that is no kernel, copy or fill")
    return None


def _described_copy(copy: Any) -> Operation | None:
    """`copy` is a CUDA_MEMCPY2D or a CUDA_MEMCPY3D."""

    def rows(side: str) -> Rows:
        memory = getattr(copy, f"{side}MemoryType").name.removeprefix("CU_MEMORYTYPE_")
        if memory == "ARRAY" or getattr(copy, f"{side}Z", 0) or getattr(copy, "Depth", 1) > 1:
            raise LeftOut("a copy of a CUDA array, or in three dimensions")
        fields = "Host" if memory == "HOST" else "Device", "XInBytes", "Y", "Pitch"
        start, x_bytes, y, pitch_bytes = (int(getattr(copy, side + field)) for field in fields)
        return Rows(start + y * pitch_bytes + x_bytes, copy.WidthInBytes, copy.Height, pitch_bytes)

    return _copy_between(rows("dst"), rows("src")) if copy.WidthInBytes and copy.Height else None


def _copy_between(destination: Rows, source: Rows) -> Operation | None:
    if _is_on_gpu(source.address):
        return Copy(destination, source) if _is_on_gpu(destination.address) else Download(source)
    if not _is_on_gpu(destination.address):
        return None
    starts = (source.address + row * source.pitch_bytes for row in range(source.count))
    return Upload(destination, b"".join(ctypes.string_at(start, source.width_bytes) for start in starts))


def _is_on_gpu(address: int) -> bool:
    kind = cuda.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
    return bool(attempt(cuda.cuPointerGetAttribute, kind, address) == cuda.CUmemorytype.CU_MEMORYTYPE_DEVICE)
