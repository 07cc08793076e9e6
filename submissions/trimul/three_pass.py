#!POPCORN leaderboard trimul
"""TriMul in three passes over memory, with fp16 between them.

1. `project_in` reads x once. It normalises it, and writes L, R and the output gate channel first.
2. cuBLAS multiplies L by the transpose of R, one product for each channel.
3. `project_out` normalises the products over the channels, gates them and projects them back.

A sigmoid is (1 + tanh(x / 2)) / 2, which takes one special instruction instead of two. The packed weights
carry both halves, so a gated value is v + v * tanh(g).
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from task import input_t, output_t
from triton.tools.tensor_descriptor import TensorDescriptor

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
HIDDEN = tl.constexpr(128)
EPSILON = tl.constexpr(1e-5)
# A row of x is held in chunks, because a Triton block cannot be 384 wide.
CHUNK = tl.constexpr(128)
# Value and gate weights alternate in runs of 8 rows, which puts a value and its gate in the same thread.
RUN = tl.constexpr(8)
# L and R shrink by this much to keep long sums within fp16. The second LayerNorm undoes it.
SHRINK = tl.constexpr(0.125)
WEIGHT_NAMES = ("left_proj", "left_gate", "right_proj", "right_gate", "out_gate", "to_out")


class Tiling(NamedTuple):
    pairs: int
    columns: int
    warps: int
    stages: int
    lead: int = 0
    """How many programs ahead the first pass fetches x into the L2 cache."""


def choose_tilings(dim: int, is_hopper: bool) -> tuple[Tiling, Tiling]:
    """For the first pass and for the last."""
    if not is_hopper:
        # These are not tuned. They fit into 99 KiB of shared memory, which every card from Ampere on has.
        return Tiling(64 if dim <= 384 else 32, 64, 4, 1), Tiling(64, 64, 4, 1)
    if dim == 128:
        return Tiling(128, 128, 8, 3, lead=132), Tiling(64, 128, 4, 1)
    if dim <= 384:
        return Tiling(128, 128, 8, 2, lead=33), Tiling(64, 64, 4, 3)
    return Tiling(64, 64, 4, 1, lead=33), Tiling(64, 128, 4, 1)


@triton.jit
def tanh(x):
    if INTERPRETED:
        return 2 * tl.sigmoid(2 * x) - 1
    else:  # noqa: RET505 (Triton compiles what follows a return too.)
        return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def pack_weights(sources, in_weights_ptr, out_weights_ptr, DIM: tl.constexpr):
    """Converts the matrices of WEIGHT_NAMES to fp16, and stacks the first five."""
    index = tl.program_id(0) * RUN * CHUNK + tl.arange(0, RUN * CHUNK)
    left, left_gate, right, right_gate, out_gate, to_out = [tl.load(source + index) / 2 for source in sources]

    left_ptr = in_weights_ptr + index + index // (RUN * DIM) * (RUN * DIM)
    right_ptr = left_ptr + 2 * HIDDEN * DIM
    tl.store(left_ptr, left * SHRINK)
    tl.store(left_ptr + RUN * DIM, left_gate)
    tl.store(right_ptr, right * SHRINK)
    tl.store(right_ptr + RUN * DIM, right_gate)
    tl.store(in_weights_ptr + 4 * HIDDEN * DIM + index, out_gate)
    tl.store(out_weights_ptr + index, to_out)


@triton.jit
def load_chunk(rows_ptr, inside, PAIRS: tl.constexpr):
    # Loaded in three dimensions, a row lies in 8 threads instead of 32, and its sums need fewer shuffles.
    column = tl.arange(0, CHUNK // 32)[None, :, None] * 32 + tl.arange(0, 32)[None, None, :]
    return tl.load(rows_ptr[:, None, None] + column, inside[:, None, None], 0.0).reshape(PAIRS, CHUNK)


@triton.jit
def normalise_rows(rows_ptr, inside, scale_ptr, shift_ptr, DIM: tl.constexpr, PAIRS: tl.constexpr):
    """LayerNorm of each row, as a tuple of fp16 chunks."""
    chunks = ()
    total = tl.zeros((PAIRS, CHUNK), tl.float32)
    for i in tl.static_range(DIM // CHUNK):
        chunks += (load_chunk(rows_ptr + i * CHUNK, inside, PAIRS),)
        total += chunks[i]
    mean = tl.sum(total, axis=1, keep_dims=True) * (1 / DIM)

    squares = tl.zeros((PAIRS, CHUNK), tl.float32)
    for i in tl.static_range(DIM // CHUNK):
        squares += (chunks[i] - mean) * (chunks[i] - mean)
    inverse_deviation = tl.rsqrt(tl.sum(squares, axis=1, keep_dims=True) * (1 / DIM) + EPSILON)

    normalised = ()
    for i in tl.static_range(DIM // CHUNK):
        column = i * CHUNK + tl.arange(0, CHUNK)[None, :]
        standard = (chunks[i] - mean) * inverse_deviation
        normalised += ((standard * tl.load(scale_ptr + column) + tl.load(shift_ptr + column)).to(tl.float16),)
    return normalised


@triton.jit
def prefetch_rows(rows_ptr, DIM: tl.constexpr):
    for i in tl.static_range(DIM // CHUNK):
        lines_ptr = rows_ptr[:, None] + i * CHUNK + tl.arange(0, CHUNK // 32)[None, :] * 32
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [lines_ptr], tl.int32, False, 1
        )


@triton.jit
def project(chunks, weights, first_row, PAIRS: tl.constexpr, COLUMNS: tl.constexpr):
    """The product with COLUMNS rows of the weights, channel first."""
    total = tl.zeros((PAIRS, COLUMNS), tl.float32)
    for i in tl.static_range(len(chunks)):
        total = tl.dot(chunks[i], weights.load([first_row, i * CHUNK]).T, total)
    return total.T


@triton.jit
def project_in(
    x_ptr,
    mask_ptr,
    scale_ptr,
    shift_ptr,
    weights,
    sides,
    out_gate,
    pairs,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
    LEAD: tl.constexpr,
):
    first = tl.program_id(0) * PAIRS
    pair = first + tl.arange(0, PAIRS)
    z = normalise_rows(x_ptr + pair.to(tl.int64) * DIM, pair < pairs, scale_ptr, shift_ptr, DIM, PAIRS)
    keep = tl.load(mask_ptr + pair, pair < pairs, 0).to(tl.float32)
    # An SM has room for one program, whose products would leave the memory idle.
    if not INTERPRETED:
        prefetch_rows(x_ptr + tl.minimum(pair + LEAD * PAIRS, pairs - 1).to(tl.int64) * DIM, DIM)

    for row in tl.range(0, 4 * HIDDEN, COLUMNS, num_stages=STAGES):
        runs = project(z, weights, row, PAIRS, COLUMNS).reshape(COLUMNS // (2 * RUN), 2, RUN, PAIRS)
        value, gate = runs.permute(0, 2, 3, 1).reshape(COLUMNS // 2, PAIRS, 2).split()
        value *= keep[None, :]
        sides.store([row // 2, first], (value + value * tanh(gate)).to(tl.float16))

    for row in tl.range(0, HIDDEN, COLUMNS, num_stages=STAGES):
        gate = project(z, weights, 4 * HIDDEN + row, PAIRS, COLUMNS)
        out_gate.store([row, first], tanh(gate).to(tl.float16))


@triton.jit
def project_out(
    products_ptr,
    gate_ptr,
    scale_ptr,
    shift_ptr,
    weights,
    out,
    pairs,
    gate_pitch,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
):
    first = tl.program_id(0) * PAIRS
    pair = first + tl.arange(0, PAIRS)[None, :]
    channel = tl.arange(0, HIDDEN)[:, None]
    products = tl.load(products_ptr + channel.to(tl.int64) * pairs + pair, pair < pairs, 0.0).to(tl.float32)
    gate = tl.load(gate_ptr + channel.to(tl.int64) * gate_pitch + pair, pair < pairs, 0.0).to(tl.float32)

    centred = products - tl.sum(products, axis=0, keep_dims=True) * (1 / HIDDEN)
    variance = tl.sum(centred * centred, axis=0, keep_dims=True) * (1 / HIDDEN)
    standard = centred * tl.rsqrt(variance + EPSILON * SHRINK * SHRINK * SHRINK * SHRINK)
    normalised = standard * tl.load(scale_ptr + channel) + tl.load(shift_ptr + channel)
    gated = (normalised + normalised * gate).to(tl.float16).T

    for column in tl.range(0, DIM, COLUMNS, num_stages=STAGES):
        out.store([first, column], tl.dot(gated, weights.load([column, 0]).T).to(tl.float16))


def tiles(matrix: torch.Tensor, rows: int, columns: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(matrix, [rows, columns])


def custom_kernel(data: input_t) -> output_t:
    x, mask, weights, config = data
    batches, length, _, dim = x.shape
    hidden, chunk, pairs = HIDDEN.value, CHUNK.value, mask.numel()
    if config["hidden_dim"] != hidden or dim % chunk:
        raise ValueError(f"hidden_dim must be {hidden} and dim a multiple of {chunk}, not {config}")
    first, last = choose_tilings(dim, not x.is_cuda or torch.cuda.get_device_capability() == (9, 0))

    def empty(*shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=torch.float16, device=x.device)

    in_weights, out_weights = empty(5 * hidden, dim), empty(dim, hidden)
    sources = tuple(weights[f"{name}.weight"] for name in WEIGHT_NAMES)
    pack_weights[(dim // RUN.value,)](sources, in_weights, out_weights, dim)

    # The copy engine wants each channel to start at a multiple of 16 bytes.
    pitch = triton.cdiv(pairs, 8) * 8
    sides, gate = empty(2 * hidden, pitch), empty(hidden, pitch)
    project_in[(triton.cdiv(pairs, first.pairs),)](
        x,
        mask,
        weights["norm.weight"],
        weights["norm.bias"],
        tiles(in_weights, first.columns, chunk),
        tiles(sides, first.columns // 2, first.pairs),
        tiles(gate, first.columns, first.pairs),
        pairs,
        dim,
        first.pairs,
        first.columns,
        first.stages,
        first.lead,
        num_warps=first.warps,
    )

    left, right = sides[:, :pairs].reshape(2, hidden * batches, length, length)
    products = torch.bmm(left, right.mT)

    out = empty(pairs, dim)
    project_out[(triton.cdiv(pairs, last.pairs),)](
        products,
        gate,
        weights["to_out_norm.weight"],
        weights["to_out_norm.bias"],
        tiles(out_weights, last.columns, hidden),
        tiles(out, last.pairs, last.columns),
        pairs,
        pitch,
        dim,
        last.pairs,
        last.columns,
        last.stages,
        num_warps=last.warps,
    )
    return out.view(x.shape)
