// Adds the terms of dq_sums.cuh on Hopper, by TMA reductions that warps of their own start.
#pragma once
#include "dq_sums.cuh"
#include "producer.cuh"
#include "warpgroup.cuh"

template <class S>
struct DqAccumulator {
  static_assert(S::GROUPS == 2 && S::STEP == BOX && S::STEP * S::WIDTH == DqSums::ELEMENTS);
  using Staging = Pipeline<S::ADDING_WARPS>;
  using Turn = typename Staging::Turn;

  // The scores' gradients, with a row for each of the block's keys.
  alignas(BOX_ALIGNMENT) char gradients[2][S::GROUPS * BOX_BYTES];
  DqSums terms[S::ADDING_WARPS];

  // Starts this group's half of the term's columns, as one batch. It needs both groups' gradients.
  DEVICE void start_term(float (&term)[32], const Fragment (&own)[BOX / 16], const char* keys,
                         Turn turn, int warp) {
    char* all = gradients[turn.count % 2];
    repeat<BOX / 16>(
        [&](int i) { store_fragment(all + warp * 16 * BOX_ROW_BYTES, 16 * i, own[i]); });
    fence_shared_for_tma();
    sync_threads<S::GROUPS * WARPGROUP>(PingPong<S::GROUPS>::NEXT_BARRIER);
    keys += warp / 4 * BOX_BYTES;
    wgmma_fence();
    repeat<S::GROUPS * BOX / 16>([&](int i) {
      start_wgmma<true, true>(
          term, smem_descriptor<true>(all, 16 * i),
          smem_descriptor<true>(keys + i / 4 * Producer<S>::ROW_BYTES * BOX, i % 4 * 16), i > 0);
    });
    wgmma_commit();
  }

  DEVICE void hand_on(const float (&term)[32], Staging& staging, Turn turn, int warp) {
    staging.await_free(turn);
    terms[turn.slot()].store(warp, term);
    fence_shared_for_tma();
    if (is_elected()) staging.full[turn.slot()].arrive();
  }

  // One warp adds the terms of each slot.
  DEVICE void add_terms(const Job& job, const Schedule& schedule, Producer<S>& producer, int slot) {
    Turn turn;
    producer.for_each_work([&](const Work& work, int steps) {
      const DqTurn order(work, schedule.rows);
#pragma unroll 1
      for (int step = 0; step < steps; ++step) {
#pragma unroll 1
        for (int head = 0; head < schedule.heads; ++head, ++turn) {
          if (turn.slot() != slot) continue;
          const int column = S::column(work, step);
          const size_t index = work.stats_index(job, work.head + head, column);
          if (is_elected()) add_term(job, producer.staging, turn, index, order, column);
          __syncwarp();
        }
      }
    });
  }

 private:
  DEVICE void add_term(const Job& job, Staging& staging, Turn turn, size_t index, DqTurn order,
                       int column) {
    order.await(job.dq_turns + index, column);
    fence_global_for_tma();
    staging.await_full(turn);
    start_floats_store(job.dq_sums + index * DqSums::ELEMENTS, terms + turn.slot(), sizeof(DqSums),
                       !order.is_first(column));
    await_box_stores<0>();
    staging.free[turn.slot()].arrive();
    await_stored();
    fence_global_for_tma();
    order.pass(job.dq_turns + index);
  }
};
