// All three gradients in one pass by keys on mma.sync, for heads of 128 and within 99 KB.
//
// A warp has a strip of keys, with their values in its registers. A step's queries come in two
// halves, each of which is copied while the other is read. The scores' gradients go through shared
// memory, and during the next step they make a term of dq for dq_sums.cuh. Shared memory's
// bandwidth bounds the pass, so a scheduler's two warps do their other work at different times.
#pragma once
#include "dq_sums.cuh"
#include "mma_engine.cuh"
#include "results.cuh"

// src/kernels/attention/cuda/shapes.rs mirrors the numbers.
struct OnePass {
  static constexpr int WIDTH = 128, WARPS = 8, THREADS = WARPS * WARP, ROWS = WARPS * STRIP;
  static constexpr int STEP = RowStats::ROWS, HALF = STEP / 2;

  static DEVICE void run(const Job& job, const Schedule& schedule) {
    extern __shared__ __align__(BOX_ALIGNMENT) char memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const Work& work = shared.work;
    if (threadIdx.x == 0) claim(job, schedule, shared);
    __syncthreads();
    const int steps = agreed(work.steps), warp = agreed(threadIdx.x / WARP);
    if (steps < 0) return;
    Sums dk = {}, dv = {};
    if (steps > 0) OnePass{job, shared, warp}.walk(steps, schedule.heads, dk, dv);
    store_keys<false>(job, schedule, work, work.first_row + warp * STRIP, 0, dk);
    store_keys<true>(job, schedule, work, work.first_row + warp * STRIP, 0, dv);
  }

  using Sums = float[WIDTH / 2];
  using Values = Fragment[WIDTH / 16];
  static constexpr int ROW_BYTES = WIDTH * sizeof(Element);

  struct Shared {
    alignas(BOX_ALIGNMENT) char keys[ROWS * ROW_BYTES];
    char streamed[2][2][HALF * ROW_BYTES];    // each half's q and dy
    char gradients[2][ROWS * BOX_ROW_BYTES];  // a row for each key; at the start, the values
    RowStats stats[2];
    Work work;
    const Element* firsts[2];  // the item's q and dy
    size_t first_stats;
  };
  static_assert(sizeof(Shared) <= 98 << 10);

  // `head` counts from the item's first. `slot` is the step's among the gradients and the stats.
  struct Step {
    int column, head, slot;
  };

  const Job& job;
  Shared& shared;
  int warp;

 private:
  // The shuffle tells the compiler that all lanes agree.
  static DEVICE int agreed(int value) { return __shfl_sync(~0u, value, 0); }

  // Blocks may start in any order, and an item must wait only for those that have started.
  static DEVICE void claim(const Job& job, const Schedule& schedule, Shared& shared) {
    Work& work = shared.work;
    if (find_work<true, STEP>(job, schedule, atomicAdd(job.plan->claimed + 1, 1), work)) {
      shared.firsts[0] = job.q.at(work.sample, work.queries.from, work.head);
      shared.firsts[1] = job.dy.at(work.sample, work.queries.from, work.head);
      shared.first_stats = work.stats_index(job, work.head, 0);
    } else {
      work.steps = -1;
    }
  }

  DEVICE void walk(int steps, int heads, Sums& dk, Sums& dv) const {
    const Work& work = shared.work;
    const RowTile<ROWS> v{shared.gradients[0]};
    repeat<2>([&](int i) {
      start_rows_copy<WIDTH, THREADS>(
          i ? v : keys(),
          rows_of(job, i ? job.v : job.k, work.sample, work.keys, work.first_row, work.key_head));
    });
    Step step{agreed(work.column<true, STEP>(0)), 0, 0};
    int2 last{-1, 0};  // the column and the head of the step before
    start_half<0>(step);
    await_own_copies(), __syncthreads();
    Values values;
    repeat<WIDTH / 16>([&](int i) {
      values[i] = load_fragment<false>(v.box(16 * i), warp * STRIP, 16 * i % BOX);
    });
    const Mask<true, HALF> mask(work.bounds, work.first_row + warp * STRIP);
    DqTurn turn(work, ROWS);
    turn.tile = agreed(turn.tile), turn.reached = agreed(turn.reached);
    const int first_seen = agreed(work.bounds.seen_by(mask.row).from);
    const auto before = [&] { return Step{last.x, last.y, step.slot ^ 1}; };
    const auto pass_turn = [&] {
      if (warp == 0 && last.x >= 0) turn.pass(job.dq_turns + index_of(before()));
    };
#pragma unroll 1
    for (int left = steps * heads; left > 0; --left) {
      await_own_copies(), __syncthreads();
      start_half<1>(step);
      if (last.x >= 0 && is_early()) add_term(before(), turn);
      take_half<0>(step, mask, first_seen, values, dk, dv, [] {});
      if (last.x >= 0 && !is_early()) add_term(before(), turn);

      await_own_copies(), __syncthreads();
      const Step next = step.head + 1 < heads ? Step{step.column, step.head + 1, step.slot ^ 1}
                                              : Step{step.column - STEP, 0, step.slot ^ 1};
      if (left > 1) start_half<0>(next);
      // Passing the turn waits for the term to reach the L2 cache, which by then it has.
      take_half<1>(step, mask, first_seen, values, dk, dv, pass_turn);
      last = {step.column, step.head}, step = next;
    }
    __syncthreads();
    add_term(before(), turn);
    __syncthreads();
    pass_turn();
  }

