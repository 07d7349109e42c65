// softmax and log_softmax. src/kernels/softmax/cuda.rs mirrors the structs.
#include <cfloat>

#include "../common/strided_reduce.cuh"

// The largest element, and the sum of e^(x - largest). A sum of zero stands for no finite element.
struct Exponentials {
  float largest, sum;

  // Finite, so that subtracting it from -inf never gives NaN.
  DEVICE float shift() const { return sum == 0.f ? -FLT_MAX : largest; }

  DEVICE void merge(const Exponentials& other) {
    const float mine = shift(), theirs = other.shift();
    const float factor = exponential(-fabsf(mine - theirs));
    sum = mine < theirs ? fmaf(sum, factor, other.sum) : fmaf(other.sum, factor, sum);
    largest = fmaxf(mine, theirs);
  }
};

template <bool LOG>
struct Forward : SetOperator {
  Sets inputs[1], output;
  Format format;

  static constexpr int INPUTS = 1;
  static constexpr bool CONVERTS = true;
  using Summary = Exponentials;
  struct State {
    float shift, normaliser;
  };

  DEVICE State open(size_t, const SetGeometry&) const { return {}; }

  template <class Span>
  DEVICE void gather(const State&, const Span& span, const Pack (&in)[INPUTS],
                     Summary& summary) const {
    const Pack x = pack_of([&](int i) { return span.has(i) ? in[0][i] : -INFINITY; });
    const float before = summary.shift();
    float largest = before;
    for_pack([&](int i) { largest = fmaxf(largest, x[i]); });
    const float sum = sum_of([&](int i) { return exponential(x[i] - largest); });
    summary = {largest, fmaf(summary.sum, exponential(before - largest), sum)};
  }

  DEVICE void close(State& state, const Summary& summary, const Closing&) const {
    state = {summary.shift(), LOG ? logf(summary.sum) : reciprocal(summary.sum)};
  }

  template <class Span>
  DEVICE Pack result(const State& state, const Span&, const Pack (&in)[INPUTS]) const {
    return pack_of([&](int i) {
      const float shifted = in[0][i] - state.shift;
      return LOG ? shifted - state.normaliser : exponential(shifted) * state.normaliser;
    });
  }
};

// dx = y * (dy - sum(dy * y)), or for the logarithm, dy - e^y * sum(dy).
template <bool LOG>
struct Backward : SetOperator {
  Sets inputs[2], output;  // dy and y; dx
  Format format;

  static constexpr int INPUTS = 2;
  static constexpr bool CONVERTS = sizeof(Element) == sizeof(float);
  using Summary = Sums<1>;
  using State = float;

  DEVICE State open(size_t, const SetGeometry&) const { return 0.f; }

  template <class Span>
  DEVICE void gather(State, const Span&, const Pack (&in)[INPUTS], Summary& summary) const {
    summary[0] += sum_of([&](int i) { return LOG ? in[0][i] : in[0][i] * in[1][i]; });
  }

  DEVICE void close(State& sum, const Summary& summary, const Closing&) const { sum = summary[0]; }

  template <class Span>
  DEVICE Pack result(State sum, const Span&, const Pack (&in)[INPUTS]) const {
    const Pack &dy = in[0], &y = in[1];
    return pack_of(
        [&](int i) { return LOG ? dy[i] - exponential(y[i]) * sum : y[i] * (dy[i] - sum); });
  }
};

REDUCE_SETS(softmax_forward, Forward<false>)
REDUCE_SETS(softmax_backward, Backward<false>)
REDUCE_SETS(log_softmax_forward, Forward<true>)
REDUCE_SETS(log_softmax_backward, Backward<true>)
