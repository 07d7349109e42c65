// Templates for operators that also sum over the rows, as weight gradients do. Beyond what
// row_reduce.cuh asks, the operator supplies
//
//   COLUMN_SUMS, partials                 f32 [groups of rows, COLUMN_SUMS, width]
//   add_columns(Row, span, packs, sums)
//   load_weights(span) -> Pack            what `weights_of` gives its passes
//
// sum_rows.cu then adds the groups, in a fixed order and without atomics.
#pragma once
#include <type_traits>

#include "row_reduce.cuh"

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

template <class Span>
struct WeightedSpan : Span {
  Pack weights;
};

template <class Op, class Span>
DEVICE Pack weights_of(const Op& op, const Span& span) {
  return op.load_weights(span);
}

template <class Op, class Span>
DEVICE Pack weights_of(const Op&, const WeightedSpan<Span>& span) {
  return span.weights;
}

// A thread's weights, kept for all its rows. Loads from global memory return in order, so even an
// L1 hit would wait behind the rows that are on their way.
struct WeightsInRegisters {
  Pack packs[SLOTS];

  DEVICE WeightsInRegisters(char*) {}
  DEVICE void set(int slot, const Pack& pack) { packs[slot] = pack; }
  DEVICE Pack get(int slot) const { return packs[slot]; }
};

// For operators whose column sums leave no registers.
struct WeightsInSharedMemory {
  float4* mine;  // [blockDim.x / 32, COLUMNS_PER_THREAD / 4, 32], free of bank conflicts

  DEVICE WeightsInSharedMemory(char* memory)
      : mine(reinterpret_cast<float4*>(memory) +
             threadIdx.x / WARP * (WARP * COLUMNS_PER_THREAD / 4) + threadIdx.x % WARP) {}
  DEVICE float4& four(int slot, int i) const { return mine[(slot * PACK + i) / 4 * WARP]; }

  DEVICE void set(int slot, const Pack& pack) {
    for_pack([&](int i) {
      if (threadIdx.y > 0 || i % 4) return;
      four(slot, i) = make_float4(pack[i], pack[i + 1], pack[i + 2], pack[i + 3]);
    });
  }

  DEVICE Pack get(int slot) const {
    return pack_of_fours([&](int i) { return four(slot, i); });
  }
};

// Adds up the sums of the block's rows of threads, through the idle stages.
template <class Span, class Op>
DEVICE void write_partials(const Op& op, const RowGeometry& geometry,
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
// stay in registers, while the next row is on its way.
template <class Span, class Op>
DEVICE void row_and_column_reduce(const Op& op, const RowGeometry& geometry) {
  static_assert(Op::INPUTS * sizeof(Element) >= sizeof(float), "the stages must fit the partials");
  const size_t step = size_t(gridDim.x) * blockDim.y, last = geometry.rows - 1;
  size_t row = size_t(blockIdx.x) * blockDim.y + threadIdx.y;
  start_staging<Span>(op, geometry, row, 0);

  std::conditional_t<Op::COLUMN_SUMS == 1, WeightsInRegisters, WeightsInSharedMemory> weights(
      stage_memory + geometry.stages * blockDim.y * Op::INPUTS * geometry.stage_bytes);
  for_slots<Span>(geometry.spans, geometry.width,
                  [&](int slot, const Span& span) { weights.set(slot, op.load_weights(span)); });
  __syncthreads();

  Pack sums[SLOTS][Op::COLUMN_SUMS] = {};
  Pack packs[Op::INPUTS];
  typename Op::Row next = op.open(min(row, last));
  // Narrow rows share a warp and its shuffles, so all go round equally often.
  for (int stage = 0, turn = 0; row - threadIdx.y <= last; row += step, turn ^= 1) {
    const int spans = row <= last ? geometry.spans : 0;
    typename Op::Row state = next;
    next = op.open(min(row + step, last));
    const auto inputs = staged_inputs<Span>(op, geometry, row, stage);
    await_copies<Span, RowBarrier>();
    stage ^= geometry.stages - 1;
    const auto prefetch_at = [&](Prefetch moment) {
      if (geometry.prefetch == moment) start_staging<Span>(op, geometry, row + step, stage);
    };
    prefetch_at(Prefetch::BeforeRow);

    typename Op::Accumulator acc{};
    for_slots<Span>(spans, geometry.width, [&](int slot, const Span& span) {
      inputs.load(span, packs);
      op.gather(state, WeightedSpan<Span>{span, weights.get(slot)}, packs, acc);
      op.add_columns(state, span, packs, sums[slot]);
    });
    acc = reduce_row<RowBarrier>(acc, turn);
    prefetch_at(Prefetch::BetweenPasses);
    if (spans) op.close(state, acc, row, geometry.per_width);
    for_slots<Span>(spans, geometry.width, [&](int slot, const Span& span) {
      // Stages are padded to whole spans, and what comes from the padding is not stored.
      inputs.load(Whole<Span>(slot * blockDim.x + threadIdx.x, geometry.width), packs);
      op.write(state, WeightedSpan<Span>{span, weights.get(slot)}, packs, row * geometry.width);
    });

    if (geometry.stages == 1) share_stage<Span, RowBarrier>();
    prefetch_at(Prefetch::AfterRow);
  }
  write_partials<Span>(op, geometry, sums);
}

// Columns alone, for rows too wide for one block's registers. blockIdx.y is the group of rows.
template <class Span, class Op>
DEVICE void column_reduce(const Op& op, const RowGeometry& geometry) {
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

#define ROW_AND_COLUMN_REDUCE(name, Op)                                         \
  ROW_REDUCE(name, Op)                                                          \
  ROW_KERNELS(name##_persistent, row_and_column_reduce, PERSISTENT_THREADS, Op) \
  ROW_KERNELS(name##_columns, column_reduce, 128, Op)
