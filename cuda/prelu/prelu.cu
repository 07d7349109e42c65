// PReLU. A row has one weight, or each column has its own. src/kernels/prelu/cuda.rs mirrors the
// structs.
#include "../activation/formulas.cuh"
#include "../common/column_reduce.cuh"
#include "../common/elementwise_sum.cuh"

struct Prelu {
  Rows inputs[2];  // x, and in the backward dy
  Parameter weight;
  Element* result;  // y, or dx if that is wanted
  float* partials;  // of the weights of columns
  size_t channels;  // rows take the weights in turn

  DEVICE float weight_of_row(size_t row) const {
    // A 64-bit division would be most of a thread's work.
    return weight[row >> 32 ? row % channels : unsigned(row) % unsigned(channels)];
  }

  static DEVICE float weight_term(float x, float dy) { return x > 0.f ? 0.f : dy * x; }
};

template <bool BY_COLUMN>
struct Forward : Prelu {
  static constexpr int INPUTS = 1;

  DEVICE float open(size_t row) const { return BY_COLUMN ? 0.f : weight_of_row(row); }

  template <class Span>
  DEVICE float visit(float of_row, const Span& span, const Pack (&in)[1], size_t offset) const {
    const Pack slopes = load_or(span, BY_COLUMN ? weight : Parameter{}, of_row);
    span.store(result + offset,
               pack_of([&](int i) { return LeakyRelu{slopes[i]}.value(in[0][i]); }));
    return 0.f;
  }
};

struct BackwardByRow : Prelu {
  static constexpr int INPUTS = 2;

  DEVICE LeakyRelu open(size_t row) const { return {weight_of_row(row)}; }

  // Columns past the end of the row load as zeros, whose term is zero.
  template <class Span>
  DEVICE float visit(LeakyRelu formula, const Span& span, const Pack (&in)[2],
                     size_t offset) const {
    const Pack dx = pack_of([&](int i) { return formula.gradient(in[1][i], in[0][i]); });
    if (result) span.store(result + offset, dx);
    return sum_of([&](int i) { return weight_term(in[0][i], in[1][i]); });
  }
};

// For the template of column_reduce.cuh, of which it needs no accumulator of a row.
struct BackwardByColumn : Prelu {
  static constexpr int INPUTS = 2, COLUMN_SUMS = 1;
  using Accumulator = Sums<1>;
  struct Row {};

  DEVICE const Rows& input(int i) const { return inputs[i]; }
  DEVICE Row open(size_t) const { return {}; }
  DEVICE void close(Row&, const Accumulator&, size_t, float) const {}

  template <class Span>
  DEVICE void gather(const Row&, const Span&, const Pack (&)[2], Accumulator&) const {}

  template <class Span>
  DEVICE Pack load_weights(const Span& span) const {
    return load_or(span, weight, 0.f);
  }

  template <class Span>
  DEVICE void add_columns(const Row&, const Span&, const Pack (&in)[2], Pack (&sums)[1]) const {
    for_pack([&](int i) { sums[0][i] += weight_term(in[0][i], in[1][i]); });
  }

  template <class Span>
  DEVICE void write(const Row&, const Span& span, const Pack (&in)[2], size_t offset) const {
    if (!result) return;
    const Pack slopes = weights_of(*this, span);
    const auto dx = [&](int i) { return LeakyRelu{slopes[i]}.gradient(in[1][i], in[0][i]); };
    span.store(result + offset, pack_of(dx));
  }
};

// For planes that end inside a pack, in samples that do not. A thread takes one span of several
// samples, so all its accesses are aligned, and it finds its columns' channels once.
struct Samples {
  size_t count, spans;  // `spans` per sample
  unsigned plane;       // its elements
  unsigned slots;       // the most spans that a plane touches
  unsigned per_thread;
};

// Calls `body(i, channel, ends_plane)` on the columns of `span`.
template <class Body>
DEVICE void for_channels(const AlignedSpan& span, unsigned plane, Body body) {
  unsigned channel = unsigned(span.column) / plane, offset = unsigned(span.column) % plane;
  for_pack([&](int i) {
    const bool ends_plane = ++offset == plane;
    body(i, channel, ends_plane);
    if (ends_plane) offset = 0, ++channel;
  });
}

// The partials are [groups of samples * slots, channels].
template <bool BACKWARD>
DEVICE void by_sample(const Prelu& op, const Samples& samples) {
  const size_t thread = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
  const size_t group = thread / samples.spans, index = thread % samples.spans;
  const size_t first = group * samples.per_thread, width = samples.spans * PACK;
  if (first >= samples.count) return;
  const AlignedSpan span(index, width);
  Pack slopes, sums{};
  for_channels(span, samples.plane, [&](int i, unsigned c, bool) { slopes[i] = op.weight[c]; });
  const size_t end = min(first + samples.per_thread, samples.count) * width;
  // The backward's registers leave room for few threads, so each has two samples in flight.
  constexpr int AHEAD = BACKWARD ? 2 : 1;
#pragma unroll 1
  for (size_t offset = first * width; offset < end; offset += AHEAD * width) {
    uint4 packed[AHEAD][2] = {};
    repeat<AHEAD>([&](int k) {
      const size_t at = offset + k * width + span.column;
      if (at >= end) return;
      repeat<1 + BACKWARD>(
          [&](int i) { packed[k][i] = *reinterpret_cast<const uint4*>(op.inputs[i].data + at); });
    });
    repeat<AHEAD>([&](int k) {
      const Pack x = widen(packed[k][0]), dy = widen(packed[k][1]);
      const Pack result = pack_of([&](int i) {
        const LeakyRelu formula{slopes[i]};
        return BACKWARD ? formula.gradient(dy[i], x[i]) : formula.value(x[i]);
      });
      if (op.result && offset + k * width < end) span.store(op.result + offset + k * width, result);
      if (BACKWARD) for_pack([&](int i) { sums[i] += Prelu::weight_term(x[i], dy[i]); });
    });
  }
  if (!BACKWARD || !op.partials) return;
  float sum = 0.f;
  for_channels(span, samples.plane, [&](int i, unsigned channel, bool ends_plane) {
    sum += sums[i];
    if (!ends_plane && i < PACK - 1) return;
    const unsigned slot = unsigned(index) - channel * samples.plane / PACK;
    float* partial = op.partials + (group * samples.slots + slot) * op.channels + channel;
    *partial = sum;
    sum = 0.f;
    // A plane touches at most one span fewer than it has slots.
    if (ends_plane && slot + 1 < samples.slots) partial[op.channels] = 0.f;
  });
}

KERNEL(forward_by_sample, 256, by_sample<false>, Prelu, Samples)
MIN_BLOCKS_KERNEL(backward_by_sample, 256, 3, by_sample<true>, Prelu, Samples)
ELEMENTWISE_SUM(forward_by_row, Forward<false>)
ELEMENTWISE_SUM(forward_by_column, Forward<true>)
ELEMENTWISE_SUM(backward_by_row, BackwardByRow)
ROW_AND_COLUMN_REDUCE(backward_by_column, BackwardByColumn)
