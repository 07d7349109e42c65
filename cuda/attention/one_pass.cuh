// All three gradients in one pass by keys on mma.sync, for heads of 128 and within 99 KB.
//
// Shared memory's bandwidth bounds the pass, and a warp's registers hold the sums of two strips for
// only one of dk and dv. So the warps are specialized, in pairs that share two strips of keys and a
// scheduler. The dv warp makes the weights, and hands them to the dk warp. That one makes the
// scores' gradients, from which the dv warps make a term of dq for dq_sums.cuh half a step later.
// A step's queries come in two halves, each of which is copied while the other is read.
#pragma once
#include "../tile/barrier.cuh"
#include "dq_sums.cuh"
#include "mma_engine.cuh"
#include "results.cuh"

// src/kernels/attention/cuda/shapes.rs mirrors the numbers.
struct OnePass {
  static constexpr int WIDTH = 128, PAIRS = 4, STRIPS = TallEngine::STRIPS;
  static constexpr int THREADS = 2 * PAIRS * WARP, ROWS = PAIRS * STRIPS * STRIP;
  static constexpr int STEP = RowStats::ROWS, HALF = STEP / 2;

  static DEVICE void run(const Job& job, const Schedule& schedule) {
    extern __shared__ __align__(BOX_ALIGNMENT) char memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    if (threadIdx.x == 0) claim(job, schedule, shared);
    __syncthreads();
    const int steps = agreed(shared.work.steps), warp = agreed(threadIdx.x / WARP);
    if (steps < 0) return;
    const OnePass pass{job, schedule, shared, warp % PAIRS, steps * schedule.heads};
    if (steps > 0) pass.copy_firsts();
    if (warp < PAIRS) {
      Sums dv = {};
      if (steps > 0) pass.walk_for_dv(dv);
      pass.store<true>(dv);
    } else {
      Sums dk = {};
      if (steps > 0) pass.walk_for_dk(dk);
      pass.store<false>(dk);
    }
  }

  static constexpr int ROW_BYTES = WIDTH * sizeof(Element);

  struct Shared {
    alignas(BOX_ALIGNMENT) char keys[ROWS * ROW_BYTES];
    char streamed[2][2][HALF * ROW_BYTES];  // each half's q and dy
    // At the start these two hold the values.
    char gradients[ROWS * BOX_ROW_BYTES];          // a row for each key
    float4 sloped[PAIRS][STRIPS][HALF / 8][WARP];  // the weights, times their logits' slopes
    RowStats stats[2];
    Work work;
    DqTurn turn;
    const Element* firsts[2];  // the item's q and dy
    size_t first_stats;
  };
  static_assert(sizeof(Shared) <= 98 << 10);
  static_assert(offsetof(Shared, stats) - offsetof(Shared, gradients) == ROWS * ROW_BYTES);

  const Job& job;
  const Schedule& schedule;
  Shared& shared;
  int pair, steps;  // over all of the item's heads

 private:
  using Sums = float[STRIPS][WIDTH / 2];
  using Scores = float[STRIPS][HALF / 2];
  using Values = Fragment[WIDTH / 16][STRIPS];

  // The named barriers. Each pair has its own for the weights.
  static constexpr int LAST_GRADIENTS = 1, DV_WARPS = 2, WEIGHTS = 3;

  // `head` counts from the item's first. `slot` is the step's among the stats.
  struct Step {
    int column, head, slot;

    DEVICE Step next(int heads) const {
      return head + 1 < heads ? Step{column, head + 1, slot ^ 1} : Step{column - STEP, 0, slot ^ 1};
    }

    DEVICE Step before(int heads) const {
      return head > 0 ? Step{column, head - 1, slot ^ 1} : Step{column + STEP, heads - 1, slot ^ 1};
    }
  };

  // What becomes of a step's term of dq. Before the first step it is neither stored nor added.
  struct Target {
    DqSums* sums;
    bool stores, adds;
  };

  // The shuffle tells the compiler that all lanes agree.
  static DEVICE int agreed(int value) { return __shfl_sync(~0u, value, 0); }

