// The grouped GEMM in plain f32 arithmetic: for f32, any alignment, and any GPU. A block takes one
// tile, and each thread 8 x 8 of it, in the places that the epilogue expects.
#include "../common/kernel.cuh"
#include "epilogue.cuh"

constexpr int SIDE = TILE_ROWS, THREADS = 256, STEP = 16, LOADS = SIDE * STEP / THREADS;

// One step of an operand, [STEP, SIDE]. The padding spreads a column over the banks.
using Panel = float[STEP][SIDE + 4];

// A thread's share of each step of an operand, with neighbouring lanes on neighbouring elements.
struct Loader {
  const Element* next;
  size_t between_loads, between_steps;
  int line, k, line_gap, depth_gap;
  Element loaded[LOADS];

  DEVICE Loader(const Element* first, size_t stride, bool transposed)
      : line(transposed ? threadIdx.x % SIDE : threadIdx.x / STEP),
        k(transposed ? threadIdx.x / SIDE : threadIdx.x % STEP),
        line_gap(transposed ? 0 : THREADS / STEP),
        depth_gap(transposed ? THREADS / SIDE : 0) {
    next = first + (transposed ? k * stride + line : line * stride + k);
    between_loads = (line_gap + depth_gap) * stride,
    between_steps = transposed ? STEP * stride : STEP;
  }

  DEVICE void load(int lines, int depth_left) {
    repeat<LOADS>([&](int i) {
      const bool exists = line + i * line_gap < lines && k + i * depth_gap < depth_left;
      loaded[i] = exists ? next[i * between_loads] : Element(0.f);
    });
    next += between_steps;
  }

  template <class Position>
  DEVICE void store(Panel& panel, Position position) const {
    repeat<LOADS>(
        [&](int i) { panel[k + i * depth_gap][position(line + i * line_gap)] = loaded[i]; });
  }
};

// Lines are reordered in a panel, so that a warp reads its threads' fours from different banks.
DEVICE int row_position(int row) { return row / 16 * 16 + row % 4 * 4 + row % 16 / 4; }
DEVICE int column_position(int column) {
  return column / 64 * 64 + column % 8 / 4 * 32 + column % 64 / 8 * 4 + column % 4;
}

DEVICE Piece two_fours(const float* first, int gap) {
  const float4 low = *reinterpret_cast<const float4*>(first),
               high = *reinterpret_cast<const float4*>(first + gap);
  return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
}

DEVICE void run(const Job& job, int) {
  __shared__ __align__(16) Panel a_panels[2], b_panels[2];
  __shared__ Tile tile;
  if (threadIdx.x < WARP) {
    const Tile found = job.tile_of_block<SIDE>();
    if (threadIdx.x == 0) tile = found;
  }
  __syncthreads();
  if (tile.columns <= 0) return;
  const int warp = threadIdx.x / WARP, row = warp / 2 * 32, column = warp % 2 * STRIP_COLUMNS;
  const int a_at = row_position(row + Strip::row_of(0)),
            b_at = column_position(column + Strip::column());
  const bool takes_sums = job.a_transposed && tile.sums && threadIdx.x < SIDE;
  Loader a(tile.a, job.a.stride, job.a_transposed), b(tile.b, job.b.stride, job.b_transposed);

  Strip strips[2];
  const float empty = job.empty_product(tile);
  repeat<2>([&](int s) { strips[s].for_each([&](float& value, int, int) { value = empty; }); });
  float sum = 0.f;
  a.load(tile.rows, tile.k), b.load(tile.columns, tile.k);
#pragma unroll 1
  for (int left = tile.k, side = 0; left > 0; left -= STEP, side ^= 1) {
    a.store(a_panels[side], row_position), b.store(b_panels[side], column_position);
    __syncthreads();
    a.load(tile.rows, left - STEP), b.load(tile.columns, left - STEP);
    if (takes_sums) {
      float part = 0.f;
      repeat<STEP>([&](int k) { part += a_panels[side][k][row_position(threadIdx.x)]; });
      sum += part;
    }
    if (row >= tile.rows) continue;
    repeat<STEP>([&](int k) {
      const Piece down = two_fours(a_panels[side][k] + a_at, 16),
                  across = two_fours(b_panels[side][k] + b_at, 32);
      repeat<2>([&](int s) {
        strips[s].for_each(
            [&](float& value, int p, int i) { value = fmaf(down[4 * s + p], across[i], value); });
      });
    });
  }
  if (takes_sums) job.store_line_sum(tile, threadIdx.x, sum);
#pragma unroll 1
  for (int s = 0; s < 2; ++s, strips[0] = strips[1]) {
    finish_strip<false>(job, tile, row + s * STRIP_ROWS, column, strips[0]);
  }
}

MIN_BLOCKS_KERNEL(any_layout, THREADS, 2, run, Job, int)
