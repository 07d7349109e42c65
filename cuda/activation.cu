// Activations, alone and as gates. src/activation/cuda.rs mirrors the structs.
#include "common/activations.cuh"
#include "common/map.cuh"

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

template <class Formula, bool GATED>
struct Backward {
  Rows inputs[3];   // dy, saved, up
  Rows dx, dup, y;  // the data is null if it is not wanted; y is a gate's output again
  Formula formula;

  static constexpr int INPUTS = 2 + GATED;

  template <class Span>
  DEVICE void write(const Span& span, const Pack (&in)[INPUTS]) const {
    const Pack &dy = in[0], &saved = in[1], &up = in[INPUTS - 1];
    // Both come before either branch, so that they share the formula's exponential.
    const Pack through_x =
        pack_of([&](int i) { return formula.gradient(GATED ? dy[i] * up[i] : dy[i], saved[i]); });
    const Pack value = pack_of([&](int i) { return formula.value(saved[i]); });
    if (!GATED || dx.data) span.store(dx, through_x);
    if (GATED && dup.data) span.store(dup, pack_of([&](int i) { return dy[i] * value[i]; }));
    if (GATED && y.data) span.store(y, pack_of([&](int i) { return value[i] * up[i]; }));
  }
};

#define KERNELS(name, Formula, gated)               \
  using name##_Forward = Forward<Formula, gated>;   \
  using name##_Backward = Backward<Formula, gated>; \
  MAP(name##_forward, name##_Forward)               \
  MAP(name##_backward, name##_Backward)

#define ACTIVATION(name, Formula) KERNELS(name, Formula, false)
#define ACTIVATION_AND_GATE(name, Formula) \
  ACTIVATION(name, Formula) KERNELS(name##_mul, Formula, true)

ACTIVATION_AND_GATE(gelu, GeluTanh)
ACTIVATION_AND_GATE(gelu_erf, GeluErf)
ACTIVATION_AND_GATE(silu, Silu)
ACTIVATION(sigmoid, Sigmoid)
ACTIVATION(tanh, Tanh)
ACTIVATION(threshold, Threshold)
