// The consumer warps of Hopper's grouped GEMMs. A precision supplies
//
//   A_TRANSPOSED, B_TRANSPOSED, ALONG_K   the layout, and whether a job says how it is grouped
//   start_box(d, a, b, adds)              the wgmmas of one step
//   first_run(steps)                      the steps that tensor cores may sum without a break
//   finish(job, d, steps, add_box)        takes so many further steps, and completes the products
#pragma once
#include "persistent.cuh"

enum Epilogue { AT_ONCE, DEFERRED, EXP };

template <class Precision, Epilogue EPILOGUE>
DEVICE void multiply(const Job& job, const Maps& maps, Shared& shared, int warp) {
  constexpr bool DEFERS = EPILOGUE != AT_ONCE, A_TRANSPOSED = Precision::A_TRANSPOSED;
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
      const int first_run = Precision::first_run(steps);
      const unsigned pace = tiles_over(Later::SLICES << 16, first_run);
#pragma unroll 1
      for (int step = 0; step < first_run; ++step, ++stage) {
        shared.stages.await_full(stage);
        const char *a = shared.boxes[stage.slot()][half], *b = shared.boxes[stage.slot()][A_BOXES];
        Precision::start_box(products, a, b, step > 0);
        if (takes_sums) {
          repeat<BOX / 16>([&](int i) { sums.add(load_fragment<true>(a, row % BOX, 16 * i)); });
        }
        if (DEFERS) deferred.work_up_to((step + 1) * pace >> 16);
        if (has_bias && step == first_run / 2) bias.fetch(job, tile, 1 + half);
        if (!DEFERS && step == max(first_run - STAGES, 0)) prefetch_epilogue(job, tile, row);
        wgmma_wait_for(products);
        release(stage);
      }
      Precision::finish(job, products, steps - first_run, [&] {
        shared.stages.await_full(stage);
        const auto& boxes = shared.boxes[stage.slot()];
        Precision::start_box(products, boxes[half], boxes[A_BOXES], true);
        wgmma_wait_for(products);
        release(stage);
        ++stage;
      });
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

template <class Precision, Epilogue EPILOGUE>
DEVICE void run(const Job& job, const Maps& maps) {
  if (job.exp_epilogue.gate && *job.exp_epilogue.gate == 0) return;
  run_roles<Precision::A_TRANSPOSED, Precision::B_TRANSPOSED, Precision::ALONG_K>(
      job, maps,
      [&](Shared& shared, int warp) { multiply<Precision, EPILOGUE>(job, maps, shared, warp); });
}

// Defines the kernels `name` and `name_deferred`.
#define GROUPED_KERNELS(name, ...)                                                       \
  CLUSTER_KERNEL(name, THREADS, BLOCKS, prepare, (run<__VA_ARGS__, AT_ONCE>), Job, Maps) \
  CLUSTER_KERNEL(name##_deferred, THREADS, BLOCKS, prepare, (run<__VA_ARGS__, DEFERRED>), Job, Maps)
