// The set-reduction skeleton: summarise each set of elements, then write it. A set is some lines
// of equal length, at any strides: one line for softmax, a group's channels for GroupNorm, a
// channel's planes for BatchNorm. An operator supplies
//
//   INPUTS, inputs[INPUTS], output     its tensors
//   Summary, State                     what it gathers over a set, and what it knows about one
//   open(set, geometry) -> State          loads what an earlier pass saved
//   gather(State, span, packs, Summary&)
//   close(State&, Summary, Closing)    between the passes
//   result(State, span, packs) -> Pack
//
// and may override what `SetOperator` has. A block holds a chunk of a set in shared memory between
// the passes. A team of blocks shares a larger set, and only one too large for that is read twice.
#pragma once
#include "block_group.cuh"
#include "held.cuh"
#include "kernel.cuh"
#include "layout.cuh"
#include "reduce.cuh"

// These three are mirrored in src/backend/cuda/strided_reduce.rs.
struct Sets {
  Rows starts;
  size_t line_stride, element_stride;
};

enum class Format : int { F32, F16, BF16 };

struct SetGeometry {
  size_t sets, lines;
  Cut cut;
  Board board;    // if null, each block closes with the summary of its own chunks
  unsigned team;  // the blocks that share a set
  // A chunk is several whole lines, or one of a line's `parts`.
  unsigned chunks, parts, chunk_lines, chunk_spans;
  unsigned chunk_spans_inverse;  // 2^31 / chunk_spans, rounded up
  int held;                      // spans per thread and input
  int across;                    // threadIdx.x runs over sets, and threadIdx.y within one
  int gathers;                   // 0 skips the first pass
  // A waiting block prefetches `prefetched` spans of each input for the block `ahead` of it.
  unsigned ahead, prefetched;
};

struct Chunk {
  size_t first_line, first_span;
  unsigned part, lines, spans;

  DEVICE Chunk(const SetGeometry& geometry, unsigned index, bool active) {
    const unsigned band = geometry.parts == 1 ? index : index / geometry.parts;
    part = index - band * geometry.parts;
    first_line = size_t(band) * geometry.chunk_lines;
    first_span = size_t(part) * geometry.chunk_spans;
    lines = active ? min(geometry.lines - first_line, size_t(geometry.chunk_lines)) : 0;
    spans = min(geometry.cut.spans - first_span, size_t(geometry.chunk_spans));
  }

  // Only a chunk of one line can have fewer spans than `chunk_spans`, so there are no gaps.
  DEVICE unsigned places() const { return lines * spans; }
};

template <class Span>
struct SetSpan : Span {
  size_t line;
  unsigned place;  // in its chunk
};

struct Closing {
  size_t set;
  unsigned member;
  bool is_first;  // of the set's threads in this block

  // Whether this is the one thread that should save the set's statistics.
  DEVICE bool leads() const { return is_first && member == 0; }
};

struct SetOperator {
  // Whether the operator has a `format` for its output.
  static constexpr bool CONVERTS = false;
  // Whether its teams are large enough to pay for the registers that prefetching takes.
  static constexpr bool PREFETCHES = false;

  // Every thread of the block calls it, after gathering a chunk.
  template <class State>
  DEVICE void end_chunk(const State&, const SetGeometry&, const Chunk&) const {}
};

template <class Span, class Op>
DEVICE void store_result(const Op& op, const SetSpan<Span>& span, size_t start, const Pack& pack) {
  const auto store_as = [&](auto element) {
    auto* data = reinterpret_cast<decltype(element)*>(const_cast<Element*>(op.output.starts.data));
    span.store(data + start + span.line * op.output.line_stride, op.output.element_stride, pack);
  };
  if constexpr (Op::CONVERTS && sizeof(Element) == sizeof(float)) {
    if (op.format == Format::F16) return store_as(__half{});
    if (op.format == Format::BF16) return store_as(__nv_bfloat16{});
  } else if constexpr (Op::CONVERTS) {
    if (op.format == Format::F32) return store_as(0.f);
  }
  store_as(Element{});
}

// Memory would idle while a large team waits for its summaries.
template <class Op>
DEVICE void prefetch_ahead(const Op& op, const SetGeometry& geometry) {
  constexpr unsigned RUN = 16;  // spans per thread
  const unsigned block = blockIdx.x + geometry.ahead, set = block / geometry.team;
  if (block >= gridDim.x) return;
  const Chunk chunk(geometry, block - set * geometry.team, true);
  const unsigned place = threadIdx.x * RUN;
  if (place >= min(chunk.places(), geometry.prefetched)) return;
  const unsigned line = __umulhi(2 * place, geometry.chunk_spans_inverse);
  const unsigned span = place - line * geometry.chunk_spans;
#pragma unroll
  for (const Sets& input : op.inputs) {
    const Element* start = input.starts[set] + (chunk.first_line + line) * input.line_stride;
    prefetch_packs(start + (chunk.first_span + span) * PACK, min(RUN, chunk.spans - span));
  }
}

