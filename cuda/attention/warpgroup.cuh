// A warpgroup's two kinds of wgmma. A tile is its rows of the first 64 columns, then of the next.
#pragma once
#include "../tile/wgmma.cuh"

// Starts `scores = held streamed^T`, as one batch.
template <int WIDTH, int N>
DEVICE void start_scores(float (&scores)[N], const char* held, const char* streamed) {
  wgmma_fence();
  repeat<WIDTH / 16>([&](int i) {
    start_wgmma<false, false>(scores, smem_descriptor<false>(held, 16 * i),
                              smem_descriptor<false, 2 * N>(streamed, 16 * i), i > 0);
  });
  wgmma_commit();
}

// Starts `sums += weights streamed`, as one batch. The tile has ROWS.
template <int ROWS, int N, int FRAGMENTS>
DEVICE void start_weighted_sums(float (&sums)[N], Fragment (&weights)[FRAGMENTS],
                                const char* streamed) {
  fence_registers(sums);
  repeat<FRAGMENTS>([&](int i) { fence_registers(weights[i].words); });
  wgmma_fence();
  repeat<FRAGMENTS>([&](int i) {
    start_wgmma<true>(sums, weights[i], smem_descriptor<true, ROWS>(streamed, 16 * i));
  });
  wgmma_commit();
}

template <int FRAGMENTS>
DEVICE void round_fragments(Fragment (&rounded)[FRAGMENTS], const float (&values)[8 * FRAGMENTS]) {
  repeat<FRAGMENTS>([&](int i) { rounded[i] = round_fragment(values + 8 * i); });
}

// The scores of 64 columns.
template <int N>
DEVICE auto& box_of(float (&scores)[N], int box) {
  return reinterpret_cast<float (*)[BOX / 2]>(scores)[box];
}

// Ping-pong scheduling: the warpgroups start their wgmmas in rotation, so that the tensor cores
// serve one while the others compute their softmax.
template <int GROUPS>
struct PingPong {
  static constexpr int NEXT_BARRIER = 1 + GROUPS;

  int group;

  DEVICE explicit PingPong(int group) : group(group) {
    if (group == GROUPS - 1) pass();
  }

  DEVICE void await() const { sync_threads<2 * WARPGROUP>(1 + group); }

  DEVICE void pass() const {
    asm volatile("bar.arrive %0, %1;" ::"r"(1 + (group + 1) % GROUPS), "n"(2 * WARPGROUP)
                 : "memory");
  }
};
