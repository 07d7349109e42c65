// Scalar functions, cheap enough to leave a kernel bound by memory. src/backend/cpu/math.rs mirrors
// them.
#pragma once
#include "element.cuh"

constexpr float LOG2_E = 1.44269504f;

// 1 / v to one unit in the last place; division would spend five more instructions on subnormals.
DEVICE float reciprocal(float v) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(v));
  return result;
}

// 1 / sqrt(v). The Newton step removes the hardware's error of two units in the last place, which
// gradients would cube. It also turns an overflowed sum into NaN, where 0 would hide it.
DEVICE float inverse_sqrt(float v) {
  const float rough = rsqrtf(v);
  return fmaf(0.5f * rough, fmaf(-v * rough, rough, 1.f), rough);
}

// 2^v to two units in the last place. Subnormal results are 0.
DEVICE float power_of_two(float v) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(v));
  return result;
}

// e^v. Scaling the argument adds as much error as rounding it would.
DEVICE float exponential(float v) { return power_of_two(v * LOG2_E); }

// e^v - 1 for v <= 0. Near zero, where that would cancel, it is Taylor's series.
DEVICE float exponential_minus_one(float v) {
  float rest = fmaf(v, 1.f / 40320.f, 1.f / 5040.f);
  rest = fmaf(fmaf(fmaf(rest, v, 1.f / 720.f), v, 1.f / 120.f), v, 1.f / 24.f);
  rest = fmaf(fmaf(rest, v, 1.f / 6.f), v, 0.5f);
  const float far = exponential(v) - 1.f;
  return v > -0.5f ? fmaf(v * v, rest, v) : far;
}

// ln(1 + v) from 0 to 1, as 2 atanh(s) with s = v / (2 + v). The polynomial is a minimax fit with a
// relative error of 6e-9.
DEVICE float log_of_one_plus(float v) {
  const float twice = v * reciprocal(fmaf(v, 0.5f, 1.f)), square = twice * twice;
  const float rest =
      ((0.0005471094f * square + 0.0021876409f) * square + 0.012506727f) * square + 0.08333302f;
  return fmaf(twice * square, rest, twice);
}

// To some four units in the last place, and unlike `tanhf` without a branch, so that many overlap.
// The polynomial is a minimax fit with a relative error of 8e-8.
DEVICE float hyperbolic_tangent(float v) {
  const float square = v * v;
  const float rest =
      ((0.015612414f * square - 0.052211676f) * square + 0.13313115f) * square - 0.33332598f;
  const float far = fmaf(-2.f, reciprocal(1.f + power_of_two(v * (2.f * LOG2_E))), 1.f);
  return square < 0.36f ? fmaf(v * square, rest, v) : far;
}

// A distribution function and its derivative at one point.
struct Curve {
  float value, slope;
};

// 1 / (1 + e^-z). Both tails keep their relative accuracy, and nothing overflows.
DEVICE Curve logistic(float z) {
  const float small = exponential(-fabsf(z));
  const float upper = reciprocal(1.f + small), lower = small * upper;
  return {z < 0.f ? lower : upper, lower * upper};
}

// tanh(ln(1 + e^x)), which gates Mish. With e^x = a / b it is a ratio of quadratics, and neither of
// the two is above 1.
DEVICE Curve tanh_of_softplus(float x) {
  const float small = exponential(-fabsf(x));
  const float a = x <= 0.f ? small : 1.f, b = x <= 0.f ? 1.f : small;
  const float numerator = a * fmaf(b, 2.f, a), inverse = reciprocal(fmaf(b + b, b, numerator));
  const float share = (b + b) * inverse;
  return {numerator * inverse, a * (a + b) * share * share};
}

// The standard normal distribution. Its tail is e^(-x^2/2) times a rational function of |x|, a
// minimax fit whose relative error is below 1e-7 (1 + x^2/4).
DEVICE Curve normal(float x) {
  // The bell is zero by the cap, and carries the NaN that the cap drops.
  const float a = fminf(fabsf(x), 14.f);
  const float numerator = ((0.014609406f * a + 0.10914916f) * a + 0.343762f) * a + 0.5f;
  const float denominator =
      (((0.036631465f * a + 0.27322385f) * a + 0.90351945f) * a + 1.4854052f) * a + 1.f;
  const float bell = power_of_two(x * x * (-0.5f * LOG2_E));
  const float tail = numerator * reciprocal(denominator) * bell;
  return {x < 0.f ? tail : 1.f - tail, bell * 0.39894228f};
}
