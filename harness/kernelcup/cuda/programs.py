"""Runs our own small kernels, such as the one that flushes the L2 cache."""

import ctypes
from typing import Any

from kernelcup.cuda.abilities import attribute
from kernelcup.cuda.driver import call, cuda

HEADER = ".version 7.0\n.target sm_70\n.address_size 64\n"
THREADS = 256
BYTES_PER_THREAD = 16

SWEEP_PTX = f"""
.visible .entry sweep(.param .u64 buffer, .param .u64 writes) {{
    .reg .u32 %index, %block, %word<4>;
    .reg .u64 %address, %writes;
    .reg .pred %writing;
    ld.param.u64 %address, [buffer];
    ld.param.u64 %writes, [writes];
    mov.u32 %index, %tid.x;
    mov.u32 %block, %ctaid.x;
    mad.lo.u32 %index, %block, {THREADS}, %index;
    mad.wide.u32 %address, %index, {BYTES_PER_THREAD}, %address;
    setp.ne.u64 %writing, %writes, 0;
    @%writing st.global.v4.u32 [%address], {{%index, %index, %index, %index}};
    @%writing ret;
    ld.global.v4.u32 {{%word0, %word1, %word2, %word3}}, [%address];
    // The words are equal, but the compiler cannot know that, and so it must keep the load.
    setp.ne.u32 %writing, %word0, %word3;
    @%writing st.global.u32 [%address], %word1;
    ret;
}}
"""


class Program:
    """Kernels written in PTX, with parameters of eight bytes. They are compiled once, and can be reloaded."""

    def __init__(self, *kernels: str) -> None:
        source = "".join([HEADER, *kernels, "\0"]).encode()
        linker = call(cuda.cuLinkCreate, 0, [], [])
        kind = cuda.CUjitInputType.CU_JIT_INPUT_PTX
        call(cuda.cuLinkAddData, linker, kind, source, len(source), b"", 0, [], [])
        self._cubin = ctypes.string_at(*call(cuda.cuLinkComplete, linker))
        call(cuda.cuLinkDestroy, linker)
        self._module = call(cuda.cuModuleLoadData, self._cubin)

    def reload(self) -> None:
        call(cuda.cuModuleUnload, self._module)
        self._module = call(cuda.cuModuleLoadData, self._cubin)

    def launch(self, name: str, *words: int, blocks: int = 1, threads: int = 1, stream: Any = 0) -> None:
        function = call(cuda.cuModuleGetFunction, self._module, name.encode())
        arguments = (words, (ctypes.c_uint64,) * len(words)) if words else 0
        call(cuda.cuLaunchKernel, function, blocks, 1, 1, threads, 1, 1, 0, stream, arguments, 0)


class L2Flush:
    """Leaves the L2 cache cold and clean, by work on the default stream."""

    def __init__(self, program: Program | None = None) -> None:
        """A `program` that is given must include `SWEEP_PTX`."""
        self._program = program or Program(SWEEP_PTX)
        self._blocks = 2 * attribute("L2_CACHE_SIZE") // (THREADS * BYTES_PER_THREAD)
        self._buffer = int(call(cuda.cuMemAlloc, self._blocks * THREADS * BYTES_PER_THREAD))

    def __call__(self) -> None:
        # Cards before Ampere have no persisting lines and answer with an error, which is ignored.
        cuda.cuCtxResetPersistingL2Cache()
        # Writing alone would leave dirty lines, which the timed kernel would pay to evict.
        for writes in (1, 0):
            self._program.launch("sweep", self._buffer, writes, blocks=self._blocks, threads=THREADS)
