"""Recording and replay against a fake driver: launches go in, a tape comes out, and a graph is rebuilt."""

import contextlib
import ctypes
import struct

import msgspec
import numpy
import pytest
import torch

from fake_driver import GPU, KERNEL_NS, LAUNCH_ATTRIBUTE, LAUNCH_CONFIG, on_a_fake_gpu
from kernelcup.cuda.abilities import require_usable_gpu
from kernelcup.cuda.driver import DriverError, call, cuda
from kernelcup.cuda.pages import PAGE_BYTES
from kernelcup.cuda.record.callbacks import Unavailable
from kernelcup.cuda.record.recorder import Recorder
from kernelcup.cuda.replay.addresses import HeldRange
from kernelcup.cuda.replay.context import Context
from kernelcup.cuda.replay.player import Player
from kernelcup.cuda.tape import Span, read_tape
from kernelcup.model.failure import Rejection
from kernelcup.protocol import replays
from support import HAS_GPU

pytestmark = pytest.mark.skipif(HAS_GPU, reason="the real driver is loaded, and test_replay.py uses it")

NBYTES = 16
COOPERATIVE, CLUSTER, OVERLAP, PRIORITY = 2, 4, 6, 8


def numbers(address):
    return GPU.memory(address, NBYTES).view("i4")


def times(factor):
    return lambda x, out: numpy.multiply(numbers(x), factor, out=numbers(out))


def add(x, y, out):
    numbers(out)[:] = numbers(x) + numbers(y)


def allocate(nbytes=NBYTES):
    return int(call(cuda.cuMemAlloc, nbytes))


def load(variables=(), **kernels):
    module = call(cuda.cuModuleLoadData, GPU.build(kernels, variables))
    return module, *(call(cuda.cuModuleGetFunction, module, name.encode()) for name in kernels)


def new_stream():
    return call(cuda.cuStreamCreate, cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)


def wait(stream, for_stream):
    call(cuda.cuEventRecord, event := call(cuda.cuEventCreate, 0), for_stream)
    call(cuda.cuStreamWaitEvent, stream, event, 0)


def launch(function, *words, stream=0, dimensions=(1, 1, 1, 4, 1, 1, 0), attributes=None):
    arguments = words, (ctypes.c_uint64,) * len(words)
    if attributes is None:
        return call(cuda.cuLaunchKernel, function, *dimensions, stream, arguments, 0)
    packed = [struct.pack(LAUNCH_ATTRIBUTE, n, *[*value, *[0] * 16][:16]) for n, value in attributes.items()]
    listed = ctypes.create_string_buffer(b"".join(packed))
    fields = *dimensions, int(stream), ctypes.addressof(listed), len(packed)
    config = ctypes.create_string_buffer(struct.pack(LAUNCH_CONFIG, *fields))
    return call(cuda.cuLaunchKernelEx, cuda.CUlaunchConfig(ctypes.addressof(config)), function, arguments, 0)


