// The tensor cores take their left operand from registers, so the blocks compute the transpose, B @ A.T, and
// B stays packed until the last moment. A, which many blocks read, is decoded once by a small kernel.
//
// In a block, one warp fetches A and another B. The groups each decode half a step of B while the tensor
// cores multiply the half before it.
#include <cudaTypedefs.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <algorithm>
#include <array>
#include <climits>
#include <stdexcept>

#include "dual_gemm.h"
#include "hopper.cuh"

namespace {

// A step covers this much of k: in each row, four quarters of four words and two scales.
constexpr int kStep = 128;
constexpr int kSharedBytes = 227 * 1024;
constexpr int kDecoders = 256;
// Both operands are decoded to 2**-14 of their size, where fp16 still holds them exactly.
constexpr float kRestore = 0x1p28f;

// One step of 128 rows in the blocked layout.
struct ScaleBlock {
  uint16_t pairs[2][32][4][2];

  __device__ uint16_t of(int row, int quarter) const {
    return pairs[quarter / 2][row % 32][row / 32 % 4][quarter % 2];
  }
};

// A block's share of the result. Each warp has 8 columns, with a gate and its value in the same thread.
template <int kRowCount, int kColumnCount>
struct Tiling {
  static constexpr int kRows = kRowCount, kColumns = kColumnCount;
  static constexpr int kWarps = kColumns / 8, kThreads = kWarps * kWarpSize + kGroupSize;
  static constexpr int kScaleBlocks = 128 % kColumns ? 2 : 1;

  struct Stage {
    Tile<kRows> a[2];
    uint4 b[2][kColumns][4];
    ScaleBlock b_scales[2][kScaleBlocks];
  };
  static constexpr int kStages = kSharedBytes / (sizeof(Stage) + 2 * sizeof(Barrier));

