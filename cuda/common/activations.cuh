// Each activation's `value(x)`, and its `gradient(dy, saved)`, where `saved` is the input unless
// noted. src/activation/formulas.rs has the same for the CPU.
#pragma once
#include "math.cuh"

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
