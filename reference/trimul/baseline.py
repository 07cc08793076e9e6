#!POPCORN leaderboard trimul
"""The triangle multiplicative update in plain fp32 PyTorch."""

import torch
import torch.nn.functional as F
from task import input_t, output_t


def custom_kernel(data: input_t) -> output_t:
    x, mask, weights, config = data
    z = F.layer_norm(x, (config["dim"],), weights["norm.weight"], weights["norm.bias"])

    def project(name: str) -> torch.Tensor:
        return F.linear(z, weights[f"{name}.weight"])

    keep = mask.unsqueeze(-1)
    left = project("left_proj") * keep * project("left_gate").sigmoid()
    right = project("right_proj") * keep * project("right_gate").sigmoid()
    triangles = torch.einsum("bikd,bjkd->bijd", left, right)
    del left, right
    normed = F.layer_norm(
        triangles, (config["hidden_dim"],), weights["to_out_norm.weight"], weights["to_out_norm.bias"]
    )
    return F.linear(normed * project("out_gate").sigmoid(), weights["to_out.weight"])
