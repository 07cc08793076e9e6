// Hopper's instructions, by what they do.
#pragma once

#include <cuda.h>
#include <cuda_fp16.h>

#include <cstdint>

constexpr int kWarpSize = 32;
// Four warps, which multiply together.
constexpr int kGroupSize = 128;

__device__ inline int lane() { return threadIdx.x % kWarpSize; }
__device__ inline int thread_in_group() { return threadIdx.x % kGroupSize; }
__device__ inline int warp_in_group() { return thread_in_group() / kWarpSize; }
// The shuffle shows the compiler that a whole warp agrees.
__device__ inline int group() { return __shfl_sync(~0u, threadIdx.x / kGroupSize, 0); }
__device__ inline void sync_group() { asm volatile("bar.sync %0, 128;" ::"r"(1 + group()) : "memory"); }
__device__ inline uint32_t in_shared(const void* pointer) { return __cvta_generic_to_shared(pointer); }

template <int kCount>
__device__ void raise_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ void lower_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

// Sums over each run of kLanes lanes.
template <int kLanes>
__device__ float sum_over(float value) {
  for (int distance = kLanes / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

__device__ inline float quick_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline uint32_t to_halves(float low, float high) {
  const __half2 halves = __floats2half2_rn(low, high);
  return reinterpret_cast<const uint32_t&>(halves);
}

__device__ inline float2 to_floats(uint32_t halves) {
  return __half22float2(reinterpret_cast<__half2&>(halves));
}

// A round ends once its arrivals, and the bytes that they announce, are all there.
struct Barrier {
  uint64_t state;

  __device__ void init(int arrivals) {
    asm volatile(
        "mbarrier.init.shared.b64 [%0], %1; fence.mbarrier_init.release.cluster;" ::"r"(in_shared(this)),
        "r"(arrivals)
        : "memory");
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

// Rows of 64 fp16 values, in cells of 8. The cells are shuffled as the tensor cores and the copy engine
// expect of a tile that starts at a multiple of 1 KiB in shared memory.
template <int kRows>
struct Tile {
  uint4 cells[kRows][8];

  __device__ uint4* cell(int row, int column) { return &cells[row][column / 8 ^ row % 8]; }
  __device__ __half* at(int row, int column) {
    return reinterpret_cast<__half*>(cell(row, column)) + column % 8;
  }
};

// A thread's share of 16 rows and 16 columns, two columns in each word. It has rows lane / 4 (in the even
// words) and lane / 4 + 8, from columns 2 * (lane % 4) (in the first two words) and 2 * (lane % 4) + 8.
struct alignas(16) Fragment {
  uint32_t words[4];
};

template <int kRows>
__device__ Fragment load_fragment(Tile<kRows>& tile, int row, int column) {
  Fragment loaded;
  auto& [a, b, c, d] = loaded.words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(a), "=r"(b), "=r"(c), "=r"(d)
               : "r"(in_shared(tile.cell(row + lane() % 16, column + lane() / 16 * 8)))
               : "memory");
  return loaded;
}

template <int kRows>
__device__ uint32_t transposed_cell(Tile<kRows>& tile, int row, int column) {
  return in_shared(tile.cell(column + lane() / 16 * 8 + lane() % 8, row + lane() / 8 % 2 * 8));
}

template <int kRows>
__device__ Fragment load_transposed(Tile<kRows>& tile, int row, int column) {
  Fragment loaded;
  auto& [a, b, c, d] = loaded.words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(a), "=r"(b), "=r"(c), "=r"(d)
               : "r"(transposed_cell(tile, row, column))
               : "memory");
  return loaded;
}

template <int kRows>
__device__ void store_transposed(Tile<kRows>& tile, int row, int column, const Fragment& fragment) {
  const auto& [a, b, c, d] = fragment.words;
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   transposed_cell(tile, row, column)),
               "r"(a), "r"(b), "r"(c), "r"(d)
               : "memory");
}

// The copy engine. Each of these is called by one thread, and returns at once.

__device__ inline void prefetch(const void* source, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes));
}

__device__ inline void fetch(void* target, const void* source, int bytes, Barrier& arrived) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          in_shared(target)),
      "l"(source), "r"(bytes), "r"(in_shared(&arrived))
      : "memory");
}

__device__ inline void fetch_tile(void* tile, const CUtensorMap& matrix, int row, int column,
                                  Barrier& arrived) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];" ::"r"(in_shared(tile)),
      "l"(&matrix), "r"(column), "r"(row), "r"(in_shared(&arrived))
      : "memory");
}

__device__ inline void send_tile(const void* tile, const CUtensorMap& matrix, int row, int column) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
      "cp.async.bulk.commit_group;" ::"l"(&matrix),
      "r"(column), "r"(row), "r"(in_shared(tile))
      : "memory");
}

__device__ inline void wait_until_sent() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }
__device__ inline void show_to_copy_engine() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A group's 64 rows and 128 columns of sums: eight values for each Fragment that they would fill.
struct Sums {
  float values[64];

  // Starts to add left @ right.T, where left is four Fragments wide.
  __device__ void add_product(const Fragment* left, const Tile<128>& right) {
    constexpr uint64_t kShuffledRows = 1ull << 62 | uint64_t{sizeof(Tile<8>) / 16} << 32;
    pin();
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#define FOUR(i) "+f"(values[i]), "+f"(values[i + 1]), "+f"(values[i + 2]), "+f"(values[i + 3])
#define SIXTEEN(i) FOUR(i), FOUR(i + 4), FOUR(i + 8), FOUR(i + 12)
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const auto& [a, b, c, d] = left[step].words;
      asm volatile(
          "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {"
          "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15,"
          "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31,"
          "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47,"
          "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
          "}, {%64, %65, %66, %67}, %68, 1, 1, 1, 0;"
          : SIXTEEN(0), SIXTEEN(16), SIXTEEN(32), SIXTEEN(48)
          : "r"(a), "r"(b), "r"(c), "r"(d),
            "l"(kShuffledRows | (in_shared(&right) / 16 % (1 << 14) + 2 * step)));
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  }

  template <int kUnfinished>
  __device__ void wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kUnfinished) : "memory");
    pin();
  }

 private:
  // The compiler does not know when the tensor cores use these registers, and must move no access across.
  __device__ void pin() { asm volatile("" : SIXTEEN(0), SIXTEEN(16), SIXTEEN(32), SIXTEEN(48)::"memory"); }
#undef SIXTEEN
#undef FOUR
};
