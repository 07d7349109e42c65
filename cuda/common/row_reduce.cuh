// The row-reduction template: reduce each row, then write it. An operator supplies
//
//   INPUTS, input(i)                    the tensors that it reads row by row
//   Accumulator, Row                        what it gathers over a row, and what it knows about one
//   open(row) -> Row                    loads what an earlier pass saved
//   gather(Row, span, packs, Accumulator&)  first pass
//   close(Row&, Accumulator, row, 1/width)  between the passes; thread 0 of the row saves
//   statistics write(Row, span, packs, offset)     second pass; `offset` is the row's start in the
//   outputs
//
// threadIdx.x runs along a row, and threadIdx.y over the block's rows.
#pragma once
#include "kernel.cuh"
#include "layout.cuh"
#include "reduce.cuh"
#include "span.cuh"
#include "stage.cuh"

// When a block that takes row after row asks for the next. Only AfterRow works with one stage.
enum class Prefetch : int { BeforeRow, BetweenPasses, AfterRow };

struct RowGeometry {
  size_t rows, width;
  size_t spans;     // per row
  int stages;       // rows of each input that one row of threads keeps in shared memory
  int stage_bytes;  // room for one row of one input
  float per_width;  // 1 / width
  Prefetch prefetch;
};

extern __shared__ __align__(STAGE_ALIGNMENT)
char stage_memory[];

// One row of each of an operator's inputs.
template <int N>
struct Inputs {
  const Element* rows[N];

  template <class Span>
  DEVICE void load(const Span& span, Pack (&packs)[N]) const {
#pragma unroll
    for (int i = 0; i < N; ++i) packs[i] = span.load(rows[i]);
  }
};

template <class Op>
DEVICE Inputs<Op::INPUTS> global_inputs(const Op& op, size_t row) {
  Inputs<Op::INPUTS> inputs;
#pragma unroll
  for (int i = 0; i < Op::INPUTS; ++i) inputs.rows[i] = op.input(i)[row];
  return inputs;
}

template <class Op>
DEVICE char* stage_of(const RowGeometry& geometry, int stage, int input) {
  return stage_memory +
         ((stage * blockDim.y + threadIdx.y) * Op::INPUTS + input) * geometry.stage_bytes;
}

template <class Span, class Op>
DEVICE void start_staging(const Op& op, const RowGeometry& geometry, size_t row, int stage) {
  if (row < geometry.rows) {
#pragma unroll
    for (int i = 0; i < Op::INPUTS; ++i) {
      start_copy<Span>(stage_of<Op>(geometry, stage, i), op.input(i)[row], geometry.width,
                       op.input(i).allocation_end);
    }
  }
}

template <class Span, class Op>
DEVICE Inputs<Op::INPUTS> staged_inputs(const Op& op, const RowGeometry& geometry, size_t row,
                                        int stage) {
  Inputs<Op::INPUTS> inputs;
#pragma unroll
  for (int i = 0; i < Op::INPUTS; ++i) {
    inputs.rows[i] = reinterpret_cast<const Element*>(stage_of<Op>(geometry, stage, i) +
                                                      lead_bytes<Span>(op.input(i)[row]));
  }
  return inputs;
}

// Each row of threads takes one row. Without a stage, a row too wide for shared memory, it is read
// from global memory in both passes.
template <class Span, class Op>
DEVICE void row_reduce(const Op& op, const RowGeometry& geometry) {
  const size_t row = size_t(blockIdx.x) * blockDim.y + threadIdx.y;
  // Threads past the last row stay for the barriers.
  const bool active = row < geometry.rows;
  const size_t spans = active ? geometry.spans : 0;

  if (geometry.stages) start_staging<Span>(op, geometry, row, 0);
  typename Op::Row state = op.open(active ? row : 0);
  const auto inputs =
      geometry.stages ? staged_inputs<Span>(op, geometry, row, 0) : global_inputs(op, row);
  await_copies<Span, BlockBarrier>();

  Pack packs[Op::INPUTS];
  typename Op::Accumulator acc{};
  for_spans<Span>(spans, geometry.width, [&](const auto& span) {
    inputs.load(span, packs);
    op.gather(state, span, packs, acc);
  });
  acc = reduce_row<BlockBarrier>(acc);
  if (active) op.close(state, acc, row, geometry.per_width);
  for_spans<Span>(spans, geometry.width, [&](const auto& span) {
    inputs.load(span, packs);
    op.write(state, span, packs, row * geometry.width);
  });
}

// Defines the kernels `name_aligned` and `name_unaligned`, which run `pass` on `Op`.
#define ROW_KERNELS(name, pass, max_threads, Op)                          \
  KERNEL(name##_aligned, max_threads, pass<AlignedSpan>, Op, RowGeometry) \
  KERNEL(name##_unaligned, max_threads, pass<UnalignedSpan>, Op, RowGeometry)

#define ROW_REDUCE(name, Op) ROW_KERNELS(name, row_reduce, 512, Op)
