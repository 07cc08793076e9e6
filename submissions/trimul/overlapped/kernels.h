// The three kernels' launchers. They name no torch type, so nvcc does not have to read torch's headers.
#pragma once

#include <cuda_runtime_api.h>

constexpr int kHidden = 128;

// All fp32 and contiguous, as the task gives them.
struct Weights {
  const float* projections[5];  // Left, its gate, right, its gate, and the output's gate.
  const float *norm_scale, *norm_shift, *to_out, *out_norm_scale, *out_norm_shift;
};

struct Problem {
  int dim;    // 128, 256 or 384.
  int pairs;  // A multiple of 256.
  cudaStream_t stream;
};

size_t packed_bytes(int dim);
void pack_weights(const Problem& problem, const Weights& weights, void* packed);

// x is fp32 [pairs, dim] and mask fp32 or int64 [pairs]. sides is fp16 [2 * kHidden, pairs]. gate holds
// kHidden fp16 values for each pair, in an order that only these two kernels know.
void project_in(const Problem& problem, const void* packed, const float* x, const void* mask, bool is_int64,
                void* sides, void* gate);

// products is fp16 [kHidden, pairs] and out fp16 [pairs, dim].
void project_out(const Problem& problem, const void* packed, void* products, const void* gate, void* out);
