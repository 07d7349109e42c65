// The forward pass on mma.sync for heads of 128, with two strips for each warp. k and v have one
// stage each, and each is copied while the other is read: at 64 KB, two blocks fit an A100's SM.
#pragma once
#include "../tile/barrier.cuh"
#include "mma_engine.cuh"
#include "results.cuh"

// src/kernels/attention/cuda/shapes.rs mirrors the numbers.
struct TallForward {
  static constexpr int WIDTH = 128, STEP = 64, WARPS = 4, STRIPS = TallEngine::STRIPS;
  static constexpr int THREADS = WARPS * WARP, ROWS = WARPS * STRIPS * STRIP;

  static DEVICE void run(const Job& job, const Schedule& schedule) {
    extern __shared__ __align__(BOX_ALIGNMENT) char memory[];
    constexpr int TILE_BYTES = STEP * WIDTH * sizeof(Element);
    const RowTile<STEP> k{memory}, v{memory + TILE_BYTES};
    const RowTile<ROWS> q{memory + 2 * TILE_BYTES};
    const int own = __shfl_sync(~0u, threadIdx.x / WARP, 0) * STRIPS * STRIP;
    Work work;
    if (!find_work<false, STEP>(job, schedule, blockIdx.x, work)) return;
    const auto start_keys = [&](RowTile<STEP> to, const Heads& from, int column) {
      start_copy(to, rows_of(job, from, work.sample, work.keys, column, work.key_head));
    };
    start_rows_copy<WIDTH, THREADS>(
        q, rows_of(job, job.q, work.sample, work.queries, work.first_row, work.head));
    int column = work.first_column;
    if (work.steps > 0) start_keys(k, job.k, column);

    float weighted[STRIPS][WIDTH / 2] = {};
    OnlineSoftmax softmax[STRIPS];
    const int row = work.first_row + own;
    const Mask<false, STEP> masks[STRIPS] = {{work.bounds, row}, {work.bounds, row + STRIP}};
    const Range seen = work.bounds.seen_by_any({row, row + STRIPS * STRIP});
#pragma unroll 1
    for (int step = 0; step < work.steps; ++step, column += STEP) {
      await_own_copies(), __syncthreads();
      start_keys(v, job.v, column);
      const bool sees_any = seen.within({column, column + STEP}).length() > 0;
      const auto turn_to_values = [&] {
        await_own_copies(), sync_from_branches();
        if (step + 1 < work.steps) start_keys(k, job.k, column + STEP);
      };
      if (!sees_any) {
        turn_to_values();
        continue;
      }
      float scores[STRIPS][STEP / 2] = {};
      TallEngine::find_scores<WIDTH>(
          scores, k, [&](int i, int s) { return TallEngine::fragment_of(q, own + s * STRIP, i); });
      turn_to_values();

      // The branches come first, so that the exponentials can run between the products.
      OnlineSoftmax::Exponents exponents[STRIPS];
      repeat<STRIPS>([&](int s) {
        exponents[s] = softmax[s].find_largest(scores[s], {job.scale, job.cap}, masks[s], column);
        if (softmax[s].has_grown()) softmax[s].rescale(weighted[s]);
      });
      repeat<STRIPS>([&](int s) { softmax[s].exponentiate(scores[s], exponents[s]); });
      TallEngine::add_weighted(weighted, v,
                               [&](int i, int s) { return round_fragment(scores[s] + 8 * i); });
    }
    await_own_copies();
    repeat<STRIPS>([&](int s) {
      store_output(job, work, work.head, row + s * STRIP, weighted[s], softmax[s]);
    });
  }

 private:
  // Constant bounds spare a whole tile its tests.
  static DEVICE void start_copy(RowTile<STEP> to, const Window& from) {
    if (from.rows >= STEP && from.columns == WIDTH) {
      start_rows_copy<WIDTH, THREADS>(to, {from.first, from.stride, STEP, WIDTH});
    } else {
      start_rows_copy<WIDTH, THREADS>(to, from);
    }
  }
};
