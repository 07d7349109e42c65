// The operands of an implicit GEMM. Each is a matrix that is never built: an element's address is a
// part from its row plus a part from its column, and its rows are whole 16-byte chunks. What does
// not exist reads as zero. src/kernels/conv/cuda/operands.rs mirrors the structs.
#pragma once
#include "../common/divisor.cuh"
#include "../tile/box.cuh"

// An operand whose parts are offsets. A part that does not exist makes their sum negative.
struct ByOffsets {
  using Row = ptrdiff_t;
  using Column = ptrdiff_t;
  static constexpr ptrdiff_t ABSENT = -(ptrdiff_t(1) << 61);

  const Element* data;

  DEVICE void start_copy(char* to, Row row, Column column) const {
    copy_chunk_if(row + column >= 0, to, data + (row + column));
  }
};

struct Matrix : ByOffsets {
  ptrdiff_t stride, group_stride;
  int rows, columns;

  DEVICE Row row(int i) const { return i < rows ? i * stride : ABSENT; }
  DEVICE Column column(int j, int group) const {
    return j < columns ? group * group_stride + j : ABSENT;
  }
};

// A channels-last filter for the input's gradient. Its rows are (tap, output channel), for the
// taps of one phase, and its columns are the input channels.
struct TransposedFilter : ByOffsets {
  ptrdiff_t stride, group_stride;
  Divisor padded_outputs, taps_across;
  int outputs, taps, columns;
  int tap_steps[2];

  DEVICE Row row(int i) const {
    const auto [tap, output] = padded_outputs.divide(i);
    const auto [down, across] = taps_across.divide(tap);
    const ptrdiff_t within = ptrdiff_t(down * tap_steps[0] + across * tap_steps[1]) * columns;
    return tap < taps && output < outputs ? output * stride + within : ABSENT;
  }
  DEVICE Column column(int j, int group) const {
    return j < columns ? group * group_stride + j : ABSENT;
  }
};

// An NCHW tensor as it is, for a 1 x 1 convolution: a row for each channel of a group, and a column
// for each pixel of the batch. Planes are whole chunks.
struct Planes : ByOffsets {
  ptrdiff_t sample_stride;
  Divisor plane;
  int channels, pixels;

  DEVICE Row row(int i) const { return i < channels ? ptrdiff_t(i) * plane.value : ABSENT; }
  DEVICE Column column(int j, int group) const {
    const auto [sample, pixel] = plane.divide(j);
    const ptrdiff_t first = sample * sample_stride + ptrdiff_t(group) * channels * plane.value;
    return j < pixels ? first + pixel : ABSENT;
  }
};

// Tap `t` of window `w` reads the source at `w * stride + origin + t * dilation`.
struct Walk {
  int size, stride, origin, dilation;
};

// The im2col matrix of a channels-last tensor: a row for each window of the batch, and a column for
// each (tap, channel of a group).
struct Windows {
  // Coordinates stay within 2^29 of 0, so nothing brings this one back inside.
  static constexpr int ABSENT = -(1 << 30);
  // The pixel's number may wrap around where it does not exist.
  struct Row {
    unsigned pixel;
    int y, x;
  };
  struct Column : Row {
    int channel;
  };

  const Element* data;
  unsigned pixel_stride;
  Divisor plane, width, channels, taps_across;
  int windows, taps;
  Walk down, across;

  DEVICE Row row(int i) const {
    const auto [sample, within] = plane.divide(i);
    const auto [line, place] = width.divide(within);
    const int y = line * down.stride + down.origin, x = place * across.stride + across.origin;
    return {(unsigned(sample) * down.size + y) * across.size + x, i < windows ? y : ABSENT, x};
  }

  DEVICE Column column(int j, int group) const {
    const auto [tap, channel] = channels.divide(j);
    const auto [line, place] = taps_across.divide(tap);
    const unsigned y = unsigned(line) * down.dilation, x = unsigned(place) * across.dilation;
    return {{y * across.size + x, tap < taps ? int(y) : ABSENT, int(x)},
            group * channels.value + channel};
  }

  DEVICE void start_copy(char* to, const Row& row, const Column& column) const {
    const bool exists = unsigned(row.y + column.y) < unsigned(down.size) &&
                        unsigned(row.x + column.x) < unsigned(across.size);
    const size_t pixel = row.pixel + column.pixel;
    copy_chunk_if(exists, to, data + column.channel + pixel * pixel_stride);
  }
};

constexpr int GEMM_THREADS = 256;
// A step along K is one swizzled row.
constexpr int STEP = BOX_ROW_BYTES / sizeof(Element);

// Copies one step of an operand at a time, for EXTENT lines of the result. K runs along the
// operand's rows if TRANSPOSED, and the tile is then boxes of STEP x STEP side by side. The parts
// that all steps share stay in registers.
template <class Source, bool TRANSPOSED, int EXTENT>
struct Loader {
  static constexpr int ROWS_AT_ONCE = GEMM_THREADS / 8;
  static constexpr int ROWS = (TRANSPOSED ? STEP : EXTENT) / ROWS_AT_ONCE;
  static constexpr int COLUMNS = TRANSPOSED ? EXTENT / STEP : 1;

  const Source& source;
  const int group;
  typename Source::Row rows[ROWS];
  typename Source::Column columns[COLUMNS];

  DEVICE Loader(const Source& source, int group, int first) : source(source), group(group) {
    TRANSPOSED ? find_columns(first) : find_rows(first);
  }

  DEVICE void start_copies(char* tile, int k) {
    TRANSPOSED ? find_rows(k) : find_columns(k);
    char* const mine = tile + chunk_offset(threadIdx.x / 8, threadIdx.x % 8);
    repeat<ROWS>([&](int i) {
      repeat<COLUMNS>([&](int j) {
        source.start_copy(mine + (j * STEP + i * ROWS_AT_ONCE) * BOX_ROW_BYTES, rows[i],
                          columns[j]);
      });
    });
  }

 private:
  DEVICE void find_rows(int first) {
    repeat<ROWS>([&](int i) { rows[i] = source.row(first + threadIdx.x / 8 + i * ROWS_AT_ONCE); });
  }

  DEVICE void find_columns(int first) {
    repeat<COLUMNS>([&](int j) {
      columns[j] = source.column(first + threadIdx.x % 8 * PACK + j * STEP, group);
    });
  }
};
