// A span is the columns of a row that one thread handles at a time: at most one pack of them.
#pragma once
#include <type_traits>

#include "layout.cuh"

// Adjacent columns, moved in one access. Every row must start and end on a 16-byte boundary.
struct AlignedSpan {
  static constexpr bool ALIGNED = true, WHOLE = true;
  size_t column;

  DEVICE AlignedSpan(size_t index, size_t) : column(index * PACK) {}
  DEVICE int count() const { return PACK; }
  DEVICE bool has(int) const { return true; }
  DEVICE size_t column_of(int i) const { return column + i; }

  DEVICE Pack load(const Element* row) const {
    return widen(*reinterpret_cast<const uint4*>(row + column));
  }

  DEVICE Pack load_f32(const float* row) const {
    return pack_of_fours([&](int i) { return *reinterpret_cast<const float4*>(row + column + i); });
  }

  DEVICE void store(Element* row, const Pack& pack) const {
    *reinterpret_cast<uint4*>(row + column) = narrow(pack);
  }
};

// Columns a warp apart, moved one by one, so that the warp's accesses still coalesce. Columns past
// the end of the row load as zero; a WHOLE span is known to have none. A row needs whole warps.
template <bool IS_WHOLE>
struct StridedSpan {
  static constexpr bool ALIGNED = false, WHOLE = IS_WHOLE;
  size_t column;
  int reach;  // columns from `column` to the end of the row, capped to fit an int

  DEVICE StridedSpan(size_t index, size_t width)
      : column(index / WARP * (WARP * PACK) + index % WARP),
        reach(min(width - column, size_t(WARP * PACK))) {}
  DEVICE int count() const { return WHOLE ? PACK : (reach + WARP - 1) / WARP; }
  DEVICE bool has(int i) const { return WHOLE || i * WARP < reach; }
  DEVICE size_t column_of(int i) const { return column + i * WARP; }

  DEVICE Pack load(const Element* row) const {
    return pack_of([&](int i) { return float(has(i) ? row[column_of(i)] : Element{}); });
  }

  DEVICE Pack load_f32(const float* row) const {
    return pack_of([&](int i) { return has(i) ? row[column_of(i)] : 0.f; });
  }

  DEVICE void store(Element* row, const Pack& pack) const {
    for_pack([&](int i) {
      if (has(i)) row[column_of(i)] = Element(pack[i]);
    });
  }
};

using UnalignedSpan = StridedSpan<false>;

// The same columns without bounds checks.
template <class Span>
using Whole = std::conditional_t<Span::ALIGNED, Span, StridedSpan<true>>;

// Calls `body` on this thread's share of a row's `spans`.
template <class Span, class Body>
DEVICE void for_spans(size_t spans, size_t width, Body body) {
  // Bounds checks would be half of an unaligned span's instructions, so only the last has them.
  const size_t whole = Span::ALIGNED ? spans : min(spans, width / (WARP * PACK) * WARP);
  size_t index = threadIdx.x;
#pragma unroll 1
  for (; index < whole; index += blockDim.x) body(Whole<Span>(index, width));
  if (!Span::ALIGNED && index < spans) body(Span(index, width));
}

template <class Span>
DEVICE Pack load_or(const Span& span, const Parameter& parameter, float absent) {
  if (parameter.data && (sizeof(Element) == sizeof(float) || !parameter.is_f32)) {
    return span.load(static_cast<const Element*>(parameter.data));
  }
  if (!parameter.data) return pack_of([&](int) { return absent; });
  return span.load_f32(static_cast<const float*>(parameter.data));
}
