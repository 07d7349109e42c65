// Flash attention's three passes before Hopper, with cp.async in place of TMA. A block takes one
// work item, and all its warps copy. `Engine` multiplies:
//   Weights, weights_of(eight)         a fragment's weights, as it wants them
//   find_scores<WIDTH>(scores, held, row, streamed, head_size)    scores = held streamed^T
//   add_weighted(sums, weights, streamed, column)                 sums += weights streamed
#pragma once
#include "../common/kernel.cuh"
#include "../tile/row_tile.cuh"
#include "results.cuh"

// Heads are padded to WIDTH with zeros. Each of the WARPS has a strip.
template <class Engine, int WIDTH, int WARPS, int STEP, int STAGES>
struct Block {
  static constexpr int THREADS = WARPS * WARP, ROWS = WARPS * STRIP;
  using Weights = typename Engine::Weights;

  static DEVICE void forward(const Job& job, const Schedule& schedule) {
    const int own = own_row();
    Work work;
    if (!find_work<false, STEP>(job, schedule, blockIdx.x, work)) return;
    start_copy(held(0), job, job.q, work.sample, work.queries, work.first_row, work.head);
    float weighted[WIDTH / 2] = {};
    OnlineSoftmax softmax;
    const Mask<false, STEP> mask(work.bounds, work.first_row + own);
    walk<false>(job, work, 1, [&](int column, int, RowTile<STEP> k, RowTile<STEP> v) {
      float scores[STEP / 2] = {};
      Weights weights[STEP / 16];
      Engine::template find_scores<WIDTH>(scores, held(0), own, k, job.head_size);
      softmax.take(scores, {job.scale, job.cap}, mask, column);
      softmax.rescale(weighted);
      convert(weights, scores);
      Engine::add_weighted(weighted, weights, v, 0);
    });
    store_output(job, work, work.head, work.first_row + own, weighted, softmax);
  }

  static DEVICE void dq(const Job& job, const Schedule& schedule) {
    const int own = own_row();
    Work work;
    if (!find_work<false, STEP>(job, schedule, blockIdx.x, work)) return;
    start_copy(held(0), job, job.q, work.sample, work.queries, work.first_row, work.head);
    start_copy(held(1), job, job.dy, work.sample, work.queries, work.first_row, work.head);
    float dq[WIDTH / 2] = {};
    StatsByRow stats;
    stats.load(job, work, work.head, work.first_row + own);
    const Mask<false, STEP> mask(work.bounds, work.first_row + own);
    walk<false>(job, work, 1, [&](int column, int, RowTile<STEP> k, RowTile<STEP> v) {
      float scores[STEP / 2] = {}, gradients[STEP / 2] = {};
      Weights weights[STEP / 16];
      Engine::template find_scores<WIDTH>(scores, held(0), own, k, job.head_size);
      Engine::template find_scores<WIDTH>(gradients, held(1), own, v, job.head_size);
      recover_weights(scores, {job.scale, job.cap}, stats, mask, column, [](int, float*) {});
      differentiate(gradients, scores, stats);
      convert(weights, gradients);
      Engine::add_weighted(dq, weights, k, 0);
    });
    store_dq(job, work, work.head, work.first_row + own, dq);
  }

