// GroupNorm, BatchNorm and weight_norm: y = (x - mean) * inv_std * weight + bias, with statistics
// for each group and parameters for each channel. If GROUPED a group's segments are its channels;
// otherwise the group is one channel. src/kernels/channel_norm/cuda/mod.rs mirrors the
// structs.
#pragma once
#include "../common/strided_reduce.cuh"

struct Formula {
  Parameter weight;  // [channels]
  size_t channels, num_groups, group_channels;
  float per_count;  // what turns a group's sum into its mean
  int centered;     // whether the mean is the group's own
  int has_mean;     // whether a group's statistics are (mean, inv_std), or inv_std alone

  template <bool GROUPED>
  DEVICE size_t first_channel(size_t group) const {
    return GROUPED ? group % num_groups * group_channels : group;
  }
};

template <bool GROUPED>
struct Forward : StridedOperator {
  GroupView inputs[1], output;
  Formula formula;
  Parameter bias;
  Parameter given_mean, given_variance;  // [groups], in place of the groups' own; or absent
  float* stats;                          // [groups, 1 + has_mean], or null
  float* moments;                        // [groups, (mean, variance)], or null
  float eps;

  static constexpr int INPUTS = 1;
  static constexpr bool PREFETCHES = true;
  using Accumulator = Moments;
  struct State {
    size_t channel;
    float mean, inv_std, weight, bias;
  };

  DEVICE State open(size_t group, const StridedGeometry&) const {
    State state{formula.first_channel<GROUPED>(group)};
    if (!GROUPED)
      state.weight = formula.weight.get_or(group, 1.f), state.bias = bias.get_or(group, 0.f);
    return state;
  }

  template <class Span>
  DEVICE void gather(const State&, const Span& span, const Pack (&in)[INPUTS],
                     Accumulator& acc) const {
    if (formula.centered) return acc.merge(Moments::of(span, in[0]));
    acc.squares += sum_of([&](int i) { return in[0][i] * in[0][i]; });
  }

  DEVICE void close(State& state, const Accumulator& acc, const Closing& closing) const {
    const size_t group = closing.group;
    const float variance = given_variance.get_or(group, acc.squares * formula.per_count);
    state.mean = given_mean.get_or(group, acc.mean);
    state.inv_std = inverse_sqrt(variance + eps);
    if (!closing.leads()) return;
    if (moments) moments[2 * group] = state.mean, moments[2 * group + 1] = variance;
    if (stats && formula.has_mean)
      stats[2 * group] = state.mean, stats[2 * group + 1] = state.inv_std;
    if (stats && !formula.has_mean) stats[group] = state.inv_std;
  }

  template <class Span>
  DEVICE Pack result(const State& state, const Span& span, const Pack (&in)[INPUTS]) const {
    const size_t channel = state.channel + span.segment;
    const float scale =
        state.inv_std * (GROUPED ? formula.weight.get_or(channel, 1.f) : state.weight);
    const float shift = GROUPED ? bias.get_or(channel, 0.f) : state.bias;
    return pack_of([&](int i) { return fmaf(in[0][i] - state.mean, scale, shift); });
  }
};

// With g = dy * weight and n the normalised group:
//   dx = inv_std * (g - n * mean(g * n) - mean(g) if centred), or inv_std * g for given statistics
template <bool GROUPED>
struct Backward : StridedOperator {
  GroupView inputs[2], output;  // x and dy; dx
  Formula formula;
  const float* stats;
  // [samples * parts if GROUPED, or else members, (dweight, dbias), channels], or null
  float* partials;
  Destination dweight, dbias;  // where a group's accumulator is its channel's gradients
  int given_stats;

  static constexpr int INPUTS = 2;
  static constexpr bool PREFETCHES = true;
  using Accumulator = Sums<2>;
  struct State {
    Sums<2>* span_sums;
    size_t group, channel;
    float mean, inv_std, weight, mean_gn, mean_g;

    DEVICE float normalised(float x) const { return (x - mean) * inv_std; }
  };

