// Losses that sum over pairs of elements. src/kernels/elementwise_loss/cuda.rs mirrors the
// structs, and cpu.rs beside it has the same formulas.
#include "../common/elementwise.cuh"
#include "../common/elementwise_sum.cuh"

// The derivatives of one pair's loss.
struct Slopes {
  float of_input, of_target;
};

// Huber's loss. With an infinite delta it is half the squared error.
struct Huber {
  float delta;

  // Unlike fminf and fmaxf, the comparisons keep NaN.
  DEVICE float clamped(float error) const {
    return fabsf(error) > delta ? copysignf(delta, error) : error;
  }
  DEVICE float value(float x, float target) const {
    const float error = fabsf(x - target), near = fminf(error, delta);
    return near * (error > delta ? fmaf(near, -0.5f, error) : 0.5f * error);
  }
  DEVICE Slopes slopes(float x, float target) const {
    const float slope = clamped(x - target);
    return {slope, -slope};
  }
};

// Each side of zero has a form in which a confident, right answer does not cancel.
struct BinaryCrossEntropy {
  DEVICE float value(float x, float target) const {
    return fmaf(x, x > 0.f ? 1.f - target : -target, log_of_one_plus(exponential(-fabsf(x))));
  }
  DEVICE Slopes slopes(float x, float target) const {
    const float lower = logistic(-fabsf(x)).value;
    return {x > 0.f ? (1.f - target) - lower : lower - target, -x};
  }
};

// A probability of zero adds nothing, whatever the input is.
template <bool LOG_TARGET>
struct KlDiv {
  DEVICE float probability(float target) const { return LOG_TARGET ? exponential(target) : target; }
  DEVICE float log_ratio(float x, float target) const {
    return (LOG_TARGET ? target : logf(target)) - x;
  }
  DEVICE float value(float x, float target) const {
    const float p = probability(target);
    return p == 0.f ? 0.f : p * log_ratio(x, target);
  }
  DEVICE Slopes slopes(float x, float target) const {
    const float p = probability(target), dp = p == 0.f ? 0.f : log_ratio(x, target) + 1.f;
    return {-p, LOG_TARGET ? dp * p : dp};
  }
};

template <class Formula>
struct Forward {
  Rows inputs[2];  // the input, the target
  Formula formula;

  static constexpr int INPUTS = 2;

  DEVICE int open(size_t) const { return 0; }

  template <class Span>
  DEVICE float visit(int, const Span& span, const Pack (&in)[INPUTS], size_t) const {
    return sum_of([&](int i) { return span.has(i) ? formula.value(in[0][i], in[1][i]) : 0.f; });
  }
};

template <class Formula>
struct Backward {
  Rows inputs[2];
  Rows dinput, dtarget;  // the data is null if it is not wanted
  const Element* dy;     // a scalar
  float scale;
  Formula formula;

  static constexpr int INPUTS = 2;

  template <class Span>
  DEVICE void write(const Span& span, const Pack (&in)[INPUTS]) const {
    const float factor = float(*dy) * scale;
    const auto slopes = [&](int i) { return formula.slopes(in[0][i], in[1][i]); };
    if (dinput.data)
      span.store(dinput, pack_of([&](int i) { return factor * slopes(i).of_input; }));
    if (!dtarget.data) return;
    span.store(dtarget, pack_of([&](int i) { return factor * slopes(i).of_target; }));
  }
};

ELEMENTWISE_SUM(huber_forward, Forward<Huber>)
ELEMENTWISE(huber_backward, Backward<Huber>)
ELEMENTWISE_SUM(binary_cross_entropy_forward, Forward<BinaryCrossEntropy>)
ELEMENTWISE(binary_cross_entropy_backward, Backward<BinaryCrossEntropy>)
ELEMENTWISE_SUM(kl_div_forward, Forward<KlDiv<false>>)
ELEMENTWISE(kl_div_backward, Backward<KlDiv<false>>)
ELEMENTWISE_SUM(kl_div_of_logs_forward, Forward<KlDiv<true>>)
ELEMENTWISE(kl_div_of_logs_backward, Backward<KlDiv<true>>)
