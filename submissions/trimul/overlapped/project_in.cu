// The first pass: normalises x, projects it five ways and gates it. One block stays on each SM.
//
// Its four groups keep to one job each, so that loads, products and stores all go on at once. One thread
// fetches weights, one group reads and normalises x, and two multiply, gate and store a strip each.
#include <algorithm>

#include "shared.cuh"

namespace {

constexpr int kMultipliers = 2;
constexpr int kLanesPerRow = 8;

struct Arguments {
  CUtensorMap sides;
  const float* x;
  const void* mask;
  bool is_int64;
  GateStrip* gate;
  int pairs;

  // A block's strips come in twos, one for each multiplying group.
  __device__ int strips() const {
    return (pairs / (kMultipliers * kStrip) - blockIdx.x + gridDim.x - 1) / gridDim.x * kMultipliers;
  }
  __device__ int first_pair(int strip) const {
    return ((blockIdx.x + strip / kMultipliers * gridDim.x) * kMultipliers + strip % kMultipliers) * kStrip;
  }
  __device__ float keep(int pair) const {
    return is_int64 ? static_cast<const int64_t*>(mask)[pair] : static_cast<const float*>(mask)[pair];
  }
};

template <int kDim>
struct Block {
  static constexpr int kDepth = kDim / 64;
  static constexpr int kWeightTiles = kProjections * kDepth;
  // Whatever the 227 KiB have room for.
  static constexpr int kSlots = 12 - kDepth;
  // Otherwise the weights pass through the slots again for every two strips.
  static constexpr bool kKeepsWeights = kSlots >= kWeightTiles;

  Tile<128> slots[kSlots];
  Tile<kStrip> normalised[kMultipliers][kDepth];
  Tile<64> outgoing[kMultipliers][2];
  float biases[kProjections][128];
  Barrier slot_full[kSlots], slot_free[kSlots], strip_full[kMultipliers], strip_free[kMultipliers],
      has_biases;

  __device__ void init() {
    for (Barrier& barrier : slot_full) barrier.init(1);
    for (Barrier& barrier : slot_free) barrier.init(kMultipliers * kGroupSize / kWarpSize);
    for (Barrier& barrier : strip_full) barrier.init(kGroupSize);
    for (Barrier& barrier : strip_free) barrier.init(kGroupSize);
    has_biases.init(1);
  }

  __device__ void fetch_weights(const Arguments& arguments, const Packed<kDim>& packed) {
    has_biases.announce(sizeof(biases));
    fetch(biases, packed.in_biases, sizeof(biases), has_biases);
    const int turns = kKeepsWeights ? kWeightTiles : arguments.strips() / kMultipliers * kWeightTiles;
    for (int turn = 0; turn < turns; ++turn) {
      const int slot = turn % kSlots;
      slot_free[slot].wait(turn / kSlots - 1);
      slot_full[slot].announce(sizeof(slots[slot]));
      fetch(&slots[slot], &packed.in_tiles[turn % kWeightTiles], sizeof(slots[slot]), slot_full[slot]);
    }
  }

  __device__ void normalise(const Arguments& arguments) {
    // In one step a warp holds as many of its 16 rows as its registers allow.
    constexpr int kRowsAtOnce = kWarpSize / kLanesPerRow, kRowsPerLane = 512 / kDim;
    constexpr int kRowsPerStep = kRowsAtOnce * kRowsPerLane, kSteps = 16 / kRowsPerStep;
    constexpr int kLoads = kDim / (4 * kLanesPerRow);
    const auto first_row = [](int step) { return 16 * warp_in_group() + step % kSteps * kRowsPerStep; };
    const auto source = [&](int step) {
      return arguments.x + size_t{kDim} * (arguments.first_pair(step / kSteps) + first_row(step));
    };
    const int own_row = lane() / kLanesPerRow, own_column = lane() % kLanesPerRow * 4;

    for (int step = 0, steps = arguments.strips() * kSteps; step < steps; ++step) {
      float4 rows[kRowsPerLane][kLoads];
#pragma unroll
      for (int row = 0; row < kRowsPerLane; ++row) {
        const float* start = source(step) + (row * kRowsAtOnce + own_row) * kDim + own_column;
#pragma unroll
        for (int i = 0; i < kLoads; ++i)
          rows[row][i] = __ldcs(reinterpret_cast<const float4*>(start + 32 * i));
      }
      if (lane() == 0 && step + 1 < steps) prefetch(source(step + 1), kRowsPerStep * kDim * sizeof(float));
#pragma unroll
      for (auto& row : rows) standardise(row);

      const int strip = step / kSteps, owner = strip % kMultipliers;
      strip_free[owner].wait(strip / kMultipliers - 1);
#pragma unroll
      for (int row = 0; row < kRowsPerLane; ++row) {
#pragma unroll
        for (int i = 0; i < kLoads; ++i) {
          const auto [a, b, c, d] = rows[row][i];
          __half* target = normalised[owner][i / 2].at(first_row(step) + row * kRowsAtOnce + own_row,
                                                       i % 2 * 32 + own_column);
          *reinterpret_cast<uint2*>(target) = {to_halves(a, b), to_halves(c, d)};
        }
      }
      if (step % kSteps == kSteps - 1) strip_full[owner].arrive();
    }
  }

