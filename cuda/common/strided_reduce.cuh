// The strided-reduction template: reduce each group of elements, then write it. A reduction group
// is some segments of equal length, at any strides: one for softmax, a group's channels for
// GroupNorm, a channel's planes for BatchNorm. An operator supplies
//
//   INPUTS, inputs[INPUTS], output     its tensors
//   Accumulator, State                     what it gathers over a group, and what it knows about
//   one open(group, geometry) -> State          loads what an earlier pass saved gather(State,
//   span, packs, Accumulator&) close(State&, Accumulator, Closing)    between the passes
//   result(State, span, packs) -> Pack
//
// and may override what `StridedOperator` has. A block holds a chunk of a group in shared memory
// between the passes. A block group of blocks shares a larger group, and only one too large for
// that is read twice.
#pragma once
#include "block_group.cuh"
#include "held.cuh"
#include "kernel.cuh"
#include "layout.cuh"
#include "reduce.cuh"

// These three are mirrored in src/backend/cuda/strided_reduce.rs.
struct GroupView {
  Rows starts;
  size_t segment_stride, element_stride;
};

enum class Format : int { F32, F16, BF16 };

struct StridedGeometry {
  size_t groups, segments;
  Cut cut;
  // If null, each block closes with the accumulator of its own chunks.
  PartialsBuffer partials_buffer;
  unsigned block_group_size;  // the blocks that share a group
  // A chunk is several whole segments, or one of a segment's `parts`.
  unsigned chunks, parts, chunk_segments, chunk_spans;
  unsigned chunk_spans_inverse;  // 2^31 / chunk_spans, rounded up
  int held;                      // spans per thread and input
  int across;                    // threadIdx.x runs over groups, and threadIdx.y within one
  int gathers;                   // 0 skips the first pass
  // A waiting block prefetches `prefetched` spans of each input for the block `ahead` of it.
  unsigned ahead, prefetched;
};

struct Chunk {
  size_t first_segment, first_span;
  unsigned part, segments, spans;

  DEVICE Chunk(const StridedGeometry& geometry, unsigned index, bool active) {
    const unsigned band = geometry.parts == 1 ? index : index / geometry.parts;
    part = index - band * geometry.parts;
    first_segment = size_t(band) * geometry.chunk_segments;
    first_span = size_t(part) * geometry.chunk_spans;
    segments = active ? min(geometry.segments - first_segment, size_t(geometry.chunk_segments)) : 0;
    spans = min(geometry.cut.spans - first_span, size_t(geometry.chunk_spans));
  }

  // Only a chunk of one segment can have fewer spans than `chunk_spans`, so there are no gaps.
  DEVICE unsigned places() const { return segments * spans; }
};

template <class Span>
struct GroupSpan : Span {
  size_t segment;
  unsigned place;  // in its chunk
};

struct Closing {
  size_t group;
  unsigned member;
  bool is_first;  // of the group's threads in this block

  // Whether this is the one thread that should save the group's statistics.
  DEVICE bool leads() const { return is_first && member == 0; }
};

struct StridedOperator {
  // Whether the operator has a `format` for its output.
  static constexpr bool CONVERTS = false;
  // Whether its block groups are large enough to pay for the registers that prefetching takes.
  static constexpr bool PREFETCHES = false;

  // Every thread of the block calls it, after gathering a chunk.
  template <class State>
  DEVICE void end_chunk(const State&, const StridedGeometry&, const Chunk&) const {}
};

template <class Span, class Op>
DEVICE void store_result(const Op& op, const GroupSpan<Span>& span, size_t start,
                         const Pack& pack) {
  const auto store_as = [&](auto element) {
    auto* data = reinterpret_cast<decltype(element)*>(const_cast<Element*>(op.output.starts.data));
    span.store(data + start + span.segment * op.output.segment_stride, op.output.element_stride,
               pack);
  };
  if constexpr (Op::CONVERTS && sizeof(Element) == sizeof(float)) {
    if (op.format == Format::F16) return store_as(__half{});
    if (op.format == Format::BF16) return store_as(__nv_bfloat16{});
  } else if constexpr (Op::CONVERTS) {
    if (op.format == Format::F32) return store_as(0.f);
  }
  store_as(Element{});
}

// Memory would idle while a large block group waits for its partial accumulators.
template <class Op>
DEVICE void prefetch_ahead(const Op& op, const StridedGeometry& geometry) {
  constexpr unsigned RUN = 16;  // spans per thread
  const unsigned block = blockIdx.x + geometry.ahead, group = block / geometry.block_group_size;
  if (block >= gridDim.x) return;
  const Chunk chunk(geometry, block - group * geometry.block_group_size, true);
  const unsigned place = threadIdx.x * RUN;
  if (place >= min(chunk.places(), geometry.prefetched)) return;
  const unsigned segment = __umulhi(2 * place, geometry.chunk_spans_inverse);
  const unsigned span = place - segment * geometry.chunk_spans;
#pragma unroll
  for (const GroupView& input : op.inputs) {
    const Element* start =
        input.starts[group] + (chunk.first_segment + segment) * input.segment_stride;
    prefetch_packs(start + (chunk.first_span + span) * PACK, min(RUN, chunk.spans - span));
  }
}

