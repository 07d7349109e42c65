// Predicated loads whose elements stay packed until they are used. With plain conditions the
// compiler branches around each load and unpacks it at once, so that only one is in flight.
#pragma once
#include "element.cuh"

// N adjacent elements, on a boundary of their size.
template <int N>
struct Fetched {
  static constexpr int BYTES = N * sizeof(Element);
  unsigned words[(BYTES + 3) / 4];

  // Unless it `exists`, nothing is read and every element is `absent`.
  DEVICE void fetch(bool exists, const Element* from, float absent = 0.f) {
    repeat<(BYTES + 3) / 4>(
        [&](int i) { words[i] = narrow(pack_of([&](int) { return absent; })).x; });
    unsigned* const w = words;
#define LOAD_IF(load) "{ .reg .pred p; setp.ne.b32 p, " load "; }"
    if constexpr (BYTES == 16) {
      asm volatile(LOAD_IF("%5, 0; @p ld.global.v4.b32 {%0, %1, %2, %3}, [%4]")
                   : "+r"(w[0]), "+r"(w[1]), "+r"(w[2]), "+r"(w[3])
                   : "l"(from), "r"(int(exists)));
    } else if constexpr (BYTES == 8) {
      asm volatile(LOAD_IF("%3, 0; @p ld.global.v2.b32 {%0, %1}, [%2]")
                   : "+r"(w[0]), "+r"(w[1])
                   : "l"(from), "r"(int(exists)));
    } else if constexpr (BYTES == 4) {
      asm volatile(LOAD_IF("%2, 0; @p ld.global.b32 %0, [%1]")
                   : "+r"(w[0])
                   : "l"(from), "r"(int(exists)));
    } else {
      asm volatile(LOAD_IF("%2, 0; @p ld.global.u16 %0, [%1]")
                   : "+r"(w[0])
                   : "l"(from), "r"(int(exists)));
    }
#undef LOAD_IF
  }

  DEVICE float operator[](int i) const {
    constexpr int PER_WORD = PACK / 4;
    return widen(make_uint4(words[i / PER_WORD], 0, 0, 0))[i % PER_WORD];
  }
};

// N single elements, side by side.
template <int N>
DEVICE Elements<N> joined(const Fetched<1> (&singles)[N]) {
  unsigned words[4] = {};
  repeat<N>([&](int i) {
    const unsigned own = singles[i].words[0];
    unsigned& word = words[i * sizeof(Element) / 4];
    word = PACK == 8 && i % 2 ? __byte_perm(word, own, 0x5410) : own;
  });
  const uint4 bits{words[0], words[1], words[2], words[3]};
  return reinterpret_cast<const Elements<N>&>(bits);
}
