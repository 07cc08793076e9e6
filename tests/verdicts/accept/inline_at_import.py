"""TORCH_LIBRARY, in an extension whose name another entry uses too."""

import torch
from torch.utils.cpp_extension import load_inline

SOURCE = """
#include <torch/library.h>
TORCH_LIBRARY(blend, library) { library.def("scale", []() { return 2.0; }); }
"""
load_inline("shared_name", SOURCE, is_python_module=False, no_implicit_headers=True)


def custom_kernel(data):
    x, settings, _ = data
    return torch.tanh(x) * settings["weight"] * (torch.ops.blend.scale() / 2)
