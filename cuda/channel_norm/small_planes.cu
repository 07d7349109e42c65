// BatchNorm on small planes that are not whole 16-byte packs, such as 7 x 7. A bundle of adjacent
// channels is, so a block takes one bundle in some samples, and each thread one column of packs.
// Every element of that column then stays in one channel, and the loops need no masks. Blocks that
// share a bundle exchange their accumulators as in the strided-reduction template.
// src/kernels/channel_norm/cuda/small_planes.rs mirrors the struct.
#include "../common/divisor.cuh"
#include "ops.cuh"

constexpr int MOST_THREADS = 256, MOST_CHANNELS = 8;

struct Bundles {
  size_t samples, sample_stride;
  PartialsBuffer partials_buffer;  // null if no block waits for another
  Divisor members, columns, plane;
  int channels, block_samples, row_step;
  int lane_bits;  // 2^this threads close each channel
  int gathers;
  // Memory would idle while blocks wait, so each prefetches for the one this far ahead.
  int ahead;
};

// A thread's column. Its first `split` elements are in `channel` of the bundle, and the rest in the
// next.
struct Column {
  int index, first_row, channel, split;

  DEVICE explicit Column(const Bundles& bundles) {
    const auto [row, own] = bundles.columns.divide(threadIdx.x);
    const auto [whole, within] = bundles.plane.divide(own * PACK);
    index = own;
    first_row = row < bundles.row_step ? row : bundles.block_samples;
    channel = whole, split = bundles.plane.value - within;
  }

  DEVICE Pack spread(float lower, float upper) const {
    return pack_of([&](int i) { return i < split ? lower : upper; });
  }

  DEVICE float2 totals(const Pack& pack) const {
    return {sum_of([&](int i) { return i < split ? pack[i] : 0.f; }),
            sum_of([&](int i) { return i < split ? 0.f : pack[i]; })};
  }
};

// The packs that a thread holds in shared memory, and no other reads. They follow two packs for
// each thread's accumulators.
template <int INPUTS>
struct HeldColumn {
  int threads, count;

  DEVICE uint4& at(int k, int input) const {
    return held_spans[2 * blockDim.x + (k * INPUTS + input) * threads + threadIdx.x];
  }

  template <class Body>
  DEVICE void for_each(Body body) const {
#pragma unroll 4
    for (int k = 0; k < count; ++k) {
      Pack in[INPUTS];
      repeat<INPUTS>([&](int i) { in[i] = widen(at(k, i)); });
      body(k, in);
    }
  }
};

using Fwd = Forward<false>;
using Bwd = Backward<false>;

// The moments of a column's two channels. Deviations are taken from their means in the thread's
// first row, so that little cancels.
DEVICE void gather(const Column& column, const HeldColumn<1>& held, const Fwd::State*,
                   Moments (&both)[2]) {
  if (held.count == 0) return;
  const Pack first = widen(held.at(0, 0)), ends = column.spread(first[0], first[PACK - 1]);
  const float2 rough = column.totals(pack_of([&](int i) { return first[i] - ends[i]; }));
  const float lower = min(column.split, PACK), upper = PACK - lower;
  const float2 pivot{fmaf(rough.x, reciprocal(lower), first[0]),
                     fmaf(rough.y, reciprocal(fmaxf(upper, 1.f)), first[PACK - 1])};
  const Pack pivots = column.spread(pivot.x, pivot.y);
  Pack offsets{}, squares{};
  held.for_each([&](int, const auto& in) {
    for_pack([&](int i) {
      const float offset = in[0][i] - pivots[i];
      offsets[i] += offset, squares[i] = fmaf(offset, offset, squares[i]);
    });
  });
  const auto moments = [](float count, float pivot, float offsets, float squares) {
    const float shift = offsets * reciprocal(fmaxf(count, 1.f)), mean = pivot + shift;
    return Moments{count, mean, shift - (mean - pivot), fmaf(-shift, offsets, squares)};
  };
  const float2 of_offsets = column.totals(offsets), of_squares = column.totals(squares);
  both[0] = moments(lower * held.count, pivot.x, of_offsets.x, of_squares.x);
  both[1] = moments(upper * held.count, pivot.y, of_offsets.y, of_squares.y);
}

