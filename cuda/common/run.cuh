// A few adjacent values of any float type, for kernels whose operands differ in width. A run must
// start on a multiple of its size, or of 16 bytes.
#pragma once
#include <type_traits>

#include "element.cuh"

template <int N>
struct Run {
  float values[N];

  DEVICE float& operator[](int i) { return values[i]; }
  DEVICE float operator[](int i) const { return values[i]; }
};

// A run as it is stored. Fetching is apart from widening, so that many loads can be in flight.
template <class T, int N>
struct Bits {
  static constexpr int BYTES = N * sizeof(T);
  using Narrow = std::conditional_t<BYTES == 4, unsigned, unsigned short>;
  using Word =
      std::conditional_t<BYTES >= 16, uint4, std::conditional_t<BYTES == 8, uint2, Narrow>>;
  static constexpr int WORDS = BYTES / sizeof(Word);
  Word words[WORDS];

  DEVICE void fetch(const T* from) {
    __builtin_assume(__isGlobal(from));
#pragma unroll
    for (int i = 0; i < WORDS; ++i) words[i] = reinterpret_cast<const Word*>(from)[i];
  }

  DEVICE Run<N> widen() const {
    Run<N> run;
#pragma unroll
    for (int i = 0; i < N; ++i) run[i] = float(reinterpret_cast<const T*>(words)[i]);
    return run;
  }
};

template <int N, class T>
DEVICE Run<N> load_run(const T* from) {
  Bits<T, N> bits;
  bits.fetch(from);
  return bits.widen();
}

template <int N, class T>
DEVICE void store_run(T* to, const Run<N>& run) {
  Bits<T, N> bits;
#pragma unroll
  for (int i = 0; i < N; ++i) reinterpret_cast<T*>(bits.words)[i] = T(run[i]);
#pragma unroll
  for (int i = 0; i < bits.WORDS; ++i) {
    __stwb(reinterpret_cast<typename Bits<T, N>::Word*>(to) + i, bits.words[i]);
  }
}
