// Tiles of planes for pooling and resizing. They pass through shared memory, so that global memory
// moves in 16-byte chunks at any width and alignment. src/kernels/pool/cuda/tiling.rs mirrors the
// struct.
#pragma once
#include <climits>

#include "../common/divisor.cuh"
#include "../common/layout.cuh"
#include "../common/stage.cuh"

constexpr int THREADS = 1 << 8;
// As many as shared memory has room for.
constexpr int BLOCKS_PER_SM = 4;

// A tile with several planes has all their rows, so its rows are evenly spaced either way.
struct Tiling {
  size_t planes;
  size_t plane_step;           // from a block's tile to its next
  Divisor tiles[2], sizes[2];  // down and across
  int tile_planes;
  // Up to three areas of shared memory: where each starts, in bytes, and the pitch of its rows.
  int starts[3], pitches[3];
};

struct Span {
  int first, count;

  DEVICE int last() const { return first + count - 1; }
  static DEVICE Span between(int begin, int end) { return {begin, end - begin}; }
};

struct Tile {
  size_t first_plane;
  int planes;
  Span down, across;

  // The block's, of planes that have `height` and `width`.
  static DEVICE Tile of_block(const Tiling& tiling, int height, int width) {
    const auto [rest, column] = tiling.tiles[1].divide(blockIdx.x);
    const auto [band, row] = tiling.tiles[0].divide(rest);
    const auto span = [](int index, int size, int whole) {
      return Span{index * size, min(size, whole - index * size)};
    };
    const size_t first = size_t(band) * tiling.tile_planes;
    return {first, int(min(size_t(tiling.tile_planes), tiling.planes - first)),
            span(row, tiling.sizes[0].value, height), span(column, tiling.sizes[1].value, width)};
  }

  // The tile of another tensor that goes with this one. Along an axis that is cut, it has
  // `span_of(axis, span)`, and along the others everything.
  template <class SpanOf>
  DEVICE Tile counterpart(const Tiling& tiling, int height, int width, SpanOf span_of) const {
    Tile other{first_plane, planes, {0, height}, {0, width}};
    if (tiling.tiles[0].value > 1) other.down = span_of(0, down);
    if (tiling.tiles[1].value > 1) other.across = span_of(1, across);
    return other;
  }

  // Moves on to the block's next planes, if there are any.
  DEVICE bool advance(const Tiling& tiling) {
    first_plane += tiling.plane_step;
    planes = min(size_t(tiling.tile_planes), tiling.planes - first_plane);
    return first_plane < tiling.planes;
  }

  DEVICE int rows() const { return planes * down.count; }
};

extern __shared__ __align__(STAGE_ALIGNMENT)
char shared_memory[];

// A tile and its image in shared memory. The pitch equals the width modulo a pack, so every element
// is as far from a 16-byte boundary in both.
struct Staged {
  Element *global, *shared;
  int rows, columns, width, pitch;

  DEVICE Staged(const Element* planes, int height, int width, const Tile& tile,
                const Tiling& tiling, int area)
      : rows(tile.rows()), columns(tile.across.count), width(width), pitch(tiling.pitches[area]) {
    global = const_cast<Element*>(planes) + (tile.first_plane * height + tile.down.first) * width +
             tile.across.first;
    shared = reinterpret_cast<Element*>(shared_memory + tiling.starts[area] +
                                        reinterpret_cast<uintptr_t>(global) % PACK_BYTES);
  }

  DEVICE Element& at(int row, int column) const { return shared[row * pitch + column]; }

  DEVICE void start_load(const char* allocation_end) const {
    for_chunks([&](Element* in_shared, const Element* in_global, int, int) {
      copy_chunk(in_shared, in_global, allocation_end);
    });
  }

  DEVICE void clear() const {
    for_chunks(
        [](Element* in_shared, Element*, int, int) { *reinterpret_cast<uint4*>(in_shared) = {}; });
  }

  DEVICE void store() const {
    for_chunks([](const Element* in_shared, Element* in_global, int begin, int end) {
      if (begin <= 0 && end >= PACK) {
        return store_bits(in_global, *reinterpret_cast<const uint4*>(in_shared));
      }
#pragma unroll 1
      for (int i = max(begin, 0); i < min(end, PACK); ++i) in_global[i] = in_shared[i];
    });
  }

 private:
  // Calls `body(shared, global, begin, end)` for each chunk, with the part that is the tile's.
  template <class Body>
  DEVICE void for_chunks(Body body) const {
    // Whole rows make one run for the block. Otherwise up to a warp takes each row.
    const bool is_one_run = columns == width && pitch == width;
    const int length = is_one_run ? rows * columns : columns;
    const int lane_bits = is_one_run ? 8 : min(32 - __clz((columns - 1) / PACK), 5),
              lanes = 1 << lane_bits;
    const int runs = length <= 0 ? 0 : is_one_run ? 1 : rows;
#pragma unroll 1
    for (int run = threadIdx.x >> lane_bits; run < runs; run += THREADS >> lane_bits) {
      Element* const start = global + size_t(run) * width;
      const int lead = reinterpret_cast<uintptr_t>(start) % PACK_BYTES / sizeof(Element);
#pragma unroll 1
      for (int i = (threadIdx.x & (lanes - 1)) * PACK - lead; i < length; i += lanes * PACK) {
        body(&at(run, i), start + i, -i, length - i);
      }
    }
  }
};

// A thread's column of a tile, and the rows of it that the thread takes.
struct ColumnWalk {
  int column, first_row, row_step;

  // `columns` is the most that a tile has, and at most THREADS.
  DEVICE explicit ColumnWalk(const Divisor& columns) {
    const auto [row, own] = columns.divide(threadIdx.x);
    column = own, row_step = columns.quotient(THREADS);
    first_row = row < row_step ? row : INT_MAX;
  }
};