  // Blocks may start in any order, and an item must wait only for those that have started.
  static DEVICE void claim(const Job& job, const Schedule& schedule, Shared& shared) {
    Work& work = shared.work;
    if (find_work<true, STEP>(job, schedule, atomicAdd(job.plan->claimed + 1, 1), work)) {
      shared.turn = DqTurn(work, ROWS);
      shared.firsts[0] = job.q.at(work.sample, work.queries.from, work.head);
      shared.firsts[1] = job.dy.at(work.sample, work.queries.from, work.head);
      shared.first_stats = work.stats_index(job, work.head, 0);
    } else {
      work.steps = -1;
    }
  }

  DEVICE int row(int strip) const { return (pair * STRIPS + strip) * STRIP; }
  DEVICE RowTile<ROWS> keys() const { return {shared.keys}; }
  DEVICE RowTile<ROWS> values() const { return {shared.gradients}; }
  DEVICE Step first_step() const { return {agreed(shared.work.column<true, STEP>(0)), 0, 0}; }

  DEVICE Mask<true, HALF> mask(int strip) const {
    return {shared.work.bounds, shared.work.first_row + row(strip)};
  }

  // Among the tiles of the statistics, and of dq.
  DEVICE size_t index_of(Step step) const {
    return shared.first_stats + size_t(unsigned(step.head)) * unsigned(job.stats_tiles) +
           unsigned(step.column) / STEP;
  }

  DEVICE void copy_firsts() const {
    const Work& work = shared.work;
    repeat<2>([&](int i) {
      start_rows_copy<WIDTH, THREADS>(
          i ? values() : keys(),
          rows_of(job, i ? job.v : job.k, work.sample, work.keys, work.first_row, work.key_head));
    });
    if (threadIdx.x >= THREADS / 2) start_half<0>(first_step());
    await_own_copies(), __syncthreads();
  }

