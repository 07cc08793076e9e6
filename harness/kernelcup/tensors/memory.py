"""Memory that two processes map, on the GPU or on the host."""

import contextlib
import ctypes
import fcntl
import mmap
import os
from collections.abc import Iterator

import psutil
import torch

from kernelcup.cuda.driver import call, cuda
from kernelcup.cuda.pages import PAGE_BYTES, SHAREABLE, allocate_pages, map_shared

MFD_CLOEXEC, MFD_ALLOW_SEALING = 1, 2
F_ADD_SEALS, F_SEAL_SEAL, F_SEAL_SHRINK, F_SEAL_GROW = 1033, 1, 2, 4

_libc = ctypes.CDLL(None, use_errno=True)


def whole_pages(nbytes: int) -> int:
    return max(1, -(-nbytes // PAGE_BYTES)) * PAGE_BYTES


def shared_file(nbytes: int) -> int:
    """The descriptor of a file in the host's memory. Only the pages that are written to take room."""
    # The Pythons of conda-forge and uv are built for so old a Linux that they lack os.memfd_create.
    descriptor: int = _libc.memfd_create(b"kernelcup", MFD_CLOEXEC | MFD_ALLOW_SEALING)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    os.ftruncate(descriptor, nbytes)
    # A worker that shrank the file would crash the judge on its next read.
    fcntl.fcntl(descriptor, F_ADD_SEALS, F_SEAL_SEAL | F_SEAL_SHRINK | F_SEAL_GROW)
    return descriptor


def total_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info()[1] if device.type == "cuda" else psutil.virtual_memory().total


class HostMemory:
    """Stands in for `GpuMemory` on a machine without a GPU."""

    device = torch.device("cpu")

    def __init__(self) -> None:
        # A thread pool's spinning and waking would outweigh the small cases that a CPU runs.
        torch.set_num_threads(1)

    def create(self, nbytes: int) -> int:
        return shared_file(nbytes)

    def map(self, descriptor: int, nbytes: int) -> torch.Tensor:
        return torch.frombuffer(mmap.mmap(descriptor, nbytes), dtype=torch.uint8)

    def copy(self, destination: int, source: int, nbytes: int) -> None:
        ctypes.memmove(destination, source, nbytes)

    def synchronize(self) -> None:
        pass

    def release_cached(self) -> None:
        pass

    def limited_to(self, share: float) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


class GpuMemory:
    device = torch.device("cuda", 0)
    WORTH_RELEASING_BYTES = 2 << 30

    def __init__(self) -> None:
        # Creates the context that the driver calls use.
        torch.cuda.synchronize(self.device)

    def create(self, nbytes: int) -> int:
        """Allocates whole pages, and returns a descriptor that can be sent to another process."""
        handle = allocate_pages(nbytes, shareable=True)
        try:
            return int(call(cuda.cuMemExportToShareableHandle, handle, SHAREABLE, 0))
        finally:
            call(cuda.cuMemRelease, handle)

    def map(self, descriptor: int, nbytes: int) -> torch.Tensor:
        """The memory as bytes. It stays mapped for as long as any tensor uses it."""
        return torch.as_tensor(map_shared(descriptor, nbytes), device=self.device)

    def copy(self, destination: int, source: int, nbytes: int) -> None:
        """Copies between addresses, beneath torch's operators, which an entry can override."""
        if nbytes:
            call(cuda.cuMemcpyAsync, destination, source, nbytes, 0)

    def synchronize(self) -> None:
        """Waits for every stream."""
        call(cuda.cuCtxSynchronize)

    def release_cached(self) -> None:
        """Gives back what the allocator has kept from a large case, for the other process to use."""
        if torch.cuda.memory_reserved() > self.WORTH_RELEASING_BYTES:
            torch.cuda.empty_cache()

    @contextlib.contextmanager
    def limited_to(self, share: float) -> Iterator[None]:
        """Lets torch allocate only that share of the card, and raises if that was ever too little."""
        torch.cuda.set_per_process_memory_fraction(share)
        yield
        # torch would have caught this itself, and settled for good on a slower kernel with less workspace.
        if torch.cuda.memory_stats()["num_ooms"]:
            raise torch.OutOfMemoryError("The share of the card's memory was too small.")
        self.synchronize()
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(1.0)


Memory = HostMemory | GpuMemory


def open_memory(on_gpu: bool) -> Memory:
    return GpuMemory() if on_gpu else HostMemory()
