// The elementwise template: each result depends on the same element of each input. An operator
// supplies
//
//   INPUTS, inputs[INPUTS]   the tensors that it reads
//   write(span, packs)       stores its results with `span.store`
//
// A span is one pack of elements, counted through the rows as if they were contiguous.
#pragma once
#include "kernel.cuh"
#include "layout.cuh"

struct ElementwiseGeometry {
  size_t count, width;  // elements in all, and per row
};

// Calls `body(i, address)` for `count` elements from one on, moving on to later rows.
template <class Body>
DEVICE void for_elements(const Rows& rows, size_t row, size_t column, size_t width, int count,
                         Body body) {
  Element* at = const_cast<Element*>(rows[row]) + column;
  for_pack([&](int i) {
    if (i >= count) return;
    if (column == width) at = const_cast<Element*>(rows[++row]), column = 0;
    body(i, at++);
    ++column;
  });
}

// Inlined, these two would be most of a module's code.
static __device__ __noinline__ uint4 fetch_elements(const Rows& rows, size_t row, size_t column,
                                                    size_t width, int count) {
  alignas(PACK_BYTES) Element values[PACK] = {};
  for_elements(rows, row, column, width, count, [&](int i, Element* at) { values[i] = *at; });
  return *reinterpret_cast<const uint4*>(values);
}

static __device__ __noinline__ void store_elements(const Rows& rows, size_t row, size_t column,
                                                   size_t width, int count, uint4 bits) {
  const Element* values = reinterpret_cast<const Element*>(&bits);
  for_elements(rows, row, column, width, count, [&](int i, Element* at) { *at = values[i]; });
}

// If ALIGNED, every row starts and ends on a 16-byte boundary. Otherwise each access finds out.
template <bool ALIGNED>
struct ElementwiseSpan {
  size_t first, row, column, width;
  int count;

  DEVICE ElementwiseSpan(size_t first, const ElementwiseGeometry& geometry)
      : first(first),
        row(geometry.width == geometry.count ? 0 : first / geometry.width),
        column(first - row * geometry.width),
        width(geometry.width),
        count(ALIGNED ? PACK : min(geometry.count - first, size_t(PACK))) {}

  DEVICE bool is_one_access(const Element* at) const {
    return ALIGNED || (column + PACK <= width && reinterpret_cast<uintptr_t>(at) % PACK_BYTES == 0);
  }

  DEVICE uint4 fetch(const Rows& rows) const {
    const Element* at = rows[row] + column;
    if (is_one_access(at)) return *reinterpret_cast<const uint4*>(at);
    return fetch_elements(rows, row, column, width, count);
  }

  DEVICE void store(const Rows& rows, const Pack& pack) const {
    Element* at = const_cast<Element*>(rows[row]) + column;
    if (is_one_access(at)) return store_bits(at, narrow(pack));
    store_elements(rows, row, column, width, count, narrow(pack));
  }
};

// One span for each thread: with more in flight, memory is slower.
template <bool ALIGNED, class Op>
DEVICE void elementwise(const Op& op, const ElementwiseGeometry& geometry) {
  const size_t first = (size_t(blockIdx.x) * blockDim.x + threadIdx.x) * PACK;
  if (first >= geometry.count) return;
  const ElementwiseSpan<ALIGNED> span(first, geometry);
  uint4 bits[Op::INPUTS];
#pragma unroll
  for (int i = 0; i < Op::INPUTS; ++i) bits[i] = span.fetch(op.inputs[i]);
  Pack packs[Op::INPUTS];
#pragma unroll
  for (int i = 0; i < Op::INPUTS; ++i) packs[i] = widen(bits[i]);
  op.write(span, packs);
}

// Defines the kernels `name_aligned` and `name_unaligned`.
#define ELEMENTWISE(name, Op)                                              \
  KERNEL(name##_aligned, 1024, elementwise<true>, Op, ElementwiseGeometry) \
  KERNEL(name##_unaligned, 1024, elementwise<false>, Op, ElementwiseGeometry)
