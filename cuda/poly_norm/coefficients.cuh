// PolyNorm's weight and bias: one set for all rows, or one for each group of rows.
// src/kernels/poly_norm/cuda.rs mirrors `Coefficients`.
#pragma once
#include "../common/ids.cuh"
#include "../common/kernel.cuh"
#include "../common/layout.cuh"

// A row's output before `up`, as a cubic in x.
struct Cubic {
  float scale[3], bias;
  float validity;  // 1, or 0 for a row in no group, or NaN if the ends are bad

  DEVICE float at(float x) const { return ((scale[0] * x + scale[1]) * x + scale[2]) * x + bias; }
};

struct Coefficients {
  Parameter weight, bias;  // [groups, 3], [groups, 1]
  Ids ends;                // u32, and at most the rows, which are one less than its limit
  int* row_groups;         // each row's group, or Ids::NOTHING, or Ids::BAD
  unsigned groups;

  DEVICE unsigned start(unsigned group) const {
    return group > 0 ? static_cast<const unsigned*>(ends.data)[group - 1] : 0;
  }

  DEVICE bool is_bad(unsigned group) const {
    return start(group + 1) < start(group) || start(group + 1) >= ends.limit;
  }

  // The whole block must call it.
  DEVICE bool has_bad_end() const {
    bool found = false;
    for (unsigned group = threadIdx.x; group < groups; group += blockDim.x) found |= is_bad(group);
    return __syncthreads_or(found);
  }

  template <bool GROUPED>
  DEVICE Cubic of_row(size_t row) const {
    const int found = GROUPED ? row_groups[row] : 0, group = max(found, 0);
    const float validity = found >= 0 ? 1.f : found == Ids::BAD ? NAN : 0.f;
    return {
        {weight[3 * group], weight[3 * group + 1], weight[3 * group + 2]}, bias[group], validity};
  }
};

// A thread for each row. Searching once here keeps the loads of the ends out of the rows' kernels.
DEVICE void find_groups(const Coefficients& op, const size_t& rows) {
  start_later_kernel();
  const size_t row = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
  const bool is_bad = op.has_bad_end();
  if (row >= rows) return;
  unsigned group = 0;
  for (unsigned end = op.groups; group < end;) {
    const unsigned middle = (group + end) / 2;
    if (op.start(middle + 1) <= row) {
      group = middle + 1;
    } else {
      end = middle;
    }
  }
  op.row_groups[row] = is_bad ? Ids::BAD : group < op.groups ? group : Ids::NOTHING;
  if (!is_bad || row > 0) return;
  for (group = 0; !op.is_bad(group);) ++group;
  op.ends.report(op.start(group + 1), group, op.start(group));
}
