// Turns products into results: bias, GELU or its derivative, sums, accumulation and rounding.
#pragma once
#include "job.cuh"

constexpr int STRIP_COLUMNS = 64, STRIP_PIECES = STRIP_ROWS * STRIP_COLUMNS / PIECE / WARP;
constexpr int STRIP_BYTES = STRIP_ROWS * STRIP_COLUMNS * sizeof(float);

// A warp's 16 x 64 values. Eight lanes hold a row, so that they write whole cache lines.
struct Strip {
  Piece pieces[STRIP_PIECES];

  static DEVICE int row_of(int piece) { return threadIdx.x % WARP / 8 + 4 * piece; }
  static DEVICE int column() { return threadIdx.x % 8 * PIECE; }

  template <class Body>
  DEVICE void for_each(Body body) {
    repeat<STRIP_PIECES>([&](int p) { repeat<PIECE>([&](int i) { body(pieces[p][i], p, i); }); });
  }

  // Tensor cores leave 32 products as fragments. They become a strip through shared memory.
  static DEVICE void stage(char* scratch, const float* products) {
    const int lane = threadIdx.x % WARP;
    repeat<16>([&](int pair) {
      *reinterpret_cast<float2*>(
          staged(scratch, lane / 4 + pair % 2 * 8, pair / 2 * 8 + lane % 4 * 2)) =
          make_float2(products[2 * pair], products[2 * pair + 1]);
    });
  }

  static DEVICE Strip unstage(char* scratch) {
    Strip strip;
    __syncwarp();
    repeat<STRIP_PIECES>([&](int p) {
      repeat<2>([&](int half) {
        const float4 four =
            *reinterpret_cast<float4*>(staged(scratch, row_of(p), column() + 4 * half));
        float* to = strip.pieces[p].values + 4 * half;
        to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
      });
    });
    __syncwarp();
    return strip;
  }

 private:
  // Swizzled, so that neither rows nor the two halves of one meet in a bank.
  static DEVICE float* staged(char* scratch, int row, int column) {
    return reinterpret_cast<float*>(scratch) + row * STRIP_COLUMNS +
           (column ^ row % 4 * 8 ^ column / 32 * 4);
  }
};

// Where a strip lies in its tile. If ALIGNED, pieces are whole and on 16-byte boundaries.
template <bool ALIGNED>
struct StripPlace {
  int row, column, rows, count;  // the lane's column, and how many of its piece exist

  DEVICE StripPlace(const Tile& tile, int row, int first_column)
      : row(row),
        column(first_column + Strip::column()),
        rows(tile.rows),
        count(min(tile.columns - column, PIECE)) {}

  DEVICE bool has(int piece) const { return count > 0 && row + Strip::row_of(piece) < rows; }
  DEVICE size_t offset(int piece, const Matrices& operand) const {
    return (row + Strip::row_of(piece)) * operand.stride + column;
  }

  DEVICE Strip load(char* data, const Matrices& operand) const {
    Strip strip;
    if constexpr (ALIGNED) {
      with_type(operand.kind, [&](auto* type) {
        Stored<std::decay_t<decltype(*type)>> stored[STRIP_PIECES] = {};
        repeat<STRIP_PIECES>([&](int p) {
          if (has(p)) stored[p].load(reinterpret_cast<decltype(type)>(data) + offset(p, operand));
        });
        strip.for_each([&](float& value, int p, int i) { value = stored[p].values[i]; });
      });
    } else {
      repeat<STRIP_PIECES>([&](int p) {
        strip.pieces[p] = load_values(data + offset(p, operand) * bytes_of(operand.kind),
                                      operand.kind, has(p) ? count : 0);
      });
    }
    return strip;
  }

  DEVICE void store(char* data, const Matrices& operand, const Strip& strip) const {
    if constexpr (ALIGNED) {
      with_type(operand.kind, [&](auto* type) {
        repeat<STRIP_PIECES>([&](int p) {
          Stored<std::decay_t<decltype(*type)>> stored;
          repeat<PIECE>([&](int i) { stored.values[i] = strip.pieces[p][i]; });
          if (has(p)) stored.store(reinterpret_cast<decltype(type)>(data) + offset(p, operand));
        });
      });
    } else {
      repeat<STRIP_PIECES>([&](int p) {
        store_values(data + offset(p, operand) * bytes_of(operand.kind), operand.kind,
                     has(p) ? count : 0, strip.pieces[p]);
      });
    }
  }

