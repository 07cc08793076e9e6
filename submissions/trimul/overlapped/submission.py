#!POPCORN leaderboard trimul
"""The three passes of three_pass.py, each at nearly the memory's rate. For Hopper alone.

docs/trimul.md says what each idea is worth.
"""

from pathlib import Path

import torch
import torch.nn.functional as F
from task import input_t, output_t
from torch.utils.cpp_extension import load

HIDDEN = 128
# A wider strip of x would not fit in a group's registers.
DIMS = (128, 256, 384)
PAIRS_PER_BLOCK = 256

FOLDER = Path(__file__).parent
kernels = load(
    "trimul",
    [str(path) for path in (FOLDER / "binding.cpp", *sorted(FOLDER.glob("*.cu")))],
    extra_cuda_cflags=["-O3", "-gencode=arch=compute_90a,code=sm_90a"],
)


def custom_kernel(data: input_t) -> output_t:
    x, mask, weights, config = data
    batches, length, _, dim = x.shape
    if config["hidden_dim"] != HIDDEN or dim not in DIMS or mask.numel() % PAIRS_PER_BLOCK:
        return in_plain_torch(x, mask, weights)

    def empty(*shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=torch.float16, device=x.device)

    packed = kernels.pack_weights(x, weights)
    sides, gate, out = (
        empty(2, HIDDEN * batches, length, length),
        empty(mask.numel(), HIDDEN),
        empty(*x.shape),
    )
    kernels.project_in(packed, x, mask, sides, gate)
    kernels.project_out(packed, torch.bmm(sides[0], sides[1].mT), gate, out)
    return out


def in_plain_torch(x: torch.Tensor, mask: torch.Tensor, weights: dict[str, torch.Tensor]) -> torch.Tensor:
    """For other shapes than the benchmarks', such as the tests' dim 768."""

    def normalise(values: torch.Tensor, name: str) -> torch.Tensor:
        return F.layer_norm(values, values.shape[-1:], weights[f"{name}.weight"], weights[f"{name}.bias"])

    def project(values: torch.Tensor, name: str) -> torch.Tensor:
        return F.linear(values, weights[f"{name}.weight"])

    z = normalise(x, "norm")
    left, right = (
        project(z, f"{side}_proj") * project(z, f"{side}_gate").sigmoid() * mask[..., None]
        for side in ("left", "right")
    )
    products = torch.einsum("bikd,bjkd->bijd", left, right)
    return project(normalise(products, "to_out_norm") * project(z, "out_gate").sigmoid(), "to_out")