  DEVICE bool is_early() const { return warp < WARPS / 2; }
  DEVICE RowTile<ROWS> keys() const { return {shared.keys}; }

  // Among the tiles of the statistics, and of dq.
  DEVICE size_t index_of(Step step) const {
    return shared.first_stats + size_t(unsigned(step.head)) * unsigned(job.stats_tiles) +
           unsigned(step.column) / STEP;
  }

  // The late warps copy the first half, with the statistics, and the early ones the second.
  template <int WHICH>
  DEVICE void start_half(Step step) const {
    if (is_early() == (WHICH == 0)) return;
    const unsigned row = step.column + WHICH * HALF;
    repeat<2>([&](int i) {
      const Heads& from = i ? job.dy : job.q;
      const Element* first =
          shared.firsts[i] + row * from.token_stride + unsigned(step.head) * from.head_stride;
      start_rows_copy<WIDTH, THREADS / 2>(
          RowTile<HALF>{shared.streamed[WHICH][i]},
          {first, from.token_stride, shared.work.queries.length() - int(row), job.head_size});
    });
    const unsigned chunk = THREADS - 1 - threadIdx.x;
    if (WHICH == 0 && chunk < sizeof(RowStats) / PACK_BYTES) {
      copy_chunk(reinterpret_cast<uint4*>(shared.stats + step.slot) + chunk,
                 reinterpret_cast<const uint4*>(job.stats + index_of(step)) + chunk);
    }
  }

  template <int WHICH, class Midway>
  DEVICE void take_half(Step step, const Mask<true, HALF>& mask, int first_seen,
                        const Values& values, Sums& dk, Sums& dv, Midway midway) const {
    const int column = step.column + WHICH * HALF;
    const auto keep = [&](int i, const Fragment& gradients) {
      store_fragment(shared.gradients[step.slot] + warp * STRIP * BOX_ROW_BYTES,
                     WHICH * HALF + 16 * i, gradients);
    };
    if (column + HALF <= first_seen) {
      repeat<HALF / 16>([&](int i) { keep(i, {}); });
      return midway();
    }
    const RowTile<HALF> q{shared.streamed[WHICH][0]}, dy{shared.streamed[WHICH][1]};
    const StatsByColumn stats{shared.stats[step.slot], WHICH * HALF};
    float scores[HALF / 2] = {}, gradients[HALF / 2] = {};
    Fragment weights[HALF / 16];
    Engine::find_scores<WIDTH>(scores, keys(), warp * STRIP, q, WIDTH);
    recover_weights(scores, {job.scale, job.cap}, stats, mask, column,
                    [&](int i, float* eight) { weights[i] = round_fragment(eight); });
    repeat<WIDTH / 16>([&](int i) { Engine::add_scores(gradients, values[i], dy, 16 * i); });
    Engine::add_weighted(dv, weights, dy, 0);
    midway();
    differentiate(gradients, scores, stats);
    repeat<HALF / 16>([&](int i) { keep(i, weights[i] = round_fragment(gradients + 8 * i)); });
    Engine::add_weighted(dk, weights, q, 0);
  }

  // A warp makes 32 queries by 32 columns of the term.
  DEVICE void add_term(Step step, DqTurn turn) const {
    const size_t index = index_of(step);
    const int query = warp % 2 * 32, column = warp / 2 * 32;
    // The products hide this load's latency.
    const int added = DqTurn::peek(job.dq_turns + index);
    float term[2][16] = {};
    repeat<ROWS / 16>([&](int key) {
      Fragment left[2];
      repeat<2>([&](int i) {
        left[i] = load_fragment<true>(shared.gradients[step.slot], query + 16 * i, 16 * key);
      });
      repeat<2>([&](int j) {
        const Fragment right =
            load_fragment<true, true>(keys().box(column), column % BOX + 16 * j, 16 * key);
        repeat<2>([&](int i) { multiply_fragments(term[i] + 8 * j, left[i], right); });
      });
    });
    DqSums& sums = reinterpret_cast<DqSums*>(job.dq_sums)[index];
    const int strip = query / STRIP + column / BOX * 4, first = column % BOX / 2;
    if (turn.is_first(step.column)) {
      repeat<2>([&](int i) { sums.store(strip + i, term[i], first); });
    } else {
      turn.await_as_warp(job.dq_turns + index, added);
      repeat<2>([&](int i) { sums.add(strip + i, term[i], first); });
    }
  }
};
