// index_select on [outer, size, width], and its gradient. src/kernels/index_select/cuda.rs mirrors
// the structs.
#include "../common/ids.cuh"
#include "../common/kernel.cuh"
#include "../common/layout.cuh"
#include "../common/math.cuh"
#include "../common/segment.cuh"

// Each row of the result belongs to one row of threads, in `tiles` blocks.
struct Tiling {
  size_t outer, size, width;  // of the result
  Cut cut;
  unsigned tiles;
};

constexpr int SPANS_PER_THREAD = 2, THREADS = 128;

template <class Span>
struct Tile {
  const Tiling& tiling;
  size_t row, outer, index, first_span;

  DEVICE Tile(const Tiling& tiling) : tiling(tiling) {
    row = size_t(blockIdx.x / tiling.tiles) * blockDim.y + threadIdx.y;
    outer = row < tiling.size ? 0 : row / tiling.size;
    index = row - outer * tiling.size;
    first_span = size_t(blockIdx.x % tiling.tiles) * SPANS_PER_THREAD * blockDim.x + threadIdx.x;
  }

  DEVICE bool exists() const { return outer < tiling.outer; }

  template <class Body>
  DEVICE void for_spans(Body body) const {
#pragma unroll
    for (int k = 0; k < SPANS_PER_THREAD; ++k) {
      const size_t span = first_span + k * blockDim.x;
      if (span < tiling.cut.spans) body(k, Span(span, tiling.cut));
    }
  }
};

struct SelectRows {
  Rows x;  // [outer * ids.limit, width]
  Ids ids;
  Element* y;

  template <class Span>
  DEVICE void run(const Tile<Span>& tile) const {
    const long long index = ids[tile.index];
    Element* target = y + tile.row * tile.tiling.width;
    if (index < 0) {
      const Pack fill = pack_of([&](int) { return index == Ids::BAD ? NAN : 0.f; });
      return tile.for_spans([&](int, const Span& span) { span.store(target, 1, fill); });
    }
    const Element* source = x[tile.outer * ids.limit + index];
    uint4 held[SPANS_PER_THREAD];
    tile.for_spans([&](int k, const Span& span) { held[k] = span.fetch(source, 1); });
    tile.for_spans([&](int k, const Span& span) { span.store(target, 1, widen(held[k])); });
  }
};

// The gradient sums the rows of dy that share an index. So that no thread has many to add however
// the indices are skewed, the sorted rows are level 0 of a tree: a node of the next level is the
// sum of FAN_IN neighbours, and is computed if they all share an index.
constexpr int FAN_IN_BITS = 5, FAN_IN = 1 << FAN_IN_BITS;

struct Terms {
  Rows dy;  // [outer * count, width]
  const Entry* sorted;
  float* nodes;  // [outer, count / FAN_IN^level, width] for each level from 1
  size_t count;
  int levels;

  DEVICE float* nodes_of(const Tiling& tiling, int level, size_t outer) const {
    size_t row = outer * (count >> FAN_IN_BITS * level);
    for (int lower = 1; lower < level; ++lower)
      row += tiling.outer * (count >> FAN_IN_BITS * lower);
    return nodes + row * tiling.width;
  }

  // Adds a level's terms from `first` to `end`, but not those from `gap` to `gap_end`.
  template <class Span>
  DEVICE void add(const Tile<Span>& tile, int level, unsigned first, unsigned gap, unsigned gap_end,
                  unsigned end, Pack (&sums)[SPANS_PER_THREAD]) const {
    const unsigned skipped = gap_end - gap;
    const auto add_each = [&](auto row_of, auto load) {
#pragma unroll 2
      for (unsigned i = first; i < end - skipped; ++i) {
        const auto* row = row_of(i < gap ? i : i + skipped);
        tile.for_spans([&](int k, const Span& span) {
          const Pack term = load(span, row);
          for_pack([&](int j) { sums[k][j] += term[j]; });
        });
      }
    };
    if (level == 0) {
      add_each([&](unsigned i) { return dy[tile.outer * count + sorted[i].position]; },
               [](const Span& span, const Element* row) { return widen(span.fetch(row, 1)); });
    } else {
      const float* level_nodes = nodes_of(tile.tiling, level, tile.outer);
      add_each([&](unsigned i) { return level_nodes + i * tile.tiling.width; },
               [](const Span& span, const float* row) { return span.load_f32(row); });
    }
  }
};

struct SumNodes {
  Terms terms;  // `levels` is the level to compute
  size_t limit;

  template <class Span>
  DEVICE void run(const Tile<Span>& tile) const {
    const int level = terms.levels, bits = FAN_IN_BITS * level;
    const unsigned key = terms.sorted[tile.index << bits].key;
    if (key == limit || key != terms.sorted[((tile.index + 1) << bits) - 1].key) return;
    Pack sums[SPANS_PER_THREAD] = {};
    const unsigned first = tile.index * FAN_IN, end = first + FAN_IN;
    terms.add(tile, level - 1, first, end, end, end, sums);
    float* node = terms.nodes_of(tile.tiling, level, tile.outer) + tile.index * tile.tiling.width;
    tile.for_spans([&](int k, const Span& span) { span.store(node, 1, sums[k]); });
  }
};

struct SumSelected {
  Terms terms;
  const unsigned* starts;  // [size + 1], into `terms.sorted`
  Element* dx;
  int averages;

  template <class Span>
  DEVICE void run(const Tile<Span>& tile) const {
    unsigned first = starts[tile.index], end = starts[tile.index + 1];
    const float divisor = end - first;
    Pack sums[SPANS_PER_THREAD] = {};
    for (int level = 0; first < end; ++level) {
      unsigned above = first / FAN_IN + (first % FAN_IN != 0), above_end = end / FAN_IN;
      if (level == terms.levels || above > above_end) above = above_end = 0;
      terms.add(tile, level, first, above * FAN_IN, above_end * FAN_IN, end, sums);
      first = above, end = above_end;
    }
    const float scale = averages && divisor > 1.f ? reciprocal(divisor) : 1.f;
    tile.for_spans([&](int k, const Span& span) {
      span.store(dx + tile.row * tile.tiling.width, 1,
                 pack_of([&](int i) { return sums[k][i] * scale; }));
    });
  }
};

template <class Span, class Op>
DEVICE void run_tile(const Op& op, const Tiling& tiling) {
  const Tile<Span> tile(tiling);
  if (tile.exists()) op.run(tile);
}

#define TILED(name, Op)                                             \
  KERNEL(name##_aligned, THREADS, run_tile<PackedSpan>, Op, Tiling) \
  KERNEL(name##_unaligned, THREADS, run_tile<SpreadSpan>, Op, Tiling)

TILED(select_rows, SelectRows)
TILED(sum_nodes, SumNodes)
TILED(sum_selected, SumSelected)
