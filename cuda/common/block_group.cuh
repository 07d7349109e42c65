// Lets the blocks of a block group exchange partial accumulators, through a buffer in global memory
// that starts as zeros. The launch is not cooperative, so no wait here is unbounded.
#pragma once
#include "element.cuh"

struct PartialsBuffer {
  uint4* places;  // one for each accumulator

  // Each word is its own flag, which spares a fence: it is stored inverted, and zero is "not yet".
  template <class Accumulator>
  DEVICE void post(size_t place, const Accumulator& acc) const {
    const float* fields = reinterpret_cast<const float*>(&acc);
    // The one value that would invert to zero is a NaN, and becomes another.
    const auto word = [&](int i) {
      return i < WORDS<Accumulator> ? max(~__float_as_uint(fields[i]), 1u) : 1u;
    };
    asm volatile("st.volatile.global.v4.u32 [%0], {%1, %2, %3, %4};"
                 :
                 : "l"(places + place), "r"(word(0)), "r"(word(1)), "r"(word(2)), "r"(word(3))
                 : "memory");
  }

  // False if the accumulator has not been posted yet.
  template <class Accumulator>
  DEVICE bool read(size_t place, Accumulator& acc) const {
    static_assert(sizeof(Accumulator) <= sizeof(uint4));
    unsigned words[4];
    asm volatile("ld.volatile.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(places + place)
                 : "memory");
    bool complete = true;
#pragma unroll
    for (int i = 0; i < WORDS<Accumulator>; ++i) {
      complete &= words[i] != 0;
      reinterpret_cast<float*>(&acc)[i] = __uint_as_float(~words[i]);
    }
    return complete;
  }

  // Merges the partial accumulators at every `step`-th place from `first` to `end`, reading BATCH
  // at a time. False if one is overdue.
  template <int BATCH, class Accumulator>
  DEVICE bool collect(size_t first, size_t end, unsigned step, Accumulator& total) const {
    total = {};
    for (int polls = 0; first < end; first += BATCH * step) {
      Accumulator batch[BATCH];
      for (;; __nanosleep(64)) {
        bool complete = true;
#pragma unroll
        for (int k = 0; k < BATCH; ++k)
          complete &= read(first + k * step < end ? first + k * step : first, batch[k]);
        if (complete) break;
        if (++polls > PATIENCE) return false;
      }
#pragma unroll
      for (int k = 0; k < BATCH; ++k) {
        if (first + k * step < end) total.merge(batch[k]);
      }
    }
    return true;
  }

 private:
  // About a millisecond: a hundred times what a running block needs for a chunk.
  static constexpr int PATIENCE = 2048;

  template <class Accumulator>
  static constexpr int WORDS = sizeof(Accumulator) / sizeof(float);
};
