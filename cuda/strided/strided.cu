// Copies, casts and arithmetic. src/kernels/strided/formula.rs defines the formulas and their
// codes.
#include "strided.cuh"

template <int TERMS>
struct Sum {
  static DEVICE Pack apply(const Map& map, const Pack* in) {
    return pack_of([&](int i) {
      float sum = map.constant;
      repeat<TERMS>([&](int k) { sum = fmaf(in[k][i], map.factors[k], sum); });
      return sum;
    });
  }
};

struct Binary {
  enum Code { MUL, DIV, MAXIMUM, MINIMUM };

  static DEVICE Pack apply(const Map& map, const Pack* in) {
    const Pack &a = in[0], &b = in[1];
    if (map.code == MUL) return pack_of([&](int i) { return a[i] * map.factors[0] * b[i]; });
    if (map.code == DIV) return pack_of([&](int i) { return a[i] / b[i]; });
    const float sign = map.code == MAXIMUM ? 1.f : -1.f;
    return pack_of([&](int i) { return sign * maximum_or_nan(sign * a[i], sign * b[i]); });
  }
};

STRIDED_AND_TILED(sum1, Sum<1>, 1)
STRIDED_AND_TILED(sum2, Sum<2>, 2)
STRIDED_AND_TILED(binary, Binary, 2)
STRIDED(sum3, Sum<3>, 3)
STRIDED(sum4, Sum<4>, 4)

#ifndef DTYPE_F32
STRIDED_AND_TILED(sum1_to_f32, Sum<1>, 1, float)
STRIDED_AND_TILED(sum1_from_f32, Sum<1>, 1, Element, float)
STRIDED(sum4_to_f32, Sum<4>, 4, float)
#endif