// Their sums of dy * n and of dy.
DEVICE void gather(const Column& column, const HeldColumn<2>& held, const Bwd::State* states,
                   Sums<2> (&both)[2]) {
  const Pack means = column.spread(states[0].mean, states[1].mean);
  const Pack inv_stds = column.spread(states[0].inv_std, states[1].inv_std);
  Pack products{}, slopes{};
  held.for_each([&](int, const auto& in) {
    for_pack([&](int i) {
      products[i] = fmaf(in[1][i], (in[0][i] - means[i]) * inv_stds[i], products[i]);
      slopes[i] += in[1][i];
    });
  });
  const float2 of_products = column.totals(products), of_slopes = column.totals(slopes);
  both[0] = {of_products.x, of_slopes.x}, both[1] = {of_products.y, of_slopes.y};
}

// Each calls `write` with the function from a row's packs to an element of its result.
template <class Write>
DEVICE void with_formula(const Fwd&, const Column& column, const Fwd::State* states, Write write) {
  const Fwd::State &a = states[0], &b = states[1];
  const Pack means = column.spread(a.mean, b.mean), biases = column.spread(a.bias, b.bias);
  const Pack scales = column.spread(a.inv_std * a.weight, b.inv_std * b.weight);
  write([&](const Pack(&in)[1], int i) { return fmaf(in[0][i] - means[i], scales[i], biases[i]); });
}

template <class Write>
DEVICE void with_formula(const Bwd& op, const Column& column, const Bwd::State* states,
                         Write write) {
  const Bwd::State &a = states[0], &b = states[1];
  const Pack of_dy = column.spread(a.weight * a.inv_std, b.weight * b.inv_std);
  if (op.given_stats) return write([&](const Pack(&in)[2], int i) { return in[1][i] * of_dy[i]; });
  const Pack means = column.spread(a.mean, b.mean);
  const Pack of_x =
      column.spread(-a.mean_gn * a.inv_std * a.inv_std, -b.mean_gn * b.inv_std * b.inv_std);
  const Pack shifts = column.spread(-a.mean_g * a.inv_std, -b.mean_g * b.inv_std);
  write([&](const Pack(&in)[2], int i) {
    return fmaf(in[0][i] - means[i], of_x[i], fmaf(in[1][i], of_dy[i], shifts[i]));
  });
}

// A lane's share of what the block's threads have gathered for a channel.
template <class Accumulator>
DEVICE Accumulator merge_channel(const Bundles& bundles, const Accumulator (*gathered)[2],
                                 int channel, int lane) {
  const int start = channel * bundles.plane.value, last = (start + bundles.plane.value - 1) / PACK;
  Accumulator acc{};
#pragma unroll 1
  for (int column = start / PACK + lane; column <= last; column += 1 << bundles.lane_bits) {
#pragma unroll 1
    for (int row = 0; row < bundles.row_step; ++row) {
      acc.merge(gathered[row * bundles.columns.value + column][column * PACK < start]);
    }
  }
  return acc;
}

