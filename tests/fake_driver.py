"""A CUDA driver and a CUPTI, written in Python, for testing recording and replay without a GPU.

They are loaded as shared libraries of the real names, so calls reach them through the real cuda-bindings and
the C ABI. Structs are laid out here as cuda.h has them, independently of the bindings. Binaries are real
cubins, but what a kernel computes is a Python function.
"""

import collections
import ctypes
import dataclasses
import functools
import itertools
import multiprocessing
import re
import struct
import subprocess
import traceback
from pathlib import Path
from types import SimpleNamespace

import numpy
import torch
from triton import knobs

INVALID_VALUE, OUT_OF_MEMORY, INVALID_HANDLE, NOT_FOUND, NOT_READY, NOT_SUPPORTED = 1, 2, 400, 500, 600, 801
KERNEL_NODE, COPY_NODE, FILL_NODE, HOST_NODE = range(4)
DEVICE_MEMORY, OVERLAP_ATTRIBUTE = 2, 6
FIRST_ADDRESS = 0x3_0000_0000
KERNEL_NS = 1000
# By attribute: the bytes of static shared memory and of local memory, and the registers.
FUNCTION_RESOURCES = {1: 1024, 3: 16, 4: 40}
LAUNCH_CONFIG, LAUNCH_ATTRIBUTE, KERNEL_NODE_PARAMS = "7IPPI", "i4x16i", "P7IPPPP"
COPY_2D, COPY_3D, FILL_NODE_PARAMS = 2 * "NNiPPPN" + "NN", 2 * "NNNNiPPPPNN" + "NNN", "PNIINN"
C_TYPES = {"P": ctypes.c_uint64, "I": ctypes.c_uint, "i": ctypes.c_int, "H": ctypes.c_ushort}
C_TYPES["B"] = ctypes.c_ubyte
# These succeed, and there is nothing for a fake to do in them.
IDLE = """cuInit cuCtxSetCurrent cuDevicePrimaryCtxRetain cuCtxResetPersistingL2Cache cuLinkCreate
cuLinkDestroy cuMemSetAccess cuMemRelease cuMemFreeHost cuGraphDestroy cuGraphExecDestroy cuEventDestroy
cuEventSynchronize"""
CURRENT_NAMES = {
    "cuGraphInstantiate": "cuGraphInstantiateWithFlags",
    "cuGetProcAddress": "cuGetProcAddress_v2",
}
SIGNATURES = {}


class Status(Exception):
    """Makes the driver's function return this error."""


class Blocked(Exception):
    """The kernel waits for the host."""


@dataclasses.dataclass(eq=False)
class Node:
    kind: int
    run: object
    after: list = dataclasses.field(default_factory=list)
    name: str = ""
    function: object = None
    dimensions: tuple = ()
    parameters: bytes = b""
    attributes: dict = dataclasses.field(default_factory=dict)
    settings: dict = dataclasses.field(default_factory=dict)
    described: tuple = ()


def api(signature):
    """Exports a method. Each letter is an argument: `P` for 64 bits, and the others as in `struct`."""

    def register(method):
        SIGNATURES[method.__name__] = signature
        return method

    return register


def read(address, layout):
    return struct.unpack(layout, ctypes.string_at(address, struct.calcsize(layout)))


def store(address, layout, *values):
    ctypes.memmove(address, struct.pack(layout, *values), struct.calcsize(layout))


def assemble(ptx):
    Path("kernels.ptx").write_text(ptx)
    subprocess.run([knobs.nvidia.ptxas.path, "-arch=sm_90", "kernels.ptx", "-o", "kernels.cubin"], check=True)
    return Path("kernels.cubin").read_bytes()


def on_a_fake_gpu(test):
    """Runs the test in a process of its own, since a library cannot be unloaded. It finds `GPU` ready."""

    def in_child(sender, arguments):
        try:
            GPU.install()
            test(**arguments)
            sender.send("".join(GPU.crashes))
        except BaseException:
            sender.send("".join([*GPU.crashes, traceback.format_exc()]))

    @functools.wraps(test)
    def run(**arguments):
        receiver, sender = multiprocessing.Pipe(duplex=False)
        child = multiprocessing.get_context("fork").Process(target=in_child, args=(sender, arguments))
        child.start()
        sender.close()
        try:
            failure = receiver.recv() if receiver.poll(120) else "The test did not end."
        finally:
            child.kill()
            child.join()
        if failure:
            raise AssertionError(failure)

    return run


