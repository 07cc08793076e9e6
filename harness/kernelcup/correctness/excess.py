"""An output's worst error, in tolerances, by one kernel. Every replay is checked, and torch needs nine."""

import functools
import struct

import torch

from kernelcup.cuda.programs import THREADS, Program

MOST_BLOCKS = 2048
_LOADS = {
    torch.float32: "ld.global.f32 {0}, [{1}];",
    torch.float16: "ld.global.b16 %half, [{1}]; cvt.f32.f16 {0}, %half;",
    torch.bfloat16: "ld.global.u16 %bits, [{1}]; shl.b32 %bits, %bits, 16; mov.b32 {0}, %bits;",
}
_PTX = """
.visible .entry excess(
    .param .u64 got, .param .u64 expected, .param .u64 nbytes, .param .u64 bounds, .param .u64 result
) {{
    .reg .b16 %half;
    .reg .u32 %thread, %block, %blocks, %bits, %worst;
    .reg .u64 %got, %expected, %nbytes, %bounds, %offset, %step, %address;
    .reg .f32 %rtol, %atol, %error, %right;
    .reg .pred %is_done;
    ld.param.u64 %got, [got];
    ld.param.u64 %expected, [expected];
    ld.param.u64 %nbytes, [nbytes];
    ld.param.u64 %bounds, [bounds];
    mov.b64 {{%rtol, %atol}}, %bounds;
    mov.u32 %thread, %tid.x;
    mov.u32 %block, %ctaid.x;
    mov.u32 %blocks, %nctaid.x;
    mad.lo.u32 %thread, %block, {threads}, %thread;
    mul.wide.u32 %offset, %thread, {itemsize};
    mul.wide.u32 %step, %blocks, {block_bytes};
    mov.u32 %worst, 0;
next:
    setp.ge.u64 %is_done, %offset, %nbytes;
    @%is_done bra done;
    add.u64 %address, %got, %offset;
    {load_got}
    add.u64 %address, %expected, %offset;
    {load_expected}
    // Each step is rounded by itself, as torch's operators would round it.
    sub.rn.f32 %error, %error, %right;
    abs.f32 %right, %right;
    mul.rn.f32 %right, %right, %rtol;
    add.rn.f32 %right, %right, %atol;
    div.rn.f32 %error, %error, %right;
    // Without their sign, floats have the order of their bits, with NaN last. max.f32 would drop NaN.
    mov.b32 %bits, %error;
    and.b32 %bits, %bits, 0x7fffffff;
    max.u32 %worst, %worst, %bits;
    add.u64 %offset, %offset, %step;
    bra next;
done:
    {across_the_warp}
    mov.u32 %thread, %laneid;
    setp.ne.u32 %is_done, %thread, 0;
    @%is_done ret;
    ld.param.u64 %address, [result];
    red.global.max.u32 [%address], %worst;
    ret;
}}
"""
_ACROSS_THE_WARP = "".join(
    f"shfl.sync.bfly.b32 %bits, %worst, {lanes}, 31, 0xffffffff; max.u32 %worst, %worst, %bits;"
    for lanes in (16, 8, 4, 2, 1)
)


def worst_excess(got: torch.Tensor, expected: torch.Tensor, rtol: float, atol: float) -> float | None:
    """The largest |got - expected| / (atol + rtol |expected|), in fp32, for tensors of one shape and device.

    It is NaN if any is, and None for tensors that the kernel cannot read.
    """
    if got.dtype != expected.dtype or not (_is_plain(got) and _is_plain(expected)):
        return None
    result = torch.zeros((), dtype=torch.float32, device=got.device)
    bounds = int.from_bytes(struct.pack("ff", rtol, atol), "little")
    _program(got.dtype).launch(
        "excess",
        *(got.data_ptr(), expected.data_ptr(), got.nbytes, bounds, result.data_ptr()),
        blocks=min(got.numel() // THREADS + 1, MOST_BLOCKS),
        threads=THREADS,
        stream=torch.cuda.current_stream().cuda_stream,
    )
    return result.item()


def source_for(dtype: torch.dtype) -> str:
    return _PTX.format(
        threads=THREADS,
        itemsize=dtype.itemsize,
        block_bytes=THREADS * dtype.itemsize,
        load_got=_LOADS[dtype].format("%error", "%address"),
        load_expected=_LOADS[dtype].format("%right", "%address"),
        across_the_warp=_ACROSS_THE_WARP,
    )


def _is_plain(tensor: torch.Tensor) -> bool:
    is_dense = type(tensor) is torch.Tensor and tensor.layout is torch.strided and tensor.is_contiguous()
    return is_dense and tensor.is_cuda and tensor.dtype in _LOADS and not tensor.is_neg()


@functools.cache
def _program(dtype: torch.dtype) -> Program:
    return Program(source_for(dtype))
