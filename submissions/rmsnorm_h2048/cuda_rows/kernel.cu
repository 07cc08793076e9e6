//!POPCORN leaderboard rmsnorm_h2048
// One block normalises one row. Each thread reads 16 bytes of it, and the block meets at one barrier.
#include <cuda_bf16.h>

#include "kernel.h"

namespace {

constexpr int kPairs = kAlignment / sizeof(__nv_bfloat162);
constexpr int kThreads = kHidden / (2 * kPairs);
constexpr int kWarpSize = 32;
constexpr int kWarps = kThreads / kWarpSize;
constexpr float kEpsilon = 1e-6f;

union Slice {
  uint4 bits;
  __nv_bfloat162 pairs[kPairs];
};

// Volatile loads keep their place. The compiler would move the weight's behind the wait for x, and a
// small batch would pay for two trips to memory instead of one.
__device__ Slice load_now(const uint4* address) {
  uint4 bits;
  asm volatile("ld.volatile.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)
               : "l"(address));
  return {bits};
}

__device__ float sum_over_block(float value) {
  __shared__ __align__(16) float warp_sums[kWarps];
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(~0u, value, distance);
  }
  if (threadIdx.x % kWarpSize == 0) warp_sums[threadIdx.x / kWarpSize] = value;
  __syncthreads();

  float total = 0.0f;
  for (float warp_sum : warp_sums) total += warp_sum;
  return total;
}

__global__ void __launch_bounds__(kThreads) rmsnorm(const uint4* x, const uint4* weight, uint4* out) {
  const size_t index = size_t{blockIdx.x} * kThreads + threadIdx.x;
  const Slice gains = load_now(weight + threadIdx.x);
  Slice slice = load_now(x + index);

  float squares = 0.0f;
  for (const __nv_bfloat162& pair : slice.pairs) {
    const float2 value = __bfloat1622float2(pair);
    squares += value.x * value.x + value.y * value.y;
  }
  const float inverse_rms = rsqrtf(sum_over_block(squares) / kHidden + kEpsilon);

  for (int i = 0; i < kPairs; ++i) {
    const float2 value = __bfloat1622float2(slice.pairs[i]);
    const float2 gain = __bfloat1622float2(gains.pairs[i]);
    slice.pairs[i] = __floats2bfloat162_rn(value.x * gain.x * inverse_rms, value.y * gain.y * inverse_rms);
  }
  out[index] = slice.bits;
}

}  // namespace

cudaError_t launch_rmsnorm(const void* x, const void* weight, void* out, int rows, cudaStream_t stream) {
  if (rows == 0) return cudaSuccess;
  rmsnorm<<<rows, kThreads, 0, stream>>>(static_cast<const uint4*>(x), static_cast<const uint4*>(weight),
                                         static_cast<uint4*>(out));
  return cudaGetLastError();
}
