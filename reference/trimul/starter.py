#!POPCORN leaderboard trimul
"""A place to start: one Triton kernel projects, gates and masks; PyTorch does the rest.

Next steps: fuse the first LayerNorm into the kernel, read z once for all five projections, and fuse
everything after the batched product into a second kernel.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from task import input_t, output_t

BLOCK_PAIRS = 64
BLOCK_DIM = 64


@triton.jit
def gated_projection_kernel(
    z_ptr,
    mask_ptr,
    value_weight_ptr,
    gate_weight_ptr,
    out_ptr,
    pairs,
    DIM: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
):
    pair = tl.program_id(0).to(tl.int64) * BLOCK_PAIRS + tl.arange(0, BLOCK_PAIRS)
    channel = tl.arange(0, HIDDEN)
    inside = pair < pairs

    value = tl.zeros((BLOCK_PAIRS, HIDDEN), tl.float32)
    gate = tl.zeros((BLOCK_PAIRS, HIDDEN), tl.float32)
    for start in range(0, DIM, BLOCK_DIM):
        d = start + tl.arange(0, BLOCK_DIM)
        z = tl.load(z_ptr + pair[:, None] * DIM + d[None, :], inside[:, None] & (d[None, :] < DIM), other=0.0)
        weight_offsets = channel[None, :] * DIM + d[:, None]
        value = tl.dot(z, tl.load(value_weight_ptr + weight_offsets, d[:, None] < DIM, other=0.0), value)
        gate = tl.dot(z, tl.load(gate_weight_ptr + weight_offsets, d[:, None] < DIM, other=0.0), gate)

    keep = tl.load(mask_ptr + pair, inside, other=0).to(tl.float32)
    gated = value * tl.sigmoid(gate) * keep[:, None]
    tl.store(out_ptr + channel[None, :] * pairs + pair[:, None], gated, inside[:, None])


def gated_projection(
    z: torch.Tensor, mask: torch.Tensor, value_weight: torch.Tensor, gate_weight: torch.Tensor
) -> torch.Tensor:
    """L or R as [hidden, bs, seqlen, seqlen]: channel first, as a batched product wants it."""
    hidden, dim = value_weight.shape
    pairs = mask.numel()
    out = torch.empty(hidden, *mask.shape, device=z.device)
    gated_projection_kernel[(triton.cdiv(pairs, BLOCK_PAIRS),)](
        z, mask, value_weight.half(), gate_weight.half(), out, pairs, dim, hidden, BLOCK_PAIRS, BLOCK_DIM
    )
    return out


def custom_kernel(data: input_t) -> output_t:
    x, mask, weights, config = data
    z = F.layer_norm(x, (config["dim"],), weights["norm.weight"], weights["norm.bias"]).half()
    left = gated_projection(z, mask, weights["left_proj.weight"], weights["left_gate.weight"])
    right = gated_projection(z, mask, weights["right_proj.weight"], weights["right_gate.weight"])
    triangles = (left @ right.mT).permute(1, 2, 3, 0)
    normed = F.layer_norm(
        triangles, (config["hidden_dim"],), weights["to_out_norm.weight"], weights["to_out_norm.bias"]
    )
    gated = normed * F.linear(z, weights["out_gate.weight"].half()).sigmoid()
    return F.linear(gated.half(), weights["to_out.weight"].half())