  // The widest dk and dv do not fit the registers, so the grid has a row for each half.
  static DEVICE void dkv(const Job& job, const Schedule& schedule) {
    constexpr int OWN_WIDTH = WIDTH > 128 ? WIDTH / 2 : WIDTH;
    const int own_column = WIDTH > 128 ? blockIdx.y * OWN_WIDTH : 0;
    const int own = own_row();
    Work work;
    if (!find_work<true, STEP>(job, schedule, blockIdx.x, work)) return;
    start_copy(held(0), job, job.k, work.sample, work.keys, work.first_row, work.key_head);
    start_copy(held(1), job, job.v, work.sample, work.keys, work.first_row, work.key_head);
    float dk[OWN_WIDTH / 2] = {}, dv[OWN_WIDTH / 2] = {};
    const Mask<true, STEP> mask(work.bounds, work.first_row + own);
    walk<true>(
        job, work, schedule.heads, [&](int column, int head, RowTile<STEP> q, RowTile<STEP> dy) {
          const StatsByColumn stats{job.stats[work.stats_index(job, head, column)],
                                    column % RowStats::ROWS};
          float scores[STEP / 2] = {}, gradients[STEP / 2] = {};
          Weights weights[STEP / 16];
          Engine::template find_scores<WIDTH>(scores, held(0), own, q, job.head_size);
          recover_weights(scores, {job.scale, job.cap}, stats, mask, column,
                          [&](int i, float* eight) { weights[i] = Engine::weights_of(eight); });
          Engine::add_weighted(dv, weights, dy, own_column);
          Engine::template find_scores<WIDTH>(gradients, held(1), own, dy, job.head_size);
          differentiate(gradients, scores, stats);
          convert(weights, gradients);
          Engine::add_weighted(dk, weights, q, own_column);
        });
    store_keys<false>(job, schedule, work, work.first_row + own, own_column, dk);
    store_keys<true>(job, schedule, work, work.first_row + own, own_column, dv);
  }

 private:
  // The shuffle tells the compiler that all lanes agree.
  static DEVICE int own_row() { return __shfl_sync(~0u, threadIdx.x / WARP, 0) * STRIP; }

  static DEVICE char* after_rows(int rows) {
    extern __shared__ __align__(BOX_ALIGNMENT) char memory[];
    return memory + rows * WIDTH * sizeof(Element);
  }

  static DEVICE RowTile<STEP> streamed(int step, int i) {
    return {after_rows((unsigned(step) % STAGES * 2 + i) * STEP)};
  }

  static DEVICE RowTile<ROWS> held(int i) { return {after_rows(2 * STAGES * STEP + i * ROWS)}; }

  static DEVICE void convert(Weights (&to)[STEP / 16], const float (&from)[STEP / 2]) {
    repeat<STEP / 16>([&](int i) { to[i] = Engine::weights_of(from + 8 * i); });
  }

  template <int COUNT>
  static DEVICE void start_copy(RowTile<COUNT> to, const Job& job, const Heads& from, int sample,
                                Range tokens, int first_row, int head) {
    start_rows_copy<WIDTH, THREADS>(to, rows_of(job, from, sample, tokens, 0, head), first_row);
  }

  // Calls `body(column, head, first tile, second tile)` in the warps that see any of a step.
  template <bool BY_KEYS, class Body>
  static DEVICE void walk(const Job& job, const Work& work, int heads, Body body) {
    const int row = work.first_row + own_row();
    const Range seen = work.bounds.seen_by_any({row, row + STRIP});
    int2 at{}, next{0, 0};  // a step and a head
#pragma unroll 1
    for (int turn = 1 - STAGES; at.x < work.steps; ++turn) {
      if (STAGES > 1) await_own_copies();
      __syncthreads();
      if (next.x < work.steps) {
        repeat<2>([&](int i) {
          start_copy(streamed(turn + STAGES - 1, i), job,
                     BY_KEYS ? (i ? job.dy : job.q) : (i ? job.v : job.k), work.sample,
                     BY_KEYS ? work.queries : work.keys, work.column<BY_KEYS, STEP>(next.x),
                     BY_KEYS ? work.head + next.y : work.key_head);
        });
      }
      if (STAGES == 1) await_own_copies(), __syncthreads();
      const int column = work.column<BY_KEYS, STEP>(at.x);
      if (turn >= 0 && seen.within({column, column + STEP}).length() > 0)
        body(column, work.head + at.y, streamed(turn, 0), streamed(turn, 1));
      const int2 after = next.y + 1 < heads ? int2{next.x, next.y + 1} : int2{next.x + 1, 0};
      at = STAGES > 1 ? next : after, next = after;
    }
    await_own_copies();
  }
};

// Defines the kernel `<pass>_<width>`. src/kernels/attention/cuda/shapes.rs mirrors the numbers.
#define PASS_KERNEL(pass, width, warps, ...)                                                 \
  KERNEL(pass##_##width, warps* WARP, (Block<Engine, width, warps, __VA_ARGS__>::pass), Job, \
         Schedule)
