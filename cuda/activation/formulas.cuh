// Each activation's `value(x)`, and its `gradient(dy, saved)`, where `saved` is the input unless
// noted. src/kernels/activation/formulas.rs has the same for the CPU.
#pragma once
#include "../common/math.cuh"

struct GeluTanh {
  // x (1 + tanh(u)) / 2 is x logistic(2u), with 2u = x (LINEAR + CUBIC x^2).
  static constexpr float LINEAR = 1.59576912f, CUBIC = 0.0713548163f;

  // Far past saturation, the cap only keeps infinity from meeting zero.
  static DEVICE float square(float x) { return fminf(x * x, 1e4f); }
  static DEVICE Curve gate(float x) { return logistic(x * fmaf(square(x), CUBIC, LINEAR)); }

  DEVICE float value(float x) const { return x * gate(x).value; }
  DEVICE float gradient(float dy, float x) const {
    const Curve curve = gate(x);
    return dy * fmaf(x * curve.slope, fmaf(square(x), 3.f * CUBIC, LINEAR), curve.value);
  }
};

// x times a distribution function of x.
template <Curve (*GATE)(float)>
struct SelfGated {
  DEVICE float value(float x) const { return x * GATE(x).value; }
  DEVICE float gradient(float dy, float x) const {
    const Curve curve = GATE(x);
    return dy * fmaf(x, curve.slope, curve.value);
  }
};

using GeluErf = SelfGated<normal>;
using Silu = SelfGated<logistic>;

struct Sigmoid {
  DEVICE float value(float x) const { return logistic(x).value; }
  DEVICE float gradient(float dy, float y) const { return dy * fmaf(-y, y, y); }
};

struct Tanh {
  DEVICE float value(float x) const { return tanhf(x); }
  DEVICE float gradient(float dy, float y) const { return dy * fmaf(-y, y, 1.f); }
};

struct Threshold {
  float threshold, replacement;

  DEVICE float value(float x) const { return x <= threshold ? replacement : x; }
  DEVICE float gradient(float dy, float x) const { return x <= threshold ? 0.f : dy; }
};

struct SquaredRelu {
  DEVICE float value(float x) const { return x <= 0.f ? 0.f : x * x; }
  DEVICE float gradient(float dy, float x) const { return x <= 0.f ? 0.f : dy * x * 2.f; }
};

// Unlike fminf and fmaxf, the comparisons keep NaN.
struct Relu6 {
  DEVICE float value(float x) const { return x <= 0.f ? 0.f : x > 6.f ? 6.f : x; }
  DEVICE float gradient(float dy, float x) const { return x > 0.f && x < 6.f ? dy : 0.f; }
};

struct HardSigmoid {
  DEVICE float value(float x) const { return Relu6().value(x + 3.f) * (1.f / 6.f); }
  DEVICE float gradient(float dy, float x) const { return fabsf(x) < 3.f ? dy * (1.f / 6.f) : 0.f; }
};

struct HardSwish {
  DEVICE float value(float x) const { return x * HardSigmoid().value(x); }
  DEVICE float gradient(float dy, float x) const {
    return x <= -3.f ? 0.f : x >= 3.f ? dy : dy * fmaf(x, 1.f / 3.f, 0.5f);
  }
};

using Mish = SelfGated<tanh_of_softplus>;

// ELU and SELU: a factor for e^x - 1 up to zero, and one for x above.
struct Elu {
  float below, above;

  DEVICE float value(float x) const {
    const float curved = exponential_minus_one(x) * below;
    return x > 0.f ? x * above : curved;
  }
  DEVICE float gradient(float dy, float x) const {
    const float curved = exponential(x) * below;
    return dy * (x > 0.f ? above : curved);
  }
};

struct LeakyRelu {
  float slope;

  DEVICE float value(float x) const { return x > 0.f ? x : x * slope; }
  DEVICE float gradient(float dy, float x) const { return x > 0.f ? dy : dy * slope; }
};

// Softplus with a sign of 1. With -1 it is mirrored in both axes, which gives log-sigmoid.
struct Softplus {
  float sign;

  // A NaN that fmaxf drops is still in the logarithm.
  DEVICE float value(float x) const {
    return (fmaxf(x * sign, 0.f) + log_of_one_plus(exponential(-fabsf(x)))) * sign;
  }
  DEVICE float gradient(float dy, float x) const { return dy * logistic(x * sign).value; }
};
