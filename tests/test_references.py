"""Each bundled reference against a naive computation that shares no code with it."""

import importlib.util
import math
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch

from kernelcup.formats.gpumode import utils

TASKS = Path(__file__).parent.parent / "tasks"
Loader = Callable[[str], ModuleType]


@pytest.fixture
def load_reference(monkeypatch: pytest.MonkeyPatch) -> Loader:
    def load_module(path: Path) -> ModuleType:
        spec = importlib.util.spec_from_file_location(path.stem, path)
        assert spec is not None and spec.loader is not None
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    def load(task: str) -> ModuleType:
        monkeypatch.setitem(sys.modules, "utils", utils)
        monkeypatch.setitem(sys.modules, "task", load_module(TASKS / task / "task.py"))
        return load_module(TASKS / task / "reference.py")

    return load


def as_float64(tensor: torch.Tensor) -> np.ndarray:
    return tensor.double().numpy()


def sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def layer_norm(row: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    return (row - row.mean()) / math.sqrt(row.var() + 1e-5) * weight + bias


def naive_trimul(x: np.ndarray, mask: np.ndarray, w: dict[str, np.ndarray]) -> np.ndarray:
    def z(b: int, i: int, j: int) -> np.ndarray:
        return layer_norm(x[b, i, j], w["norm.weight"], w["norm.bias"])

    def side(name: str, b: int, i: int, k: int) -> np.ndarray:
        gate = sigmoid(w[f"{name}_gate.weight"] @ z(b, i, k))
        return w[f"{name}_proj.weight"] @ z(b, i, k) * mask[b, i, k] * gate

    out = np.empty_like(x)
    for b, i, j in np.ndindex(mask.shape):
        total = sum(side("left", b, i, k) * side("right", b, j, k) for k in range(x.shape[1]))
        normed = layer_norm(total, w["to_out_norm.weight"], w["to_out_norm.bias"])
        out[b, i, j] = w["to_out.weight"] @ (normed * sigmoid(w["out_gate.weight"] @ z(b, i, j)))
    return out


def e2m1(code: int) -> float:
    exponent, mantissa = code >> 1 & 3, code & 1
    magnitude = mantissa / 2 if exponent == 0 else (1 + mantissa / 2) * 2 ** (exponent - 1)
    return -magnitude if code & 8 else magnitude


def e4m3(code: int) -> float:
    exponent, mantissa = code >> 3 & 15, code & 7
    return mantissa / 8 * 2.0**-6 if exponent == 0 else (1 + mantissa / 8) * 2.0 ** (exponent - 7)


def naive_operand(values: torch.Tensor, scales: torch.Tensor, batch: int) -> np.ndarray:
    value_rows, scale_rows = (tensor.view(torch.uint8)[:, :, batch].tolist() for tensor in (values, scales))
    return np.array(
        [
            [e2m1(row[j // 2] >> 4 * (j % 2) & 15) * e4m3(scale[j // 16]) for j in range(2 * len(row))]
            for row, scale in zip(value_rows, scale_rows, strict=True)
        ]
    )


@pytest.mark.parametrize("nomask", [True, False])
@pytest.mark.parametrize("distribution", ["normal", "cauchy"])
def test_trimul_matches_a_loop_over_triangles(
    load_reference: Loader, nomask: bool, distribution: str
) -> None:
    reference = load_reference("trimul")
    data = reference.generate_input(5, 2, 24, 16, nomask, distribution, seed=1, device="cpu")
    x, mask, weights, _ = data
    expected = naive_trimul(as_float64(x), as_float64(mask), {k: as_float64(w) for k, w in weights.items()})
    np.testing.assert_allclose(as_float64(reference.ref_kernel(data)), expected, rtol=1e-4, atol=1e-4)


def test_trimul_masks_are_real_unless_the_case_says_nomask(load_reference: Loader) -> None:
    generate = load_reference("trimul").generate_input
    ones = generate(32, 1, 8, 8, True, "normal", seed=2, device="cpu")[1]
    coins = generate(32, 1, 8, 8, False, "normal", seed=2, device="cpu")[1]
    assert ones.dtype == torch.float32 and ones.unique().tolist() == [1.0]
    assert coins.dtype == torch.int64 and coins.unique().tolist() == [0, 1]
    assert coins.float().mean().item() == pytest.approx(0.5, abs=0.06)


def test_trimul_cauchy_inputs_have_scale_two_and_heavy_tails(load_reference: Loader) -> None:
    x = load_reference("trimul").generate_input(32, 1, 128, 8, True, "cauchy", seed=3, device="cpu")[0]
    assert x.abs().median().item() == pytest.approx(2.0, rel=0.03)
    assert 1e4 < x.abs().max().item() <= 1e7


def test_trimul_refuses_an_unknown_distribution(load_reference: Loader) -> None:
    with pytest.raises(ValueError, match="'uniform'"):
        load_reference("trimul").generate_input(2, 1, 8, 8, True, "uniform", seed=0, device="cpu")


def test_rmsnorm_is_the_exact_result_rounded_once(load_reference: Loader) -> None:
    reference = load_reference("rmsnorm_h2048")
    data = reference.generate_input(3, seed=4, device="cpu")
    x, weight = map(as_float64, data)
    expected = [row / math.sqrt(math.fsum(row**2) / 2048 + 1e-6) * weight for row in x]
    output = reference.ref_kernel(data)
    assert output.dtype == torch.bfloat16
    np.testing.assert_allclose(as_float64(output), expected, rtol=2**-8)


def test_gemm_is_the_exact_product_rounded_once(load_reference: Loader) -> None:
    reference = load_reference("gemm_n128_k2048")
    data = reference.generate_input(3, seed=5, device="cpu")
    a, b = map(as_float64, data)
    expected = [[math.fsum(row * column) for column in b] for row in a]
    output = reference.ref_kernel(data)
    assert output.dtype == torch.float16
    np.testing.assert_allclose(as_float64(output), expected, rtol=2**-11, atol=1e-4)


def test_fp4_decodes_every_code_low_nibble_first_with_one_scale_for_sixteen(load_reference: Loader) -> None:
    every_code = [0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE]
    values = torch.tensor(2 * every_code, dtype=torch.uint8).view(1, 16, 1).view(torch.float4_e2m1fn_x2)
    one_and_three_eighths = torch.tensor([0x38, 0x2C], dtype=torch.uint8).view(1, 2, 1)
    decoded = load_reference("nvfp4_dual_gemm").decode(
        values, one_and_three_eighths.view(torch.float8_e4m3fn)
    )
    unscaled = [0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]
    assert decoded.tolist() == [[unscaled + [0.375 * value for value in unscaled]]]


def test_nvfp4_permuted_scales_follow_the_blocked_layout(load_reference: Loader) -> None:
    data = load_reference("nvfp4_dual_gemm").generate_input(256, 128, 256, 2, seed=6, device="cpu")
    for plain, permuted in zip(data[3:6], data[6:9], strict=True):
        rows = len(plain)
        assert permuted.shape == (32, 4, rows // 128, 4, 4, 2)
        assert permuted.stride() == (16, 4, 4 * 512, 1, 512, rows * 16)
        i, j, b = np.indices(plain.shape)
        found = permuted.view(torch.uint8).numpy()[i % 32, i % 128 // 32, i // 128, j % 4, j // 4, b]
        np.testing.assert_array_equal(found, plain.view(torch.uint8).numpy())


def test_nvfp4_inputs_are_stored_batch_first_with_small_magnitudes(load_reference: Loader) -> None:
    data = load_reference("nvfp4_dual_gemm").generate_input(128, 256, 512, 2, seed=7, device="cpu")
    a, sfa, c = data[0], data[3], data[9]
    assert (a.dtype, a.shape, a.stride()) == (torch.float4_e2m1fn_x2, (128, 256, 2), (256, 1, 128 * 256))
    assert (sfa.dtype, sfa.shape, sfa.stride()) == (torch.float8_e4m3fn, (128, 32, 2), (32, 1, 128 * 32))
    assert (c.dtype, c.shape, c.stride()) == (torch.float16, (128, 256, 2), (256, 1, 128 * 256))
    codes = {byte >> shift & 15 for byte in a.view(torch.uint8).unique().tolist() for shift in (0, 4)}
    assert {e2m1(code) for code in codes} == {-1.5, -1, -0.5, 0, 0.5, 1, 1.5}


def test_nvfp4_matches_operands_decoded_bit_by_bit_and_leaves_c_alone(load_reference: Loader) -> None:
    reference = load_reference("nvfp4_dual_gemm")
    data = reference.generate_input(128, 256, 256, 2, seed=8, device="cpu")
    c_before = data[9].clone()
    output = reference.ref_kernel(data)
    assert output.dtype == torch.float16
    assert torch.equal(data[9], c_before)
    for batch in range(2):
        a, b1, b2 = (naive_operand(data[index], data[index + 3], batch) for index in range(3))
        gate = a @ b1.T
        expected = gate * sigmoid(gate) * (a @ b2.T)
        np.testing.assert_allclose(as_float64(output[:, :, batch]), expected, rtol=2**-11, atol=1e-7)


@pytest.mark.parametrize(
    ("task", "case", "flops", "moved_bytes"),
    [
        # Four pairs: six projections of 2*4*3*5 and a product of 2*5*2**3; x, output, mask and 106 weights.
        ("trimul", (2, 1, 3, 5, False, "normal"), 720 + 80, 48 + 24 + 32 + 424),
        ("rmsnorm_h2048", (1,), 8192, 3 * 4096),
        ("gemm_n128_k2048", (1,), 524288, 4096 + 524288 + 256),
        ("nvfp4_dual_gemm", (128, 128, 256, 1), 2 * 8388608, 3 * (16384 + 2048) + 32768),
    ],
)
def test_work_matches_counts_worked_out_separately(
    load_reference: Loader, task: str, case: tuple[object, ...], flops: int, moved_bytes: int
) -> None:
    assert load_reference(task).work(*case) == (flops, moved_bytes)
