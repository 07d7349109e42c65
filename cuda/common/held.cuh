// The spans that a block holds in shared memory between two passes.
#pragma once
#include "segment.cuh"
#include "stage.cuh"

// [spans per thread, inputs, threads]. An operator may have more shared memory after it.
extern __shared__ __align__(STAGE_ALIGNMENT)
uint4 held_spans[];

template <class Span>
struct Source {
  Span span;
  const Element* segment;
  size_t stride;
  const char* allocation_end;
};

// One thread's share, which no other reads.
template <class Span, int INPUTS>
struct Held {
  // Spread spans go through registers, and several must be in flight at once.
  static constexpr int BATCH = Span::ALIGNED ? INPUTS : 4;

  const unsigned threads = blockDim.x * blockDim.y;
  uint4* const mine = held_spans + threadIdx.y * blockDim.x + threadIdx.x;

  // Fetches `source(place, input)` for every `step`-th place from `first` to `end`.
  template <class SourceAt>
  DEVICE void start_fetch(unsigned first, unsigned end, unsigned step, SourceAt source) const {
#pragma unroll 1
    for (uint4* to = mine; first < end; first += BATCH / INPUTS * step, to += BATCH * threads) {
      LooseElements loose[BATCH];
#pragma unroll
      for (int k = 0; k < BATCH; ++k) {
        const unsigned place = first + k / INPUTS * step;
        auto [span, segment, stride, allocation_end] = source(place, k % INPUTS);
        if constexpr (Span::WHOLE) {
          copy_chunk(to + k * threads, segment + span.column);
        } else if constexpr (Span::ALIGNED) {
          copy_chunk(to + k * threads, segment + span.column, allocation_end);
        } else {
          if (place >= end) span.elements = 0;
          loose[k] = span.start_fetch(segment, stride);
        }
      }
#pragma unroll
      for (int k = 0; k < BATCH && !Span::ALIGNED; ++k) {
        if (first + k / INPUTS * step < end) to[k * threads] = loose[k].packed();
      }
    }
  }

  // The `k`-th span of an input, once the copies have arrived. What it lacks is zero.
  DEVICE Pack load(const Span& span, unsigned k, int input) const {
    const Pack pack = widen(mine[(k * INPUTS + input) * threads]);
    return pack_of([&](int i) { return !Span::ALIGNED || span.has(i) ? pack[i] : 0.f; });
  }
};
