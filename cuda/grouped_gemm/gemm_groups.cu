// What a grouped GEMM needs beside the product: its plan, and sums over each group's rows.
// src/kernels/grouped_gemm/cuda/mod.rs mirrors the structs.
#include "../common/ids.cuh"
#include "../common/kernel.cuh"
#include "job.cuh"

struct Division {
  Ids ends;  // u32, and at most the rows, which are one less than its limit
  int groups;
  unsigned row_tiles;  // of each result if the groups divide K, and otherwise 0
  unsigned column_tiles;
  unsigned long_rows;  // groups with more go first, longest first, so that none is left to the end
};

DEVICE unsigned sum_of_earlier_threads(unsigned value) {
  __shared__ unsigned warp_totals[WARP];
  const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  unsigned sum = value;
  for (int back = 1; back < WARP; back *= 2) {
    const unsigned earlier = __shfl_up_sync(~0u, sum, back);
    if (lane >= back) sum += earlier;
  }
  if (lane == WARP - 1) warp_totals[warp] = sum;
  __syncthreads();
  for (int earlier = 0; earlier < warp; ++earlier) sum += warp_totals[earlier];
  return sum - value;
}

// One block, with a thread for each group.
DEVICE void make_plan(const Division& division, Plan* plan) {
  __shared__ unsigned lengths[MAX_GROUPS], first_bad;
  start_later_kernel();
  const unsigned group = threadIdx.x, groups = division.groups, all_rows = division.ends.limit - 1;
  const unsigned* ends = static_cast<const unsigned*>(division.ends.data);
  const bool exists = group < groups;
  unsigned start = exists && group > 0 ? ends[group - 1] : 0, end = exists ? ends[group] : 0;
  if (group == 0) first_bad = groups;
  const bool is_bad = end < start || end > all_rows, any_bad = __syncthreads_or(is_bad);
  if (any_bad) {
    if (is_bad) atomicMin(&first_bad, group);
    __syncthreads();
    if (group == first_bad) division.ends.report(end, group, start);
    start = end = 0;
  }

  const unsigned rows = end - start;
  const auto items_of = [&](unsigned rows) {
    const unsigned row_tiles =
        division.row_tiles ? division.row_tiles : tiles_over(rows, TILE_ROWS);
    return Grid{row_tiles, division.column_tiles}.items();
  };
  unsigned place = group, first_item;
  if (division.row_tiles) {
    const unsigned length = lengths[group] = rows > division.long_rows ? rows : 0;
    if (__syncthreads_or(length > 0)) {
      place = 0;
#pragma unroll 8
      for (unsigned other = 0; other < groups; ++other)
        place += lengths[other] + (other < group) > length;
    }
    first_item = place * items_of(rows);
  } else {
    first_item = sum_of_earlier_threads(items_of(rows));
  }
  if (exists) plan->slots[place] = {group, start, rows, first_item};
  if (group + 1 != groups) return;
  const unsigned grouped = division.row_tiles ? groups * items_of(0) : first_item + items_of(rows);
  plan->slots[groups] = {groups, end, all_rows - end, grouped};
  plan->items = grouped + (division.row_tiles ? 0 : items_of(all_rows - end));
  plan->claimed = 0, plan->vacancy = any_bad ? __int_as_float(0x7fffffff) : 0.f;
}

struct GroupSums {
  Matrices terms, sums;
  int columns;
  int by_strips;  // whether the terms are an epilogue's sums over strips of rows
  int accumulates;
};

constexpr int SUM_ROWS = 32;

// A block takes WARP columns of one group, and each of its warps every SUM_ROWS-th row.
DEVICE void sum_groups(const GroupSums& op, const Plan* plan) {
  __shared__ float partials[SUM_ROWS][WARP];
  const unsigned slabs = tiles_over(op.columns, WARP),
                 column = blockIdx.x % slabs * WARP + threadIdx.x;
  const Slot slot = plan->slots[blockIdx.x / slabs];
  const unsigned count = op.by_strips ? tiles_over(slot.rows, STRIP_ROWS) : slot.rows;
  const char* first =
      op.by_strips ? op.terms.at({}, first_strip(slot), column) : op.terms.at(slot, 0, column);
  float sum = 0.f;
  with_type(op.terms.kind, [&](auto* type) {
    const auto* terms = reinterpret_cast<const std::decay_t<decltype(*type)>*>(first);
#pragma unroll 8
    for (size_t row = threadIdx.y; row < (column < op.columns ? count : 0); row += SUM_ROWS) {
      sum += float(terms[row * op.terms.stride]);
    }
  });
  partials[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y > 0 || column >= op.columns || (op.accumulates && count == 0)) return;
  for (int row = 1; row < SUM_ROWS; ++row) sum += partials[row][threadIdx.x];
  char* to = op.sums.at(slot, 0, column);
  store_value(to, op.sums.kind, 0,
              sum + (op.accumulates ? load_value(to, op.sums.kind, 0) : plan->vacancy));
}

KERNEL(plan_groups, MAX_GROUPS, make_plan, Division, Plan*)
KERNEL(sum_over_groups, SUM_ROWS* WARP, sum_groups, GroupSums, Plan*)