  DEVICE State open(size_t group, const StridedGeometry& geometry) const {
    return {span_sums(geometry),
            group,
            formula.first_channel<GROUPED>(group),
            formula.has_mean ? stats[2 * group] : 0.f,
            stats[formula.has_mean ? 2 * group + 1 : group],
            GROUPED ? 1.f : formula.weight.get_or(group, 1.f)};
  }

  DEVICE float weight_of(const State& state, size_t segment) const {
    return GROUPED ? formula.weight.get_or(state.channel + segment, 1.f) : state.weight;
  }

  // Each span's sums of dy * n and dy, in shared memory.
  DEVICE Sums<2>* span_sums(const StridedGeometry& geometry) const {
    const unsigned of_set = blockDim.x * geometry.held;
    return reinterpret_cast<Sums<2>*>(held_spans + INPUTS * blockDim.y * of_set) +
           threadIdx.y * of_set;
  }

  template <class Span>
  DEVICE void gather(const State& state, const Span& span, const Pack (&in)[INPUTS],
                     Accumulator& acc) const {
    const Pack &x = in[0], &dy = in[1];
    const Sums<2> sums{
        sum_of([&](int i) { return span.has(i) ? dy[i] * state.normalised(x[i]) : 0.f; }),
        sum_of([&](int i) { return dy[i]; })};
    if (GROUPED && partials) state.span_sums[span.place] = sums;
    const float weight = GROUPED ? weight_of(state, span.segment) : 1.f;
    acc.merge({sums[0] * weight, sums[1] * weight});
  }

  // Up to a warp of the group's threads adds up each segment.
  DEVICE void end_chunk(const State& state, const StridedGeometry& geometry,
                        const Chunk& chunk) const {
    if (!GROUPED || !partials) return;
    const int enough = 1 << (32 - __clz(geometry.chunk_spans - 1));
    const int lanes = min(min(enough, WARP), int(blockDim.x)),
              segments_at_once = blockDim.x / lanes;
    const size_t channels = formula.channels;
    float* partial =
        partials + state.channel + chunk.first_segment +
        (state.group / formula.num_groups * geometry.parts + chunk.part) * 2 * channels;
    __syncthreads();
    for (unsigned first = 0; first < geometry.chunk_segments; first += segments_at_once) {
      const unsigned segment = first + threadIdx.x / lanes, lane = threadIdx.x % lanes;
      const Sums<2>* of_segment = state.span_sums + segment * geometry.chunk_spans;
      const bool exists = segment < chunk.segments;
      Sums<2> sums{};
      for (unsigned at = lane; exists && at < chunk.spans; at += lanes) sums.merge(of_segment[at]);
      sums = reduce_lanes(sums, lanes, lanes);
      if (exists && lane == 0) partial[segment] = sums[0], partial[channels + segment] = sums[1];
    }
    if (geometry.chunks > geometry.block_group_size) __syncthreads();
  }

  DEVICE void close(State& state, const Accumulator& acc, const Closing& closing) const {
    if (!GROUPED && partials && closing.is_first) {
      float* partial = partials + size_t(closing.member) * 2 * formula.channels + closing.group;
      partial[0] = acc[0], partial[formula.channels] = acc[1];
    } else if (!GROUPED && closing.leads()) {
      dweight.store(closing.group, acc[0]), dbias.store(closing.group, acc[1]);
    }
    const float factor = state.weight * formula.per_count;
    state.mean_gn = acc[0] * factor;
    state.mean_g = formula.centered ? acc[1] * factor : 0.f;
  }

  template <class Span>
  DEVICE Pack result(const State& state, const Span& span, const Pack (&in)[INPUTS]) const {
    const float weight = weight_of(state, span.segment);
    const Pack &x = in[0], &dy = in[1];
    if (!GROUPED && given_stats)
      return pack_of([&](int i) { return dy[i] * weight * state.inv_std; });
    return pack_of([&](int i) {
      const float centred = fmaf(dy[i], weight, -state.mean_g);
      return fmaf(state.normalised(x[i]), -state.mean_gn, centred) * state.inv_std;
    });
  }
};
