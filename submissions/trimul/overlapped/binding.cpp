// The kernels as Python functions, on torch's current stream. submission.py has checked the shapes.
#include <c10/cuda/CUDAStream.h>
#include <torch/extension.h>

#include "kernels.h"

namespace {

Problem problem_like(const at::Tensor& x) {
  const int dim = x.size(-1);
  return {dim, int(x.numel() / dim), c10::cuda::getCurrentCUDAStream()};
}

at::Tensor pack(const at::Tensor& x, const std::map<std::string, at::Tensor>& named) {
  const auto get = [&](const char* name) { return named.at(name).const_data_ptr<float>(); };
  const Weights weights{
      .projections = {get("left_proj.weight"), get("left_gate.weight"), get("right_proj.weight"),
                      get("right_gate.weight"), get("out_gate.weight")},
      .norm_scale = get("norm.weight"),
      .norm_shift = get("norm.bias"),
      .to_out = get("to_out.weight"),
      .out_norm_scale = get("to_out_norm.weight"),
      .out_norm_shift = get("to_out_norm.bias"),
  };
  const at::Tensor packed = at::empty({int64_t(packed_bytes(x.size(-1)))}, x.options().dtype(at::kByte));
  pack_weights(problem_like(x), weights, packed.data_ptr());
  return packed;
}

void first_pass(const at::Tensor& packed, const at::Tensor& x, const at::Tensor& mask,
                const at::Tensor& sides, const at::Tensor& gate) {
  project_in(problem_like(x), packed.data_ptr(), x.const_data_ptr<float>(), mask.data_ptr(),
             mask.scalar_type() == at::kLong, sides.data_ptr(), gate.data_ptr());
}

void last_pass(const at::Tensor& packed, const at::Tensor& products, const at::Tensor& gate,
               const at::Tensor& out) {
  project_out(problem_like(out), packed.data_ptr(), products.data_ptr(), gate.data_ptr(), out.data_ptr());
}

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("pack_weights", &pack);
  m.def("project_in", &first_pass);
  m.def("project_out", &last_pass);
}
