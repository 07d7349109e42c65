// Unary functions, their gradients, comparisons and selection. A module of their own spares most
// programs their compilation. src/kernels/strided/formula.rs defines the formulas and their codes.
#include "strided.cuh"

enum Function { EXP, LOG, SIN, COS, ABS, RECIP, SQR, SQRT, ERF, POWF, FLOOR, CEIL, ROUND, SIGN };

// These are long, and once in a module is enough.
static __device__ __noinline__ float sine(float x) { return sinf(x); }
static __device__ __noinline__ float cosine(float x) { return cosf(x); }
static __device__ __noinline__ float power(float x, float exponent) { return powf(x, exponent); }

DEVICE float sign_of(float x) { return float(x > 0.f) - float(x < 0.f); }

#define EACH(code, value) \
  case code:              \
    return pack_of([&](int i) { return value; })

struct Unary {
  static DEVICE Pack apply(const Map& map, const Pack* in) {
    const Pack& x = in[0];
    switch (map.code) {
      EACH(EXP, expf(x[i]));
      EACH(LOG, logf(x[i]));
      EACH(SIN, sine(x[i]));
      EACH(COS, cosine(x[i]));
      EACH(ABS, fabsf(x[i]));
      EACH(RECIP, 1.f / x[i]);
      EACH(SQR, x[i] * x[i]);
      EACH(SQRT, sqrtf(x[i]));
      EACH(ERF, erff(x[i]));
      EACH(POWF, power(x[i], map.constant));
      EACH(FLOOR, floorf(x[i]));
      EACH(CEIL, ceilf(x[i]));
      EACH(ROUND, roundf(x[i]));
      default:
        return pack_of([&](int i) { return sign_of(x[i]); });
    }
  }
};

// From dy, and the function's input or output.
struct UnaryGradient {
  static DEVICE Pack apply(const Map& map, const Pack* in) {
    const Pack &dy = in[0], &saved = in[1];
    switch (map.code) {
      EACH(LOG, dy[i] / saved[i]);
      EACH(SIN, dy[i] * cosine(saved[i]));
      EACH(COS, -dy[i] * sine(saved[i]));
      EACH(ABS, dy[i] * sign_of(saved[i]));
      EACH(RECIP, -dy[i] * (saved[i] * saved[i]));
      EACH(SQRT, dy[i] / (2.f * saved[i]));
      EACH(ERF, dy[i] * 1.12837917f * expf(-saved[i] * saved[i]));
      default:
        return pack_of(
            [&](int i) { return dy[i] * map.constant * power(saved[i], map.constant - 1.f); });
    }
  }
};

// The code has a bit for each outcome that counts as true: less, equal, greater, unordered.
struct Compare {
  static DEVICE Pack apply(const Map& map, const Pack* in) {
    return pack_of([&](int i) {
      const float a = in[0][i], b = in[1][i];
      return map.code & (a < b ? 1 : a == b ? 2 : a > b ? 4 : 8) ? 1.f : 0.f;
    });
  }
};

struct Select {
  static DEVICE Pack apply(const Map&, const Pack* in) {
    return pack_of([&](int i) { return in[0][i] != 0.f ? in[1][i] : in[2][i]; });
  }
};

STRIDED(unary, Unary, 1)
STRIDED(unary_gradient, UnaryGradient, 2)
STRIDED(compare, Compare, 2, uint8_t)
STRIDED(select, Select, 3, Element, Element, uint8_t)
