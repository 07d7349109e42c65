// The grouped GEMM on Hopper, in half precision.
#if defined(__CUDA_ARCH_FEAT_SM90_ALL) && !defined(DTYPE_F32)
#include "persistent.cuh"

enum Epilogue { AT_ONCE, DEFERRED, EXP };

template <bool A_TRANSPOSED, bool B_TRANSPOSED, Epilogue EPILOGUE>
DEVICE void multiply(const Job& job, const Maps& maps, Shared& shared, int warp) {
  constexpr bool DEFERS = EPILOGUE != AT_ONCE;
  using Later = Deferred<EPILOGUE == EXP>;
  const int lane = threadIdx.x % WARP;
  const int row = warp * STRIP_ROWS, half = warp / 4;
  SharedBias& bias = shared.biases[half];
  Later deferred(job, maps.result, shared.scratch[warp]);
  const auto release = [&](Stages::Turn stage) {
    __syncwarp();
    if (lane < BLOCKS) shared.stages.free[stage.slot()].arrive_in(lane);
  };
  float products[128] = {};
  Stages::Turn stage;
  for (Queue::Turn turn;; ++turn) {
    if (turn.count > 0) shared.release_tile(turn.previous());
    const Tile& tile = shared.await_tile(turn);
    // Votes and shuffles tell the compiler that all lanes agree.
    const int steps = __shfl_sync(~0u, tiles_over(tile.k, BOX), 0);
    const bool idle = __any_sync(~0u, tile.rows <= half * BOX || tile.columns <= 0);
    const bool has_bias = EPILOGUE == DEFERRED && !A_TRANSPOSED && job.bias.exists() &&
                          __any_sync(~0u, tile.bias != nullptr);
    const bool takes_sums = A_TRANSPOSED && __any_sync(~0u, tile.sums != nullptr);
    LineSums sums;
    if (idle || steps <= 0) {
      if (DEFERS) deferred.work_up_to(Later::SLICES);
      if (__any_sync(~0u, tile.rows == 0)) return deferred.finish();
#pragma unroll 1
      for (int step = 0; step < steps; ++step, ++stage) {
        shared.stages.await_full(stage);
        release(stage);
      }
      if (idle) continue;
      if (has_bias) bias.fetch(job, tile, 1 + half);
      const float empty = job.empty_product(tile);
      repeat<128>([&](int i) { products[i] = empty; });
    } else {
      if (has_bias) prefetch(tile.bias + min(8 * lane, tile.columns - 1) * bytes_of(job.bias.kind));
      // The last tile's epilogue is interleaved with this tile's mainloop, a slice at a time.
      const unsigned pace = tiles_over(Later::SLICES << 16, steps);
#pragma unroll 1
      for (int step = 0; step < steps; ++step, ++stage) {
        shared.stages.await_full(stage);
        const char *a = shared.boxes[stage.slot()][half], *b = shared.boxes[stage.slot()][A_BOXES];
        start_box_wgmma<A_TRANSPOSED, B_TRANSPOSED>(products, a, b, step > 0);
        if (takes_sums) {
          repeat<BOX / 16>([&](int i) { sums.add(load_fragment<true>(a, row % BOX, 16 * i)); });
        }
        if (DEFERS) deferred.work_up_to((step + 1) * pace >> 16);
        if (has_bias && step == steps / 2) bias.fetch(job, tile, 1 + half);
        if (!DEFERS && step == max(steps - STAGES, 0)) prefetch_epilogue(job, tile, row);
        wgmma_wait_for(products);
        release(stage);
      }
    }
    if (DEFERS) {
      deferred.take(tile, row, has_bias ? &bias : nullptr, products);
    } else {
      finish_fragments<4>(job, tile, products, shared.scratch[warp],
                          [&](int strip) { return make_int2(row, strip * STRIP_COLUMNS); });
    }
    if (takes_sums) {
      sums.finish([&](int line, float sum) { job.store_line_sum(tile, row + line, sum); });
    }
  }
}

template <bool A_TRANSPOSED, bool B_TRANSPOSED, Epilogue EPILOGUE>
DEVICE void run(const Job& job, const Maps& maps) {
  if (job.exp_epilogue.gate && *job.exp_epilogue.gate == 0) return;
  run_roles<A_TRANSPOSED, B_TRANSPOSED>(job, maps, [&](Shared& shared, int warp) {
    multiply<A_TRANSPOSED, B_TRANSPOSED, EPILOGUE>(job, maps, shared, warp);
  });
}

#define PRODUCT(name, A_TRANSPOSED, B_TRANSPOSED)                                                 \
  CLUSTER_KERNEL(name, THREADS, BLOCKS, prepare, (run<A_TRANSPOSED, B_TRANSPOSED, AT_ONCE>), Job, \
                 Maps)                                                                            \
  CLUSTER_KERNEL(name##_deferred, THREADS, BLOCKS, prepare,                                       \
                 (run<A_TRANSPOSED, B_TRANSPOSED, DEFERRED>), Job, Maps)

PRODUCT(neither_transposed, false, false)
PRODUCT(b_transposed, false, true)
PRODUCT(both_transposed, true, true)
#ifdef DTYPE_BF16
CLUSTER_KERNEL(powers, THREADS, BLOCKS, prepare, (run<false, false, EXP>), Job, Maps)
#endif
#endif
