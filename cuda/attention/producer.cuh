// The producer warp of Hopper's warp-specialised, persistent kernel. It claims work items from a
// dynamic scheduler and starts their TMA loads: the rows that are held, then two streams of
// columns.
#pragma once
#include "../tile/tma.cuh"
#include "../tile/wgmma.cuh"
#include "work.cuh"

enum AttentionPass { FORWARD, DQ, DKV, DQKV };

// Heads are padded to WIDTH with zeros. Each of the GROUPS has 64 rows.
template <AttentionPass PASS_, int WIDTH_, int GROUPS_, int STEP_, int STAGES_, int BUFFERS_>
struct Shape {
  static constexpr AttentionPass PASS = PASS_;
  static constexpr int WIDTH = WIDTH_, GROUPS = GROUPS_, STEP = STEP_, STAGES = STAGES_;
  static constexpr int BUFFERS = BUFFERS_, THREADS = (1 + GROUPS) * WARPGROUP;
  static constexpr bool BY_KEYS = PASS >= DKV;
  // The widest dk and dv do not fit one group's registers, so both have the same rows.
  static constexpr bool SPLITS_WIDTH = BY_KEYS && WIDTH > 128;
  static constexpr int HELD = PASS == FORWARD ? 1 : 2, HOLDERS = SPLITS_WIDTH ? 1 : GROUPS;
  static constexpr int ADDING_WARPS = PASS == DQKV ? 2 : 0;

  // The groups of an item with several heads of queries have one each.
  static DEVICE int2 row_and_head(const Schedule& schedule, const Work& work, int group) {
    if (!BY_KEYS && schedule.heads > 1) return {work.first_row, work.head + group};
    return {work.first_row + (SPLITS_WIDTH ? 0 : group * BOX), work.head};
  }

  static DEVICE int column(const Work& work, int step) { return work.column<BY_KEYS, STEP>(step); }
};

// By queries, q and dy are held and k and v streamed. By keys it is the other way round.
template <int STEP>
struct TensorMaps {
  TensorMap<BOX> held[2];
  TensorMap<STEP> streamed[2];
  Schedule schedule;
};

template <class S>
struct Producer {
  using Queue = Pipeline<2>;
  using Holding = Pipeline<S::BUFFERS>;
  using Stream = Pipeline<S::STAGES>;
  static constexpr int ROW_BYTES = S::WIDTH * sizeof(Element), WARPS = 4 * S::GROUPS;
  static constexpr int STATS = S::BY_KEYS ? S::STEP / RowStats::ROWS : 1;

  alignas(BOX_ALIGNMENT) char held[S::BUFFERS][S::HELD][S::HOLDERS][BOX * ROW_BYTES];
  char streamed[2][S::STAGES][S::STEP * ROW_BYTES];
  RowStats stats[S::BY_KEYS ? S::STAGES : 1][STATS];  // travel with the first stream
  Work works[2];                                      // one with negative steps is the end
  Queue queue;
  Holding holding;
  Stream streams[2];
  Pipeline<2> staging;  // of the terms in dq_accumulator.cuh

  DEVICE void prepare(const TensorMaps<S::STEP>& maps) {
    repeat<S::HELD>([&](int i) { maps.held[i].prefetch(); });
    repeat<2>([&](int i) { maps.streamed[i].prefetch(); });
    // Threads read the stats and the works themselves.
    streams[0].prepare(1, S::BY_KEYS ? WARPS * WARP : WARPS), streams[1].prepare(1, WARPS);
    queue.prepare(1, (WARPS + S::ADDING_WARPS) * WARP);
    holding.prepare(1, WARPS), staging.prepare(WARPS, 1);
  }

  // Calls `body(work, steps)` for each item, in a whole warp.
  template <class Body>
  DEVICE void for_each_work(Body body) {
    for (Queue::Turn turn;; ++turn) {
      queue.await_full(turn);
      const Work& work = works[turn.slot()];
      // The shuffle tells the compiler that all lanes agree.
      const int steps = __shfl_sync(~0u, work.steps, 0);
      if (steps < 0) return;
      body(work, steps);
      queue.release_as_thread(turn);
    }
  }