  template <int kLoads>
  static __device__ void standardise(float4 (&row)[kLoads]) {
    float total = 0.0f, squares = 0.0f;
#pragma unroll
    for (const float4& v : row) total += (v.x + v.y) + (v.z + v.w);
    const float mean = sum_over<kLanesPerRow>(total) * (1.0f / kDim);
#pragma unroll
    for (float4& v : row) {
      v = {v.x - mean, v.y - mean, v.z - mean, v.w - mean};
      squares += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
    }
    const float scale = rsqrtf(sum_over<kLanesPerRow>(squares) * (1.0f / kDim) + kEpsilon);
#pragma unroll
    for (float4& v : row) v = {v.x * scale, v.y * scale, v.z * scale, v.w * scale};
  }

  __device__ void multiply(const Arguments& arguments) {
    const int own = group(), first_row = 16 * warp_in_group();
    has_biases.wait(0);
    for (int round = 0, rounds = arguments.strips() / kMultipliers; round < rounds; ++round) {
      const int first_pair = arguments.first_pair(round * kMultipliers + own);
      const int pair = first_pair + first_row + lane() / 4;
      const float keep[] = {arguments.keep(pair), arguments.keep(pair + 8)};

      // Once the strip is in registers, the next one can take its place.
      Fragment strip[kDim / 16];
      strip_full[own].wait(round);
#pragma unroll
      for (int i = 0; i < kDim / 16; ++i)
        strip[i] = load_fragment(normalised[own][i / 4], first_row, i % 4 * 16);
      strip_free[own].arrive();

#pragma unroll 1
      for (int projection = 0; projection < kProjections - 1; ++projection) {
        Tile<64>& tile = outgoing[own][projection % 2];
        gate_side(project(strip, round, projection), keep, tile);
        show_to_copy_engine();
        // Past this barrier, the other tile may be written again.
        if (thread_in_group() == 0) wait_until_sent();
        sync_group();
        if (thread_in_group() == 0) send_tile(&tile, arguments.sides, 64 * projection, first_pair);
      }
      store_gate(project(strip, round, kProjections - 1), arguments.gate[first_pair / kStrip]);
    }
    wait_until_sent();
  }

  __device__ Sums project(const Fragment* strip, int round, int projection) {
    Sums sums;
#pragma unroll
    for (int i = 0; i < 64; ++i) sums.values[i] = biases[projection][i / 4 * 8 + lane() % 4 * 2 + i % 2];
    const unsigned first_turn = (kKeepsWeights ? 0 : round * kWeightTiles) + projection * kDepth;
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      const unsigned turn = first_turn + i;
      slot_full[turn % kSlots].wait(turn / kSlots);
      sums.add_product(strip + 4 * i, slots[turn % kSlots]);
      if (i > 0 && !kKeepsWeights) {
        sums.wait<1>();
        release(turn - 1);
      }
    }
    sums.wait<0>();
    if (!kKeepsWeights) release(first_turn + kDepth - 1);
    return sums;
  }

  __device__ void release(unsigned turn) {
    if (lane() == 0) slot_free[turn % kSlots].arrive();
  }

  static __device__ void gate_side(const Sums& sums, const float (&keep)[2], Tile<64>& tile) {
    const auto gated = [&](int i) {
      const float value = sums.values[i] * keep[i / 2 % 2];
      return value + value * quick_tanh(sums.values[32 + i]);
    };
#pragma unroll
    for (int i = 0; i < 4; ++i) store_transposed(tile, 16 * warp_in_group(), 16 * i, gather(gated, 8 * i));
  }

  static __device__ void store_gate(const Sums& sums, GateStrip& gate) {
    const auto squashed = [&](int i) { return quick_tanh(sums.values[i]); };
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const auto [a, b, c, d] = gather(squashed, 8 * i).words;
      __stcs(reinterpret_cast<uint4*>(&gate.fragments[i][thread_in_group()]), {a, b, c, d});
    }
  }

  template <typename Value>
  static __device__ Fragment gather(Value value, int first) {
    Fragment fragment;
#pragma unroll
    for (int i = 0; i < 4; ++i) fragment.words[i] = to_halves(value(first + 2 * i), value(first + 2 * i + 1));
    return fragment;
  }
};

template <int kDim>
__global__ void __launch_bounds__(4 * kGroupSize, 1)
    project_in_kernel(const __grid_constant__ Arguments arguments, const Packed<kDim>* packed) {
  extern __shared__ __align__(1024) char memory[];
  auto& block = reinterpret_cast<Block<kDim>&>(memory);
  if (threadIdx.x == 0) block.init();
  __syncthreads();
  if (group() < kMultipliers) {
    raise_registers<192>();
    block.multiply(arguments);
  } else if (group() == kMultipliers) {
    lower_registers<104>();
    block.normalise(arguments);
  } else {
    lower_registers<24>();
    if (thread_in_group() == 0) block.fetch_weights(arguments, *packed);
  }
}

}  // namespace

void project_in(const Problem& problem, const void* packed, const float* x, const void* mask, bool is_int64,
                void* sides, void* gate) {
  const CUtensorMap side_tiles = in_strips(sides, 2 * kHidden, problem.pairs, 64);
  const Arguments arguments{side_tiles, x, mask, is_int64, static_cast<GateStrip*>(gate), problem.pairs};
  const int blocks = std::min(count_sms(), problem.pairs / (kMultipliers * kStrip));
  for_dim(problem.dim, [&](auto kDim) {
    check(cudaFuncSetAttribute(project_in_kernel<kDim>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               sizeof(Block<kDim>)));
    project_in_kernel<<<blocks, 4 * kGroupSize, sizeof(Block<kDim>), problem.stream>>>(
        arguments, static_cast<const Packed<kDim>*>(packed));
  });
  check(cudaGetLastError());
}