template <class Span, class Op>
DEVICE void reduce_sets(const Op& op, const SetGeometry& geometry) {
  const bool across = !Span::ALIGNED && geometry.across;
  const unsigned lane = across ? threadIdx.y : threadIdx.x;
  const unsigned lanes = across ? blockDim.y : blockDim.x;
  const unsigned block_set = across ? threadIdx.x : threadIdx.y;
  const unsigned block_sets = across ? blockDim.x : blockDim.y;
  const unsigned team = geometry.team == 1 ? blockIdx.x : blockIdx.x / geometry.team;
  const unsigned member = blockIdx.x - team * geometry.team;
  // Threads past the last set stay for the barriers.
  const bool active = size_t(team) * block_sets + block_set < geometry.sets;
  const size_t set = active ? size_t(team) * block_sets + block_set : 0;

  const Held<Span, Op::INPUTS> held;
  const unsigned set_skew = op.inputs[0].starts.start(set);
  const auto span_at = [&](const Chunk& chunk, unsigned place) {
    const unsigned band_line = __umulhi(2 * place, geometry.chunk_spans_inverse);
    const size_t line = chunk.first_line + band_line;
    const size_t span = chunk.first_span + (place - band_line * geometry.chunk_spans);
    if constexpr (std::is_same_v<Span, ClippedSpan>) {
      const unsigned skew = (set_skew + unsigned(line) * unsigned(op.inputs[0].line_stride)) % PACK;
      return SetSpan<Span>{Span(span, geometry.cut, skew), line, place};
    } else {
      return SetSpan<Span>{Span(span, geometry.cut), line, place};
    }
  };
  const auto fetch = [&](const Chunk& chunk) {
    const Element* starts[Op::INPUTS];
#pragma unroll
    for (int i = 0; i < Op::INPUTS; ++i) starts[i] = op.inputs[i].starts[set];
    held.start_fetch(lane, chunk.places(), lanes, [&](unsigned place, int i) {
      const SetSpan<Span> span = span_at(chunk, place);
      const Sets& input = op.inputs[i];
      return Source<Span>{span, starts[i] + span.line * input.line_stride, input.element_stride,
                          input.starts.allocation_end};
    });
  };
  const auto for_held = [&](const Chunk& chunk, auto body) {
    await_own_copies();
#pragma unroll 1
    for (unsigned place = lane, k = 0; place < chunk.places(); place += lanes, ++k) {
      const SetSpan<Span> span = span_at(chunk, place);
      Pack packs[Op::INPUTS];
#pragma unroll
      for (int i = 0; i < Op::INPUTS; ++i) packs[i] = held.load(span, k, i);
      body(span, packs);
    }
  };
  using Summary = typename Op::Summary;
  const auto reduce = [&](const Summary& summary, int turn) {
    return across ? reduce_across(summary) : reduce_row<BlockBarrier>(summary, turn);
  };

  const Board& board = geometry.board;
  const auto place_of = [&](unsigned other) {
    return (size_t(blockIdx.x - member) + other) * block_sets + block_set;
  };
  const auto has_posted = [&](unsigned other) {
    Summary unused;
    return __syncthreads_and(other >= geometry.team || board.read(place_of(other), unused));
  };

  // The block summarises the share of `member ^ distance`. That is its own, unless a member is
  // overdue: other kernels may have left it no room to start. Then the block does every missing
  // share, in an order of its own, and last its own again. Who does a share changes no bit.
  unsigned index = member, distance = 0;
  Chunk chunk(geometry, index, active);
  typename Op::State state;
  Summary summary{};
  for (;; chunk = Chunk(geometry, index, active)) {
    fetch(chunk);
    state = op.open(set, geometry);
    if (!geometry.gathers) break;
    Summary of_chunk{};
    for_held(chunk,
             [&](const auto& span, const auto& in) { op.gather(state, span, in, of_chunk); });
    summary.merge(of_chunk);
    op.end_chunk(state, geometry, chunk);
    if (index + geometry.team < geometry.chunks) {
      index += geometry.team;
      continue;
    }
    summary = reduce(summary, 0);
    if (!board.places) break;

    if (lane == 0) board.post(place_of(member ^ distance), summary);
    if (distance == 0) {
      if (Op::PREFETCHES && Span::WHOLE && geometry.prefetched) prefetch_ahead(op, geometry);
      // Sets side by side have few threads each, so each thread has many summaries to read.
      const bool complete = board.collect<Span::ALIGNED ? 1 : 4>(
          place_of(lane), place_of(geometry.team), lanes * block_sets, summary);
      if (__syncthreads_and(complete)) {
        summary = reduce(summary, 1);
        break;
      }
      distance = 1u << (32 - __clz(geometry.team - 1));
    }
    do --distance;
    while (has_posted(member ^ distance) && distance > 0);
    summary = {}, index = member ^ distance;
  }
  op.close(state, summary, Closing{set, member, active && lane == 0});
  if (!op.output.starts.data) return;

  // Backwards, so that the last chunk is still held, and those before it may be in the cache.
  const size_t start = op.output.starts.start(set);
  for (;;) {
    for_held(chunk, [&](const auto& span, const auto& in) {
      store_result(op, span, start, op.result(state, span, in));
    });
    if (index == member) return;
    fetch(chunk = Chunk(geometry, index -= geometry.team, active));
  }
}

// Defines the kernels `name_aligned`, `name_clipped` and `name_unaligned`.
#define REDUCE_SETS(name, Op)                                             \
  KERNEL(name##_aligned, 1024, reduce_sets<PackedSpan>, Op, SetGeometry)  \
  KERNEL(name##_clipped, 1024, reduce_sets<ClippedSpan>, Op, SetGeometry) \
  KERNEL(name##_unaligned, 1024, reduce_sets<SpreadSpan>, Op, SetGeometry)
