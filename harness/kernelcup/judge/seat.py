"""Keeps the same part of the GPU's memory for every worker's context."""

from kernelcup.tensors.driver import call, cuda
from kernelcup.tensors.memory import allocate_on_gpu, whole_pages

# About twice what a context takes on an H100.
SHARE_OF_MEMORY = 1 / 64


class Seat:
    """Where a context lies can move a 2 µs kernel's time by 3%, and the driver gives out the first free
    pages. So the judge holds those while it moves in behind them, and each worker then finds them free,
    whatever the judge has allocated and freed since.
    """

    def __init__(self) -> None:
        """Must come before the judge's own context."""
        call(cuda.cuInit, 0)
        card_bytes = call(cuda.cuDeviceTotalMem, 0)
        self._pages = allocate_on_gpu(whole_pages(int(card_bytes * SHARE_OF_MEMORY)))

    def vacate(self) -> None:
        if self._pages is not None:
            call(cuda.cuMemRelease, self._pages)
            self._pages = None
