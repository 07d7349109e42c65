// Skeletons for operators that also sum over the rows, as weight gradients do. Beyond what
// rows.cuh asks, the operator supplies
//
//   COLUMN_SUMS, partials                 f32 [groups of rows, COLUMN_SUMS, width]
//   add_columns(Row, span, packs, sums)
//
// sum_rows.cu then adds the groups, in a fixed order and without atomics.
#pragma once
#include "rows.cuh"

// The host's launch plan relies on both. 512 threads may have 128 registers each, of which two
// column sums take 64.
constexpr int COLUMNS_PER_THREAD = 32;
constexpr int PERSISTENT_THREADS = 512;
constexpr int SLOTS = COLUMNS_PER_THREAD / PACK;

// Calls `body(slot, span)` for this thread's spans, unrolled so that `slot` can index registers.
template <class Span, class Body>
DEVICE void for_slots(int spans, int width, Body body) {
#pragma unroll
  for (int slot = 0; slot < SLOTS; ++slot) {
    const int index = slot * blockDim.x + threadIdx.x;
    if (index < spans) body(slot, Span(index, width));
  }
}

// Adds up the sums of the block's rows of threads, through the idle stages.
template <class Span, class Op>
DEVICE void write_partials(const Op& op, const Geometry& geometry,
                           const Pack (&sums)[SLOTS][Op::COLUMN_SUMS]) {
  const int width = geometry.width, threads = blockDim.x * blockDim.y;
  float* shared = reinterpret_cast<float*>(stage_memory);  // [blockDim.y, width]
#pragma unroll
  for (int k = 0; k < Op::COLUMN_SUMS; ++k) {
    __syncthreads();
    for_slots<Span>(geometry.spans, width, [&](int slot, const Span& span) {
      for_pack([&](int i) {
        if (span.has(i)) shared[threadIdx.y * width + span.column_of(i)] = sums[slot][k][i];
      });
    });
    __syncthreads();
    float* partial = op.partials + (size_t(blockIdx.x) * Op::COLUMN_SUMS + k) * width;
#pragma unroll 1
    for (int column = threadIdx.y * blockDim.x + threadIdx.x; column < width; column += threads) {
      float total = 0.f;
#pragma unroll 1
      for (int y = 0; y < blockDim.y; ++y) total += shared[y * width + column];
      partial[column] = total;
    }
  }
}

// Rows and columns in one read. A thread keeps the same columns for row after row, so their sums
// stay in registers, while the coming rows arrive in a ring of stages.
template <class Span, class Op>
DEVICE void reduce_rows_and_columns(const Op& op, const Geometry& geometry) {
  static_assert(Op::INPUTS * sizeof(Element) >= sizeof(float), "the stages must fit the partials");
  const size_t step = size_t(gridDim.x) * blockDim.y, last = geometry.rows - 1;
  size_t row = size_t(blockIdx.x) * blockDim.y + threadIdx.y;
#pragma unroll 1
  for (int stage = 0; stage < geometry.stages; ++stage) {
    start_staging<Span>(op, geometry, row + stage * step, stage);
  }

  Pack sums[SLOTS][Op::COLUMN_SUMS] = {};
  Pack packs[Op::INPUTS];
  typename Op::Row next = op.open(min(row, last));
  // The whole block goes round together, for the barriers.
  for (int stage = 0, turn = 0; row - threadIdx.y <= last; row += step, turn ^= 1) {
    const int spans = row <= last ? geometry.spans : 0;
    typename Op::Row state = next;
    next = op.open(min(row + step, last));
    const auto inputs = staged_inputs<Span>(op, geometry, row, stage);
    await_copies<Span>(geometry.stages - 1);

    typename Op::Summary summary{};
    for_slots<Span>(spans, geometry.width, [&](int slot, const Span& span) {
      inputs.load(span, packs);
      op.gather(state, span, packs, summary);
      op.add_columns(state, span, packs, sums[slot]);
    });
    summary = reduce_row(summary, turn);
    if (spans) op.close(state, summary, row, geometry.width);
    for_slots<Span>(spans, geometry.width, [&](int, const Span& span) {
      inputs.load(span, packs);
      op.write(state, span, packs, row * geometry.width);
    });

    share_stage<Span>();
    start_staging<Span>(op, geometry, row + geometry.stages * step, stage);
    stage = stage + 1 == geometry.stages ? 0 : stage + 1;
  }
  write_partials<Span>(op, geometry, sums);
}

// Columns alone, for rows too wide for one block's registers. blockIdx.y is the group of rows.
template <class Span, class Op>
DEVICE void reduce_columns(const Op& op, const Geometry& geometry) {
  const size_t index = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (index >= geometry.spans) return;
  const Span span(index, geometry.width);
  Pack sums[Op::COLUMN_SUMS] = {};
  Pack packs[Op::INPUTS];
#pragma unroll 2
  for (size_t row = blockIdx.y; row < geometry.rows; row += gridDim.y) {
    global_inputs(op, row).load(span, packs);
    op.add_columns(op.open(row), span, packs, sums);
  }
#pragma unroll
  for (int k = 0; k < Op::COLUMN_SUMS; ++k) {
    float* partial = op.partials + (size_t(blockIdx.y) * Op::COLUMN_SUMS + k) * geometry.width;
    for_pack([&](int i) {
      if (span.has(i)) partial[span.column_of(i)] = sums[k][i];
    });
  }
}

#define REDUCE_ROWS_AND_COLUMNS(name, Op)                                        \
  REDUCE_ROWS(name, Op)                                                          \
  ROW_KERNELS(name##_persistent, reduce_rows_and_columns, PERSISTENT_THREADS, Op) \
  ROW_KERNELS(name##_columns, reduce_columns, 128, Op)