  struct Block {
    union {
      Stage stages[kStages];
      __half result[kRows][kColumns + 8];  // Padded against bank conflicts.
    };
    Barrier filled[kStages], emptied[kStages];
  };
};

struct Arguments {
  CUtensorMap b[2];
  Problem problem;
};

__device__ __half2 decode_scales(uint16_t pair) { return __nv_cvt_fp8x2_to_halfraw2(pair, __NV_E4M3); }

// One of a word's four pairs of values, in the order that costs least: a sum takes any, if A and B agree.
// An E2M1 code moved into the sign, exponent and mantissa of an fp16 reads as its value times 2**-14.
__device__ uint32_t decode_pair(uint32_t word, int pair, __half2 scales, bool takes_second_scale) {
  constexpr uint32_t kSigns = 0x80808080;
  const uint32_t bytes = pair < 2 ? blend(kSigns, word, word >> 3) : blend(kSigns, word << 4, word << 1);
  const uint32_t bits = (bytes << pair % 2 * 8) & 0x8E008E00;
  const __half2 scale = takes_second_scale ? __high2half2(scales) : __low2half2(scales);
  const __half2 values = __hmul2(reinterpret_cast<const __half2&>(bits), scale);
  return reinterpret_cast<const uint32_t&>(values);
}

// Lays A out as in shared memory. Cell 4 * pair + word of a step has that pair of that word of each quarter,
// which lets a thread of the products decode one quarter of B's step and keep all that it decodes.
template <int kRows>
__global__ void __launch_bounds__(kDecoders) decode_a(const Problem problem) {
  cudaTriggerProgrammaticLaunchCompletion();
  const int steps = problem.k / kStep, word = threadIdx.x % 4;
  const int row = blockIdx.y * (kDecoders / 8) + threadIdx.x / 8, step = 2 * blockIdx.x + threadIdx.x / 4 % 2;
  const size_t first_quarter = 4 * (size_t(row) * steps + step);
  alignas(16) uint32_t pairs[4][4];
  for (int quarter = 0; quarter < 4; ++quarter) {
    const uint32_t codes = static_cast<const uint32_t*>(problem.a)[4 * (first_quarter + quarter) + word];
    const __half2 scales = decode_scales(static_cast<uint16_t*>(problem.a_scales)[first_quarter + quarter]);
    for (int pair = 0; pair < 4; ++pair) pairs[pair][quarter] = decode_pair(codes, pair, scales, word >= 2);
  }
  auto* tiles = static_cast<Tile<kRows>*>(problem.decoded_a) + 2 * (row / kRows * steps + step);
  for (int pair = 0; pair < 4; ++pair)
    tiles[pair / 2].cell(row % kRows, pair % 2 * 4 + word) = reinterpret_cast<uint4&>(pairs[pair]);
}

template <typename T, typename Fetch>
__device__ void fill_stages(typename T::Block& block, int steps, int bytes, Fetch fetch_step) {
  for (int step = 0; step < steps; ++step) {
    const int slot = step % T::kStages;
    block.emptied[slot].wait(step / T::kStages - 1);
    block.filled[slot].announce(bytes);
    fetch_step(step, block.stages[slot], block.filled[slot]);
  }
}

template <typename T>
__device__ void fetch_a(typename T::Block& block, const Problem& problem) {
  constexpr int kBytes = sizeof(T::Stage::a);
  const int steps = problem.k / kStep;
  const char* source = static_cast<char*>(problem.decoded_a) + size_t{kBytes} * steps * blockIdx.y;
  cudaGridDependencySynchronize();
  fill_stages<T>(block, steps, kBytes, [&](int step, auto& stage, Barrier& filled) {
    fetch(stage.a, source + step * kBytes, kBytes, filled);
  });
}

template <typename T>
__device__ void fetch_b(typename T::Block& block, const Arguments& arguments) {
  const Problem& problem = arguments.problem;
  const int steps = problem.k / kStep, batch = blockIdx.y * T::kRows / problem.m;
  const int first_row = batch * problem.n + blockIdx.x * T::kColumns;
  constexpr int kBytes = sizeof(T::Stage::b) + sizeof(T::Stage::b_scales);
  fill_stages<T>(block, steps, kBytes, [&](int step, auto& stage, Barrier& filled) {
    for (int side = 0; side < 2; ++side) {
      fetch_box(stage.b[side], arguments.b[side], first_row, step * kStep / 2, filled);
      // The scales of the first row and of the last, which may lie in the next ScaleBlock.
      for (int end = 0; end < T::kScaleBlocks; ++end) {
        const int index = (first_row + end * (T::kColumns - 1)) / 128 * steps + step;
        fetch(&stage.b_scales[side][end], static_cast<ScaleBlock*>(problem.b_scales[side]) + index,
              sizeof(ScaleBlock), filled);
      }
    }
  });
}

template <typename T>
__device__ void multiply(typename T::Block& block, int steps, Sums<T::kRows>& sums) {
  const int column = threadIdx.x / 4, quarter = threadIdx.x % 4;
  const int scale_row = blockIdx.x * T::kColumns % 128 + column;
  for (int step = 0, slot = 0, round = 0, previous_slot = 0; step < steps; ++step) {
    const auto& stage = block.stages[slot];
    block.filled[slot].wait(round);
    alignas(16) uint32_t words[2][4];
    __half2 scales[2];
    for (int side = 0; side < 2; ++side) {
      reinterpret_cast<uint4&>(words[side]) = stage.b[side][column][quarter];
      scales[side] = decode_scales(stage.b_scales[side][scale_row / 128].of(scale_row, quarter));
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Fragments b;
      for (int cell = 0; cell < 8; ++cell) {
        const int word = cell % 4, pair = 2 * half + cell / 4;
        for (int side = 0; side < 2; ++side)
          b[cell][side] = decode_pair(words[side][word], pair, scales[side], word >= 2);
      }
      sums.add_product(b, stage.a[half]);
      sums.template wait<1>();
      // The previous step's products have ended.
      if (half == 0 && step > 0 && lane() == 0) block.emptied[previous_slot].arrive();
    }
    previous_slot = slot;
    if (++slot == T::kStages) slot = 0, ++round;
  }
  sums.template wait<0>();
}

// Transposes through shared memory, so that the stores fill whole lines.
template <typename T>
__device__ void gate_and_store(typename T::Block& block, const Problem& problem, const Sums<T::kRows>& sums) {
  constexpr int kThreads = T::kWarps * kWarpSize, kCellsInRow = T::kColumns / 8;
  sync_threads(kThreads);
#pragma unroll
  for (int i = 0; i < T::kRows / 4; ++i) {
    const float* own = sums.values + i / 2 * 4 + i % 2;
    const float gate = own[0] * kRestore, value = own[2] * kRestore;
    block.result[i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2][threadIdx.x / 4] =
        __float2half(__fdividef(gate * value, 1 + __expf(-gate)));
  }
  sync_threads(kThreads);
  __half* corner =
      static_cast<__half*>(problem.c) + size_t{T::kRows} * blockIdx.y * problem.n + blockIdx.x * T::kColumns;
  const int column = threadIdx.x % kCellsInRow * 8;
#pragma unroll
  for (int first_row = 0; first_row < T::kRows; first_row += kThreads / kCellsInRow) {
    const int row = first_row + threadIdx.x / kCellsInRow;
    reinterpret_cast<uint4&>(corner[row * problem.n + column]) =
        reinterpret_cast<uint4&>(block.result[row][column]);
  }
}

template <typename T>
__global__ void __launch_bounds__(T::kThreads, 1) gated_products(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) char memory[];
  auto& block = reinterpret_cast<typename T::Block&>(memory);
  if (threadIdx.x < T::kStages) {
    block.filled[threadIdx.x].init(2);
    block.emptied[threadIdx.x].init(T::kWarps);
  }
  __syncthreads();

