"""Extensions build with light headers where that cannot change their meaning."""

from pathlib import Path

import pytest

from kernelcup.building.light_headers import light_headers
from support import write

INLINE = """
import torch
from torch.utils.cpp_extension import load_inline

built = load_inline("built", {source!r}, {options})

def custom_kernel(data):
    x, settings, _ = data
    return {call} * settings["weight"]
"""
WITHOUT_BINDINGS = {
    "options": "is_python_module=False, no_implicit_headers=True, verbose=True",
    "call": "torch.tanh(x)",
}


def test_a_typical_extension_never_sees_the_full_headers(judge):
    source = """
    #ifdef CHECK_NOTNULL
    #error "torch's logging macros come with the full headers"
    #endif
    torch::Tensor squash(torch::Tensor x, torch::IntArrayRef sizes, torch::optional<torch::Tensor> more) {
        TORCH_CHECK(x.scalar_type() == torch::kFloat32 && !more, "not ", x.sizes());
        return torch::zeros(sizes, x.options()) + at::tanh(x);
    }
    """
    entry = INLINE.format(source=source, options="functions='squash'", call="built.squash(x, x.shape, None)")
    run = judge(entry, mode="test")
    assert run.verdict == "accepted", run.message


def test_a_source_that_needs_more_still_builds_and_shows_no_error(judge):
    source = "#include <ATen/ATen.h>\nint size() { return sizeof(at::TensorGeometry); }"
    run = judge(INLINE.format(source=source, **WITHOUT_BINDINGS), mode="test")
    assert (run.verdict, "error" in run.output) == ("accepted", False), run.message


def test_a_broken_source_shows_its_own_error(judge):
    run = judge(INLINE.format(source="int f() { return mistyped; }", **WITHOUT_BINDINGS), mode="test")
    assert run.cause == "build_failed" and "mistyped" in run.headline


@pytest.mark.parametrize(
    "code",
    [
        "auto t = torch::tensor({1, 2});",
        "auto v = at::var(x, 1);",
        "auto z = torch::zeros({1}, x.options().requires_grad(true));",
        "#if AT_CUDNN_ENABLED\n#endif",
        "torch::cuda::synchronize();",
    ],
)
def test_code_whose_meaning_could_change_gets_the_real_headers_even_in_a_header_of_its_own(code):
    source = write("main.cpp", '#include "own.h"\n#include "main.cpp"\nauto y = at::relu_(x);')
    write("include/own.h", "")
    assert "ATen/ops/relu.h" in light_headers([source], [Path("include")], ["-O3", "-I /usr/include"])
    write("include/own.h", code)
    assert light_headers([source], [Path("include")], []) is None
    for flag in (f"-I{Path.cwd()}/include", "-I../include", "-include own.h"):
        assert light_headers([source], [], [flag]) is None
