// A batched GEMM whose rows need not start on 16-byte boundaries, as in attention over 197 tokens.
// cuBLAS has only slow kernels for odd lengths. src/kernels/matmul/unaligned.rs mirrors the
// structs.
#if __CUDA_ARCH__ >= 800 && !defined(DTYPE_F32)
#include "../common/divisor.cuh"
#include "../common/kernel.cuh"
#include "../tile/mma.cuh"
#include "../tile/row_tile.cuh"

// Dense matrices, `step` elements apart.
struct Matrices {
  Element* data;
  size_t step;
  int stride, is_aligned;
};

struct Batch {
  Matrices a, b, product;
};

struct Tiles {
  int rows, columns, k;
  Divisor across, down;
};

constexpr int THREADS = 128, ROW_STEP = THREADS / BOX, PER_THREAD = BOX / ROW_STEP;

// Calls `body(i, address, is_inside)` for a thread's elements of a window. A warp runs along a row,
// so its accesses coalesce at any alignment.
template <class Body>
DEVICE void for_window(const Window& window, Body body) {
  const int column = threadIdx.x % BOX, row = threadIdx.x / BOX;
  const int rows = column < window.columns ? window.rows - row : 0;
  Element* at = const_cast<Element*>(window.first) + row * window.stride + column;
  repeat<PER_THREAD>([&](int i) {
    body(i, at, i * ROW_STEP < rows);
    at += ROW_STEP * window.stride;
  });
}

DEVICE Element& element_in(char* box, int i) {
  const int column = threadIdx.x % BOX, row = threadIdx.x / BOX + i * ROW_STEP;
  return reinterpret_cast<Element*>(box + chunk_offset(row, column / PACK))[column % PACK];
}

DEVICE void copy_elements(char* box, const Window& from) {
  Element values[PER_THREAD];
  for_window(from,
             [&](int i, Element* at, bool is_inside) { values[i] = is_inside ? *at : Element(); });
  repeat<PER_THREAD>([&](int i) { element_in(box, i) = values[i]; });
}

// A block takes 64 x 64 of one product, and a warp a quarter of that. Other blocks hide its loads.
template <bool A_TRANSPOSED, bool B_TRANSPOSED>
DEVICE void multiply(const Batch& batch, const Tiles& tiles) {
  __shared__ alignas(BOX_ALIGNMENT) char boxes[2][BOX_BYTES];
  const auto [line, across] = tiles.across.divide(blockIdx.x);
  const auto [matrix, down] = tiles.down.divide(line);
  const auto first = [matrix = matrix](const Matrices& all) {
    return all.data + matrix * all.step;
  };
  const Operand<A_TRANSPOSED> a{first(batch.a), size_t(batch.a.stride), tiles.rows, tiles.k};
  const Operand<B_TRANSPOSED> b{first(batch.b), size_t(batch.b.stride), tiles.columns, tiles.k};
  const int warp = threadIdx.x / WARP, first_row = warp / 2 * 32, first_column = warp % 2 * 32;

  float products[2][2][8] = {};
  for (int step = 0; step * BOX < tiles.k; ++step) {
    if (batch.a.is_aligned)
      start_rows_copy<BOX, THREADS>(RowTile<BOX>{boxes[0]}, a.window(down, step));
    if (batch.b.is_aligned)
      start_rows_copy<BOX, THREADS>(RowTile<BOX>{boxes[1]}, b.window(across, step));
    if (!batch.a.is_aligned) copy_elements(boxes[0], a.window(down, step));
    if (!batch.b.is_aligned) copy_elements(boxes[1], b.window(across, step));
    await_own_copies();
    __syncthreads();
    repeat<BOX / 16>([&](int k) {
      if (step * BOX + 16 * k >= tiles.k) return;
      Fragment lines[2];
      repeat<2>([&](int i) {
        lines[i] = load_fragment<A_TRANSPOSED>(boxes[0], first_row + 16 * i, 16 * k);
      });
      repeat<2>([&](int j) {
        const Fragment right =
            load_fragment<B_TRANSPOSED, true>(boxes[1], first_column + 16 * j, 16 * k);
        repeat<2>([&](int i) { multiply_fragments(products[i][j], lines[i], right); });
      });
    });
    __syncthreads();
  }

  // The result passes through a box too, so that whole rows leave together.
  const int lane = threadIdx.x % WARP;
  repeat<4>([&](int quarter) {
    const Fragment fragment = round_fragment(products[quarter / 2][quarter % 2]);
    repeat<4>([&](int word) {
      const int row = first_row + quarter / 2 * 16 + word % 2 * 8 + lane / 4;
      char* chunk = boxes[0] + chunk_offset(row, first_column / PACK + quarter % 2 * 2 + word / 2);
      reinterpret_cast<unsigned*>(chunk)[lane % 4] = fragment.words[word];
    });
  });
  __syncthreads();
  const Operand<false> product{first(batch.product), size_t(batch.product.stride), tiles.rows,
                               tiles.columns};
  for_window(product.window(down, across), [&](int i, Element* at, bool is_inside) {
    if (is_inside) *at = element_in(boxes[0], i);
  });
}

// Each name says whether `a` and `b` are stored by rows or by columns.
MIN_BLOCKS_KERNEL(rows_by_rows, THREADS, 5, (multiply<false, true>), Batch, Tiles)
MIN_BLOCKS_KERNEL(rows_by_columns, THREADS, 5, (multiply<false, false>), Batch, Tiles)
MIN_BLOCKS_KERNEL(columns_by_rows, THREADS, 5, (multiply<true, true>), Batch, Tiles)
MIN_BLOCKS_KERNEL(columns_by_columns, THREADS, 5, (multiply<true, false>), Batch, Tiles)
#endif
