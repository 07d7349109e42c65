// A bias: its gradient's partial sums, and its addition where cuBLAS would round twice.
// src/kernels/matmul/cuda.rs mirrors the structs.
#include "../common/kernel.cuh"
#include "../common/reduce.cuh"
#include "../common/segment.cuh"

struct Columns {
  const Element* data;
  size_t rows, stride;
  float* partials;  // [gridDim.y, width]
};

// threadIdx.x runs over spans; threadIdx.y and blockIdx.y over rows.
template <class Span>
DEVICE void sum_down(const Columns& matrix, const Cut& cut) {
  const size_t index = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
  const Span span(min(index, cut.spans - 1), cut);
  Sums<PACK> sums{};
  const size_t step = gridDim.y * blockDim.y;
  constexpr int BATCH = 4;
  for (size_t row = blockIdx.y * blockDim.y + threadIdx.y; row < matrix.rows; row += BATCH * step) {
    uint4 bits[BATCH] = {};
    repeat<BATCH>([&](int j) {
      const size_t at = row + j * step;
      if (at < matrix.rows) bits[j] = span.fetch(matrix.data + at * matrix.stride, 1);
    });
    repeat<BATCH>([&](int j) {
      const Pack pack = widen(bits[j]);
      for_pack([&](int i) { sums[i] += pack[i]; });
    });
  }
  sums = reduce_across(sums);
  if (threadIdx.y > 0 || index >= cut.spans) return;
  span.store(matrix.partials + blockIdx.y * cut.length, 1, pack_of([&](int i) { return sums[i]; }));
}

KERNEL(sum_down_aligned, ACROSS_THREADS, sum_down<PackedSpan>, Columns, Cut)
KERNEL(sum_down_unaligned, ACROSS_THREADS, sum_down<SpreadSpan>, Columns, Cut)

struct Biased {
  const float* products;
  const Element* bias;
  Element* result;
  size_t count;
  const Element* addend;  // or null; it may be the result
};

DEVICE void add_and_round(const Biased& op, const size_t& width) {
  const size_t first = size_t(blockIdx.x) * blockDim.x * PACK + threadIdx.x;
  const size_t step = blockDim.x % width;
  size_t column = first % width;
  for_pack([&](int i) {
    const size_t at = first + i * blockDim.x;
    if (at >= op.count) return;
    const float before = op.addend ? float(op.addend[at]) : 0.f;
    op.result[at] = Element(op.products[at] + float(op.bias[column]) + before);
    column += step, column -= column >= width ? width : 0;
  });
}

KERNEL(add_bias, 256, add_and_round, Biased, size_t)
