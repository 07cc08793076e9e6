// The launcher. It names no torch type, so nvcc does not have to read torch's headers.
#pragma once

#include <cuda_runtime_api.h>

// Everything is stored batch first, so a batch is a run of rows.
struct Problem {
  int m, n, k, batches;  // m and n are multiples of 128, and k of 256.
  void *a, *a_scales;
  void *b[2], *b_scales[2];  // The gate's, then the value's. These scales are in the blocked layout.
  void* decoded_a;           // Room for all of A in fp16.
  void* c;
};

void dual_gemm(const Problem& problem, cudaStream_t stream);