@contextlib.contextmanager
def captured(stream, graphs):
    call(cuda.cuStreamBeginCapture, stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
    yield
    graphs.append(call(cuda.cuGraphInstantiate, call(cuda.cuStreamEndCapture, stream), 0))


class Bench:
    """Plays the worker, whose input is `x` and whose output is `out`, and then the replayer."""

    def __init__(self):
        self._recorder = Recorder()
        self.x, self.out = allocate(), allocate()

    @contextlib.contextmanager
    def recording(self):
        with self._recorder.recording():
            yield
        self.tape = self._recorder.tape(Span(self.x, NBYTES), [Span(self.out, NBYTES)], [], ())
        self.player = None

    def replay(self, x):
        """The answer to new inputs, from a driver that has only the tape and its saved memory."""
        if not self.player:
            self._box = numpy.zeros(PAGE_BYTES, numpy.uint8)
            saved = numpy.concatenate([GPU.memory(span.address, span.nbytes) for span in self.tape.saved])
            self._box[: len(saved)] = saved
            GPU.restart()
            encoded = msgspec.msgpack.encode(self.tape)
            request = replays.Load(len(encoded), PAGE_BYTES, NBYTES, [NBYTES], [0], 1.0)
            self.player = Player(Context(HeldRange()), read_tape(encoded), request, GPU.share(self._box))
        self._box[:NBYTES].view("i4")[:] = x
        self.reading = self.player.play(without_own_kernels=False)
        self.player.get_ready()
        first, *self.nodes, last = GPU.launched_graphs[-1]
        assert (first.name, last.name) == ("stamp", "stamp")
        self.before_the_last_stamp = sorted(map(self.nodes.index, last.after))
        self.graph = [
            (node.name, sorted(self.nodes.index(earlier) for earlier in node.after if earlier is not first))
            for node in self.nodes
        ]
        return self._box[:NBYTES].view("i4").tolist()


@on_a_fake_gpu
def test_a_replay_answers_new_inputs_and_is_timed_between_two_stamps():
    bench, (_, triple, plus) = Bench(), load(triple=times(3), plus=add)
    weights, between = allocate(), allocate()
    numbers(weights)[:] = [10, 20, 30, 40]
    launch(triple, bench.x, between)

    with bench.recording():
        launch(triple, bench.x, between, dimensions=(7, 6, 5, 4, 3, 2, 1))
        launch(plus, between, weights, bench.out)

    # On the way, the tape's memory moves to other pages twice.
    for x in range(9):
        assert bench.replay([x, 1, 2, 3]) == [3 * x + 10, 23, 36, 49]
        assert bench.reading.device_ns == 2 * KERNEL_NS
    assert bench.graph == [("triple", []), ("plus", [0])] and bench.tape.left_out == []
    assert bench.nodes[0].dimensions == (7, 6, 5, 4, 3, 2, 1)


@on_a_fake_gpu
def test_the_hosts_clock_stops_when_the_work_ends_though_the_driver_has_yet_to_say_so():
    bench, (_, double) = Bench(), load(double=times(2))
    with bench.recording():
        launch(double, bench.x, bench.out)
    query, answers = cuda.cuStreamQuery, []

    def late_query(stream):
        answers.append(query(stream))
        return answers[-1] if len(answers) > 5 else (cuda.CUresult.CUDA_ERROR_NOT_READY,)

    cuda.cuStreamQuery = late_query
    assert bench.replay([1, 2, 3, 4]) == [2, 4, 6, 8]
    # The fake GPU works only while it is being asked.
    assert len(answers) == 1


@pytest.mark.parametrize("as_a_graph", [False, True])
@on_a_fake_gpu
def test_streams_keep_their_order_and_the_last_stamp_waits_for_them_all(as_a_graph):
    bench, (_, double, triple, plus) = Bench(), load(double=times(2), triple=times(3), plus=add)
    main, side, graphs, (left, right, unused) = new_stream(), new_stream(), [], [allocate() for _ in "abc"]

    with bench.recording():
        with captured(main, graphs) if as_a_graph else contextlib.nullcontext():
            launch(double, bench.x, left, stream=main)
            wait(side, main)
            launch(triple, left, right, stream=side)
            wait(main, side)
            launch(plus, left, right, bench.out, stream=main)
        for graph in graphs:
            call(cuda.cuGraphLaunch, graph, main)
        launch(double, bench.x, unused, stream=new_stream())

    assert bench.replay([1, 2, 3, 4]) == [8, 16, 24, 32]
    assert bench.graph == [("double", []), ("triple", [0]), ("plus", [1]), ("double", [])]
    assert bench.before_the_last_stamp == [2, 3]


@on_a_fake_gpu
def test_streams_that_did_not_wait_for_each_other_do_not_in_the_replay():
    bench, (_, double, plus) = Bench(), load(double=times(2), plus=add)
    first, second, left, right = new_stream(), new_stream(), allocate(), allocate()

    with bench.recording():
        launch(double, bench.x, left, stream=first)
        launch(double, bench.x, right, stream=second)
        call(cuda.cuCtxSynchronize)
        launch(plus, left, right, bench.out, stream=second)

    assert bench.replay([1, 2, 3, 4]) == [4, 8, 12, 16]
    assert bench.graph == [("double", []), ("double", []), ("plus", [0, 1])]


@pytest.mark.parametrize("as_a_graph", [False, True])
@on_a_fake_gpu
def test_copies_and_fills_are_replayed_with_their_rows(as_a_graph):
    bench, stream, graphs = Bench(), new_stream(), []
    table, host = allocate(32), numpy.array([5, 6], "i4")
    every_other = cuda.CUDA_MEMCPY2D()
    every_other.srcMemoryType = every_other.dstMemoryType = cuda.CUmemorytype.CU_MEMORYTYPE_DEVICE
    every_other.srcDevice, every_other.srcXInBytes, every_other.srcY, every_other.srcPitch = (
        table - 8,
        4,
        1,
        8,
    )
    every_other.dstDevice, every_other.dstPitch = bench.out, 4
    every_other.WidthInBytes, every_other.Height = 4, 4

    with bench.recording():
        with captured(stream, graphs) if as_a_graph else contextlib.nullcontext():
            call(cuda.cuMemsetD32Async, table, 9, 8, stream)
            call(cuda.cuMemcpyAsync, table, bench.x, 8, stream)
            call(cuda.cuMemcpyAsync, table + 8, host.ctypes.data, 8, stream)
            call(cuda.cuMemsetD2D16Async, table + 18, 4, 1, 1, 2, stream)
            call(cuda.cuMemcpy2DAsync, every_other, stream)
            call(cuda.cuMemcpyAsync, host.ctypes.data + 4, table + 12, 4, stream)
        for graph in graphs:
            call(cuda.cuGraphLaunch, graph, stream)
    host[:] = 0

    assert bench.replay([1, 2, 3, 4]) == [2, 6, 9 + (1 << 16), 9] and not host.any()
    kinds = [type(step.operation).__name__ for step in bench.tape.steps]
    assert kinds == ["Fill", "Copy", "Upload", "Fill", "Copy", "Download"]


@pytest.mark.parametrize("as_a_graph", [False, True])
@on_a_fake_gpu
def test_a_launch_keeps_its_attributes_and_its_functions(as_a_graph):
    bench, (_, double, triple), between = Bench(), load(double=times(2), triple=times(3)), allocate()
    stream, graphs, large = new_stream(), [], (2, 1, 1, 4, 1, 1, 100_000)
    call(cuda.cuFuncSetAttribute, triple, cuda.CUfunction_attribute(8), 100_000)
    attributes = {CLUSTER: (2, 1, 1), PRIORITY: (-3, 0, 0), OVERLAP: (1, 0, 0)}

    with bench.recording():
        with captured(stream, graphs) if as_a_graph else contextlib.nullcontext():
            launch(double, bench.x, between, stream=stream, attributes={OVERLAP: [1], COOPERATIVE: [1]})
            launch(triple, between, bench.out, stream=stream, dimensions=large, attributes=attributes)
        for graph in graphs:
            call(cuda.cuGraphLaunch, graph, stream)

    assert bench.replay([1, 2, 3, 4]) == [6, 12, 18, 24]
    # The first kernel must not overlap the stamp, and the second may end before the first.
    assert [node.attributes for node in bench.nodes] == [{COOPERATIVE: (1, 0, 0)}, attributes]
    assert bench.before_the_last_stamp == [0, 1] and bench.nodes[1].settings[8] == 100_000


def set_attribute(function, number, value):
    assert not ctypes.CDLL("libcuda.so.1").cuFuncSetAttribute(int(function), number, value)


@pytest.mark.parametrize("as_a_graph", [False, True])
@on_a_fake_gpu
def test_the_shared_memory_mode_and_a_functions_cluster_are_replayed(as_a_graph):
    GPU.function_defaults |= {17: 0, 25: 7}
    bench, (_, double, triple) = Bench(), load(double=times(2), triple=times(3))
    stream, graphs, oversized = new_stream(), [], (2, 1, 1, 4, 1, 1, 300_000)
    settings = {17: 3, 11: 2, 12: 1, 13: 1, 15: 1}
    for number, value in settings.items():
        set_attribute(double, number, value)

    with bench.recording():
        with captured(stream, graphs) if as_a_graph else contextlib.nullcontext():
            launch(double, bench.x, bench.out, stream=stream, dimensions=oversized)
            launch(triple, bench.out, bench.out, stream=stream, dimensions=oversized, attributes={18: [3]})
        for graph in graphs:
            call(cuda.cuGraphLaunch, graph, stream)

    assert bench.replay([1, 2, 3, 4]) == [6, 12, 18, 24] and bench.tape.left_out == []
    assert [node.settings for node in bench.nodes] == [
        GPU.function_defaults | settings,
        GPU.function_defaults,
    ]


@on_a_fake_gpu
def test_an_attribute_that_this_release_does_not_know_is_named_and_a_hint_is_dropped():
    GPU.function_defaults |= {25: 0}
    bench, (_, double) = Bench(), load(double=times(2))
    set_attribute(double, 25, 1)

    with bench.recording():
        launch(
            double,
            bench.x,
            bench.out,
            dimensions=(1, 1, 1, 4, 1, 1, 300_000),
            attributes={1: [1, 1, 1], 40: [1]},
        )

    assert bench.tape.left_out == ["the launch attribute 40, which this release does not know"]
    assert bench.tape.steps[0].operation.launch_attributes == {}
    with pytest.raises(DriverError, match="without function attribute 25, without launch attribute 40"):
        bench.replay([1, 2, 3, 4])


@pytest.mark.parametrize("attribute", [7, 12])
@on_a_fake_gpu
def test_what_waits_for_a_launchs_own_event_waits_for_its_kernel(attribute):
    bench, (_, double), event = Bench(), load(double=times(2)), call(cuda.cuEventCreate, 0)

    with bench.recording():
        launch(double, bench.x, bench.out, stream=new_stream(), attributes={attribute: [int(event)]})
        call(cuda.cuStreamWaitEvent, second := new_stream(), event, 0)
        launch(double, bench.out, bench.out, stream=second)

    assert bench.replay([1, 2, 3, 4]) == [4, 8, 12, 16] and bench.graph == [("double", []), ("double", [0])]


@on_a_fake_gpu
def test_cooperative_launches_and_packed_parameters_are_replayed():
    bench, (_, double), between = Bench(), load(double=times(2)), allocate()
    packed, size = (ctypes.c_uint64 * 2)(between, bench.out), ctypes.c_size_t(16)
    extra = (ctypes.c_uint64 * 5)(1, ctypes.addressof(packed), 2, ctypes.addressof(size), 0)

    with bench.recording():
        arguments = (bench.x, between), (ctypes.c_uint64,) * 2
        call(cuda.cuLaunchCooperativeKernel, double, 1, 1, 1, 4, 1, 1, 0, 0, arguments)
        call(cuda.cuLaunchKernel, double, 1, 1, 1, 4, 1, 1, 0, 0, 0, ctypes.addressof(extra))

    assert bench.replay([1, 2, 3, 4]) == [4, 8, 12, 16]
    assert [node.attributes for node in bench.nodes] == [{COOPERATIVE: (1, 0, 0)}, {}]


@on_a_fake_gpu
def test_variables_keep_their_values_at_their_new_addresses():
    bench = Bench()
    module, biased, plus = load(
        ["bias", "copy"], biased=lambda x, y: add(x, GPU.variable("bias"), y), plus=add
    )
    bias, copy = (int(call(cuda.cuModuleGetGlobal, module, name)[0]) for name in (b"bias", b"copy"))
    numbers(bias)[:] = 100

    with bench.recording():
        call(cuda.cuMemcpyAsync, copy, bench.x, NBYTES, 0)
        launch(biased, bench.x, bench.out)
        launch(plus, bench.out, copy, bench.out)

    assert bench.replay([1, 2, 3, 4]) == [102, 104, 106, 108]
    assert struct.unpack("3P", bench.nodes[2].parameters)[1] != copy


@on_a_fake_gpu
def test_memory_is_found_through_pointers_and_only_what_is_in_use_is_saved():
    def through(table, out):
        add(*GPU.memory(table, 16).view("u8").tolist(), out)

    bench, (_, indirect, double) = Bench(), load(indirect=through, double=times(2))
    table, segment, unreached = allocate(), allocate(1024), allocate()
    blocks = [(segment, "inactive"), (segment + 512, "active_allocated")]
    listed = [{"address": address, "size": 512, "state": state} for address, state in blocks]
    GPU.torch_segments.append({"address": segment, "total_size": 1024, "blocks": listed})
    numbers(segment + 512)[:] = 50

    with bench.recording():
        launch(double, bench.x, temporary := allocate())
        launch(double, temporary, segment)
        GPU.memory(table, 16).view("u8")[:] = segment, segment + 512
        launch(indirect, table, bench.out)
        call(cuda.cuMemFree, temporary)

    assert {span.address for span in bench.tape.saved} == {bench.out, table, segment + 512}
    assert unreached not in {span.address for span in bench.tape.allocations}
    assert bench.replay([1, 2, 3, 4]) == [54, 58, 62, 66]


@on_a_fake_gpu
def test_modules_whose_kernels_share_a_name_are_told_apart():
    bench, (_, double), (_, triple) = Bench(), load(scale=times(2)), load(scale=times(3))

    with bench.recording():
        launch(double, bench.x, bench.out)
        launch(triple, bench.out, bench.out)

    assert bench.replay([1, 2, 3, 4]) == [6, 12, 18, 24]


@pytest.mark.parametrize("loading", ["lazy", "eager"])
@on_a_fake_gpu
def test_libraries_whose_kernels_share_a_name_are_told_apart_by_any_handle(loading):
    GPU.loads_eagerly = loading == "eager"
    bench, stream, graphs = Bench(), new_stream(), []
    cubins = [GPU.build({"scale": times(factor)}) for factor in (2, 3, 5, 7, 11)]
    libraries = [call(cuda.cuLibraryLoadData, cubin, None, None, 0, None, None, 0) for cubin in cubins]
    kernels = [call(cuda.cuLibraryGetKernel, library, b"scale") for library in libraries]
    from_module = call(cuda.cuModuleGetFunction, call(cuda.cuLibraryGetModule, libraries[2]), b"scale")
    with captured(stream, graphs):
        launch(kernels[3], bench.out, bench.out, stream=stream)
    launch(kernels[4], bench.x, bench.out)

    with bench.recording():
        launch(kernels[0], bench.x, bench.out)
        launch(call(cuda.cuKernelGetFunction, kernels[1]), bench.out, bench.out)
        launch(from_module, bench.out, bench.out)
        call(cuda.cuGraphLaunch, graphs[0], 0)

    assert bench.replay([1, 2, 0, 0]) == [210, 420, 0, 0] and bench.tape.left_out == []
    assert bench.player.shares().own_share == 1


@on_a_fake_gpu
def test_extensions_whose_kernels_share_a_name_are_told_apart_by_their_files_or_else_named():
    bench, extensions = Bench(), [GPU.called_from(file) for file in ("first.so", "second.so")]
    kernels = [GPU.register(GPU.build({"scale": times(factor)}), "scale") for factor in (2, 3)]

    def launch_both():
        for extension, kernel, source in zip(extensions, kernels, (bench.x, bench.out), strict=True):
            words = [ctypes.pointer(ctypes.c_uint64(word)) for word in (source, bench.out)]
            arguments = (type(words[0]) * 2)(*words)
            assert not extension.cuLaunchKernel(kernel, 1, 1, 1, 4, 1, 1, 0, None, arguments, None)

    launch_both()
    with bench.recording():
        launch(kernels[0], bench.x, bench.out)
    assert bench.tape.left_out == ["two kernels that are both named scale"]

    with bench.recording():
        launch_both()
    assert bench.replay([1, 2, 3, 4]) == [6, 12, 18, 24] and bench.tape.left_out == []


@on_a_fake_gpu
def test_kernels_that_torch_loaded_are_not_the_entrys_own():
    bench, (_, own), module = Bench(), load(own=times(2)), ctypes.c_uint64()
    GPU.called_from("libtorch_cuda.so").cuModuleLoadData(
        ctypes.byref(module), GPU.build({"library": times(3)})
    )
    library = call(cuda.cuModuleGetFunction, module.value, b"library")

    with bench.recording():
        launch(own, bench.x, bench.out)
        for _ in range(3):
            launch(library, bench.out, bench.out)

    assert [binary.is_own for _, binary in sorted(bench.tape.binaries.items())] == [True, False]
    assert bench.replay([1, 0, 0, 0]) == [54, 0, 0, 0]
    assert bench.player.shares().own_share == pytest.approx(0.25)


@on_a_fake_gpu
def test_each_kernel_is_described_and_the_longest_comes_first():
    bench, (_, once, twice) = Bench(), load(once=times(2), _Z5twicev=times(3))

    with bench.recording():
        launch(once, bench.x, bench.out)
        for _ in range(2):
            launch(twice, bench.out, bench.out, dimensions=(33, 2, 2, 100, 1, 1, 47 << 10))

    bench.replay([1, 0, 0, 0])
    first, second = map(msgspec.structs.astuple, bench.player.shares().kernels)
    # Four blocks fit, and each takes four whole warps of the 64.
    assert first == ("twice()", True, 2, 2.0, 132, 100, 40, 16, 48 << 10, 0.25, 0.25, None)
    assert second[:4] == ("once", True, 1, 1.0)


@on_a_fake_gpu
def test_what_a_tape_cannot_hold_is_named_and_a_failed_launch_is_not_recorded():
    bench, (_, double), stream, graphs = Bench(), load(double=times(2)), new_stream(), []
    on_host = ctypes.CDLL("libcuda.so.1").cuLaunchHostFunc
    with captured(stream, graphs):
        on_host(ctypes.c_uint64(int(stream)), None, None)

    with bench.recording():
        with pytest.raises(RuntimeError, match="INVALID_VALUE"):
            launch(double, bench.x, bench.out, dimensions=(1, 1, 1, 1, 1, 1, 1 << 20))
        call(cuda.cuStreamWriteValue32, 0, call(cuda.cuMemAllocHost, 4), 1, 0)
        on_host(None, None, None)
        call(cuda.cuGraphLaunch, graphs[0], 0)

    assert bench.tape.steps == []
    node = "a CUDA graph with a node that is no kernel, copy or fill"
    assert bench.tape.left_out == ["cuStreamWriteValue32", "cuLaunchHostFunc", node]


@on_a_fake_gpu
def test_a_driver_that_is_too_old_for_recording_or_for_torch_is_named():
    GPU.version = 12020
    with pytest.raises(Unavailable, match="Install 550 or newer"):
        Recorder()
    torch.version.cuda, torch.cuda.is_available = "13.0", lambda: False
    with pytest.raises(Rejection, match="driver 580 or newer, or a build of torch for CUDA 12"):
        require_usable_gpu()


@on_a_fake_gpu
def test_a_driver_with_few_addresses_replays_and_one_with_too_few_is_named():
    bench, (_, double) = Bench(), load(double=times(2))
    with bench.recording():
        launch(double, bench.x, bench.out)

    GPU.most_reserved_bytes = 100 << 30
    assert bench.replay([1, 2, 3, 4]) == [2, 4, 6, 8]
    GPU.most_reserved_bytes = 1 << 30
    with pytest.raises(DriverError, match="cannot reserve 16 GiB of addresses"):
        Context(HeldRange())
