//!POPCORN leaderboard rmsnorm_h2048
// The Python binding: checks the tensors, and launches the kernel on torch's current stream.
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_like.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/csrc/utils/pybind.h>

#include <cstdint>

#include "kernel.h"

namespace {

void check_operand(const at::Tensor& tensor, const char* name, int dimensions) {
  TORCH_CHECK(tensor.is_cuda() && tensor.scalar_type() == at::kBFloat16, name, " must be bf16, on a GPU");
  TORCH_CHECK(tensor.dim() == dimensions && tensor.size(-1) == kHidden, name, " must be ", dimensions,
              "-dimensional with rows of ", kHidden, ", not ", tensor.sizes());
  TORCH_CHECK(tensor.is_contiguous() && reinterpret_cast<std::uintptr_t>(tensor.data_ptr()) % kAlignment == 0,
              name, " must be contiguous and aligned to ", kAlignment, " bytes");
}

at::Tensor run(const at::Tensor& hidden_states, const at::Tensor& weight) {
  check_operand(hidden_states, "hidden_states", 2);
  check_operand(weight, "weight", 1);
  TORCH_CHECK(weight.device() == hidden_states.device(), "hidden_states and weight must be on one GPU");

  const c10::cuda::CUDAGuard guard(hidden_states.device());
  at::Tensor out = at::empty_like(hidden_states);
  C10_CUDA_CHECK(launch_rmsnorm(hidden_states.data_ptr(), weight.data_ptr(), out.data_ptr(),
                                hidden_states.size(0), c10::cuda::getCurrentCUDAStream()));
  return out;
}

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("run", &run, "RMSNorm over rows of 2048 bf16 values", pybind11::arg("hidden_states"),
        pybind11::arg("weight"));
}
