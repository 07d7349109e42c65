// The sum of two gradients. src/backend/cuda/add.rs mirrors the struct.
#include "elementwise.cuh"

struct Add {
  static constexpr int INPUTS = 2;
  Rows inputs[INPUTS], sum;

  template <class Span>
  DEVICE void write(const Span& span, const Pack (&in)[INPUTS]) const {
    span.store(sum, pack_of([&](int i) { return in[0][i] + in[1][i]; }));
  }
};

ELEMENTWISE(add_gradients, Add)
