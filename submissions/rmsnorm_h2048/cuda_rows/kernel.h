//!POPCORN leaderboard rmsnorm_h2048
// The kernel's launcher. It names no torch type, so nvcc does not have to read torch's headers.
#pragma once

#include <cuda_runtime_api.h>

constexpr int kHidden = 2048;
constexpr int kAlignment = 16;

// x and out are bf16 [rows, kHidden] and weight is bf16 [kHidden], all contiguous and aligned.
cudaError_t launch_rmsnorm(const void* x, const void* weight, void* out, int rows, cudaStream_t stream);
