// Rows of a matrix in shared memory, and their copy by cp.async.
#pragma once
#include "box.cuh"

// The rows' first 128 bytes in a box's layout, then their next.
template <int ROWS>
struct RowTile {
  char* memory;

  DEVICE char* box(int column) const {
    return memory + column * sizeof(Element) / BOX_ROW_BYTES * (ROWS * BOX_ROW_BYTES);
  }

  DEVICE char* pack(int row, int column) const {
    return box(column) + chunk_offset(row, column / PACK % 8);
  }
};

// Copies the rows from `first_row` on, with zeros outside the window. THREADS neighbours call it.
// Eight take a row, so a lane's chunks of that row are at constant offsets from one address.
template <int WIDTH, int THREADS, int ROWS>
DEVICE void start_rows_copy(RowTile<ROWS> to, const Window& from, int first_row = 0) {
  constexpr int LANES = 8, ABREAST = THREADS / LANES;
  static_assert(ROWS % ABREAST == 0);
  const int own = threadIdx.x % THREADS / LANES, column = threadIdx.x % LANES * PACK;
  const Element* source = from.first + (first_row + own) * from.stride + column;
  repeat<ROWS / ABREAST>([&](int i) {
    const int rows = i * ABREAST;
    const int offset = chunk_offset(own + rows % 8, threadIdx.x % LANES) + rows / 8 * BOX_ALIGNMENT;
    repeat<WIDTH / PACK / LANES>([&](int j) {
      const int columns = j * LANES * PACK;
      copy_chunk_if(own < from.rows - first_row - rows && column < from.columns - columns,
                    to.box(column + columns) + offset, source + columns);
    });
    source += ABREAST * from.stride;
  });
}