template <class Span, class Op>
DEVICE void strided_reduce(const Op& op, const StridedGeometry& geometry) {
  const bool across = !Span::ALIGNED && geometry.across;
  const unsigned lane = across ? threadIdx.y : threadIdx.x;
  const unsigned lanes = across ? blockDim.y : blockDim.x;
  const unsigned group_in_block = across ? threadIdx.x : threadIdx.y;
  const unsigned groups_per_block = across ? blockDim.x : blockDim.y;
  const unsigned block_group =
      geometry.block_group_size == 1 ? blockIdx.x : blockIdx.x / geometry.block_group_size;
  const unsigned member = blockIdx.x - block_group * geometry.block_group_size;
  // Threads past the last group stay for the barriers.
  const bool active = size_t(block_group) * groups_per_block + group_in_block < geometry.groups;
  const size_t group = active ? size_t(block_group) * groups_per_block + group_in_block : 0;

  const Held<Span, Op::INPUTS> held;
  const unsigned group_skew = op.inputs[0].starts.start(group);
  const auto span_at = [&](const Chunk& chunk, unsigned place) {
    const unsigned band_segment = __umulhi(2 * place, geometry.chunk_spans_inverse);
    const size_t segment = chunk.first_segment + band_segment;
    const size_t span = chunk.first_span + (place - band_segment * geometry.chunk_spans);
    if constexpr (std::is_same_v<Span, ClippedSpan>) {
      const unsigned skew =
          (group_skew + unsigned(segment) * unsigned(op.inputs[0].segment_stride)) % PACK;
      return GroupSpan<Span>{Span(span, geometry.cut, skew), segment, place};
    } else {
      return GroupSpan<Span>{Span(span, geometry.cut), segment, place};
    }
  };
  const auto fetch = [&](const Chunk& chunk) {
    const Element* starts[Op::INPUTS];
#pragma unroll
    for (int i = 0; i < Op::INPUTS; ++i) starts[i] = op.inputs[i].starts[group];
    held.start_fetch(lane, chunk.places(), lanes, [&](unsigned place, int i) {
      const GroupSpan<Span> span = span_at(chunk, place);
      const GroupView& input = op.inputs[i];
      return Source<Span>{span, starts[i] + span.segment * input.segment_stride,
                          input.element_stride, input.starts.allocation_end};
    });
  };
  const auto for_held = [&](const Chunk& chunk, auto body) {
    await_own_copies();
#pragma unroll 1
    for (unsigned place = lane, k = 0; place < chunk.places(); place += lanes, ++k) {
      const GroupSpan<Span> span = span_at(chunk, place);
      Pack packs[Op::INPUTS];
#pragma unroll
      for (int i = 0; i < Op::INPUTS; ++i) packs[i] = held.load(span, k, i);
      body(span, packs);
    }
  };
  using Accumulator = typename Op::Accumulator;
  const auto reduce = [&](const Accumulator& acc, int turn) {
    return across ? reduce_across(acc) : reduce_row<BlockBarrier>(acc, turn);
  };

  const PartialsBuffer& partials_buffer = geometry.partials_buffer;
  const auto place_of = [&](unsigned other) {
    return (size_t(blockIdx.x - member) + other) * groups_per_block + group_in_block;
  };
  const auto has_posted = [&](unsigned other) {
    Accumulator unused;
    return __syncthreads_and(other >= geometry.block_group_size ||
                             partials_buffer.read(place_of(other), unused));
  };

  // The block reduces the share of `member ^ distance`. That is its own, unless a member is
  // overdue: other kernels may have left it no room to start. Then the block does every missing
  // share, in an order of its own, and last its own again. Who does a share changes no bit.
  unsigned index = member, distance = 0;
  Chunk chunk(geometry, index, active);
  typename Op::State state;
  Accumulator acc{};
  for (;; chunk = Chunk(geometry, index, active)) {
    fetch(chunk);
    state = op.open(group, geometry);
    if (!geometry.gathers) break;
    Accumulator of_chunk{};
    for_held(chunk,
             [&](const auto& span, const auto& in) { op.gather(state, span, in, of_chunk); });
    acc.merge(of_chunk);
    op.end_chunk(state, geometry, chunk);
    if (index + geometry.block_group_size < geometry.chunks) {
      index += geometry.block_group_size;
      continue;
    }
    acc = reduce(acc, 0);
    if (!partials_buffer.places) break;

    if (lane == 0) partials_buffer.post(place_of(member ^ distance), acc);
    if (distance == 0) {
      if (Op::PREFETCHES && Span::WHOLE && geometry.prefetched) prefetch_ahead(op, geometry);
      // Groups side by side have few threads each, so each thread has many partial accumulators to
      // read.
      const bool complete = partials_buffer.collect<Span::ALIGNED ? 1 : 4>(
          place_of(lane), place_of(geometry.block_group_size), lanes * groups_per_block, acc);
      if (__syncthreads_and(complete)) {
        acc = reduce(acc, 1);
        break;
      }
      distance = 1u << (32 - __clz(geometry.block_group_size - 1));
    }
    do --distance;
    while (has_posted(member ^ distance) && distance > 0);
    acc = {}, index = member ^ distance;
  }
  op.close(state, acc, Closing{group, member, active && lane == 0});
  if (!op.output.starts.data) return;

  // Backwards, so that the last chunk is still held, and those before it may be in the cache.
  const size_t start = op.output.starts.start(group);
  for (;;) {
    for_held(chunk, [&](const auto& span, const auto& in) {
      store_result(op, span, start, op.result(state, span, in));
    });
    if (index == member) return;
    fetch(chunk = Chunk(geometry, index -= geometry.block_group_size, active));
  }
}

// Defines the kernels `name_aligned`, `name_clipped` and `name_unaligned`.
#define STRIDED_REDUCE(name, Op)                                                 \
  KERNEL(name##_aligned, 1024, strided_reduce<PackedSpan>, Op, StridedGeometry)  \
  KERNEL(name##_clipped, 1024, strided_reduce<ClippedSpan>, Op, StridedGeometry) \
  KERNEL(name##_unaligned, 1024, strided_reduce<SpreadSpan>, Op, StridedGeometry)