  // The tallest tiles' sums need the registers that the fetching group can spare.
  constexpr bool kMovesRegisters = T::kRows == 256;
  if (const int role = warp() - T::kWarps; role >= 0) {
    if constexpr (kMovesRegisters) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (role == 0 && lane() == 0) fetch_a<T>(block, arguments.problem);
    if (role == 1 && lane() == 0) fetch_b<T>(block, arguments);
  } else {
    if constexpr (kMovesRegisters) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    Sums<T::kRows> sums{};
    multiply<T>(block, arguments.problem.k / kStep, sums);
    gate_and_store<T>(block, arguments.problem, sums);
  }
}

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

// For the copy engine: B1 or B2, in boxes of one step of some rows.
CUtensorMap in_boxes(void* b, const Problem& problem, cuuint32_t rows) {
  PFN_cuTensorMapEncodeTiled_v12000 encode;
  check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", reinterpret_cast<void**>(&encode), 12000,
                                         cudaEnableDefault));
  const cuuint64_t shape[] = {cuuint64_t(problem.k / 2), cuuint64_t(problem.batches * problem.n)};
  const cuuint32_t box[] = {kStep / 2, rows}, strides[] = {1, 1};
  CUtensorMap map;
  if (encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 2, b, shape, /*pitch=*/shape, box, strides,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_NONE, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)) {
    throw std::runtime_error("The copy engine cannot address this matrix.");
  }
  return map;
}

template <typename T>
void launch(const Problem& problem, cudaStream_t stream) {
  constexpr int kBytes = sizeof(typename T::Block);
  const int rows = problem.batches * problem.m;
  const Arguments arguments{
      {in_boxes(problem.b[0], problem, T::kColumns), in_boxes(problem.b[1], problem, T::kColumns)}, problem};
  // The products start, and fetch B, while A is decoded. To share an SM, kernels must split its memory alike.
  check(cudaFuncSetAttribute(decode_a<T::kRows>, cudaFuncAttributePreferredSharedMemoryCarveout, 100));
  check(cudaFuncSetAttribute(gated_products<T>, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes));
  cudaLaunchAttribute starts_early{cudaLaunchAttributeProgrammaticStreamSerialization};
  starts_early.val.programmaticStreamSerializationAllowed = 1;
  const dim3 grid(problem.n / T::kColumns, rows / T::kRows);
  const dim3 decoding_grid(problem.k / (2 * kStep), rows / (kDecoders / 8));
  const cudaLaunchConfig_t config{grid, T::kThreads, kBytes, stream, &starts_early, 1};

  decode_a<T::kRows><<<decoding_grid, kDecoders, 0, stream>>>(problem);
  check(cudaGetLastError());
  check(cudaLaunchKernelEx(&config, gated_products<T>, arguments));
}

// Takes the tiling that leaves the busiest SM the least work, and the first of equals.
template <typename... Tilings>
void launch_best(const Problem& problem, cudaStream_t stream) {
  int device, sms;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, device));
  const auto work = [&](int rows, int columns) {
    if (problem.m % rows || problem.n % columns) return INT_MAX;
    const int blocks = problem.batches * (problem.m / rows) * (problem.n / columns);
    return (blocks + sms - 1) / sms * rows * columns;
  };
  const int works[] = {work(Tilings::kRows, Tilings::kColumns)...};
  const std::array launches{launch<Tilings>...};
  launches[std::min_element(std::begin(works), std::end(works)) - works](problem, stream);
}

}  // namespace

void dual_gemm(const Problem& problem, cudaStream_t stream) {
  launch_best<Tiling<256, 64>, Tiling<128, 96>, Tiling<128, 64>>(problem, stream);
}
