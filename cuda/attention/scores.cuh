// From a strip's scores, `q . k`, to its weights and their gradients.
#pragma once
#include "../common/math.cuh"
#include "mask.cuh"

// One fused multiply-add makes a weight's exponent, with an error of some 2^-22 of the largest
// logit. Past this that would show in half precision, so the logit is rounded and subtracted first.
constexpr float LARGE_LOGIT = 256.f;
constexpr bool ALWAYS_SUBTRACTS = sizeof(Element) == sizeof(float);

struct Logits {
  float scale, cap;

  // Whether the logits are in the order of the scores, and in proportion.
  DEVICE bool are_plain() const { return cap == 0.f && scale > 0.f; }

  // Calls `body(of)`, where `of(score)` is a logit and its slope, but for the factor `scale`.
  template <class Body>
  DEVICE void with_formula(Body body) const {
    if (cap == 0.f) return body([&](float score) { return Curve{__fmul_rn(score, scale), 1.f}; });
    const float factor = scale * reciprocal(cap);
    body([&](float score) {
      const float squashed = hyperbolic_tangent(__fmul_rn(score, factor));
      return Curve{__fmul_rn(cap, squashed), fmaf(-squashed, squashed, 1.f)};
    });
  }
};

template <class Combine>
DEVICE float across_row(float value, Combine combine) {
  value = combine(value, __shfl_xor_sync(~0u, value, 1));
  return combine(value, __shfl_xor_sync(~0u, value, 2));
}

// Combines a lane's values of one row, in two chains that run side by side.
template <int N, class Combine>
DEVICE float along_row(const float (&values)[N], int which, Combine combine) {
  float even = values[2 * which], odd = values[2 * which + 1];
#pragma unroll
  for (int i = 4 + 2 * which; i < N; i += 4) {
    even = combine(even, values[i]), odd = combine(odd, values[i + 1]);
  }
  return combine(even, odd);
}

// The online softmax of a lane's two rows.
struct OnlineSoftmax {
  float largest[2] = {-INFINITY, -INFINITY};
  float sum[2] = {};  // of the lane's own columns
  float decay[2];     // what the last step did to the weights before it

  // A weight is `e^(factor score - shift)`.
  struct Exponents {
    float factor, shift[2];
  };

  // Replaces the scores with `e^(logit - largest)`.
  template <int STEP>
  DEVICE void take(float (&scores)[STEP / 2], Logits logits, const Mask<false, STEP>& mask,
                   int column) {
    exponentiate(scores, find_largest(scores, logits, mask, column));
  }

  // The first half of `take`, which has all its branches.
  template <int STEP>
  DEVICE Exponents find_largest(float (&scores)[STEP / 2], Logits logits,
                                const Mask<false, STEP>& mask, int column) {
    float factor = logits.scale, shift[2];
    if (!logits.are_plain()) {
      logits.with_formula([&](auto logit_of) {
        repeat<STEP / 2>([&](int i) { scores[i] = logit_of(scores[i]).value; });
      });
      factor = 1.f;
    }
    mask.hide(scores, column);
    repeat<2>([&](int which) {
      const auto larger = [](float a, float b) { return fmaxf(a, b); };
      const float top = __fmul_rn(across_row(along_row(scores, which, larger), larger), factor);
      const float before = largest[which];
      largest[which] = fmaxf(before, top);
      shift[which] = largest[which] == -INFINITY ? 0.f : largest[which];
      decay[which] = exponential(before - shift[which]);
    });
    if (ALWAYS_SUBTRACTS ||
        __any_sync(~0u, fmaxf(fabsf(shift[0]), fabsf(shift[1])) > LARGE_LOGIT)) {
      repeat<STEP / 2>([&](int i) { scores[i] = __fmul_rn(scores[i], factor) - shift[i / 2 % 2]; });
      factor = 1.f, shift[0] = shift[1] = 0.f;
    }
    return {factor, {shift[0], shift[1]}};
  }

  template <int N>
  DEVICE void exponentiate(float (&scores)[N], Exponents exponents) {
    const float factor = exponents.factor * LOG2_E;
    const float shift[] = {exponents.shift[0] * LOG2_E, exponents.shift[1] * LOG2_E};
    repeat<N>([&](int i) { scores[i] = power_of_two(fmaf(scores[i], factor, -shift[i / 2 % 2])); });
    repeat<2>([&](int which) {
      const float added = along_row(scores, which, [](float a, float b) { return a + b; });
      sum[which] = fmaf(sum[which], decay[which], added);
    });
  }

