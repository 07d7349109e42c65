// The grouped GEMM on Hopper, in FP8. To all but the tensor cores two codes are one element, so a
// box has 128 steps along K, and the results have any dtype.
#if defined(__CUDA_ARCH_FEAT_SM90_ALL) && defined(DTYPE_BF16)
#include "persistent.cuh"

// Starts `d = a b^T`, or `d += a b^T`, for 64 rows, 128 columns and a K of 32 codes.
template <bool A_IS_E5M2>
DEVICE void start_fp8_wgmma(float (&d)[64], uint64_t a, uint64_t b, bool adds) {
#define START(types)                                                    \
  asm volatile(                                                         \
      "{ .reg .pred adds; setp.ne.b32 adds, %66, 0;"                    \
      "wgmma.mma_async.sync.aligned.m64n128k32.f32" types " {" NAMES_64 \
      "}, %64, %65, adds, 1, 1; }"                                      \
      : SUMS_64                                                         \
      : "l"(a), "l"(b), "r"(int(adds)))
  if constexpr (A_IS_E5M2) {
    START(".e5m2.e4m3");
  } else {
    START(".e4m3.e4m3");
  }
#undef START
}

// FP8 tensor cores keep only about 14 bits of a sum. So each box's product starts afresh, and is
// then promoted to the f32 sums. The registers hold that for half of the columns at a time, and the
// other warpgroup has the tensor cores meanwhile.
template <bool A_IS_E5M2>
DEVICE void add_box(float (&sums)[128], float (&terms)[64], const char* a, const char* b,
                    float scale) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    fence_registers(terms);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < BOX; k += 16) {
      start_fp8_wgmma<A_IS_E5M2>(terms, smem_descriptor<false>(a, k),
                                 smem_descriptor<false>(b + 2 * half * BOX_BYTES, k), k > 0);
    }
    wgmma_commit();
    wgmma_wait_for(terms);
    repeat<64>([&](int i) { sums[64 * half + i] = fmaf(terms[i], scale, sums[64 * half + i]); });
  }
}

template <bool A_IS_E5M2>
DEVICE void multiply(const Job& job, Shared& shared, int warp) {
  const int lane = threadIdx.x % WARP, row = warp * STRIP_ROWS, half = warp / 4;
  const float scale = *job.scales[0] * *job.scales[1];
  const auto release = [&](Stages::Turn stage) {
    __syncwarp();
    if (lane < BLOCKS) shared.stages.free[stage.slot()].arrive_in(lane);
  };
  Stages::Turn stage;
  for (Queue::Turn turn;; ++turn) {
    if (turn.count > 0) shared.release_tile(turn.previous());
    const Tile& tile = shared.await_tile(turn);
    // Votes and shuffles tell the compiler that all lanes agree.
    if (__any_sync(~0u, tile.rows == 0)) return;
    const int steps = __shfl_sync(~0u, tiles_over(tile.k, BOX), 0);
    if (__any_sync(~0u, tile.rows <= half * BOX || tile.columns <= 0)) {
#pragma unroll 1
      for (int step = 0; step < steps; ++step, ++stage) {
        shared.stages.await_full(stage);
        release(stage);
      }
      continue;
    }
    float sums[128], terms[64] = {};
    const float empty = job.empty_product(tile);
    repeat<128>([&](int i) { sums[i] = empty; });
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ++stage) {
      shared.stages.await_full(stage);
      const auto& boxes = shared.boxes[stage.slot()];
      add_box<A_IS_E5M2>(sums, terms, boxes[half], boxes[A_BOXES], scale);
      release(stage);
    }
    finish_fragments<4>(job, tile, sums, shared.scratch[warp],
                        [&](int strip) { return make_int2(row, strip * STRIP_COLUMNS); });
  }
}

template <bool A_IS_E5M2>
DEVICE void run(const Job& job, const Maps& maps) {
  run_roles<false, false, true>(
      job, maps, [&](Shared& shared, int warp) { multiply<A_IS_E5M2>(job, shared, warp); });
}

CLUSTER_KERNEL(grouped_e4m3, THREADS, BLOCKS, prepare, run<false>, Job, Maps)
CLUSTER_KERNEL(grouped_e5m2, THREADS, BLOCKS, prepare, run<true>, Job, Maps)
#endif
