// Hopper's instructions, by what they do.
#pragma once

#include <cuda.h>

#include <cstdint>

constexpr int kWarpSize = 32;
// Four warps, which multiply together.
constexpr int kGroupSize = 128;

__device__ inline int lane() { return threadIdx.x % kWarpSize; }
// The shuffle shows the compiler that a whole warp agrees.
__device__ inline int warp() { return __shfl_sync(~0u, threadIdx.x / kWarpSize, 0); }
__device__ inline uint32_t in_shared(const void* pointer) { return __cvta_generic_to_shared(pointer); }
__device__ inline void sync_threads(int count) { asm volatile("bar.sync 1, %0;" ::"r"(count) : "memory"); }

// The bits of `ones` where the mask is set, and those of `zeros` elsewhere.
__device__ inline uint32_t blend(uint32_t mask, uint32_t ones, uint32_t zeros) {
  asm("lop3.b32 %0, %0, %1, %2, 0xCA;" : "+r"(mask) : "r"(ones), "r"(zeros));
  return mask;
}

// A round ends once its arrivals, and the bytes that they announce, are all there.
struct Barrier {
  uint64_t state;

  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(in_shared(this)), "r"(arrivals) : "memory");
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(in_shared(this)) : "memory");
  }
  __device__ void announce(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(in_shared(this)), "r"(bytes)
                 : "memory");
  }
  // Round -1 counts as ended.
  __device__ void wait(int round) {
    asm volatile(
        "{ .reg .pred ended; again: mbarrier.try_wait.parity.shared.b64 ended, [%0], %1;"
        "@!ended bra again; }" ::"r"(in_shared(this)),
        "r"(round & 1)
        : "memory");
  }
};

// The copy engine. Each of these is called by one thread, and returns at once.

__device__ inline void fetch(void* target, const void* source, int bytes, Barrier& arrived) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          in_shared(target)),
      "l"(source), "r"(bytes), "r"(in_shared(&arrived))
      : "memory");
}

__device__ inline void fetch_box(void* target, const CUtensorMap& matrix, int row, int column,
                                 Barrier& arrived) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];" ::"r"(in_shared(target)),
      "l"(&matrix), "r"(column), "r"(row), "r"(in_shared(&arrived))
      : "memory");
}

// Rows of 64 fp16 values, in cells of 8. The cells are shuffled as the tensor cores expect of a tile that
// starts at a multiple of 1 KiB in shared memory.
template <int kRows>
struct Tile {
  uint4 cells[kRows][8];

  __device__ uint4& cell(int row, int index) { return cells[row][index ^ row % 8]; }
};

// A thread's share of a warp's 16 rows of 8 cells: word lane % 4 of each, in rows lane / 4 and lane / 4 + 8.
using Fragments = uint32_t[8][2];

#define SUMS_4(i) "+f"(values[i]), "+f"(values[i + 1]), "+f"(values[i + 2]), "+f"(values[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define SUMS_64(i) SUMS_16(i), SUMS_16(i + 16), SUMS_16(i + 32), SUMS_16(i + 48)
#define TEN(tens)                                                                                            \
  ",%" #tens "0,%" #tens "1,%" #tens "2,%" #tens "3,%" #tens "4,%" #tens "5,%" #tens "6,%" #tens "7,%" #tens \
  "8,%" #tens "9"
#define FIRST_60 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9" TEN(1) TEN(2) TEN(3) TEN(4) TEN(5)
#define FIRST_120 FIRST_60 TEN(6) TEN(7) TEN(8) TEN(9) TEN(10) TEN(11)
#define MULTIPLY(width, sums, operands, ...)                                                             \
  if constexpr (kWidth == width)                                                                         \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #width "k16.f32.f16.f16 {" sums "}, " operands        \
               ", 1, 1, 1, 0;"                                                                           \
               : __VA_ARGS__                                                                             \
               : "r"(left[cell][0]), "r"(left[cell][1]), "r"(left[cell + 1][0]), "r"(left[cell + 1][1]), \
                 "l"(kShuffledRows | (first_cell + cell)))

// A group's 64 rows of sums. Of every 8 columns a thread has two in its first row, then two in its second.
template <int kWidth>
struct Sums {
  float values[kWidth / 2];

  // Starts to add left @ right.T.
  __device__ void add_product(Fragments& left, const Tile<kWidth>& right) {
    constexpr uint64_t kShuffledRows = 1ull << 62 | uint64_t{sizeof(Tile<8>) / 16} << 32;
    const uint32_t first_cell = in_shared(&right) / 16 % (1 << 14);
    for (auto& words : left) asm volatile("" : "+r"(words[0]), "+r"(words[1]));
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int cell = 0; cell < 8; cell += 2) {
      MULTIPLY(128, FIRST_60 ",%60,%61,%62,%63", "{%64,%65,%66,%67}, %68", SUMS_64(0));
      MULTIPLY(256, FIRST_120 ",%120,%121,%122,%123,%124,%125,%126,%127", "{%128,%129,%130,%131}, %132",
               SUMS_64(0), SUMS_64(64));
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  }

  template <int kUnfinished>
  __device__ void wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kUnfinished) : "memory");
    // The compiler does not know when the tensor cores use these registers, and must move no access across.
#pragma unroll
    for (float& value : values) asm volatile("" : "+f"(value));
  }
};