class FakeGpu:
    def __init__(self):
        self.crashes, self.torch_segments, self.loads_eagerly = [], [], False
        self.function_defaults = {8: 48 << 10, 9: -1, 11: 0, 12: 0, 13: 0, 14: 0, 15: 0}
        self.version, self.major, self.most_reserved_bytes = 13000, 9, 1 << 47
        self._images, self._kept, self._objects = {}, [], {}
        self._numbers = itertools.count(0x1000, 0x10)
        self.restart()

    def restart(self):
        """From here on, the driver serves another process, which has none of the first one's memory."""
        self._mapped, self._next_address = {}, FIRST_ADDRESS
        self._queue, self._clock_ns = collections.deque(), 1
        self._subscriber, self._enabled = None, set()
        self.launched_graphs = []

    # What tests use.

    def install(self):
        for name in IDLE.split():
            SIGNATURES[name] = ""
            setattr(self, name, lambda: None)
        words = [f"a{number}" for number in range(11)]
        source = "".join(
            f"int (*to_{name})(); int {name}({', '.join(f'long {word}' for word in words)})"
            f"{{ return to_{name}({', '.join(words)}); }}\n"
            for name in SIGNATURES
        )
        Path("driver.c").write_text(source)
        subprocess.run(["cc", "-std=c99", "-fPIC", "-c", "driver.c"], check=True)
        torch.version.cuda = "0.0"
        torch.cuda.get_allocator_backend = lambda: "native"
        torch.cuda.memory_snapshot = lambda: self.torch_segments
        self._driver = self._load("libcuda.so.1", self._exported)
        self._load("libcupti.so.0", self._exported)

    def called_from(self, file):
        """The driver's functions, reached through a shared library of this name."""
        return self._load(file, lambda name: getattr(self._driver, name))

    def register(self, cubin, name):
        """A kernel's handle, from a library that was loaded unseen, as the runtime may load one."""
        library = SimpleNamespace(kind="library", image=self._images[cubin], module=None)
        return self._handle(SimpleNamespace(kind="kernel", library=library, name=name))

    def build(self, kernels, variables=()):
        """A cubin. Each kernel is a function of 64-bit words, and each variable has 16 bytes."""
        counts = {name: kernel.__code__.co_argcount for name, kernel in kernels.items()}
        ptx = ".version 8.0\n.target sm_90\n.address_size 64\n"
        ptx += "".join(f".visible .global .align 8 .b8 {name}[16];\n" for name in variables)
        for name, count in counts.items():
            ptx += (
                f".visible .entry {name}({', '.join(f'.param .u64 p{n}' for n in range(count))}) {{ ret; }}\n"
            )
        return self._register(assemble(ptx), kernels, variables)

    def memory(self, address, nbytes):
        """The bytes at an address of the GPU's, or else of the host's."""
        if start := self._start_of(address):
            assert address + nbytes <= start + len(self._mapped[start]), "an access passes its allocation"
            return self._mapped[start][address - start :][:nbytes]
        assert not FIRST_ADDRESS <= address < self._next_address, f"nothing is mapped at {address:#x}"
        return numpy.ctypeslib.as_array((ctypes.c_ubyte * nbytes).from_address(address))

    def share(self, pages):
        """A descriptor by which a process can import this array."""
        return self._handle(pages)

    def variable(self, name):
        """For a running kernel: the address of a variable of its module."""
        return self._running.variables[name]

    # The libraries.

    def _load(self, file, target_of):
        subprocess.run(["cc", "-shared", f"-Wl,-soname,{file}", "driver.o", "-o", file], check=True)
        library = ctypes.CDLL(f"./{file}")
        for name in SIGNATURES:
            self._kept.append(target := target_of(name))
            ctypes.c_void_p.in_dll(library, f"to_{name}").value = ctypes.cast(target, ctypes.c_void_p).value
        return library

    def _exported(self, name):
        def run(*arguments):
            try:
                self._tell_of_call(name, arguments, site=0, status=0)
                try:
                    status = getattr(self, name)(*arguments) or 0
                except Status as error:
                    (status,) = error.args
                self._tell_of_call(name, arguments, site=1, status=status)
                return status
            except Exception:
                self.crashes.append(traceback.format_exc())
                return 999

        return ctypes.CFUNCTYPE(ctypes.c_int, *map(C_TYPES.get, SIGNATURES[name]))(run)

    def _tell_of_call(self, name, arguments, site, status):
        if (1, number := list(SIGNATURES).index(name)) in self._enabled:
            pointers = self._keep(SIGNATURES[name], *arguments), self._keep("i", status)
            self._subscriber(None, 1, number, self._keep("iPPP", site, 0, *pointers))

    def _keep(self, layout, *values):
        self._kept.append(buffer := ctypes.create_string_buffer(struct.pack(layout, *values)))
        return ctypes.addressof(buffer)

    def _keep_bytes(self, content):
        return self._keep(f"{len(content)}s", content)

    def _handle(self, value, result=0):
        self._objects[number := next(self._numbers)] = value
        if result:
            store(result, "P", number)
        return number

    def _get(self, handle, kind):
        if getattr(found := self._objects.get(handle), "kind", None) != kind:
            raise Status(INVALID_HANDLE)
        return found

    @api("PPiPP")
    def cuGetProcAddress_v2(self, name, result, version, flags, status):
        name = ctypes.string_at(name).decode()
        name = CURRENT_NAMES.get(name, name)
        found = getattr(self._driver, name) if name in SIGNATURES else None
        store(result, "P", ctypes.cast(found, ctypes.c_void_p).value or 0)

    @api("PPP")
    def cuptiSubscribe(self, result, callback, context):
        self._subscriber = ctypes.CFUNCTYPE(None, ctypes.c_void_p, *map(C_TYPES.get, "iIP"))(callback)

    @api("IPiI")
    def cuptiEnableCallback(self, is_on, subscriber, domain, number):
        (self._enabled.add if is_on else self._enabled.discard)((domain, number))

    @api("iIP")
    def cuptiGetCallbackName(self, domain, number, result):
        if number >= len(SIGNATURES):
            return INVALID_VALUE
        return store(result, "P", self._keep_bytes(list(SIGNATURES)[number].encode()))

    @api("iP")
    def cuGetErrorString(self, status, result):
        store(result, "P", self._keep_bytes(b"refused"))

    @api("P")
    def cuDriverGetVersion(self, result):
        store(result, "i", self.version)

    @api("Pii")
    def cuDeviceGetAttribute(self, result, attribute, device):
        store(result, "i", {16: 132, 38: 1 << 16, 39: 2048, 75: self.major, 76: 0}[attribute])

    # Memory.

    def _start_of(self, address):
        return next((start for start, pages in self._mapped.items() if 0 <= address - start < len(pages)), 0)

    def _reserve(self, nbytes):
        address, self._next_address = self._next_address, self._next_address + nbytes + -nbytes % 512
        return address

    def _allocate(self, nbytes):
        self._mapped[address := self._reserve(nbytes)] = numpy.zeros(nbytes, numpy.uint8)
        return address

    @api("PP")
    def cuMemAlloc(self, result, nbytes):
        store(result, "P", self._allocate(nbytes))

    @api("P")
    def cuMemFree(self, address):
        del self._mapped[address]

    @api("PP")
    def cuMemAllocHost(self, result, nbytes):
        store(result, "P", self._keep_bytes(bytes(nbytes)))

    @api("PPI")
    def cuMemHostAlloc(self, result, nbytes, flags):
        self.cuMemAllocHost(result, nbytes)

    @api("PPPPP")
    def cuMemAddressReserve(self, result, nbytes, alignment, wish, flags):
        if nbytes > self.most_reserved_bytes:
            raise Status(OUT_OF_MEMORY)
        store(result, "P", wish or self._reserve(nbytes))

    @api("PPPP")
    def cuMemCreate(self, result, nbytes, properties, flags):
        self._handle(numpy.full(nbytes, 0xEE, numpy.uint8), result)

    @api("PPi")
    def cuMemImportFromShareableHandle(self, result, descriptor, kind):
        store(result, "P", descriptor)

    @api("PPPPP")
    def cuMemMap(self, address, nbytes, offset, handle, flags):
        assert not self._start_of(address) and len(self._objects[handle]) == nbytes
        self._mapped[address] = self._objects[handle]

    @api("PP")
    def cuMemUnmap(self, address, nbytes):
        assert len(self._mapped.pop(address)) == nbytes

    @api("PPP")
    def cuMemGetAddressRange(self, start_result, size_result, address):
        if not (start := self._start_of(address)):
            return NOT_FOUND
        store(start_result, "P", start)
        return store(size_result, "P", len(self._mapped[start]))

    @api("PiP")
    def cuPointerGetAttribute(self, result, attribute, address):
        return store(result, "I", DEVICE_MEMORY) if self._start_of(address) else INVALID_VALUE

    def _copy_rows(self, destination, to_pitch, source, from_pitch, width, count, stream):
        def run():
            for row in range(count):
                to = self.memory(destination + row * to_pitch, width)
                to[:] = self.memory(source + row * from_pitch, width)

        def side(address, pitch):
            places = (DEVICE_MEMORY, 0, address) if self._start_of(address) else (1, address, 0)
            return 0, 0, 0, 0, *places, 0, 0, pitch, count

        described = *side(source, from_pitch), *side(destination, to_pitch), width, count, 1
        self._enqueue(Node(COPY_NODE, run, name="copy", described=described), stream)

    @api("PPPP")
    def cuMemcpyAsync(self, destination, source, nbytes, stream):
        self._copy_rows(destination, 0, source, 0, nbytes, 1, stream)

    @api("PPP")
    def cuMemcpy(self, destination, source, nbytes):
        self.cuMemcpyAsync(destination, source, nbytes, 0)

    @api("PP")
    def cuMemcpy2DAsync(self, description, stream):
        def start(x, y, memory_type, host, device, array, pitch):
            return (host if memory_type == 1 else device) + y * pitch + x, pitch

        fields = read(description, COPY_2D)
        self._copy_rows(*start(*fields[7:14]), *start(*fields[:7]), *fields[14:], stream)

    def _fill_rows(self, address, pitch, value, element_bytes, width, count, stream):
        def run():
            for row in range(count):
                self.memory(address + row * pitch, width * element_bytes).view(f"u{element_bytes}")[:] = value

        described = address, pitch, value, element_bytes, width, count
        self._enqueue(Node(FILL_NODE, run, name="fill", described=described), stream)

    @api("PBPP")
    def cuMemsetD8Async(self, address, value, width, stream):
        self._fill_rows(address, 0, value, 1, width, 1, stream)

    @api("PIPP")
    def cuMemsetD32Async(self, address, value, width, stream):
        self._fill_rows(address, 0, value, 4, width, 1, stream)

    @api("PPHPPP")
    def cuMemsetD2D16Async(self, address, pitch, value, width, count, stream):
        self._fill_rows(address, pitch, value, 2, width, count, stream)

    @api("PPII")
    def cuStreamWriteValue32(self, stream, address, value, flags):
        self._enqueue(Node(FILL_NODE, lambda: store(address, "I", value)), stream)

    # Binaries.

    def _register(self, cubin, kernels, variables=()):
        # Two builds differ only in their Python functions, so a mark after the ELF file tells them apart.
        cubin += b"build %08d" % len(self._images)
        self._images[cubin] = SimpleNamespace(cubin=cubin, kernels=kernels, variables=variables)
        return cubin

    def _image_at(self, address):
        header = ctypes.string_at(address, 64)
        alike = (cubin for cubin in self._images if cubin.startswith(header))
        return self._images[next(cubin for cubin in alike if ctypes.string_at(address, len(cubin)) == cubin)]

    def _load_module(self, image):
        variables = {name: self._allocate(16) for name in image.variables}
        module = SimpleNamespace(kind="module", image=image, variables=variables, functions={})
        module.handle = self._handle(module)
        if (3, 6) in self._enabled:
            loaded = self._keep("INP", module.handle, len(image.cubin), self._keep_bytes(image.cubin))
            self._subscriber(None, 3, 6, self._keep("PPP", 0, 0, loaded))
        return module

    def _function_in(self, module, name):
        if name not in module.image.kernels:
            raise Status(NOT_FOUND)
        if name not in module.functions:
            function = SimpleNamespace(kind="function", module=module, name=name)
            function.handle, function.settings = self._handle(function), dict(self.function_defaults)
            function.body, module.functions[name] = module.image.kernels[name], function
        return module.functions[name]

    def _function(self, handle):
        """A launch takes a function, or a library's kernel, whose binary is loaded at its first use."""
        if getattr(kernel := self._objects.get(handle), "kind", None) != "kernel":
            return self._get(handle, "function")
        return self._function_in(self._module_of(kernel.library), kernel.name)

    def _module_of(self, library):
        library.module = library.module or self._load_module(library.image)
        return library.module

    @api("PiPPPIPP")
    def cuLinkAddData(self, linker, kind, source, *_):
        ptx = ctypes.string_at(source).decode()
        words = int(found[1]) if (found := re.search(r"mov.u64 %words, (\d+)", ptx)) else 0

        def stamp():
            (release_ns,) = read(words + 64, "P")
            self._clock_ns = max(self._clock_ns, release_ns)
            store(words, "P", self._clock_ns)
            if not release_ns:
                raise Blocked
            self._clock_ns -= KERNEL_NS

        def copy(destination, source, nbytes):
            self.memory(destination, nbytes)[:] = self.memory(source, nbytes)

        kernels = {"stamp": stamp, "empty": lambda: None, "sweep": lambda buffer, writes: None}
        self._linked = self._register(assemble(ptx), kernels | {"copy_16": copy, "copy_1": copy})

    @api("PPP")
    def cuLinkComplete(self, linker, cubin_result, size_result):
        store(cubin_result, "P", self._keep_bytes(self._linked))
        store(size_result, "P", len(self._linked))

    @api("PP")
    def cuModuleLoadData(self, result, image):
        store(result, "P", self._load_module(self._image_at(image)).handle)

    @api("P")
    def cuModuleUnload(self, module):
        for function in self._objects.pop(module).functions.values():
            del self._objects[function.handle]

    @api("PPP")
    def cuModuleGetFunction(self, result, module, name):
        function = self._function_in(self._get(module, "module"), ctypes.string_at(name).decode())
        store(result, "P", function.handle)

    @api("PPPP")
    def cuModuleGetGlobal(self, address_result, size_result, module, name):
        store(address_result, "P", self._get(module, "module").variables[ctypes.string_at(name).decode()])
        store(size_result, "P", 16)

    @api("PPPPIPPI")
    def cuLibraryLoadData(self, result, image, *_):
        library = SimpleNamespace(kind="library", image=self._image_at(image), module=None)
        self._handle(library, result)
        if self.loads_eagerly:
            self._module_of(library)

    @api("PP")
    def cuLibraryGetModule(self, result, library):
        store(result, "P", self._module_of(self._get(library, "library")).handle)

    @api("PPP")
    def cuLibraryGetKernel(self, result, library, name):
        library, name = self._get(library, "library"), ctypes.string_at(name).decode()
        self._handle(SimpleNamespace(kind="kernel", library=library, name=name), result)

    @api("PP")
    def cuKernelGetFunction(self, result, kernel):
        self._get(kernel, "kernel")
        store(result, "P", self._function(kernel).handle)

    @api("PP")
    def cuFuncGetName(self, result, function):
        store(result, "P", self._keep_bytes(self._get(function, "function").name.encode()))

    @api("PP")
    def cuFuncGetModule(self, result, function):
        store(result, "P", self._get(function, "function").module.handle)

    @api("PPPP")
    def cuFuncGetParamInfo(self, function, index, offset_result, size_result):
        if index >= self._get(function, "function").body.__code__.co_argcount:
            return INVALID_VALUE
        store(offset_result, "P", 8 * index)
        return store(size_result, "P", 8)

    @api("PiP")
    def cuFuncGetAttribute(self, result, attribute, function):
        settings = FUNCTION_RESOURCES | self._get(function, "function").settings
        return store(result, "i", settings[attribute]) if attribute in settings else INVALID_VALUE

    @api("PPiP")
    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, result, function, threads, shared_bytes):
        store(result, "i", min(32, 2048 // threads, (228 << 10) // (shared_bytes + FUNCTION_RESOURCES[1])))

    @api("Pii")
    def cuFuncSetAttribute(self, function, attribute, value):
        if attribute not in (settings := self._get(function, "function").settings):
            raise Status(INVALID_VALUE)
        settings[attribute] = value

    # Launches.

    def _launch(self, handle, dimensions, stream, arguments, extra, attributes):
        function = self._function(handle)
        count = function.body.__code__.co_argcount
        if extra:
            parameters = ctypes.string_at(read(extra, "PP")[1], 8 * count)
        else:
            parameters = b"".join(ctypes.string_at(address, 8) for address in read(arguments, f"{count}P"))
        allows_oversize = 3 in (function.settings.get(17), *attributes.get(18, ()))
        # Attributes 25 and 40 stand for ones of a future driver.
        allows_oversize |= bool(function.settings.get(25) and 40 in attributes)
        if dimensions[6] > function.settings[8] and not allows_oversize:
            raise Status(INVALID_VALUE)

        def run():
            self._running = function.module
            function.body(*struct.unpack(f"{count}P", parameters))
            self._clock_ns += KERNEL_NS

        node = Node(KERNEL_NODE, run, [], function.name, handle, tuple(dimensions), parameters, attributes)
        node.settings = dict(function.settings)
        self._enqueue(node, stream)

    @api("PIIIIIIIPPP")
    def cuLaunchKernel(self, function, *rest):
        self._launch(function, rest[:7], *rest[7:], {})

    @api("PIIIIIIIPP")
    def cuLaunchCooperativeKernel(self, function, *rest):
        self._launch(function, rest[:7], *rest[7:], 0, {2: (1, 0, 0)})

    @api("PPPP")
    def cuLaunchKernelEx(self, config, function, arguments, extra):
        *dimensions, stream, listed, count = read(config, LAUNCH_CONFIG)
        size = struct.calcsize(LAUNCH_ATTRIBUTE)
        attributes = (read(listed + index * size, LAUNCH_ATTRIBUTE) for index in range(count))
        self._launch(function, dimensions, stream, arguments, extra, {a[0]: a[1:4] for a in attributes})

    @api("PPP")
    def cuLaunchHostFunc(self, stream, function, context):
        self._enqueue(Node(HOST_NODE, lambda: None), stream)

    # Streams and events. Outside a capture, work runs in the order in which it was launched.

    def _capture_of(self, stream):
        return self._objects[stream] if stream > 2 and self._objects[stream].graph is not None else None

    def _enqueue(self, node, stream):
        if capture := self._capture_of(stream):
            node.after, capture.last = capture.last, [node]
            capture.graph.append(node)
        else:
            self._queue.append(node)
            self.cuStreamQuery(stream)

    @api("P")
    def cuStreamQuery(self, stream):
        try:
            while self._queue:
                self._queue[0].run()
                self._queue.popleft()
        except Blocked:
            return NOT_READY
        return 0

    @api("P")
    def cuStreamSynchronize(self, stream):
        assert self.cuStreamQuery(stream) == 0, "the host would wait for ever"

    @api("")
    def cuCtxSynchronize(self):
        self.cuStreamSynchronize(0)

    @api("PI")
    def cuStreamCreate(self, result, flags):
        self._handle(SimpleNamespace(kind="stream", flags=flags, graph=None, last=[]), result)

    @api("PP")
    def cuStreamGetFlags(self, stream, result):
        store(result, "I", self._get(stream, "stream").flags)

    @api("PP")
    def cuStreamIsCapturing(self, stream, result):
        store(result, "i", bool(self._capture_of(stream)))

    @api("PI")
    def cuEventCreate(self, result, flags):
        self._handle(SimpleNamespace(kind="event", graph=None, last=[], time_ns=0), result)

    @api("PP")
    def cuEventRecord(self, event, stream):
        event, capture = self._get(event, "event"), self._capture_of(stream)
        event.graph, event.last = (capture.graph, capture.last) if capture else (None, [])

    @api("PPI")
    def cuEventRecordWithFlags(self, event, stream, flags):
        self._enqueue(Node(7, lambda: setattr(self._objects[event], "time_ns", self._clock_ns)), stream)

    @api("PPP")
    def cuEventElapsedTime(self, result, start, end):
        store(result, "f", (self._objects[end].time_ns - self._objects[start].time_ns) / 1e6)

    @api("PPI")
    def cuStreamWaitEvent(self, stream, event, flags):
        if (event := self._get(event, "event")).graph is not None:
            stream = self._get(stream, "stream")
            stream.graph, stream.last = event.graph, list(dict.fromkeys([*stream.last, *event.last]))

    # Graphs. Each is a list of nodes, in the order of their capture.

    @api("Pi")
    def cuStreamBeginCapture(self, stream, mode):
        self._get(stream, "stream").graph = []

    @api("PP")
    def cuStreamEndCapture(self, stream, result):
        graph, joined = self._objects[stream].graph, set(self._objects[stream].last)
        for node in reversed(graph):
            assert node in joined, "the capture has work that its first stream does not wait for"
            joined.update(node.after)
        for other in self._objects.values():
            if getattr(other, "graph", None) is graph:
                other.graph, other.last = None, []
        self._handle([self._handle(node) for node in graph], result)

    @api("PP")
    def cuGraphClone(self, result, graph):
        self._handle(self._objects[graph], result)

    @api("PPP")
    def cuGraphInstantiateWithFlags(self, result, graph, flags):
        self.cuGraphClone(result, graph)

    @api("PP")
    def cuGraphLaunch(self, graph, stream):
        self.launched_graphs.append(nodes := [self._objects[node] for node in self._objects[graph]])
        for node in nodes:
            self._enqueue(node, stream)

    @api("PPP")
    def cuGraphGetNodes(self, graph, result, count_result):
        # The driver promises no order.
        nodes = self._objects[graph][::-1]
        store(count_result, "P", len(nodes))
        if result:
            store(result, f"{len(nodes)}P", *nodes)

    @api("PPPPP")
    def cuGraphGetEdges_v2(self, graph, sources, targets, details, count_result):
        handles = {self._objects[handle]: handle for handle in self._objects[graph]}
        edges = [(earlier, node) for node in handles for earlier in node.after]
        store(count_result, "P", len(edges))
        for index, (earlier, node) in enumerate(edges if sources else []):
            store(sources + 8 * index, "P", handles[earlier])
            store(targets + 8 * index, "P", handles[node])
            is_programmatic = OVERLAP_ATTRIBUTE in node.attributes
            store(details + 8 * index, "BBB5x", is_programmatic, 0, is_programmatic)

    @api("PP")
    def cuGraphNodeGetType(self, node, result):
        store(result, "i", self._objects[node].kind)

    @api("PP")
    def cuGraphKernelNodeGetParams(self, node, result):
        node = self._objects[node]
        start, count = self._keep_bytes(node.parameters), len(node.parameters) // 8
        arguments = self._keep(f"{count}P", *range(start, start + 8 * count, 8))
        is_kernel = self._objects[node.function].kind == "kernel"
        function, kernel = (0, node.function) if is_kernel else (node.function, 0)
        store(result, KERNEL_NODE_PARAMS, function, *node.dimensions, arguments, 0, kernel, 0)

    @api("PiP")
    def cuGraphKernelNodeGetAttribute(self, node, attribute, result):
        store(result, "3i", *self._objects[node].attributes.get(attribute, (0, 0, 0)))

    @api("PP")
    def cuGraphMemcpyNodeGetParams(self, node, result):
        store(result, COPY_3D, *self._objects[node].described)

    @api("PP")
    def cuGraphMemsetNodeGetParams(self, node, result):
        store(result, FILL_NODE_PARAMS, *self._objects[node].described)


GPU = FakeGpu()
