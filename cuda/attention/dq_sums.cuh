// Accumulating dq in the dk/dv pass spares recomputing the scores. Every tile of keys adds a term
// to a tile of dq, in f32. A semaphore has them take turns in the order of the keys, so the result
// is deterministic. An item waits only for one that was claimed before it, and is as a rule ahead
// of it already.
#pragma once
#include "work.cuh"

// 64 queries by 128 columns, in eight strips of 64 columns. It is laid out as a warp's registers
// are, so that each access is coalesced.
struct DqSums {
  static constexpr int STRIPS = 8, ELEMENTS = STRIPS * WARP * 32;
  // The most neighbours that a lane can add with one instruction.
#if __CUDA_ARCH__ >= 900 && 100 * __CUDACC_VER_MAJOR__ + __CUDACC_VER_MINOR__ >= 1201
  using Run = float4;
#else
  using Run = float;
#endif
  static constexpr int RUN = sizeof(Run) / sizeof(float);

  Run runs[STRIPS][32 / RUN][WARP];

  // A lane's values of a strip, from its value `first` on.
  template <int N>
  DEVICE void store(int strip, const float (&from)[N], int first = 0) {
    repeat<N / RUN>([&](int i) { *own(strip, first, i) = run_of(from + RUN * i); });
  }

  template <int N>
  DEVICE void add(int strip, const float (&from)[N], int first) {
    repeat<N / RUN>([&](int i) { atomicAdd(own(strip, first, i), run_of(from + RUN * i)); });
  }

  DEVICE void load(int strip, float (&to)[32]) {
    repeat<32 / RUN>([&](int i) {
      const Run run = *own(strip, 0, i);
      memcpy(to + RUN * i, &run, sizeof run);
    });
  }

 private:
  DEVICE Run* own(int strip, unsigned first, int i) {
    return &runs[strip][first / RUN][threadIdx.x % WARP] + i * WARP;
  }

  static DEVICE Run run_of(const float* values) {
    Run run;
    memcpy(&run, values, sizeof run);
    return run;
  }
};

// An item's place in the order of those that add to a tile. `turns` is that tile's of `dq_turns`.
struct DqTurn {
  int tile;     // of keys
  int reached;  // the end of the queries that the tile before it adds to

  DEVICE DqTurn(const Work& work, int rows)
      : tile(work.first_row / rows),
        reached(work.bounds.seen_by_any({work.first_row - rows, work.first_row}).to) {}

  // The first term is stored, so nothing has to clear the sums.
  DEVICE bool is_first(int column) const { return column >= reached; }

  DEVICE void await(const int* turns, int column) const {
    for (int added = -1; !is_first(column) && added != tile;) {
      asm volatile("ld.acquire.gpu.b32 %0, [%1];" : "=r"(added) : "l"(turns) : "memory");
    }
  }

  DEVICE void pass(int* turns) const {
    asm volatile("st.release.gpu.b32 [%0], %1;" ::"l"(turns), "r"(tile + 1) : "memory");
  }
};
