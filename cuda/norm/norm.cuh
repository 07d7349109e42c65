// RMSNorm, and LayerNorm, which is the same formula on a centred row:
//   y = (x - mean) * inv_std * (weight + weight_offset) + bias
// The members of both structs are mirrored in src/kernels/norm/cuda.rs.
#pragma once
#include <type_traits>

#include "../common/column_reduce.cuh"

// A watcher sees each pack of `y`, or in the backward pass of `dx`.
struct NoWatcher {
  template <class Span>
  static DEVICE void see(const Span&, const Pack&) {}
};

// A RESIDUAL is added before the norm. With ONTO, the norm's output is added to it instead.
template <bool CENTERED, bool RESIDUAL, bool ONTO = false, class Watcher = NoWatcher>
struct NormForward {
  Rows x, residual;        // [rows, width]
  Parameter weight, bias;  // [width]
  Element* y;              // [rows, width]
  Element* sum;            // [rows, width], x + residual
  float* stats;            // [rows, (mean if centred, inv_std)], or null
  float eps, weight_offset;

  static constexpr int INPUTS = 1 + (RESIDUAL || ONTO);
  using Accumulator = std::conditional_t<CENTERED, Moments, Sums<1>>;
  struct Row {
    float mean, inv_std;
  };

  DEVICE const Rows& input(int i) const { return i == 0 ? x : residual; }
  DEVICE Row open(size_t) const { return {}; }

  // The sum is normalised as it is stored, rounded, because that is what the backward reads.
  DEVICE Pack source(const Pack (&in)[INPUTS]) const {
    if (!RESIDUAL) return in[0];
    return widen(narrow(pack_of([&](int i) { return in[0][i] + in[INPUTS - 1][i]; })));
  }

  template <class Span>
  DEVICE void gather(const Row&, const Span& span, const Pack (&in)[INPUTS],
                     Accumulator& acc) const {
    const Pack x = source(in);
    if constexpr (CENTERED) {
      acc.merge(Moments::of(span, x));
    } else {
      acc[0] += sum_of([&](int i) { return x[i] * x[i]; });
    }
  }

  DEVICE void close(Row& state, const Accumulator& acc, size_t row, float per_width) const {
    const bool saves = stats && threadIdx.x == 0;
    if constexpr (CENTERED) {
      state = {acc.mean, inverse_sqrt(acc.squares * per_width + eps)};
      if (saves) stats[2 * row] = state.mean, stats[2 * row + 1] = state.inv_std;
    } else {
      state = {0.f, inverse_sqrt(acc[0] * per_width + eps)};
      if (saves) stats[row] = state.inv_std;
    }
  }

  template <class Span>
  DEVICE void write(const Row& state, const Span& span, const Pack (&in)[INPUTS],
                    size_t offset) const {
    const Pack x = source(in), w = load_or(span, weight, 1.f);
    if (RESIDUAL) span.store(sum + offset, x);
    if constexpr (CENTERED) {
      const Pack b = load_or(span, bias, 0.f);
      span.store(y + offset,
                 pack_of([&](int i) { return (x[i] - state.mean) * state.inv_std * w[i] + b[i]; }));
    } else {
      const Pack output = pack_of([&](int i) {
        const float normed = x[i] * state.inv_std * (w[i] + weight_offset);
        return ONTO ? normed + in[INPUTS - 1][i] : normed;
      });
      span.store(y + offset, output);
      Watcher::see(span, output);
    }
  }
};

// With g = dy * weight and n the normalised row:
//   dx = inv_std * (g - n * mean(g * n) - mean(g) if centred) + dsum
template <bool CENTERED, bool RESIDUAL, class Watcher = NoWatcher>
struct NormBackward {
  Rows x, dy, dsum;    // [rows, width]; dsum is the gradient of the forward's `sum`
  Parameter weight;    // [width]
  const float* stats;  // as the forward wrote them
  Element* dx;         // [rows, width], or null
  Element* y;          // the same: the output again, with dsum and dx alone
  float* partials;     // [groups, (dweight, dbias if centred), width]
  float weight_offset;

  static constexpr int INPUTS = 2 + RESIDUAL;
  static constexpr int COLUMN_SUMS = 1 + CENTERED;
  using Accumulator = Sums<1 + CENTERED>;
  struct Row {
    float mean, inv_std, mean_gn, mean_g;

    DEVICE float normalised(float x) const { return (CENTERED ? x - mean : x) * inv_std; }
  };

  DEVICE const Rows& input(int i) const { return i == 0 ? x : i == 1 ? dy : dsum; }

  DEVICE Row open(size_t row) const {
    return CENTERED ? Row{stats[2 * row], stats[2 * row + 1]} : Row{0.f, stats[row]};
  }

  template <class Span>
  DEVICE Pack load_weights(const Span& span) const {
    const Pack w = load_or(span, weight, 1.f);
    return pack_of([&](int i) { return CENTERED ? w[i] : w[i] + weight_offset; });
  }

  template <class Span>
  DEVICE Pack weighted(const Span& span, const Pack& dy) const {
    const Pack w = weights_of(*this, span);
    return pack_of([&](int i) { return dy[i] * w[i]; });
  }

  template <class Span>
  DEVICE void gather(const Row& state, const Span& span, const Pack (&in)[INPUTS],
                     Accumulator& acc) const {
    const Pack g = weighted(span, in[1]);
    acc[0] += sum_of([&](int i) { return g[i] * state.normalised(in[0][i]); });
    if constexpr (CENTERED) acc[1] += sum_of([&](int i) { return g[i]; });
  }

  template <class Span>
  DEVICE void add_columns(const Row& state, const Span&, const Pack (&in)[INPUTS],
                          Pack (&sums)[COLUMN_SUMS]) const {
    for_pack([&](int i) {
      sums[0][i] += in[1][i] * state.normalised(in[0][i]);
      if constexpr (CENTERED) sums[1][i] += in[1][i];
    });
  }

  DEVICE void close(Row& state, const Accumulator& acc, size_t, float per_width) const {
    state.mean_gn = acc[0] * per_width;
    if constexpr (CENTERED) state.mean_g = acc[1] * per_width;
  }

  template <class Span>
  DEVICE void write(const Row& state, const Span& span, const Pack (&in)[INPUTS],
                    size_t offset) const {
    if (!dx) return;
    if (RESIDUAL && y) {
      const Pack w = weights_of(*this, span);
      span.store(y + offset, pack_of([&](int i) { return state.normalised(in[0][i]) * w[i]; }));
    }
    const Pack g = weighted(span, in[1]);
    const Pack gradient = pack_of([&](int i) {
      float projected = g[i] - state.normalised(in[0][i]) * state.mean_gn;
      if (CENTERED) projected -= state.mean_g;
      return RESIDUAL ? projected * state.inv_std + in[INPUTS - 1][i] : projected * state.inv_std;
    });
    span.store(dx + offset, gradient);
    Watcher::see(span, gradient);
  }
};
