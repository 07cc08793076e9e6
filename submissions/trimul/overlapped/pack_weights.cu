// Converts the weights to fp16 tiles, one row to a warp, and folds into them all that is linear.
//
// A sigmoid is (1 + tanh(x / 2)) / 2, which takes one special instruction instead of two. The weights carry
// both halves, so a gated value is v + v * tanh(g).
#include "shared.cuh"

namespace {

// The first LayerNorm's scale goes into the row, and its shift becomes a bias.
template <int kDim>
__device__ void pack_in_row(const Weights& weights, Packed<kDim>& packed, int projection, int row) {
  const bool is_side = projection < kProjections - 1;
  const int matrix = is_side ? projection / 2 * 2 + row / 64 : 4;
  const int channel = is_side ? projection % 2 * 64 + row % 64 : row;
  const float factor = is_side && row < 64 ? kShrink / 2 : 0.5f;
  float bias = 0.0f;
#pragma unroll
  for (int i = 0; i < kDim / kWarpSize; ++i) {
    const int column = i * kWarpSize + lane();
    const float weight = __ldg(weights.projections[matrix] + channel * kDim + column) * factor;
    bias += weight * __ldg(weights.norm_shift + column);
    *packed.in_tiles[(projection * kDim + column) / 64].at(row, column % 64) =
        __float2half(weight * __ldg(weights.norm_scale + column));
  }
  packed.in_biases[projection][row] = sum_over<kWarpSize>(bias);
}

// Within each 32 rows, the order gives a thread 8 neighbouring outputs, which it stores at once.
template <int kDim>
__device__ void pack_out_row(const Weights& weights, OutWeights<kDim>& packed, int row) {
  const int source = row / 32 * 32 + row % 8 / 2 * 8 + row % 32 / 8 * 2 + row % 2;
#pragma unroll
  for (int i = 0; i < kHidden / kWarpSize; ++i) {
    const int channel = i * kWarpSize + lane();
    *packed.tiles[row / 128][channel / 64].at(row % 128, channel % 64) =
        __float2half(__ldg(weights.to_out + source * kHidden + channel) / 2);
  }
  if (row < kHidden)
    packed.scales_and_shifts[row] = {weights.out_norm_scale[row], weights.out_norm_shift[row]};
}

template <int kDim>
__global__ void pack_weights_kernel(const __grid_constant__ Weights weights, Packed<kDim>* packed) {
  const int row = (blockIdx.x * blockDim.x + threadIdx.x) / kWarpSize;
  if (row < kProjections * 128) {
    pack_in_row(weights, *packed, row / 128, row % 128);
  } else {
    pack_out_row(weights, packed->out, row - kProjections * 128);
  }
}

}  // namespace

size_t packed_bytes(int dim) {
  return for_dim(dim, [](auto kDim) { return sizeof(Packed<kDim>); });
}

void pack_weights(const Problem& problem, const Weights& weights, void* packed) {
  for_dim(problem.dim, [&](auto kDim) {
    const int blocks = (kProjections * 128 + kDim) * kWarpSize / kGroupSize;
    pack_weights_kernel<<<blocks, kGroupSize, 0, problem.stream>>>(weights,
                                                                   static_cast<Packed<kDim>*>(packed));
  });
  check(cudaGetLastError());
}
