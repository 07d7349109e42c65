// Flash attention on Hopper, with TMA and wgmma. While a consumer warpgroup's wgmmas run, it
// computes the softmax of the scores that are ready.
#if defined(__CUDA_ARCH_FEAT_SM90_ALL) && !defined(DTYPE_F32)
#include "../common/kernel.cuh"
#include "dq_accumulator.cuh"
#include "results.cuh"

template <class S>
DEVICE void forward(const Job& job, const Schedule& schedule, Producer<S>& producer, int warp) {
  typename Producer<S>::Holding::Turn buffer;
  typename Producer<S>::Stream::Turn stage;
  auto &keys = producer.streams[0], &values = producer.streams[1];
  const Logits logits{job.scale, job.cap};
  const int group = warp / 4;
  const PingPong<S::GROUPS> turns(group);
  producer.for_each_work([&](const Work& work, int steps) {
    const int2 at = S::row_and_head(schedule, work, group);
    const int row = at.x + warp % 4 * STRIP;
    float weighted[S::WIDTH / 2] = {};
    OnlineSoftmax softmax;
    if (steps > 0) {
      const Mask<false, S::STEP> mask(work.bounds, row);
      const char* q = producer.held[buffer.slot()][0][group];
      float scores[S::STEP / 2];
      Fragment weights[S::STEP / 16];
      int column = work.first_column;
      producer.holding.await_full(buffer);
      keys.await_full(stage);
      start_scores<S::WIDTH>(scores, q, producer.streamed[0][stage.slot()]);
      wgmma_wait_for(scores);
      keys.release(stage);
      softmax.take(scores, logits, mask, column);
      round_fragments(weights, scores);
#pragma unroll 1
      for (int step = 1; step < steps; ++step) {
        ++stage, column += S::STEP;
        keys.await_full(stage);
        turns.await();
        start_scores<S::WIDTH>(scores, q, producer.streamed[0][stage.slot()]);
        softmax.rescale(weighted);
        values.await_full(stage.previous());
        start_weighted_sums<S::STEP>(weighted, weights,
                                     producer.streamed[1][stage.previous().slot()]);
        turns.pass();
        wgmma_wait_for<1>(scores);
        keys.release(stage);
        softmax.take(scores, logits, mask, column);
        fence_registers(scores);
        wgmma_wait_for(weighted);
        values.release(stage.previous());
        round_fragments(weights, scores);
      }
      producer.holding.release(buffer), ++buffer;
      softmax.rescale(weighted);
      values.await_full(stage);
      start_weighted_sums<S::STEP>(weighted, weights, producer.streamed[1][stage.slot()]);
      wgmma_wait_for(weighted);
      values.release(stage), ++stage;
    }
    store_output(job, work, at.y, row, weighted, softmax);
  });
}

template <class S>
DEVICE void by_queries(const Job& job, const Schedule& schedule, Producer<S>& producer, int warp) {
  typename Producer<S>::Holding::Turn buffer;
  typename Producer<S>::Stream::Turn stage;
  auto &keys = producer.streams[0], &values = producer.streams[1];
  const int group = warp / 4;
  producer.for_each_work([&](const Work& work, int steps) {
    const int2 at = S::row_and_head(schedule, work, group);
    const int row = at.x + warp % 4 * STRIP;
    float dq[S::WIDTH / 2] = {};
    if (steps > 0) {
      const Mask<false, S::STEP> mask(work.bounds, row);
      StatsByRow stats;
      stats.load(job, work, at.y, row);
      const auto& held = producer.held[buffer.slot()];
      int column = work.first_column;
      producer.holding.await_full(buffer);
#pragma unroll 1
      for (int step = 0; step < steps; ++step, ++stage, column += S::STEP) {
        float scores[S::STEP / 2], gradients[S::STEP / 2];
        Fragment rounded[S::STEP / 16];
        keys.await_full(stage);
        start_scores<S::WIDTH>(scores, held[0][group], producer.streamed[0][stage.slot()]);
        values.await_full(stage);
        start_scores<S::WIDTH>(gradients, held[1][group], producer.streamed[1][stage.slot()]);
        wgmma_wait_for<1>(scores);
        recover_weights(scores, {job.scale, job.cap}, stats, mask, column, [](int, float*) {});
        fence_registers(scores);
        wgmma_wait_for(gradients);
        values.release(stage);
        if (step == steps - 1) producer.holding.release(buffer);
        differentiate(gradients, scores, stats);
        round_fragments(rounded, gradients);
        start_weighted_sums<S::STEP>(dq, rounded, producer.streamed[0][stage.slot()]);
        wgmma_wait_for(dq);
        keys.release(stage);
      }
      ++buffer;
    }
    store_dq(job, work, at.y, row, dq);
  });
}

template <class S, bool ACCUMULATES_DQ = S::PASS == DQKV>
struct Shared {
  Producer<S> producer;
};

template <class S>
struct Shared<S, true> {
  DqAccumulator<S> dq_accumulator;
  Producer<S> producer;
};

