// Max pooling. The backward pass finds each window's maximum again, so nothing is saved. An input
// that is a maximum then gathers the gradients of the windows that chose it, in a fixed order.
// src/kernels/pool/cuda/max.rs mirrors the structs.
#include "../common/kernel.cuh"
#include "maximum.cuh"
#include "tile.cuh"
#include "windows.cuh"

struct Pooling {
  Rows x, dy;
  Element* result;
  Axis axes[2];
  // The most windows that a tile has down and across, and the pitch of its staged input.
  Divisor windows[2], pitch;
};

struct Maximum {
  float value;
  int place;

  DEVICE void offer(float other, int at) {
    if (beats(other, value)) place = at;
    value = larger(value, other);
  }
};

// The maximum of some rows and columns of `values`. A SIDE of 0 stands for any window. Otherwise a
// clipped window repeats its last row and column, which changes nothing.
template <int SIDE>
DEVICE Maximum maximum_of(const Element* values, int pitch, int first, int rows, int columns) {
  Maximum maximum{values[first], first};
  const auto offer = [&](int place) { maximum.offer(values[place], place); };
  if constexpr (SIDE > 0) {
    repeat<SIDE * SIDE - 1>([&](int i) {
      offer(first + min((i + 1) / SIDE, rows - 1) * pitch + min((i + 1) % SIDE, columns - 1));
    });
  } else {
    for (int row = 0; row < rows; ++row) {
      for (int column = 0; column < columns; ++column) offer(first + row * pitch + column);
    }
  }
  return maximum;
}

// The inputs of some windows.
DEVICE Tile inputs_of(const Tile& windows, const Pooling& op, const Tiling& tiling) {
  return windows.counterpart(tiling, op.axes[0].input, op.axes[1].input, [&](int i, Span span) {
    if (span.count == 0) return Span{};
    return Span::between(op.axes[i].covered(span.first).x, op.axes[i].covered(span.last()).y);
  });
}

// Calls `body(row, column, plane, y)` for each of a tile's windows, by its place in the tile.
template <class Body>
DEVICE void for_windows(const Pooling& op, const Tile& windows, Body body) {
  const ColumnWalk walk(op.windows[1]);
  if (walk.column >= windows.across.count) return;
#pragma unroll 2
  for (int row = walk.first_row; row < windows.rows(); row += walk.row_step) {
    const auto [plane, y] = op.windows[0].divide(row);
    body(row, walk.column, plane, y);
  }
}

// Calls `take(row, column, maximum)` for each window, with the maximum's place in `x`.
template <int SIDE, class Take>
DEVICE void for_maxima(const Pooling& op, const Tile& windows, const Tile& inputs, const Staged& x,
                       Take take) {
  for_windows(op, windows, [&](int row, int column, int plane, int y) {
    const int2 lines = op.axes[0].covered(windows.down.first + y);
    const int2 places = op.axes[1].covered(windows.across.first + column);
    const int first = (plane * inputs.down.count + lines.x - inputs.down.first) * x.pitch +
                      places.x - inputs.across.first;
    take(row, column,
         maximum_of<SIDE>(x.shared, x.pitch, first, lines.y - lines.x, places.y - places.x));
  });
}

enum Area { INPUT, OUTPUT, CHOICES };

template <int SIDE>
DEVICE void pool(const Pooling& op, const Tiling& tiling) {
  const Axis &down = op.axes[0], &across = op.axes[1];
  const Tile windows = Tile::of_block(tiling, down.output, across.output);
  const Tile inputs = inputs_of(windows, op, tiling);
  const Staged x(op.x.data, down.input, across.input, inputs, tiling, INPUT);
  const Staged y(op.result, down.output, across.output, windows, tiling, OUTPUT);
  x.start_load(op.x.allocation_end);
  await_own_copies();
  __syncthreads();
  for_maxima<SIDE>(op, windows, inputs, x, [&](int row, int column, Maximum maximum) {
    y.at(row, column) = maximum.value;
  });
  __syncthreads();
  y.store();
}

