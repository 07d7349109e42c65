// The logits' gradient for linear_cross_entropy on Hopper, without a pass over the logits.
// src/kernels/cross_entropy/cuda/exp_epilogue.rs mirrors the structs.
//
// The product's epilogue writes e^(logit - the target's logit), for which bf16 has the range. With
// the target's element corrected, a row of those is the gradient but for one factor, and that is
// applied to the small matrices instead. If any row's sum is too large, `overflowed` opens the gate
// of the ordinary kernels, which then write the whole chunk's gradient again.
#include "../common/kernel.cuh"
#include "../common/reduce.cuh"
#include "../common/run.cuh"
#include "objective.cuh"

// A loss of 55. It leaves the factors, and their products with the hidden states, normal numbers.
constexpr float LARGEST_SUM = 0x1p80f;

struct Work {
  Rows hidden, weight;
  size_t width, rows;
  float* shifts;
  const float* sums;  // [tiles, rows]
  size_t tiles;
  Element* exps;
  Stats* stats;
  float* factors;
  int* overflowed;
  Incoming incoming;
};

// A warp for each row. One without a target gets exponentials of zero.
DEVICE void find_shifts(const Loss& loss, const Work& work) {
  const size_t row = size_t(blockIdx.x) * blockDim.y + threadIdx.y;
  if (row >= work.rows) return;
  const long long target = loss.target(row);
  Sums<1> logit{};
  const Element *hidden = work.hidden[row], *weight = work.weight[max(target, 0ll)];
#pragma unroll 4
  for (size_t i = threadIdx.x * PACK; i < work.width; i += WARP * PACK) {
    const Run<PACK> a = load_run<PACK>(hidden + i), b = load_run<PACK>(weight + i);
    logit[0] += sum_of([&](int k) { return a[k] * b[k]; });
  }
  logit = reduce_lanes(logit, WARP, WARP);
  if (threadIdx.x > 0) return;
  work.shifts[row] = target < 0 ? INFINITY : float(Element(logit[0]));
  if (row == 0) *work.overflowed = 0;
}

// threadIdx.x runs over rows, and threadIdx.y over their partial sums.
DEVICE void find_factors(const Loss& loss, const Work& work) {
  const size_t row = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
  Sums<1> total{};
  if (row < work.rows) {
#pragma unroll 8
    for (size_t tile = threadIdx.y; tile < work.tiles; tile += blockDim.y) {
      total[0] += work.sums[tile * work.rows + row];
    }
  }
  const float sum = reduce_across(total)[0];
  if (threadIdx.y > 0 || row >= work.rows) return;
  const long long target = loss.target(row);
  if (target < 0) {
    work.stats[row] = loss.stats(target, 0.f, {}), work.factors[row] = 0.f;
    if (sum != 0.f) *work.overflowed = 1;
    return;
  }

  // The product may have rounded the target's logit the other way.
  Element* of_target = work.exps + row * loss.targets.limit + target;
  const float shift = work.shifts[row], chosen = Element(shift + logf(*of_target));
  const Stats stats = loss.stats(target, chosen, {shift, sum});
  const float own = stats.mass == stats.weight ? sum : sum * stats.weight / stats.mass;
  *of_target = exponential(chosen - shift) - own;
  work.stats[row] = stats, work.factors[row] = work.incoming[row] * stats.mass / sum;
  if (!(sum < LARGEST_SUM && sum * LARGEST_SUM > 1.f && fabsf(own) < LARGEST_SUM)) {
    *work.overflowed = 1;
  }
}

struct Scaling {
  const Element* from;
  Element* to;
  const float* factors;
  const int* overflowed;
};

// A block for each row.
DEVICE void scale_rows(const Scaling& op, const size_t& width) {
  const float factor = *op.overflowed ? 1.f : op.factors[blockIdx.x];
  for (size_t i = threadIdx.x * PACK; i < width; i += blockDim.x * PACK) {
    Run<PACK> run = load_run<PACK>(op.from + blockIdx.x * width + i);
    for_pack([&](int k) { run[k] *= factor; });
    store_run(op.to + blockIdx.x * width + i, run);
  }
}

KERNEL(shifts, ACROSS_THREADS, find_shifts, Loss, Work)
KERNEL(factors, ACROSS_THREADS, find_factors, Loss, Work)
KERNEL(scaled, ACROSS_THREADS, scale_rows, Scaling, size_t)
