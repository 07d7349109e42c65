// Copies a few matrices into one, with zeros between them. src/kernels/pack/cuda.rs mirrors the
// structs.
#include "../common/kernel.cuh"

constexpr int MOST_PARTS = 3;

// Columns count the units that a thread moves.
struct Part {
  const void* data;  // contiguous
  size_t first_row, rows, first_column, columns;
};

struct Parts {
  Part parts[MOST_PARTS];  // those that are left over have no rows
};

struct Whole {
  void* data;
  size_t count, columns;
};

template <class Unit>
DEVICE void join(const Parts& in, const Whole& whole) {
  const size_t index = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (index >= whole.count) return;
  const size_t row = index / whole.columns, column = index - row * whole.columns;
  Unit value{};
#pragma unroll
  for (const Part& part : in.parts) {
    // Places before the part wrap around.
    const size_t down = row - part.first_row, across = column - part.first_column;
    if (down < part.rows && across < part.columns) {
      value = static_cast<const Unit*>(part.data)[down * part.columns + across];
    }
  }
  static_cast<Unit*>(whole.data)[index] = value;
}

KERNEL(join_aligned, 512, join<uint4>, Parts, Whole)
KERNEL(join_unaligned, 512, join<Element>, Parts, Whole)
