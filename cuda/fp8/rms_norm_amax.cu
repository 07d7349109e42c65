// The sublayers' RMSNorm, taking the amax of its output, or of its input's gradient, on the way.
#if __CUDA_ARCH__ >= 890
#include "../norm/norm.cuh"
#include "amax.cuh"

struct TakeAmax {
  template <class Span>
  static DEVICE void see(const Span& span, const Pack& pack) {
    Amax amax;
    amax.add(narrow(pack_of([&](int i) { return span.has(i) ? pack[i] : 0.f; })));
    BlockAmax::add(amax);
  }
};

// src/kernels/norm/cuda.rs mirrors it.
template <class Op>
struct WithScale {
  Op op;
  ScaleTarget target;
};

#define WITH_AMAX(pass)                                                              \
  template <class Span, class Op>                                                    \
  DEVICE void pass##_with_amax(const WithScale<Op>& both, const RowGeometry& rows) { \
    BlockAmax::around(both.target, [&] { pass<Span>(both.op, rows); });              \
  }

WITH_AMAX(row_reduce)
WITH_AMAX(row_and_column_reduce)

template <class Span, class Op>
DEVICE void columns_alone(const WithScale<Op>& both, const RowGeometry& rows) {
  column_reduce<Span>(both.op, rows);
}

using Forward = WithScale<NormForward<false, false, false, TakeAmax>>;
using Backward = WithScale<NormBackward<false, true, TakeAmax>>;

ROW_KERNELS(rms_norm_amax_forward, row_reduce_with_amax, 512, Forward)
ROW_KERNELS(add_rms_norm_amax_backward, row_reduce_with_amax, 512, Backward)
ROW_KERNELS(add_rms_norm_amax_backward_persistent, row_and_column_reduce_with_amax,
            PERSISTENT_THREADS, Backward)
ROW_KERNELS(add_rms_norm_amax_backward_columns, columns_alone, 128, Backward)
#endif
