"""A CUDA graph's nodes, as steps."""

import ctypes
import graphlib
from typing import Any

from msgspec.structs import replace

from kernelcup.cuda.driver import attempt, call, cuda
from kernelcup.cuda.record.copies import described_copy
from kernelcup.cuda.record.kernels import Kernels, LeftOut
from kernelcup.cuda.record.ordering import Ordering
from kernelcup.cuda.structures import Copy3D, GraphEdge, read_fields
from kernelcup.cuda.tape import LAUNCH_ATTRIBUTE_WORDS, Fill, Kernel, Operation, Rows

KERNEL, COPY, FILL, CHILD_GRAPH, EMPTY, EVENT_RECORD = 0, 1, 2, 4, 5, 7


class Graphs:
    """A graph that is ready to launch cannot be read, and its source is often gone. So that is cloned."""

    def __init__(self) -> None:
        self._clones: dict[int, Any] = {}

    def remember(self, executable: int, graph: int) -> None:
        if (earlier := self._clones.pop(executable, None)) is not None:
            call(cuda.cuGraphDestroy, earlier)
        self._clones[executable] = attempt(cuda.cuGraphClone, graph)

    def source_of(self, executable: int) -> Any:
        if (graph := self._clones.get(executable)) is None:
            raise LeftOut("a CUDA graph with allocations or conditions")
        return graph


def add_graph(graph: Any, after: int, ordering: Ordering, kernels: Kernels) -> int:
    """Returns the steps that whatever follows the graph waits for."""
    _, count = call(cuda.cuGraphGetNodes, graph, 0)
    nodes = call(cuda.cuGraphGetNodes, graph, count)[0] if count else []
    earlier: dict[int, list[int]] = {int(node): [] for node in nodes}
    overlapping = set()
    for source, target, edge in _edges(graph):
        earlier[target].append(source)
        if edge.is_programmatic:
            overlapping.add(target)
    reached, everything = {}, after
    for node in graphlib.TopologicalSorter(earlier).static_order():
        reached[node] = after
        for source in earlier[node]:
            reached[node] |= reached[source]
        if (kind := int(call(cuda.cuGraphNodeGetType, node))) == CHILD_GRAPH:
            child = call(cuda.cuGraphChildGraphNodeGetGraph, node)
            reached[node] = add_graph(child, reached[node], ordering, kernels)
        elif kind == KERNEL:
            kernel = replace(_kernel_of(node, kernels), overlaps=node in overlapping)
            reached[node] = ordering.add(kernel, reached[node])
        elif operation := _memory_operation_of(node, kind):
            reached[node] = ordering.add(operation, reached[node])
        everything |= reached[node]
    return everything


def _edges(graph: Any) -> list[tuple[int, int, GraphEdge]]:
    # Not through the bindings, whose name and results for this differ between CUDA 12 and 13.
    get_edges = ctypes.CDLL("libcuda.so.1").cuGraphGetEdges_v2
    handle, count = ctypes.c_void_p(int(graph)), ctypes.c_size_t()
    get_edges(handle, None, None, None, ctypes.byref(count))
    lists: Any = [(kind * count.value)() for kind in (ctypes.c_uint64, ctypes.c_uint64, GraphEdge)]
    if count.value:
        get_edges(handle, *lists, ctypes.byref(count))
    return list(zip(*lists, strict=True))


def _kernel_of(node: int, kernels: Kernels) -> Kernel:
    described = call(cuda.cuGraphKernelNodeGetParams, node)
    function, *dimensions, arguments, extra, kernel = read_fields(described.getPtr(), "P7IPPP")
    attributes = {}
    for number, words in LAUNCH_ATTRIBUTE_WORDS.items():
        value = attempt(cuda.cuGraphKernelNodeGetAttribute, node, cuda.CUkernelNodeAttrID(number))
        # Zero is what a node answers where nothing was set.
        if value is not None and any(given := read_fields(value.getPtr(), f"{words}i")):
            attributes[number] = list(given)
    return kernels.describe(function or kernel, dimensions, arguments, extra, attributes)


def _memory_operation_of(node: int, kind: int) -> Operation | None:
    if kind == COPY:
        described = call(cuda.cuGraphMemcpyNodeGetParams, node)
        return described_copy(Copy3D.from_address(described.getPtr()))
    if kind == FILL:
        fill = call(cuda.cuGraphMemsetNodeGetParams, node)
        rows = Rows(int(fill.dst), fill.width * fill.elementSize, fill.height, fill.pitch)
        return Fill(rows, fill.value % (1 << 8 * fill.elementSize), fill.elementSize)
    if kind not in (EMPTY, EVENT_RECORD):
        raise LeftOut("a CUDA graph with a node that is no kernel, copy or fill")
    return None
