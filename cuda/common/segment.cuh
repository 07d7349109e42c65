// Spans of a segment: elements at a fixed stride, in any tensor. Loading is apart from widening, so
// that a thread can have many loads in flight.
#pragma once
#include <type_traits>

#include "element.cuh"

// How a segment is cut into spans. Mirrored in src/backend/cuda/segment.rs.
struct Cut {
  size_t length, spans;
  size_t longer;  // this many spread spans have one element more than `least`
  int least;
};

// Adjacent elements, moved in one access. The segment must start and end on a 16-byte boundary.
struct PackedSpan {
  static constexpr bool ALIGNED = true, WHOLE = true;
  size_t column;

  DEVICE PackedSpan(size_t index, const Cut&) : column(index * PACK) {}
  DEVICE int count() const { return PACK; }
  DEVICE bool has(int) const { return true; }

  DEVICE uint4 fetch(const Element* segment, size_t) const {
    return *reinterpret_cast<const uint4*>(segment + column);
  }

  DEVICE Pack load_f32(const float* segment) const {
    return pack_of_fours(
        [&](int i) { return *reinterpret_cast<const float4*>(segment + column + i); });
  }

  template <class T>
  DEVICE void store(T* segment, size_t, const Pack& pack) const {
    if constexpr (std::is_same_v<T, Element>) {
      store_bits(segment + column, narrow(pack));
    } else {
      using Four = std::conditional_t<sizeof(T) == sizeof(float), uint4, uint2>;
      alignas(PACK_BYTES) T values[PACK];
      for_pack([&](int i) { values[i] = T(pack[i]); });
#pragma unroll
      for (int i = 0; i < PACK; i += 4) {
        __stwb(reinterpret_cast<Four*>(segment + column + i), *reinterpret_cast<Four*>(values + i));
      }
    }
  }
};

// The part of a 16-byte access that lies in the segment, which may start anywhere but must have at
// least a pack's length. The last span of a segment may be empty.
struct ClippedSpan : PackedSpan {
  static constexpr bool WHOLE = false;
  unsigned mask;  // a bit for each element that is the segment's

  // `skew` is how many elements past a 16-byte boundary the segment starts.
  DEVICE ClippedSpan(size_t index, const Cut& cut, unsigned skew) : PackedSpan(index, cut) {
    column -= skew;
    const int end = max(int(min(ptrdiff_t(cut.length - column), ptrdiff_t(PACK))), 0);
    mask = (1u << end) - (1u << (index == 0 ? skew : 0));
  }
  DEVICE int count() const { return __popc(mask); }
  DEVICE bool has(int i) const { return mask >> i & 1; }

  template <class T>
  DEVICE void store(T* segment, size_t, const Pack& pack) const {
    if (mask == (1u << PACK) - 1) return PackedSpan::store(segment, 1, pack);
    for_pack([&](int i) {
      if (has(i)) (segment + column)[i] = T(pack[i]);
    });
  }
};

// A pack's elements, each in a register of its own. Packing one waits for its load, so all of a
// thread's loads should have started by then.
struct LooseElements {
  unsigned words[PACK];

  DEVICE uint4 packed() const {
    const auto word = [&](int i) {
      return PACK == 4 ? words[i]
                       : __byte_perm(words[2 * i % PACK], words[(2 * i + 1) % PACK], 0x5410);
    };
    return make_uint4(word(0), word(1), word(2), word(3));
  }
};

// Elements as far apart as the segment has spans, moved one by one, so that neighbouring spans'
// accesses coalesce. Those past the end of the segment load as zero.
struct SpreadSpan {
  static constexpr bool ALIGNED = false, WHOLE = false;
  size_t column, step;
  int elements;

  DEVICE SpreadSpan(size_t index, const Cut& cut)
      : column(index), step(cut.spans), elements(cut.least + (index < cut.longer)) {}
  DEVICE int count() const { return elements; }
  DEVICE bool has(int i) const { return i < elements; }

  // Calls `body(i, address)`. Left to itself, the compiler multiplies each address out in 64 bits.
  template <class T, class Body>
  DEVICE void for_elements(T* segment, size_t stride, Body body) const {
    T* at = segment + column * stride;
    size_t bytes = step * stride * sizeof(T);
    asm("" : "+l"(at), "+l"(bytes));
    for_pack([&](int i) {
      __builtin_assume(__isGlobal(at));
      if (has(i)) body(i, at);
      asm("add.u64 %0, %0, %1;" : "+l"(at) : "l"(bytes));
    });
  }

  DEVICE LooseElements start_fetch(const Element* segment, size_t stride) const {
    using Bits = std::conditional_t<sizeof(Element) == sizeof(float), uint32_t, uint16_t>;
    LooseElements loose{};
    for_elements(reinterpret_cast<const Bits*>(segment), stride,
                 [&](int i, const Bits* at) { loose.words[i] = *at; });
    return loose;
  }

  DEVICE uint4 fetch(const Element* segment, size_t stride) const {
    return start_fetch(segment, stride).packed();
  }

  DEVICE Pack load_f32(const float* segment) const {
    Pack pack{};
    for_elements(segment, 1, [&](int i, const float* at) { pack[i] = *at; });
    return pack;
  }

  template <class T>
  DEVICE void store(T* segment, size_t stride, const Pack& pack) const {
    T values[PACK];
    for_pack([&](int i) { values[i] = T(pack[i]); });
    for_elements(segment, stride, [&](int i, T* at) { *at = values[i]; });
  }
};
