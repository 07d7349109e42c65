// PolyNorm: y = (w0 N(x^3) + w1 N(x^2) + w2 N(x) + bias) * up, with N(u) = u * inv_rms(u).
// Arrays of three run from the cube down, as the weight does.
// The members of its structs are mirrored in src/kernels/poly_norm/cuda.rs.
#include "../common/row_reduce.cuh"
#include "coefficients.cuh"

// A row in no group gets zeros, whatever it holds.
template <bool GROUPED, class Formula>
DEVICE Pack result_of(const Cubic& cubic, Formula formula) {
  const Pack values = pack_of(formula);
  return !GROUPED || cubic.validity == 1.f ? values : pack_of([&](int) { return cubic.validity; });
}

template <bool GATED, bool GROUPED = false>
struct PolyForward {
  Rows x, up;  // [rows, width]
  Coefficients coefficients;
  Element* y;      // [rows, width]
  float* inv_rms;  // [rows, 3], or null
  float eps;

  static constexpr int INPUTS = 1 + GATED;
  using Accumulator = Sums<3>;
  using Row = Cubic;

  DEVICE const Rows& input(int i) const { return i == 0 ? x : up; }
  DEVICE Row open(size_t row) const { return coefficients.of_row<GROUPED>(row); }

  template <class Span>
  DEVICE void gather(const Row&, const Span&, const Pack (&in)[INPUTS],
                     Accumulator& squares) const {
    const Pack square = pack_of([&](int i) { return in[0][i] * in[0][i]; });
    const Pack cube = pack_of([&](int i) { return square[i] * in[0][i]; });
    squares[0] += sum_of([&](int i) { return cube[i] * cube[i]; });
    squares[1] += sum_of([&](int i) { return square[i] * square[i]; });
    squares[2] += sum_of([&](int i) { return square[i]; });
  }

  DEVICE void close(Row& cubic, const Accumulator& squares, size_t row, float per_width) const {
#pragma unroll
    for (int k = 0; k < 3; ++k) {
      const float inverse = inverse_sqrt(squares[k] * per_width + eps);
      cubic.scale[k] *= inverse;
      if (inv_rms && threadIdx.x == 0) inv_rms[3 * row + k] = inverse;
    }
  }

  template <class Span>
  DEVICE void write(const Row& cubic, const Span& span, const Pack (&in)[INPUTS],
                    size_t offset) const {
    span.store(y + offset, result_of<GROUPED>(cubic, [&](int i) {
                 return cubic.at(in[0][i]) * (GATED ? in[INPUTS - 1][i] : 1.f);
               }));
  }
};

// With g = dy * up, each power u of x adds to dx:
//   weight * inv_rms * (g - u * inv_rms^2 * mean(g * u)) * du/dx
template <bool GATED, bool GROUPED = false>
struct PolyBackward {
  Rows x, dy, up;  // [rows, width]
  Coefficients coefficients;
  const float* inv_rms;  // [rows, 3]
  Element* dx;           // [rows, width], or null
  Element* dup;          // [rows, width], or null
  float* partials;       // [rows, (dweight, dbias)], or null
  size_t parts;          // 2 if the rows of dx and dup alternate in one tensor, and otherwise 1

  static constexpr int INPUTS = 2 + GATED;
  using Accumulator = Sums<4>;  // of g x^3, g x^2, g x and g
  struct Row {
    Cubic cubic;
    float inv_rms[3], projection[3];
  };

  DEVICE const Rows& input(int i) const { return i == 0 ? x : i == 1 ? dy : up; }

  DEVICE Row open(size_t row) const {
    return {coefficients.of_row<GROUPED>(row),
            {inv_rms[3 * row], inv_rms[3 * row + 1], inv_rms[3 * row + 2]}};
  }

  DEVICE float gated(const Pack (&in)[INPUTS], int i) const {
    return GATED ? in[1][i] * in[INPUTS - 1][i] : in[1][i];
  }