  // The dk warps copy the queries, and with the first half the statistics.
  template <int WHICH>
  DEVICE void start_half(Step step) const {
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

  template <bool IS_V>
  DEVICE void store(Sums& sums) const {
    repeat<STRIPS>([&](int s) {
      store_keys<IS_V>(job, schedule, shared.work, shared.work.first_row + row(s), 0, sums[s]);
    });
  }

  DEVICE void walk_for_dv(Sums& dv) const {
    Range clear = mask(0).clear.within(mask(1).clear);
    clear = {agreed(clear.from), agreed(clear.to)};
    Step step = first_step();
    // A null pointer would hide from the compiler that the reductions are to global memory.
    DqSums* const all_sums = reinterpret_cast<DqSums*>(job.dq_sums);
    Target target{all_sums, false, false};
#pragma unroll 1
    for (int left = steps; left > 0; --left, step = step.next(schedule.heads)) {
      add_dv<0>(dv, step, clear, target);
      const bool is_first = agreed(shared.turn.is_first(step.column));
      target = {all_sums + index_of(step), is_first, !is_first};
      add_dv<1>(dv, step, clear, target);
    }
    sync_threads<THREADS>(LAST_GRADIENTS);
    add_dq<1>(target, [] {});
    sync_threads<PAIRS * WARP>(DV_WARPS);
    pass_turn_before(step);
  }

  // `target` is that of the half before.
  template <int WHICH>
  DEVICE void add_dv(Sums& dv, Step step, Range clear, Target target) const {
    const RowTile<HALF> q{shared.streamed[WHICH][0]}, dy{shared.streamed[WHICH][1]};
    const StatsByColumn stats{shared.stats[step.slot], WHICH * HALF};
    const int column = step.column + WHICH * HALF;
    sync_from_branches();
    Scores scores = {};
    TallEngine::find_scores<WIDTH>(
        scores, q, [&](int i, int s) { return TallEngine::fragment_of(keys(), row(s), i); });

    Fragment weights[STRIPS][HALF / 16];
    const auto hand_over = [&](auto recover) {
      repeat<STRIPS>([&](int s) {
        recover(s, [&](int i, float* eight) { weights[s][i] = round_fragment(eight); });
      });
      repeat<STRIPS>([&](int s) {
        repeat<HALF / 8>([&](int i) {
          const float* four = scores[s] + 4 * i;
          sloped(s, i) = {four[0], four[1], four[2], four[3]};
        });
      });
      // Arriving would do, but racecheck then misses the order that the next barrier gives.
      sync_threads<2 * WARP>(WEIGHTS + pair);
    };
    // Branching once for both strips lets their exponentials overlap.
    const Logits logits{job.scale, job.cap};
    if (__builtin_expect(clear.has(column) && !stats.subtracts(), 1)) {
      hand_over(
          [&](int s, auto keep) { recover_plain_weights(scores[s], logits.scale, stats, keep); });
    } else if (clear.has(column)) {
      logits.with_formula([&](auto logit_of) {
        hand_over([&](int s, auto keep) {
          recover_weights_from_logits(scores[s], logit_of, stats, Seen::all(), keep);
        });
      });
    } else {
      hand_over([&](int s, auto keep) {
        recover_weights(scores[s], logits, stats, mask(s), column, keep);
      });
    }
    add_dq<1 - WHICH>(target, [&] {
      TallEngine::add_weighted(dv, dy, [&](int i, int s) { return weights[s][i]; });
    });
  }

  DEVICE float4& sloped(int strip, int i) const {
    return shared.sloped[pair][strip][i][threadIdx.x % WARP];
  }

  // A warp makes 32 columns of a half's term. `meanwhile` is in both branches, so that the compiler
  // can spread the reductions among its products.
  template <int WHICH, class Meanwhile>
  DEVICE void add_dq(Target target, Meanwhile meanwhile) const {
    const int column = pair * 32;
    float term[2][16] = {};
    repeat<ROWS / 16>([&](int key) {
      Fragment left[2];
      repeat<2>([&](int i) {
        left[i] = load_fragment<true>(shared.gradients, WHICH * HALF + 16 * i, 16 * key);
      });
      repeat<2>([&](int j) {
        const Fragment right =
            load_fragment<true, true>(keys().box(column), column % BOX + 16 * j, 16 * key);
        repeat<2>([&](int i) { multiply_fragments(term[i] + 8 * j, left[i], right); });
      });
    });
    const int strip = WHICH * HALF / STRIP + column / BOX * 4, first = column % BOX / 2;
    if (target.adds) {
      repeat<2>([&](int i) { target.sums->add(strip + i, term[i], first); });
      meanwhile();
    } else {
      if (target.stores) repeat<2>([&](int i) { target.sums->store(strip + i, term[i], first); });
      meanwhile();
    }
  }

  DEVICE void pass_turn_before(Step step) const {
    if (pair == 0) shared.turn.pass(job.dq_turns + index_of(step.before(schedule.heads)));
  }

  // These warps have fewer products, so they also await and pass the dv warps' turns.
  DEVICE void walk_for_dk(Sums& dk) const {
    Values held;
    repeat<WIDTH / 16>([&](int i) {
      repeat<STRIPS>([&](int s) { held[i][s] = TallEngine::fragment_of(values(), row(s), i); });
    });
    Step step = first_step();
#pragma unroll 1
    for (int done = 0; done < steps; ++done, step = step.next(schedule.heads)) {
      await_own_copies(), sync_from_branches();
      start_half<1>(step);
      add_dk<0>(dk, step, held, [&] {
        if (pair == 1) shared.turn.await(job.dq_turns + index_of(step), step.column);
        __syncwarp();
      });

      await_own_copies(), sync_from_branches();
      if (done + 1 < steps) start_half<0>(step.next(schedule.heads));
      add_dk<1>(dk, step, held, [&] {
        if (done > 0) pass_turn_before(step);
      });
    }
    sync_threads<THREADS>(LAST_GRADIENTS);
  }

  template <int WHICH, class Meanwhile>
  DEVICE void add_dk(Sums& dk, Step step, const Values& held, Meanwhile meanwhile) const {
    const RowTile<HALF> q{shared.streamed[WHICH][0]}, dy{shared.streamed[WHICH][1]};
    Scores gradients = {};
    TallEngine::find_scores<WIDTH>(gradients, dy, [&](int i, int s) { return held[i][s]; });
    sync_threads<2 * WARP>(WEIGHTS + pair);
    meanwhile();
    TallEngine::add_weighted(dk, q, [&](int i, int s) {
      const int query = WHICH * HALF + 16 * i;
      const float4 fours[] = {sloped(s, 2 * i), sloped(s, 2 * i + 1)};
      float eight[8], factors[8];
      memcpy(eight, gradients[s] + 8 * i, sizeof eight), memcpy(factors, fours, sizeof factors);
      differentiate(eight, factors, StatsByColumn{shared.stats[step.slot], query});
      const Fragment rounded = round_fragment(eight);
      store_fragment(shared.gradients + row(s) * BOX_ROW_BYTES, query, rounded);
      return rounded;
    });
  }
};
