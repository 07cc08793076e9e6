// What the kernels agree on.
#pragma once

#include <cudaTypedefs.h>

#include <stdexcept>
#include <type_traits>

#include "hopper.cuh"
#include "kernels.h"

// A group works on this many pairs at a time, and each of its warps on 16 of them.
constexpr int kStrip = 64;
// The first pass projects 128 columns at a time. Four times they are 64 channels of a side and then their
// gates, which puts a value and its gate in one thread. The fifth time they are the output's gate.
constexpr int kProjections = 5;
// L and R shrink by this much to keep long sums within fp16. The second LayerNorm undoes it.
constexpr float kShrink = 0.125f;
constexpr float kEpsilon = 1e-5f;

template <int kDim>
struct OutWeights {
  Tile<128> tiles[kDim / 128][kHidden / 64];
  float2 scales_and_shifts[kHidden];
};

// Laid out as in shared memory, so that a plain copy fetches any part.
template <int kDim>
struct Packed {
  Tile<128> in_tiles[kProjections * kDim / 64];
  OutWeights<kDim> out;
  float in_biases[kProjections][128];
};

// A strip's output gate, as the threads of a group hold it.
struct GateStrip {
  Fragment fragments[kHidden / 16][kGroupSize];
};

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

inline int count_sms() {
  int device, count;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device));
  return count;
}

template <typename Work>
auto for_dim(int dim, Work work) {
  if (dim == 128) return work(std::integral_constant<int, 128>{});
  if (dim == 256) return work(std::integral_constant<int, 256>{});
  return work(std::integral_constant<int, 384>{});
}

// For the copy engine: a channel-first fp16 matrix, in tiles of some channels of one strip.
inline CUtensorMap in_strips(void* matrix, int channels, int pairs, int tile_channels) {
  PFN_cuTensorMapEncodeTiled_v12000 encode;
  check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", reinterpret_cast<void**>(&encode), 12000,
                                         cudaEnableDefault));
  const cuuint64_t shape[] = {cuuint64_t(pairs), cuuint64_t(channels)}, pitch[] = {pairs * sizeof(__half)};
  const cuuint32_t tile[] = {kStrip, cuuint32_t(tile_channels)}, steps[] = {1, 1};
  CUtensorMap map;
  if (encode(&map, CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 2, matrix, shape, pitch, tile, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_NONE,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)) {
    throw std::runtime_error("The copy engine cannot address this matrix.");
  }
  return map;
}
