"""AlphaFold's outgoing triangle multiplicative update, forward only, in fp32."""

import torch
import torch.nn.functional as F
from task import input_t, output_t
from utils import make_match_reference

CAUCHY_SCALE = 2.0
# About one draw in eight million lies beyond this; cutting there keeps a row's sum of squares finite.
CAUCHY_LIMIT = 1e7
PROJECTIONS = ("left_proj", "right_proj", "left_gate", "right_gate", "out_gate")


def generate_input(
    seqlen: int,
    bs: int,
    dim: int,
    hiddendim: int,
    nomask: bool,
    distribution: str,
    seed: int,
    device: torch.device | str = "cuda",
) -> input_t:
    generator = torch.Generator(device).manual_seed(seed)

    def normal(*shape: int, std: float = 1.0) -> torch.Tensor:
        return torch.empty(shape, device=device).normal_(std=std, generator=generator)

    pairs = (bs, seqlen, seqlen)
    if distribution == "normal":
        x = normal(*pairs, dim)
    elif distribution == "cauchy":
        x = torch.empty(*pairs, dim, device=device).cauchy_(sigma=CAUCHY_SCALE, generator=generator)
        x.clamp_(-CAUCHY_LIMIT, CAUCHY_LIMIT)
    else:
        raise ValueError(f"distribution must be 'normal' or 'cauchy', not {distribution!r}")

    if nomask:
        mask = torch.ones(pairs, device=device)
    else:
        mask = torch.randint(2, pairs, device=device, generator=generator)

    weights = {
        "norm.weight": normal(dim),
        "norm.bias": normal(dim),
        **{f"{name}.weight": normal(hiddendim, dim, std=hiddendim**-0.5) for name in PROJECTIONS},
        "to_out_norm.weight": normal(hiddendim),
        "to_out_norm.bias": normal(hiddendim),
        "to_out.weight": normal(dim, hiddendim, std=dim**-0.5),
    }
    return x, mask, weights, {"dim": dim, "hidden_dim": hiddendim}


def ref_kernel(data: input_t) -> output_t:
    x, mask, weights, config = data
    # One batch entry at a time and in place where possible: the largest x takes 3.2 GB.
    output = torch.empty_like(x)
    for pairs, keep, result in zip(x, mask, output, strict=True):
        torch.matmul(_gated_update(pairs, keep, weights, config), weights["to_out.weight"].T, out=result)
    return output


def _gated_update(
    x: torch.Tensor, mask: torch.Tensor, weights: dict[str, torch.Tensor], config: dict[str, int]
) -> torch.Tensor:
    """LayerNorm(T) times the output gate, [seqlen, seqlen, hidden], for one batch entry."""
    dim, hidden = config["dim"], config["hidden_dim"]
    z = F.layer_norm(x, (dim,), weights["norm.weight"], weights["norm.bias"])

    left = _gated_projection(z, mask, weights["left_proj.weight"], weights["left_gate.weight"])
    right = _gated_projection(z, mask, weights["right_proj.weight"], weights["right_gate.weight"])
    gate = F.linear(z, weights["out_gate.weight"]).sigmoid_()
    del z

    triangles = (left @ right.mT).permute(1, 2, 0)
    del left, right
    normed = F.layer_norm(triangles, (hidden,), weights["to_out_norm.weight"], weights["to_out_norm.bias"])
    return normed.mul_(gate)


def _gated_projection(
    z: torch.Tensor, mask: torch.Tensor, value_weight: torch.Tensor, gate_weight: torch.Tensor
) -> torch.Tensor:
    """L or R as [hidden, seqlen, seqlen]: channel first, so that their batched product copies nothing."""
    columns = z.flatten(0, 1).T
    gated = (value_weight @ columns).mul_((gate_weight @ columns).sigmoid_())
    return gated.view(-1, *mask.shape).mul_(mask)


def work(seqlen: int, bs: int, dim: int, hiddendim: int, nomask: bool, distribution: str) -> tuple[int, int]:
    """The FLOPs of the products, and the bytes of every input and of a 16-bit output moved once."""
    pairs = bs * seqlen * seqlen
    matrices = len(PROJECTIONS) + 1
    flops = 2 * pairs * hiddendim * (matrices * dim + seqlen)
    weight_bytes = 4 * (matrices * dim * hiddendim + 2 * dim + 2 * hiddendim)
    return flops, pairs * ((4 + 2) * dim + (4 if nomask else 8)) + weight_bytes


check_implementation = make_match_reference(ref_kernel, rtol=2e-2, atol=2e-2)
