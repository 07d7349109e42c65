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
#include "held.cuh"
#include "layout.cuh"
#include "reduce.cuh"
#include "team.cuh"

// These three are mirrored in src/plumbing/cuda/sets.rs.
struct Sets {
  Rows starts;
  size_t line_stride, element_stride;
};

enum class Format : int { F32, F16, BF16 };

struct SetGeometry {
  size_t sets, lines;
  Cut cut;
  Board board;           // if null, each block closes with the summary of its own chunks
  unsigned tasks, team;  // a task is one member's share of a block's sets
  // A chunk is several whole lines, or one of a line's `parts`.
  unsigned chunks, parts, chunk_lines, chunk_spans;
  unsigned chunk_spans_inverse;  // 2^31 / chunk_spans, rounded up
  int held;                      // spans per thread and input
  int across;                    // threadIdx.x runs over sets, and threadIdx.y within one
  int gathers;                   // 0 skips the first pass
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

// One task. Returns, in the block's first thread, the block's next.
template <class Span, class Op>
DEVICE unsigned reduce_sets_task(const Op& op, const SetGeometry& geometry, unsigned task) {
  const bool across = !Span::ALIGNED && geometry.across;
  const unsigned lane = across ? threadIdx.y : threadIdx.x;
  const unsigned lanes = across ? blockDim.y : blockDim.x;
  const unsigned block_set = across ? threadIdx.x : threadIdx.y;
  const unsigned block_sets = across ? blockDim.x : blockDim.y;
  const unsigned team = geometry.team == 1 ? task : task / geometry.team;
  const unsigned member = task - team * geometry.team;
  // Threads past the last set stay for the barriers.
  const bool active = size_t(team) * block_sets + block_set < geometry.sets;
  const size_t set = active ? size_t(team) * block_sets + block_set : 0;

  const Held<Span, Op::INPUTS> held;
  const auto span_at = [&](const Chunk& chunk, unsigned place) {
    const unsigned line = __umulhi(2 * place, geometry.chunk_spans_inverse);
    const unsigned span = place - line * geometry.chunk_spans;
    return SetSpan<Span>{Span(chunk.first_span + span, geometry.cut), chunk.first_line + line,
                         place};
  };
  const auto fetch = [&](const Chunk& chunk) {
    const Element* starts[Op::INPUTS];
#pragma unroll
    for (int i = 0; i < Op::INPUTS; ++i) starts[i] = op.inputs[i].starts[set];
    held.start_fetch(lane, chunk.places(), lanes, [&](unsigned place, int i) {
      const SetSpan<Span> span = span_at(chunk, place);
      const Sets& input = op.inputs[i];
      return Source<Span>{span, starts[i] + span.line * input.line_stride, input.element_stride};
    });
  };
  const auto for_held = [&](const Chunk& chunk, auto body) {
    await_own_copies();
#pragma unroll 1
    for (unsigned place = lane, k = 0; place < chunk.places(); place += lanes, ++k) {
      const SetSpan<Span> span = span_at(chunk, place);
      Pack packs[Op::INPUTS];
#pragma unroll
      for (int i = 0; i < Op::INPUTS; ++i) packs[i] = held.load(k, i);
      body(span, packs);
    }
  };
  using Summary = typename Op::Summary;
  const auto reduce = [&](const Summary& summary, int turn) {
    return across ? reduce_across(summary) : reduce_row<BlockBarrier>(summary, turn);
  };

  unsigned index = member;
  Chunk chunk(geometry, index, active);
  fetch(chunk);
  typename Op::State state = op.open(set, geometry);
  Summary summary{};
  while (geometry.gathers) {
    Summary of_chunk{};
    for_held(chunk,
             [&](const auto& span, const auto& in) { op.gather(state, span, in, of_chunk); });
    summary.merge(of_chunk);
    op.end_chunk(state, geometry, chunk);
    if (index + geometry.team >= geometry.chunks) break;
    fetch(chunk = Chunk(geometry, index += geometry.team, active));
  }

  unsigned next_task = 0;
  if (geometry.gathers) summary = reduce(summary, 0);
  if (geometry.board.words) {
    const size_t first_place = size_t(task - member) * block_sets + block_set;
    if (lane == 0) geometry.board.post(first_place + member * block_sets, summary);
    summary = {};
    for (unsigned other = lane; other < geometry.team; other += lanes) {
      summary.merge(geometry.board.await<Summary>(first_place + other * block_sets));
    }
    summary = reduce(summary, 1);
    if (threadIdx.x + threadIdx.y == 0) next_task = geometry.board.take_task();
  }
  op.close(state, summary, Closing{set, member, active && lane == 0});
  if (!op.output.starts.data) return next_task;

  // Backwards, so that the last chunk is still held, and those before it may be in the cache.
  const size_t start = op.output.starts.start(set);
  for (;;) {
    for_held(chunk, [&](const auto& span, const auto& in) {
      store_result(op, span, start, op.result(state, span, in));
    });
    if (index == member) return next_task;
    fetch(chunk = Chunk(geometry, index -= geometry.team, active));
  }
}

template <class Span, class Op>
DEVICE void reduce_sets(const Op& op, const SetGeometry& geometry) {
  __shared__ unsigned shared_task;
  for (unsigned task = blockIdx.x; task < geometry.tasks; task = shared_task) {
    const unsigned next_task = reduce_sets_task<Span>(op, geometry, task);
    if (!geometry.board.words) return;
    if (threadIdx.x + threadIdx.y == 0) shared_task = next_task;
    __syncthreads();
  }
}

#define SET_KERNEL(name, Op, Span)                                                        \
  extern "C" __global__ void __launch_bounds__(1024)                                      \
      name(const __grid_constant__ Op op, const __grid_constant__ SetGeometry geometry) { \
    reduce_sets<Span>(op, geometry);                                                      \
  }

// Defines the kernels `name_aligned` and `name_unaligned`.
#define REDUCE_SETS(name, Op)                \
  SET_KERNEL(name##_aligned, Op, PackedSpan) \
  SET_KERNEL(name##_unaligned, Op, SpreadSpan)
