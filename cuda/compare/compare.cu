// Compares a checkpoint's recomputed output with its first. src/kernels/compare/cuda.rs mirrors the
// struct.
#include "../common/elementwise.cuh"
#include "../common/ids.cuh"

// Copies dy, with NaN where the outputs differ.
struct Compare {
  Rows inputs[3];  // the first output, the second, dy
  Rows result;
  Ids reporter;  // only its record of faults is used

  static constexpr int INPUTS = 3;

  template <class Span>
  DEVICE void write(const Span& span, const Pack (&in)[INPUTS]) const {
    bool differs = false;
    span.store(result, pack_of([&](int i) {
                 const bool is_same = in[0][i] == in[1][i] || (isnan(in[0][i]) && isnan(in[1][i]));
                 differs |= !is_same;
                 return is_same ? in[2][i] : NAN;
               }));
    if (differs) reporter.report(0, span.first, 0);
  }
};

ELEMENTWISE(compare, Compare)