template <class S>
DEVICE void by_keys(const Job& job, const Schedule& schedule, Shared<S>& shared, int warp) {
  constexpr int OWN_WIDTH = S::SPLITS_WIDTH ? S::WIDTH / 2 : S::WIDTH;
  Producer<S>& producer = shared.producer;
  typename Producer<S>::Holding::Turn buffer;
  typename Producer<S>::Stream::Turn stage;
  auto &queries = producer.streams[0], &dys = producer.streams[1];
  const int group = warp / 4, holder = S::SPLITS_WIDTH ? 0 : group;
  const PingPong<S::GROUPS> turns(group);
  const int own_column = S::SPLITS_WIDTH ? group * OWN_WIDTH : 0;
  const int own_bytes = own_column / BOX * S::STEP * BOX_ROW_BYTES;
  producer.for_each_work([&](const Work& work, int steps) {
    const int row = S::row_and_head(schedule, work, group).x + warp % 4 * STRIP;
    float dk[OWN_WIDTH / 2] = {}, dv[OWN_WIDTH / 2] = {};
    if (steps > 0) {
      const Mask<true, BOX> mask(work.bounds, row);
      const auto& held = producer.held[buffer.slot()];
      int column = S::column(work, 0), head = 0;
      producer.holding.await_full(buffer);
#pragma unroll 1
      for (int left = steps * schedule.heads; left > 0; --left, ++stage) {
        const char *q = producer.streamed[0][stage.slot()],
                   *dy = producer.streamed[1][stage.slot()];
        float scores[S::STEP / 2], gradients[S::STEP / 2], term[32];
        queries.await_full(stage);
        turns.await();
        start_scores<S::WIDTH>(scores, held[0][holder], q);
        dys.await_full(stage);
        start_scores<S::WIDTH>(gradients, held[1][holder], dy);
        turns.pass();
        wgmma_wait_for<1>(scores);
        // A box at a time, so that the rounded weights fit the registers.
        repeat<S::STEP / BOX>([&](int box) {
          const StatsByColumn stats{producer.stats[stage.slot()][box], 0};
          const int skipped = own_bytes + box * BOX_BYTES;
          Fragment weights[BOX / 16], rounded[BOX / 16];
          recover_weights(box_of(scores, box), {job.scale, job.cap}, stats, mask,
                          column + box * BOX,
                          [&](int i, float* eight) { weights[i] = round_fragment(eight); });
          start_weighted_sums<S::STEP>(dv, weights, dy + skipped);
          if (box == 0) wgmma_wait_for<1>(gradients);
          differentiate(box_of(gradients, box), box_of(scores, box), stats);
          round_fragments(rounded, box_of(gradients, box));
          if constexpr (S::PASS == DQKV) {
            shared.dq_accumulator.start_term(term, rounded, held[0][0], {stage.count}, warp);
          }
          start_weighted_sums<S::STEP>(dk, rounded, q + skipped);
        });
        // All but the last batch, which is dk's.
        wgmma_wait<1>();
        dys.release(stage);
        if constexpr (S::PASS == DQKV) {
          fence_registers(term);
          shared.dq_accumulator.hand_on(term, producer.staging, {stage.count}, warp);
        }
        wgmma_wait_for(dk);
        fence_registers(dv);
        queries.release_as_thread(stage);
        if (++head == schedule.heads) head = 0, column -= S::STEP;
      }
      producer.holding.release(buffer), ++buffer;
    }
    store_keys<false>(job, schedule, work, row, own_column, dk);
    store_keys<true>(job, schedule, work, row, own_column, dv);
  });
}

template <class S>
DEVICE Shared<S>& shared_memory() {
  static_assert(sizeof(Shared<S>) <= 227 << 10,
                "what src/kernels/attention/cuda/shapes.rs asks for");
  extern __shared__ __align__(BOX_ALIGNMENT) char memory[];
  return *reinterpret_cast<Shared<S>*>(memory);
}

template <class S>
DEVICE void prepare(const TensorMaps<S::STEP>& maps) {
  if (threadIdx.x == 0) shared_memory<S>().producer.prepare(maps);
  __syncthreads();
}

template <class S>
DEVICE void run(const Job& job, const TensorMaps<S::STEP>& maps) {
  Shared<S>& shared = shared_memory<S>();
  const int warp = __shfl_sync(~0u, threadIdx.x / WARP, 0);
  if (warp < 4) {
    if (S::GROUPS > 1) shrink_registers<S::GROUPS == 2 ? 24 : 32>();
    if (warp == 0) shared.producer.supply(job, maps);
    if constexpr (S::PASS == DQKV) {
      if (warp >= 2) shared.dq_accumulator.add_terms(job, maps.schedule, shared.producer, warp - 2);
    }
  } else {
    if (S::GROUPS > 1) grow_registers<S::GROUPS == 2 ? 240 : 160>();
    if constexpr (S::PASS == FORWARD) {
      forward(job, maps.schedule, shared.producer, warp - 4);
    } else if constexpr (S::PASS == DQ) {
      by_queries(job, maps.schedule, shared.producer, warp - 4);
    } else {
      by_keys(job, maps.schedule, shared, warp - 4);
    }
  }
}

#define PASS_KERNEL(name, ...)                                                                  \
  using name##_shape = Shape<__VA_ARGS__>;                                                      \
  PERSISTENT_KERNEL(name, name##_shape::THREADS, prepare<name##_shape>, run<name##_shape>, Job, \
                    TensorMaps<name##_shape::STEP>)

// Pass, width, groups, step, stages, buffers. src/kernels/attention/cuda/shapes.rs mirrors groups
// and step.
PASS_KERNEL(forward_64, FORWARD, 64, 3, 128, 4, 2)
PASS_KERNEL(forward_128, FORWARD, 128, 2, 128, 3, 1)
PASS_KERNEL(forward_256, FORWARD, 256, 2, 64, 2, 1)
PASS_KERNEL(dq_64, DQ, 64, 3, 64, 6, 2)
PASS_KERNEL(dq_128, DQ, 128, 2, 128, 2, 1)
PASS_KERNEL(dq_256, DQ, 256, 1, 64, 2, 1)
PASS_KERNEL(dkv_64, DKV, 64, 2, 128, 4, 2)
PASS_KERNEL(dkv_128, DKV, 128, 2, 64, 3, 2)
PASS_KERNEL(dkv_256, DKV, 256, 2, 64, 2, 1)
PASS_KERNEL(dqkv_128, DQKV, 128, 2, 64, 2, 1)
#endif