  template <class Span>
  DEVICE void gather(const Row&, const Span&, const Pack (&in)[INPUTS], Accumulator& sums) const {
    Pack term = pack_of([&](int i) { return gated(in, i); });
#pragma unroll
    for (int k = 3; k >= 0; --k) {
      sums[k] += sum_of([&](int i) { return term[i]; });
      term = pack_of([&](int i) { return term[i] * in[0][i]; });
    }
  }

  DEVICE void close(Row& state, const Accumulator& sums, size_t row, float per_width) const {
    const bool saves = partials && threadIdx.x == 0;
#pragma unroll
    for (int k = 0; k < 3; ++k) {
      // One factor of inv_rms at a time: its cube underflows for the largest f16 inputs.
      const float dweight = sums[k] * state.inv_rms[k];
      state.projection[k] = dweight * per_width * state.inv_rms[k];
      state.cubic.scale[k] *= state.inv_rms[k];
      if (saves) partials[4 * row + k] = dweight;
    }
    if (saves) partials[4 * row + 3] = sums[3];
  }

  template <class Span>
  DEVICE void write(const Row& state, const Span& span, const Pack (&in)[INPUTS],
                    size_t offset) const {
    const auto gradient = [&](int i) {
      const float x = in[0][i], square = x * x, g = gated(in, i);
      const float cubic = 3.f * state.cubic.scale[0] * (g - state.projection[0] * (square * x));
      const float quadratic = 2.f * state.cubic.scale[1] * (g - state.projection[1] * square);
      const float linear = state.cubic.scale[2] * (g - state.projection[2] * x);
      return (cubic * x + quadratic) * x + linear;
    };
    if (dx) span.store(dx + offset * parts, result_of<GROUPED>(state.cubic, gradient));
    if (GATED && dup) {
      span.store(dup + offset * parts, result_of<GROUPED>(state.cubic, [&](int i) {
                   return in[1][i] * state.cubic.at(in[0][i]);
                 }));
    }
  }
};

struct GroupSums {
  const float4* partials;
  Destination dweight, dbias;
};

constexpr int GROUP_THREADS = 256;

// A block adds up one group's rows. Any bad end makes every sum NaN.
DEVICE void sum_group(const GroupSums& op, const Coefficients& coefficients) {
  const bool is_bad = coefficients.has_bad_end();
  const size_t group = blockIdx.x, end = is_bad ? 0 : coefficients.start(group + 1);
  Sums<4> sums{};
#pragma unroll 8
  for (size_t row = size_t(coefficients.start(group)) + threadIdx.x; row < end;
       row += GROUP_THREADS) {
    const float4 terms = op.partials[row];
    sums.merge({terms.x, terms.y, terms.z, terms.w});
  }
  sums = reduce_row<BlockBarrier>(sums);
  if (threadIdx.x > 0) return;
  repeat<3>([&](int k) { op.dweight.store(3 * group + k, is_bad ? NAN : sums[k]); });
  op.dbias.store(group, is_bad ? NAN : sums[3]);
}

using GroupedForward = PolyForward</*GATED=*/true, /*GROUPED=*/true>;
using GroupedBackward = PolyBackward</*GATED=*/true, /*GROUPED=*/true>;

ROW_REDUCE(poly_norm_forward, PolyForward<false>)
ROW_REDUCE(poly_norm_backward, PolyBackward<false>)
ROW_REDUCE(poly_norm_mul_forward, PolyForward<true>)
ROW_REDUCE(poly_norm_mul_backward, PolyBackward<true>)
ROW_REDUCE(grouped_poly_norm_mul_forward, GroupedForward)
ROW_REDUCE(grouped_poly_norm_mul_backward, GroupedBackward)
KERNEL(poly_norm_row_groups, GROUP_THREADS, find_groups, Coefficients, size_t)
KERNEL(poly_norm_group_sums, GROUP_THREADS, sum_group, GroupSums, Coefficients)
