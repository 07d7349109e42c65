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
struct Forward : StridedOperator {
  GroupView inputs[1], output;
  Format format;

  static constexpr int INPUTS = 1;
  static constexpr bool CONVERTS = true;
  using Accumulator = Exponentials;
  struct State {
    float shift, normaliser;
  };

  DEVICE State open(size_t, const StridedGeometry&) const { return {}; }

  template <class Span>
  DEVICE void gather(const State&, const Span& span, const Pack (&in)[INPUTS],
                     Accumulator& acc) const {
    const Pack x = pack_of([&](int i) { return span.has(i) ? in[0][i] : -INFINITY; });
    const float before = acc.shift();
    float largest = before;
    for_pack([&](int i) { largest = fmaxf(largest, x[i]); });
    const float sum = sum_of([&](int i) { return exponential(x[i] - largest); });
    acc = {largest, fmaf(acc.sum, exponential(before - largest), sum)};
  }

  DEVICE void close(State& state, const Accumulator& acc, const Closing&) const {
    state = {acc.shift(), LOG ? logf(acc.sum) : reciprocal(acc.sum)};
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
struct Backward : StridedOperator {
  GroupView inputs[2], output;  // dy and y; dx
  Format format;

  static constexpr int INPUTS = 2;
  static constexpr bool CONVERTS = sizeof(Element) == sizeof(float);
  using Accumulator = Sums<1>;
  using State = float;

  DEVICE State open(size_t, const StridedGeometry&) const { return 0.f; }

  template <class Span>
  DEVICE void gather(State, const Span&, const Pack (&in)[INPUTS], Accumulator& acc) const {
    acc[0] += sum_of([&](int i) { return LOG ? in[0][i] : in[0][i] * in[1][i]; });
  }

  DEVICE void close(State& sum, const Accumulator& acc, const Closing&) const { sum = acc[0]; }

  template <class Span>
  DEVICE Pack result(State sum, const Span&, const Pack (&in)[INPUTS]) const {
    const Pack &dy = in[0], &y = in[1];
    return pack_of(
        [&](int i) { return LOG ? dy[i] - exponential(y[i]) * sum : y[i] * (dy[i] - sum); });
  }
};

STRIDED_REDUCE(softmax_forward, Forward<false>)
STRIDED_REDUCE(softmax_backward, Backward<false>)
STRIDED_REDUCE(log_softmax_forward, Forward<true>)
STRIDED_REDUCE(log_softmax_backward, Backward<true>)
