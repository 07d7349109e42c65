// Lets the blocks of a cooperative launch share out tasks and exchange summaries, through a board
// in global memory that starts as zeros.
#pragma once
#include "element.cuh"

struct Board {
  unsigned* words;  // the count of tasks taken, then the summaries

  // Tasks go out in order, and only to running blocks. So a block that waits for its neighbours in
  // that order cannot wait forever, provided that it takes no task before it has stopped waiting.
  DEVICE unsigned take_task() const { return gridDim.x + atomicAdd(words, 1u); }

  // Each word is its own flag, which spares a fence: it is stored inverted, and zero is "not yet".
  template <class Summary>
  DEVICE void post(size_t place, const Summary& summary) const {
    volatile unsigned* at = words_of<Summary>(place);
    const float* fields = reinterpret_cast<const float*>(&summary);
    // The one value that would invert to zero is a NaN, and becomes another.
#pragma unroll
    for (int i = 0; i < WORDS<Summary>; ++i) at[i] = max(~__float_as_uint(fields[i]), 1u);
  }

  template <class Summary>
  DEVICE Summary await(size_t place) const {
    volatile unsigned* at = words_of<Summary>(place);
    Summary summary;
    float* fields = reinterpret_cast<float*>(&summary);
    for (;; __nanosleep(64)) {
      bool complete = true;
#pragma unroll
      for (int i = 0; i < WORDS<Summary>; ++i) {
        const unsigned word = at[i];
        complete &= word != 0;
        fields[i] = __uint_as_float(~word);
      }
      if (complete) return summary;
    }
  }

 private:
  template <class Summary>
  static constexpr int WORDS = sizeof(Summary) / sizeof(float);

  // As in src/plumbing/cuda/sets.rs.
  static constexpr int WORDS_PER_PLACE = 4;

  template <class Summary>
  DEVICE unsigned* words_of(size_t place) const {
    static_assert(WORDS<Summary> <= WORDS_PER_PLACE);
    return words + (1 + place) * WORDS_PER_PLACE;
  }
};