  DEVICE void store_column_sums(float* sums, size_t stride, const Strip& strip) const {
    repeat<PIECE>([&](int i) {
      float sum = 0.f;
      repeat<STRIP_PIECES>([&](int p) { sum += has(p) ? strip.pieces[p][i] : 0.f; });
      sum += __shfl_xor_sync(~0u, sum, 8);
      sum += __shfl_xor_sync(~0u, sum, 16);
      if (Strip::row_of(0) == 0 && i < count) sums[row / STRIP_ROWS * stride + column + i] = sum;
    });
  }
};

// Asks for what the epilogue will read in a tile's strips at `row`. A whole warp calls it.
DEVICE void prefetch_epilogue(const Job& job, const Tile& tile, int row) {
  constexpr int LINE = 128;
  const auto ask = [&](const char* data, const Matrices& operand) {
    const int own = row + threadIdx.x % STRIP_ROWS, bytes = bytes_of(operand.kind);
    if (own >= tile.rows) return;
    for (int at = threadIdx.x % WARP / STRIP_ROWS * LINE; at < tile.columns * bytes;
         at += 2 * LINE) {
      prefetch(data + own * operand.stride * bytes + at);
    }
  };
  if (job.differentiates) ask(tile.before_gelu, job.before_gelu);
  if (job.accumulates) ask(tile.result, job.result);
}

// Writes the strip at `row` and `column` of a tile. A whole warp calls it.
template <bool ALIGNED>
DEVICE void finish_strip(const Job& job, const Tile& tile, int row, int column, Strip strip) {
  if (row >= tile.rows || column >= tile.columns) return;
  const StripPlace<ALIGNED> place(tile, row, column);
  if (tile.bias && place.count > 0) {
    repeat<PIECE>([&](int i) {
      const float bias =
          load_value(tile.bias, job.bias.kind, place.column + min(i, place.count - 1));
      repeat<STRIP_PIECES>([&](int p) { strip.pieces[p][i] += bias; });
    });
  }
  if (job.gelu != Gelu::NONE && !job.differentiates) {
    // GELU sees the value that is saved for its derivative.
    with_type(job.result.kind, [&](auto* type) {
      strip.for_each([](float& value, int, int) { value = std::decay_t<decltype(*type)>(value); });
    });
    if (tile.before_gelu) place.store(tile.before_gelu, job.before_gelu, strip);
    with_gelu(job.gelu, [&](auto gelu) {
      strip.for_each([&](float& value, int, int) { value = gelu.value(value); });
    });
  } else if (job.differentiates && !tile.vacant) {
    const Strip saved = place.load(tile.before_gelu, job.before_gelu);
    with_gelu(job.gelu, [&](auto gelu) {
      strip.for_each(
          [&](float& value, int p, int i) { value = gelu.gradient(value, saved.pieces[p][i]); });
    });
    if (tile.sums)
      place.store_column_sums(reinterpret_cast<float*>(tile.sums), job.sums.stride, strip);
  }
  if (job.accumulates) {
    if (tile.vacant) return;
    const Strip old = place.load(tile.result, job.result);
    strip.for_each([&](float& value, int p, int i) { value += old.pieces[p][i]; });
  }
  place.store(tile.result, job.result, strip);
}

// The same for COUNT strips of fragments. One copy of the code serves all: registers have no index,
// so only the way into `scratch` differs. `origin(strip)` is its row and column in the tile.
template <int COUNT, class Origin>
DEVICE void finish_fragments(const Job& job, const Tile& tile, const float* products, char* scratch,
                             Origin origin) {
#pragma unroll 1
  for (int strip = 0; strip < COUNT; ++strip) {
    choose<COUNT>(strip, [&](int i) { Strip::stage(scratch, products + 32 * i); });
    const int2 at = origin(strip);
    finish_strip<true>(job, tile, at.x, at.y, Strip::unstage(scratch));
  }
}
