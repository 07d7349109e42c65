// The implicit GEMMs in plain f32 arithmetic: for f32, and for any GPU. A thread has the products
// that it would have on tensor cores, so the epilogues are the same.
#include "implicit_gemm.cuh"

// How many steps along K a thread takes at once.
constexpr int DEPTH = 4;

// N elements of a swizzled tile's row, from `column` on.
template <int N>
DEVICE Elements<N> read_row(const char* tile, unsigned row, unsigned column) {
  const char* chunk =
      tile + column / STEP * STEP * BOX_ROW_BYTES + chunk_offset(row, column % STEP / PACK);
  return load_elements<N>(reinterpret_cast<const Element*>(chunk) + column % PACK);
}

// LINES adjacent lines of an operand, from step `k` on.
template <bool TRANSPOSED, int LINES>
struct Strip {
  float values[LINES][DEPTH];

  DEVICE void read(const char* tile, int line, int k) {
    repeat<TRANSPOSED ? DEPTH : LINES>([&](int i) {
      const auto run = TRANSPOSED ? widened(read_row<LINES>(tile, k + i, line))
                                  : widened(read_row<DEPTH>(tile, line + i, k));
      repeat<TRANSPOSED ? LINES : DEPTH>(
          [&](int j) { (TRANSPOSED ? values[j][i] : values[i][j]) = run.values[j]; });
    });
  }

 private:
  struct Run {
    float values[DEPTH];
  };

  template <int N>
  static DEVICE Run widened(const Elements<N>& elements) {
    Run run{};
    repeat<N>([&](int i) { run.values[i] = elements.values[i]; });
    return run;
  }
};

template <int ROWS>
struct Engine : WarpTile<ROWS / 64, 4> {
  // Two stages fit the 64 KB of a T4.
  static constexpr int STAGES = 2, OWN_ROWS = ROWS / 32;

  DEVICE Engine() {
    const int warp = threadIdx.x / WARP;
    this->first_row = warp / 2 * ROWS / 4, this->first_column = warp % 2 * 64;
  }

  template <bool A_TRANSPOSED, bool B_TRANSPOSED, class StartCopies>
  DEVICE void multiply(const char* a, const char* b, StartCopies start_copies) {
    __syncthreads();
    start_copies();
#pragma unroll 1
    for (int k = 0; k < STEP; k += DEPTH) {
      Strip<A_TRANSPOSED, 1> down[OWN_ROWS];
      repeat<OWN_ROWS>([&](int nth) { down[nth].read(a, this->row(nth), k); });
      repeat<8>([&](int j) {
        Strip<B_TRANSPOSED, 2> across;
        across.read(b, this->first_column + threadIdx.x % 4 * 2 + 8 * j, k);
        repeat<OWN_ROWS * 2 * DEPTH>([&](int i) {
          const int nth = i % OWN_ROWS, side = i / OWN_ROWS % 2, step = i / OWN_ROWS / 2;
          float& sum = this->products[nth / 2 * 32 + 4 * j + nth % 2 * 2 + side];
          sum = fmaf(down[nth].values[0][step], across.values[side][step], sum);
        });
      });
    }
  }
};

IMPLICIT_GEMMS
