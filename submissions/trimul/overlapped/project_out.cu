// The last pass: normalises the products over their channels, gates them and projects them back.
//
// One block stays on each SM and keeps the weights. Its groups take strips without regard to each other, and
// each fetches its next strip as soon as the last one is in registers.
#include <algorithm>

#include "shared.cuh"

namespace {

constexpr int kGroups = 4;

struct Arguments {
  CUtensorMap products;
  const GateStrip* gate;
  __half* out;
  int strips;
};

struct Incoming {
  Tile<kHidden> products;
  GateStrip gate;
};

using Strip = Fragment[kHidden / 16];

// Sums a function of each value over a thread's two rows.
template <typename Term>
__device__ void average(const Strip& strip, float (&means)[2], Term term) {
  float totals[2] = {};
#pragma unroll
  for (int i = 0; i < kHidden / 4; ++i) {
    const auto [a, b] = to_floats(strip[i / 4].words[i % 4]);
    totals[i % 2] += term(a, i % 2) + term(b, i % 2);
  }
  for (int row : {0, 1}) means[row] = sum_over<4>(totals[row]) * (1.0f / kHidden);
}

__device__ void normalise_and_gate(Incoming& incoming, const float2* scales_and_shifts, Strip& strip) {
#pragma unroll
  for (int i = 0; i < kHidden / 16; ++i)
    strip[i] = load_transposed(incoming.products, 16 * warp_in_group(), 16 * i);
  float means[2], variances[2];
  average(strip, means, [](float value, int) { return value; });
  average(strip, variances,
          [&](float value, int row) { return (value - means[row]) * (value - means[row]); });
  constexpr float kShrunkEpsilon = kEpsilon * kShrink * kShrink * kShrink * kShrink;
  const float scales[] = {rsqrtf(variances[0] + kShrunkEpsilon), rsqrtf(variances[1] + kShrunkEpsilon)};

#pragma unroll
  for (int i = 0; i < kHidden / 16; ++i) {
    const Fragment gates = incoming.gate.fragments[i][thread_in_group()];
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const auto gated = [&, row = word % 2](float product, float gate, float scale, float shift) {
        const float value = (product - means[row]) * scales[row] * scale + shift;
        return value + value * gate;
      };
      const float2 products = to_floats(strip[i].words[word]), gate = to_floats(gates.words[word]);
      const float4 norm =
          reinterpret_cast<const float4*>(scales_and_shifts)[8 * i + word / 2 * 4 + lane() % 4];
      strip[i].words[word] =
          to_halves(gated(products.x, gate.x, norm.x, norm.y), gated(products.y, gate.y, norm.z, norm.w));
    }
  }
}

template <int kDim>
__device__ void project(const Strip& strip, const OutWeights<kDim>& weights, __half* out) {
  __half* own = out + (16 * warp_in_group() + lane() / 4) * kDim + lane() % 4 * 8;
#pragma unroll 1
  for (int part = 0; part < kDim / 128; ++part) {
    Sums sums{};
    sums.add_product(strip, weights.tiles[part][0]);
    sums.add_product(strip + 4, weights.tiles[part][1]);
    sums.wait<0>();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int row = i / 4, run = i % 4;
      const float* v = sums.values + 16 * run + 2 * row;
      __stcs(reinterpret_cast<uint4*>(own + 8 * row * kDim + 128 * part + 32 * run),
             {to_halves(v[0], v[1]), to_halves(v[4], v[5]), to_halves(v[8], v[9]), to_halves(v[12], v[13])});
    }
  }
}

template <int kDim>
struct Block {
  Incoming incoming[kGroups];
  OutWeights<kDim> weights;
  Barrier has_strip[kGroups], has_weights;
};

template <int kDim>
__global__ void __launch_bounds__(kGroups* kGroupSize, 1)
    project_out_kernel(const __grid_constant__ Arguments arguments, const Packed<kDim>* packed) {
  extern __shared__ __align__(1024) char memory[];
  auto& block = reinterpret_cast<Block<kDim>&>(memory);
  if (threadIdx.x == 0) {
    for (Barrier& barrier : block.has_strip) barrier.init(1);
    block.has_weights.init(1);
    block.has_weights.announce(sizeof(block.weights));
    fetch(&block.weights, &packed->out, sizeof(block.weights), block.has_weights);
  }
  __syncthreads();

  Incoming& incoming = block.incoming[group()];
  Barrier& has_strip = block.has_strip[group()];
  const auto fetch_strip = [&](int number) {
    if (thread_in_group() > 0 || number >= arguments.strips) return;
    has_strip.announce(sizeof(incoming));
    fetch_tile(&incoming.products, arguments.products, 0, number * kStrip, has_strip);
    fetch(&incoming.gate, arguments.gate + number, sizeof(GateStrip), has_strip);
  };
  const int first = blockIdx.x * kGroups + group(), stride = gridDim.x * kGroups;
  fetch_strip(first);
  block.has_weights.wait(0);
  for (int number = first, round = 0; number < arguments.strips; number += stride, ++round) {
    Strip strip;
    has_strip.wait(round);
    normalise_and_gate(incoming, block.weights.scales_and_shifts, strip);
    sync_group();
    fetch_strip(number + stride);
    project(strip, block.weights, arguments.out + size_t{kStrip * kDim} * number);
  }
}

}  // namespace

void project_out(const Problem& problem, const void* packed, void* products, const void* gate, void* out) {
  const Arguments arguments{in_strips(products, kHidden, problem.pairs, kHidden),
                            static_cast<const GateStrip*>(gate), static_cast<__half*>(out),
                            problem.pairs / kStrip};
  const int blocks = std::min(count_sms(), arguments.strips / kGroups);
  for_dim(problem.dim, [&](auto kDim) {
    check(cudaFuncSetAttribute(project_out_kernel<kDim>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               sizeof(Block<kDim>)));
    project_out_kernel<<<blocks, kGroups * kGroupSize, sizeof(Block<kDim>), problem.stream>>>(
        arguments, static_cast<const Packed<kDim>*>(packed));
  });
  check(cudaGetLastError());
}
