// The grouped GEMM on the tensor cores of capability 8.0 and later. A block takes one tile, and
// each of its warps 32 x 64 of it.
#if __CUDA_ARCH__ >= 800 && !defined(DTYPE_F32)
#include "../common/kernel.cuh"
#include "../tile/mma.cuh"
#include "epilogue.cuh"

// Three stages fit the 99 KB of the smaller GPUs.
constexpr int TILE_COLUMNS = 128, THREADS = 256, STAGES = 3, STAGE_BYTES = 4 * BOX_BYTES;

template <bool A_TRANSPOSED, bool B_TRANSPOSED>
DEVICE void run(const Job& job, int) {
  extern __shared__ __align__(BOX_ALIGNMENT) char memory[];
  const Tile tile = job.tile_of_block<TILE_COLUMNS>();
  if (tile.columns <= 0) return;
  const Operand<A_TRANSPOSED> a{tile.a, job.a.stride, tile.rows, tile.k};
  const Operand<B_TRANSPOSED> b{tile.b, job.b.stride, tile.columns, tile.k};
  const int steps = tiles_over(tile.k, BOX), warp = threadIdx.x / WARP;
  const int row = warp / 2 * 32, column = warp % 2 * BOX;
  const auto box = [&](int step, int i) {
    return memory + step % STAGES * STAGE_BYTES + i * BOX_BYTES;
  };
  const auto start_copies = [&](int step) {
    if (step < steps) {
      repeat<2>([&](int i) {
        start_box_copy<THREADS>(box(step, i), a.window(i, step));
        start_box_copy<THREADS>(box(step, 2 + i), b.window(i, step));
      });
    }
    commit_copies();
  };

  float products[2 * 32];
  const float empty = job.empty_product(tile);
  repeat<2 * 32>([&](int i) { products[i] = empty; });
  const bool takes_sums = A_TRANSPOSED && tile.sums && column == 0;
  LineSums sums[2];
  repeat<STAGES - 1>(start_copies);
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    await_copy_batches<STAGES - 2>();
    __syncthreads();
    start_copies(step + STAGES - 1);
    if (row >= tile.rows) continue;
    repeat<BOX / 16>([&](int k) {
      Fragment lines[2];
      repeat<2>([&](int i) {
        lines[i] = load_fragment<A_TRANSPOSED>(box(step, row / BOX), row % BOX + 16 * i, 16 * k);
        if (takes_sums) sums[i].add(lines[i]);
      });
      repeat<4>([&](int j) {
        const Fragment across =
            load_fragment<B_TRANSPOSED, true>(box(step, 2 + warp % 2), 16 * j, 16 * k);
        repeat<2>([&](int i) { multiply_fragments(products + 32 * i + 8 * j, lines[i], across); });
      });
    });
  }
  __syncthreads();
  finish_fragments<2>(job, tile, products, memory + warp * STRIP_BYTES,
                      [&](int strip) { return make_int2(row + strip * STRIP_ROWS, column); });
  if (!takes_sums) return;
  repeat<2>([&](int i) {
    sums[i].finish(
        [&](int line, float sum) { job.store_line_sum(tile, row + 16 * i + line, sum); });
  });
}

KERNEL(neither_transposed, THREADS, (run<false, false>), Job, int)
KERNEL(b_transposed, THREADS, (run<false, true>), Job, int)
KERNEL(both_transposed, THREADS, (run<true, true>), Job, int)
#endif
