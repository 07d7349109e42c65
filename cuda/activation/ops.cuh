// The two passes of any activation, alone and as a gate. src/kernels/activation/cuda.rs mirrors the
// structs.
#pragma once
#include "../common/elementwise.cuh"
#include "formulas.cuh"

// y = f(x), times `up` if GATED.
template <class Formula, bool GATED>
struct Forward {
  Rows inputs[2];  // x, up
  Rows y;
  Formula formula;

  static constexpr int INPUTS = 1 + GATED;

  template <class Span>
  DEVICE void write(const Span& span, const Pack (&in)[INPUTS]) const {
    span.store(y, pack_of([&](int i) {
                 const float value = formula.value(in[0][i]);
                 return GATED ? value * in[INPUTS - 1][i] : value;
               }));
  }
};

// If WRITES_Y, a gate also writes its output again. Without that, 32 registers are just enough, and
// an SM holds two blocks.
template <class Formula, bool GATED, bool WRITES_Y = false>
struct Backward {
  Rows inputs[3];   // dy, saved, up
  Rows dx, dup, y;  // the data is null if it is not wanted
  Formula formula;

  static constexpr int INPUTS = 2 + GATED;

  template <class Span>
  DEVICE void write(const Span& span, const Pack (&in)[INPUTS]) const {
    const Pack &dy = in[0], &saved = in[1], &up = in[INPUTS - 1];
    // Both come before either branch, so that they share the formula's exponential.
    const Pack through_x =
        pack_of([&](int i) { return formula.gradient(GATED ? dy[i] * up[i] : dy[i], saved[i]); });
    const Pack through_up = pack_of([&](int i) { return dy[i] * formula.value(saved[i]); });
    if (WRITES_Y) span.store(y, pack_of([&](int i) { return formula.value(saved[i]) * up[i]; }));
    if (!GATED || dx.data) span.store(dx, through_x);
    if (GATED && dup.data) span.store(dup, through_up);
  }
};

#define ELEMENTWISE_OF(name, ...) \
  using name##_Op = __VA_ARGS__;  \
  ELEMENTWISE(name, name##_Op)

#define ACTIVATION(name, Formula)                         \
  ELEMENTWISE_OF(name##_forward, Forward<Formula, false>) \
  ELEMENTWISE_OF(name##_backward, Backward<Formula, false>)

#define ACTIVATION_AND_GATE(name, Formula)                     \
  ACTIVATION(name, Formula)                                    \
  ELEMENTWISE_OF(name##_mul_forward, Forward<Formula, true>)   \
  ELEMENTWISE_OF(name##_mul_backward, Backward<Formula, true>) \
  ELEMENTWISE_OF(name##_mul_backward_and_output, Backward<Formula, true, true>)