  // Whether the last step has raised the largest logit of any of the warp's rows.
  DEVICE bool has_grown() const { return __any_sync(~0u, decay[0] != 1.f || decay[1] != 1.f); }

  template <int N>
  DEVICE void rescale(float (&weighted)[N]) const {
    repeat<N>([&](int i) { weighted[i] *= decay[i / 2 % 2]; });
  }

  DEVICE float total(int which) const {
    return across_row(sum[which], [](float a, float b) { return a + b; });
  }
};

// The statistics of a lane's scores when its rows are queries.
struct StatsByRow {
  float lses[2], deltas[2];
  bool tile_subtracts;

  DEVICE void load(const Job& job, const Work& work, int head, int row) {
    // A strip past the end is never written, so any will do for it.
    if (row >= work.queries.length()) row = 0;
    const RowStats& tile = job.stats[work.stats_index(job, head, row)];
    tile_subtracts = tile.subtracts;
    repeat<2>([&](int which) {
      const int place = RowStats::place(row % RowStats::ROWS + lane_row(which));
      lses[which] = tile.lse[place], deltas[which] = tile.delta[place];
    });
  }

  DEVICE bool subtracts() const { return tile_subtracts; }
  DEVICE float lse(int i) const { return lses[i / 2 % 2]; }
  DEVICE float delta(int i) const { return deltas[i / 2 % 2]; }
};

// The same when its columns are, from row `first` of `tile` on.
struct StatsByColumn {
  const RowStats& tile;
  int first;

  DEVICE bool subtracts() const { return tile.subtracts; }
  DEVICE float lse(int i) const { return pick(tile.lse, i); }
  DEVICE float delta(int i) const { return pick(tile.delta, i); }

 private:
  DEVICE float pick(const float* values, int i) const {
    const float4 four =
        reinterpret_cast<const float4*>(values + first + i / 8 * 16)[threadIdx.x % 4];
    return i % 8 < 4 ? (i % 2 ? four.y : four.x) : (i % 2 ? four.w : four.z);
  }
};

// `recover_weights` where nothing is left to hide, and the statistics do not subtract.
template <int N, class Stats, class Keep>
DEVICE void recover_plain_weights(float (&scores)[N], float scale, const Stats& stats, Keep keep) {
  const float factor = scale * LOG2_E;
  repeat<N>([&](int i) { scores[i] = power_of_two(fmaf(scores[i], factor, -stats.lse(i))); });
  repeat<N / 8>([&](int fragment) { keep(fragment, scores + 8 * fragment); });
}

// `recover_weights` where the statistics subtract.
template <int N, class Formula, class Stats, class Keep>
DEVICE void recover_weights_from_logits(float (&scores)[N], Formula logit_of, const Stats& stats,
                                        Seen seen, Keep keep) {
  repeat<N / 8>([&](int fragment) {
    float weights[8];
    repeat<8>([&](int within) {
      const int i = 8 * fragment + within;
      const Curve logit = logit_of(scores[i]);
      weights[within] = exponential(seen[i] ? logit.value - stats.lse(i) : -INFINITY);
      scores[i] = weights[within] * logit.slope;
    });
    keep(fragment, weights);
  });
}

// Hands the weights to `keep(fragment, its eight)`, and replaces the scores with the weights times
// their logits' slopes.
template <bool BY_KEYS, int STEP, class Stats, class Keep>
DEVICE void recover_weights(float (&scores)[STEP / 2], Logits logits, const Stats& stats,
                            const Mask<BY_KEYS, STEP>& mask, int column, Keep keep) {
  if (ALWAYS_SUBTRACTS || stats.subtracts()) {
    const Seen seen = mask.hides_any(column) ? mask.seen(column) : Seen::all();
    logits.with_formula(
        [&](auto logit_of) { recover_weights_from_logits(scores, logit_of, stats, seen, keep); });
  } else {
    mask.hide(scores, column);
    recover_plain_weights(scores, logits.scale, stats, keep);
  }
}

// Replaces the weights' gradients, `dy . v`, with the scores', but for the factor `scale`.
template <int N, class Stats>
DEVICE void differentiate(float (&gradients)[N], const float (&sloped)[N], const Stats& stats) {
  repeat<N>([&](int i) { gradients[i] = sloped[i] * (gradients[i] - stats.delta(i)); });
}