template <int SIDE>
DEVICE void unpool(const Pooling& op, const Tiling& tiling) {
  const Axis &down = op.axes[0], &across = op.axes[1];
  const Tile own = Tile::of_block(tiling, down.input, across.input);
  const Tile windows = own.counterpart(tiling, down.output, across.output, [&](int i, Span span) {
    const int2 range = op.axes[i].covering(span.first, span.last());
    return Span::between(range.x, range.y);
  });
  const Tile inputs = inputs_of(windows, op, tiling);
  const Staged x(op.x.data, down.input, across.input, inputs, tiling, INPUT);
  const Staged dy(op.dy.data, down.output, across.output, windows, tiling, OUTPUT);
  x.start_load(op.x.allocation_end);
  dy.start_load(op.dy.allocation_end);
  await_own_copies();
  __syncthreads();
  // A tile has fewer than 2^16 places.
  uint16_t* const choices = reinterpret_cast<uint16_t*>(shared_memory + tiling.starts[CHOICES]);
  for_maxima<SIDE>(op, windows, inputs, x, [&](int row, int column, Maximum maximum) {
    choices[row * dy.pitch + column] = maximum.place;
  });
  __syncthreads();

  // The gradient takes the place of the input.
  const Staged dx(op.result, down.input, across.input, own, tiling, INPUT);
  dx.clear();
  __syncthreads();
  const bool overlap = down.kernel > down.stride.value || across.kernel > across.stride.value;
  const bool with_neighbours_alone =
      down.kernel <= 2 * down.stride.value && across.kernel <= 2 * across.stride.value;
  for_windows(op, windows, [&](int row, int column, int plane, int y) {
    const int window = row * dy.pitch + column, choice = choices[window];
    const auto [line, place] = op.pitch.divide(choice);
    const int input_y = line - plane * inputs.down.count + inputs.down.first;
    const int input_x = place + inputs.across.first;
    const unsigned own_y = input_y - own.down.first, own_x = input_x - own.across.first;
    if (own_y >= own.down.count || own_x >= own.across.count) return;
    float sum = dy.shared[window];
    bool is_first = true;
    // The first window that chose the input adds up those that follow.
    const auto visit = [&](bool exists, int other, bool is_later) {
      const bool agrees = exists & (choices[exists ? other : window] == choice);
      if (is_later) sum += agrees ? float(dy.shared[exists ? other : window]) : 0.f;
      if (!is_later) is_first &= !agrees;
    };
    if (overlap && with_neighbours_alone) {
      repeat<9>([&](int i) {
        const int rows = i / 3 - 1, columns = i % 3 - 1;
        const bool exists = (rows == 0 || unsigned(row + rows) < dy.rows) &
                            (columns == 0 || unsigned(column + columns) < dy.columns);
        if (i != 4) visit(exists, window + rows * dy.pitch + columns, i > 4);
      });
    } else if (overlap) {
      const int2 lines = down.covering(input_y, input_y),
                 places = across.covering(input_x, input_x);
      for (int i = lines.x; i < lines.y; ++i) {
        const int start = (row - y + i - windows.down.first) * dy.pitch - windows.across.first;
#pragma unroll 1
        for (int other = start + places.x; other < start + places.y; ++other) {
          visit(other != window, other, other > window);
        }
      }
    }
    if (!is_first) return;
    dx.at(plane * own.down.count + own_y, own_x) = sum;
  });
  __syncthreads();
  dx.store();
}

#define MAX_POOL(ending, SIDE)                                                             \
  MIN_BLOCKS_KERNEL(forward_##ending, THREADS, BLOCKS_PER_SM, pool<SIDE>, Pooling, Tiling) \
  MIN_BLOCKS_KERNEL(backward_##ending, THREADS, BLOCKS_PER_SM, unpool<SIDE>, Pooling, Tiling)

MAX_POOL(2, 2)
MAX_POOL(3, 3)
MAX_POOL(any, 0)

// For windows that no tile holds.
struct Choices {
  int* places;  // each window's maximum in its plane; null in the forward pass
  size_t count;
};

// A warp takes each window.
DEVICE void choose(const Pooling& op, const Choices& choices) {
  const Axis &down = op.axes[0], &across = op.axes[1];
  const size_t index = size_t(blockIdx.x) * blockDim.y + threadIdx.y;
  if (index >= choices.count) return;
  const size_t row = index / across.output, plane = row / down.output;
  const int2 lines = down.covered(row - plane * down.output);
  const int2 places = across.covered(index - row * across.output);
  const Element* const x = op.x.data + plane * down.input * across.input;
  const int first = lines.x * across.input + places.x, width = places.y - places.x;
  Maximum maximum{x[first], first};
#pragma unroll 4
  for (int i = threadIdx.x; i < (lines.y - lines.x) * width; i += WARP) {
    const int place = first + i / width * across.input + i % width;
    maximum.offer(x[place], place);
  }
  for (int offset = WARP / 2; offset > 0; offset /= 2) {
    const Maximum other{__shfl_xor_sync(~0u, maximum.value, offset),
                        __shfl_xor_sync(~0u, maximum.place, offset)};
    const Maximum later = other.place > maximum.place ? other : maximum;
    if (other.place < maximum.place) maximum = other;
    maximum.offer(later.value, later.place);
  }
  if (threadIdx.x > 0) return;
  if (choices.places) {
    choices.places[index] = maximum.place;
  } else {
    op.result[index] = maximum.value;
  }
}

// A thread takes each input.
DEVICE void gather(const Pooling& op, const Choices& choices) {
  const Axis &down = op.axes[0], &across = op.axes[1];
  const size_t index = size_t(blockIdx.x) * THREADS + threadIdx.x;
  if (index >= choices.count) return;
  const size_t row = index / across.input, plane = row / down.input;
  const int x = index - row * across.input, y = row - plane * down.input;
  const int2 lines = down.covering(y, y), places = across.covering(x, x);
  float sum = 0.f;
  for (int i = lines.x; i < lines.y; ++i) {
    for (int j = places.x; j < places.y; ++j) {
      const size_t window = (plane * down.output + i) * across.output + j;
      if (choices.places[window] == y * across.input + x) sum += float(op.dy.data[window]);
    }
  }
  op.result[index] = sum;
}

KERNEL(choose_long, THREADS, choose, Pooling, Choices)
KERNEL(gather_long, THREADS, gather, Pooling, Choices)
