// The kernels as a Python function, on torch's current stream.
#include <c10/cuda/CUDAStream.h>
#include <torch/extension.h>

#include "dual_gemm.h"

namespace {

void on_tensors(const at::Tensor& a, const at::Tensor& b1, const at::Tensor& b2, const at::Tensor& sfa,
                const at::Tensor& sfb1, const at::Tensor& sfb2, const at::Tensor& decoded_a,
                const at::Tensor& c) {
  const Problem problem{
      .m = int(c.size(0)),
      .n = int(c.size(1)),
      .k = int(2 * a.size(1)),
      .batches = int(c.size(2)),
      .a = a.data_ptr(),
      .a_scales = sfa.data_ptr(),
      .b = {b1.data_ptr(), b2.data_ptr()},
      .b_scales = {sfb1.data_ptr(), sfb2.data_ptr()},
      .decoded_a = decoded_a.data_ptr(),
      .c = c.data_ptr(),
  };
  dual_gemm(problem, c10::cuda::getCurrentCUDAStream());
}

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("dual_gemm", &on_tensors); }