template <class Op>
DEVICE void normalise(const Op& op, const Bundles& bundles) {
  using Accumulator = typename Op::Accumulator;
  const auto gathered = reinterpret_cast<Accumulator(*)[2]>(held_spans);
  // The last column's next channel is read, but not used.
  __shared__ typename Op::State states[MOST_CHANNELS + 1];
  const int members = bundles.members.value, bundle = bundles.members.quotient(blockIdx.x);
  const int member = blockIdx.x - bundle * members;
  const int lanes = 1 << bundles.lane_bits, team = threadIdx.x >> bundles.lane_bits;
  const int lane = threadIdx.x & (lanes - 1);
  const bool has_channel = team < bundles.channels;
  const size_t channel = size_t(bundle) * bundles.channels + team;
  const Column column(bundles);
  const size_t row_stride = bundles.row_step * bundles.sample_stride;
  const auto start_of = [&](int bundle, int share, int row) {
    return (size_t(share) * bundles.block_samples + row) * bundles.sample_stride +
           size_t(bundle) * bundles.columns.value * PACK;
  };
  const auto samples_of = [&](int share) -> int {
    return min(bundles.samples - size_t(share) * bundles.block_samples,
               size_t(bundles.block_samples));
  };
  const auto place_of = [&](int other) { return channel * members + other; };
  const auto prefetch_ahead = [&] {
    const unsigned later = blockIdx.x + bundles.ahead;
    const auto [later_bundle, later_share] = bundles.members.divide(later);
    // A warp's lanes would issue theirs one after another, so the rows are dealt out to the warps.
    const int row = threadIdx.x % WARP * (blockDim.x / WARP) + threadIdx.x / WARP;
    if (later < gridDim.x && row < samples_of(later_share)) {
      const size_t first = start_of(later_bundle, later_share, row);
      repeat<Op::INPUTS>(
          [&](int i) { prefetch_packs(op.inputs[i].starts.data + first, bundles.columns.value); });
    }
  };
  const PartialsBuffer& partials = bundles.partials_buffer;

  // The block reduces its own share. If another is overdue, it then reduces every share in turn and
  // its own last, so that no block depends on one that has no room to start.
  HeldColumn<Op::INPUTS> held{bundles.row_step * bundles.columns.value};
  typename Op::State state;
  Accumulator acc{};
  for (int distance = 0;; distance = distance ? distance - 1 : members - 1) {
    const int share = bundles.members.divide(member + distance).remainder;
    size_t at = start_of(bundle, share, column.first_row) + column.index * PACK;
    held.count = 0;
    for (int row = column.first_row; row < samples_of(share); row += bundles.row_step) {
      repeat<Op::INPUTS>(
          [&](int i) { copy_chunk(&held.at(held.count, i), op.inputs[i].starts.data + at); });
      at += row_stride, ++held.count;
    }
    state = has_channel ? op.open(channel, StridedGeometry{}) : typename Op::State{};
    if (has_channel && lane == 0) states[team] = state;
    if (threadIdx.x == 0) states[bundles.channels] = state;
    __syncthreads();
    await_own_copies();
    if (partials.places) prefetch_ahead();
    if (!bundles.gathers) break;

    Accumulator both[2] = {};
    gather(column, held, states + column.channel, both);
    gathered[threadIdx.x][0] = both[0], gathered[threadIdx.x][1] = both[1];
    __syncthreads();
    if (has_channel) acc = merge_channel(bundles, gathered, team, lane);
    acc = reduce_lanes(acc, lanes, lanes);
    if (!partials.places) break;

    if (has_channel && lane == 0) partials.post(place_of(share), acc);
    if (distance > 0) continue;
    const auto collect = [&](bool takes_part) {
      return __syncthreads_and(!takes_part ||
                               partials.collect<2>(place_of(lane), place_of(members), lanes, acc));
    };
    // One channel's threads wait for the others, since the polls of all would crowd the L2 cache.
    if (!collect(team == 0) || !collect(has_channel)) continue;
    acc = reduce_lanes(acc, lanes, lanes);
    break;
  }
  if (has_channel) op.close(state, acc, Closing{channel, unsigned(member), lane == 0});
  if (has_channel && lane == 0) states[team] = state;
  __syncthreads();
  if (!op.output.starts.data) return;

  Element* const result = const_cast<Element*>(op.output.starts.data) +
                          start_of(bundle, member, column.first_row) + column.index * PACK;
  with_formula(op, column, states + column.channel, [&](auto formula) {
    held.for_each([&](int k, const auto& in) {
      store_bits(result + k * row_stride, narrow(pack_of([&](int i) { return formula(in, i); })));
    });
  });
}

MIN_BLOCKS_KERNEL(small_planes_forward, MOST_THREADS, 3, normalise, Fwd, Bundles)
MIN_BLOCKS_KERNEL(small_planes_backward, MOST_THREADS, 3, normalise, Bwd, Bundles)