  DEVICE void supply(const Job& job, const TensorMaps<S::STEP>& maps) {
    Queue::Turn turn;
    typename Holding::Turn buffer;
    typename Stream::Turn stage;
    for (;; ++turn) {
      queue.await_free(turn);
      Work& work = works[turn.slot()];
      if (is_elected()) {
        claim(job, maps.schedule, work);
        queue.full[turn.slot()].arrive();
      }
      __syncwarp();
      const int steps = __shfl_sync(~0u, work.steps, 0),
                heads = S::BY_KEYS ? maps.schedule.heads : 1;
      if (steps < 0) return;
#pragma unroll 1
      for (int step = 0; step < steps; ++step) {
#pragma unroll 1
        for (int head = 0; head < heads; ++head, ++stage) {
          stream<0>(job, maps, work, stage, S::column(work, step), head);
          // Only now, because the last item lets go of its rows later than of that stage.
          if (step == 0 && head == 0) hold(job, maps, work, buffer), ++buffer;
          stream<1>(job, maps, work, stage, S::column(work, step), head);
        }
      }
    }
  }

 private:
  static DEVICE void claim(const Job& job, const Schedule& schedule, Work& work) {
    for (;;) {
      const unsigned item = atomicAdd(job.plan->claimed + S::BY_KEYS, 1);
      if (item >= schedule.items) break;
      if (find_work<S::BY_KEYS, S::STEP>(job, schedule, item, work)) return;
    }
    work.steps = -1;
  }

  // Rows past the end of the sequence are read as zeros.
  template <int ROWS>
  static DEVICE void start_tile(char* to, const TensorMap<ROWS>& map, const Job& job,
                                const Heads& from, int sample, Range tokens, int row, int head,
                                Barrier& full) {
    const Element* first = from.at(sample, tokens.from + row, head);
#pragma unroll 1
    for (int column = 0; column < S::WIDTH; column += BOX, to += ROWS * BOX_ROW_BYTES) {
      const Window window{first + column, from.token_stride, tokens.length() - row,
                          job.head_size - column};
      map.start_load(to, window, full);
    }
  }

  DEVICE void hold(const Job& job, const TensorMaps<S::STEP>& maps, const Work& work,
                   typename Holding::Turn buffer) {
    holding.await_free(buffer);
    if (is_elected()) {
      Barrier& full = holding.full[buffer.slot()];
#pragma unroll 1
      for (int group = 0; group < S::HOLDERS; ++group) {
        const int2 at = S::row_and_head(maps.schedule, work, group);
        repeat<S::HELD>([&](int i) {
          start_tile(held[buffer.slot()][i][group], maps.held[i], job,
                     S::BY_KEYS ? (i ? job.v : job.k) : (i ? job.dy : job.q), work.sample,
                     S::BY_KEYS ? work.keys : work.queries, at.x, S::BY_KEYS ? work.key_head : at.y,
                     full);
        });
      }
      full.arrive_expecting(sizeof held[0]);
    }
    __syncwarp();
  }

  template <int I>
  DEVICE void stream(const Job& job, const TensorMaps<S::STEP>& maps, const Work& work,
                     typename Stream::Turn stage, int column, int head) {
    constexpr bool WITH_STATS = S::BY_KEYS && I == 0;
    streams[I].await_free(stage);
    if (is_elected()) {
      Barrier& full = streams[I].full[stage.slot()];
      start_tile(streamed[I][stage.slot()], maps.streamed[I], job,
                 S::BY_KEYS ? (I ? job.dy : job.q) : (I ? job.v : job.k), work.sample,
                 S::BY_KEYS ? work.queries : work.keys, column,
                 S::BY_KEYS ? work.head + head : work.key_head, full);
      if (WITH_STATS) {
        start_bytes_load(stats[stage.slot()],
                         job.stats + work.stats_index(job, work.head + head, column),
                         sizeof stats[0], full);
      }
      full.arrive_expecting(sizeof streamed[0][0] + WITH_STATS * sizeof stats[0]);
    }
    __syncwarp();
  }
};
