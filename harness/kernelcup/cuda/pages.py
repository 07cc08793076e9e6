"""Physical pages of the GPU, and their mapping at addresses."""

from typing import Any

from kernelcup.cuda.driver import call, cuda

PAGE_BYTES = 2 << 20
SHAREABLE = cuda.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


def allocate_pages(nbytes: int, shareable: bool = False) -> Any:
    """Returns the driver's handle on new pages, which are not yet mapped anywhere."""
    properties = cuda.CUmemAllocationProp()
    properties.type = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    if shareable:
        properties.requestedHandleTypes = SHAREABLE
    return call(cuda.cuMemCreate, nbytes, properties, 0)


def map_pages(handle: object, address: int, nbytes: int) -> None:
    call(cuda.cuMemMap, address, nbytes, 0, handle, 0)
    access = cuda.CUmemAccessDesc()
    access.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    access.flags = cuda.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    call(cuda.cuMemSetAccess, address, nbytes, [access], 1)


class Mapping:
    """Maps pages at any free address for as long as it lives. torch can wrap it as a tensor."""

    def __init__(self, handle: object, nbytes: int) -> None:
        self.address, self.nbytes = 0, nbytes
        self.address = int(call(cuda.cuMemAddressReserve, nbytes, PAGE_BYTES, 0, 0))
        map_pages(handle, self.address, nbytes)
        self.__cuda_array_interface__ = {
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": (self.address, False),
            "version": 2,
        }

    def __del__(self) -> None:
        # Errors are ignored: after a fault in a kernel every call fails, and the process is about to end.
        cuda.cuCtxSynchronize()
        cuda.cuMemUnmap(self.address, self.nbytes)
        cuda.cuMemAddressFree(self.address, self.nbytes)


def import_pages(descriptor: int) -> Any:
    return call(cuda.cuMemImportFromShareableHandle, descriptor, SHAREABLE)


def map_shared(descriptor: int, nbytes: int) -> Mapping:
    handle = import_pages(descriptor)
    try:
        return Mapping(handle, nbytes)
    finally:
        call(cuda.cuMemRelease, handle)
