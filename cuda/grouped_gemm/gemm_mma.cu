// The grouped GEMM on the tensor cores of capability 8.0 and later. A block takes one tile, and
// each of its four warps a quarter, which keeps ldmatrix to a quarter of the mma.sync instructions.
#if __CUDA_ARCH__ >= 800 && !defined(DTYPE_F32)
#include "../common/kernel.cuh"
#include "../tile/mma.cuh"
#include "epilogue.cuh"

// Three stages fit the 99 KB of the smaller GPUs, and two blocks an A100's SM.
constexpr int TILE_COLUMNS = 128, THREADS = 128, STAGES = 3, STAGE_BYTES = 4 * BOX_BYTES;
constexpr int FRAGMENTS = BOX / 16;

// A thread's chunks of an operand's two boxes, from step to step.
template <bool TRANSPOSED>
struct Copier {
  static constexpr int APART = THREADS / 8, PER_BOX = BOX / APART;
  const Element* next;
  size_t stride;
  int lines, k;  // what is left of each, from this thread's first chunk on

  DEVICE explicit Copier(const Operand<TRANSPOSED>& from) : stride(from.stride) {
    const int row = threadIdx.x / 8, column = threadIdx.x % 8 * PACK;
    next = from.first + row * stride + column;
    lines = from.extent - (TRANSPOSED ? column : row), k = from.k - (TRANSPOSED ? row : column);
  }

  DEVICE void start(char* boxes) {
    char* own = boxes + chunk_offset(threadIdx.x / 8, threadIdx.x % 8);
    const Element* row = next;
    repeat<2 * PER_BOX>([&](int i) {
      const int box = TRANSPOSED ? i % 2 : i / PER_BOX,
                down = (TRANSPOSED ? i / 2 : i % PER_BOX) * APART;
      const bool exists = TRANSPOSED ? box * BOX < lines && down < k : i * APART < lines && 0 < k;
      copy_chunk_if(exists, own + box * BOX_BYTES + down * BOX_ROW_BYTES,
                    row + TRANSPOSED * box * BOX);
      if (!TRANSPOSED || box) row += APART * stride;
    });
    next = TRANSPOSED ? row : next + BOX, k -= BOX;
  }
};

template <bool A_TRANSPOSED, bool B_TRANSPOSED>
DEVICE void run(const Job& job, int) {
  extern __shared__ __align__(BOX_ALIGNMENT) char memory[];
  Tile tile = job.tile_of_block<TILE_COLUMNS>();
  if (tile.columns <= 0) return;
  Copier<A_TRANSPOSED> a({tile.a, job.a.stride, tile.rows, tile.k});
  Copier<B_TRANSPOSED> b({tile.b, job.b.stride, tile.columns, tile.k});
  const int steps = tiles_over(tile.k, BOX), warp = threadIdx.x / WARP;
  const int row = warp / 2 * BOX, column = warp % 2 * BOX;
  repeat<STAGES - 1>([&](int stage) {
    a.start(memory + stage * STAGE_BYTES), b.start(memory + stage * STAGE_BYTES + 2 * BOX_BYTES);
    commit_copies();
  });

  float products[FRAGMENTS * 32];
  const float empty = job.empty_product(tile);
  repeat<FRAGMENTS * 32>([&](int i) { products[i] = empty; });
  const bool takes_sums = A_TRANSPOSED && tile.sums && column == 0;
  LineSums sums[FRAGMENTS];
  // One set of fragments is multiplied while the other is loaded.
  Fragment lines[2][FRAGMENTS], across[2][FRAGMENTS];
  const auto load = [&](const char* stage, int k) {
    repeat<FRAGMENTS>([&](int i) {
      lines[k % 2][i] = load_fragment<A_TRANSPOSED>(stage + warp / 2 * BOX_BYTES, 16 * i, 16 * k);
      across[k % 2][i] =
          load_fragment<B_TRANSPOSED, true>(stage + (2 + warp % 2) * BOX_BYTES, 16 * i, 16 * k);
    });
  };
  char *stage = memory, *vacant = memory + (STAGES - 1) * STAGE_BYTES;
  await_copy_batches<STAGES - 2>();
  __syncthreads();
  load(stage, 0);
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    repeat<FRAGMENTS>([&](int k) {
      if (k == FRAGMENTS - 1) {
        await_copy_batches<STAGES - 2>();
        __syncthreads();
        vacant = stage;
        stage = stage == memory + (STAGES - 1) * STAGE_BYTES ? memory : stage + STAGE_BYTES;
      }
      load(stage, (k + 1) % FRAGMENTS);
      if (k == 0) a.start(vacant);
      if (k == 1) b.start(vacant + 2 * BOX_BYTES), commit_copies();
      repeat<FRAGMENTS * FRAGMENTS>([&](int n) {
        const int i = n / FRAGMENTS, j = n % FRAGMENTS;
        multiply_fragments(products + 32 * i + 8 * j, lines[k % 2][i], across[k % 2][j]);
      });
      if (takes_sums) repeat<FRAGMENTS>([&](int i) { sums[i].add(lines[k % 2][i]); });
    });
  }
  // The last copies write zeros, which must not land in the epilogue's memory.
  await_copy_batches<0>();
  __syncthreads();
  // Finding it again frees its registers for the mainloop.
  tile = job.tile_of_block<TILE_COLUMNS>();
  if (takes_sums) {
    repeat<FRAGMENTS>([&](int i) {
      sums[i].finish(
          [&](int line, float sum) { job.store_line_sum(tile, row + 16 * i + line, sum); });
    });
  }
  finish_fragments<FRAGMENTS>(job, tile, products, memory + warp * STRIP_BYTES, [&](int strip) {
    return make_int2(row + strip * STRIP_ROWS, column);
  });
}

KERNEL(neither_transposed, THREADS, (run<false, false>), Job, int)
KERNEL(b_transposed, THREADS, (run<false, true>), Job, int)
KERNEL(both_transposed, THREADS, (run<true, true>), Job, int)
#endif
