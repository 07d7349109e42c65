// An elementwise pass over rows that also sums one term for each element. An operator supplies
//
//   INPUTS, inputs[INPUTS]            the tensors that it reads
//   open(row) -> Row                  what it needs to know about a row
//   visit(Row, span, packs, offset)   stores any results, and returns the sum of the span's terms
//
// threadIdx.x runs along a chunk of a row, and threadIdx.y over the block's rows. sum_rows.cu then
// adds the chunks' sums, in a fixed order and without atomics.
#pragma once
#include "kernel.cuh"
#include "reduce.cuh"
#include "span.cuh"

struct Chunks {
  size_t rows, width;
  size_t spans;     // per row
  float* partials;  // [rows / channels * per_row, channels], or null
  size_t channels;
  unsigned per_row, chunk_spans;
  float scale;  // of every sum
};

template <class Span, class Op>
DEVICE void elementwise_sum(const Op& op, const Chunks& chunks) {
  const size_t row = size_t(blockIdx.x / chunks.per_row) * blockDim.y + threadIdx.y;
  const unsigned chunk = blockIdx.x % chunks.per_row;
  // Threads past the last row stay for the barrier.
  const bool active = row < chunks.rows;
  Sums<1> sum{};
  if (active) {
    const Element* rows[Op::INPUTS];
    repeat<Op::INPUTS>([&](int i) { rows[i] = op.inputs[i][row]; });
    const auto state = op.open(row);
    const size_t first = size_t(chunk) * chunks.chunk_spans;
    const size_t end = min(first + chunks.chunk_spans, chunks.spans);
#pragma unroll 1
    for (size_t index = first + threadIdx.x; index < end; index += blockDim.x) {
      const Span span(index, chunks.width);
      Pack packs[Op::INPUTS];
      repeat<Op::INPUTS>([&](int i) { packs[i] = span.load(rows[i]); });
      sum[0] += op.visit(state, span, packs, row * chunks.width);
    }
  }
  if (!chunks.partials) return;
  sum = reduce_row<BlockBarrier>(sum);
  if (!active || threadIdx.x > 0) return;
  const size_t group = row / chunks.channels * chunks.per_row + chunk;
  chunks.partials[group * chunks.channels + row % chunks.channels] = sum[0] * chunks.scale;
}

// Defines the kernels `name_aligned` and `name_unaligned`.
#define ELEMENTWISE_SUM(name, Op)                                        \
  KERNEL(name##_aligned, 1024, elementwise_sum<AlignedSpan>, Op, Chunks) \
  KERNEL(name##_unaligned, 1024, elementwise_sum<UnalignedSpan>, Op, Chunks)
