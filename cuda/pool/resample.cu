// Average pooling and resizing, and their gradients. All are separable linear maps, so a tile takes
// a pass across its rows and then one down its columns. A gradient is the transposed map: it
// gathers the outputs whose windows have an input. src/kernels/pool/cuda/resample.rs mirrors the
// structs.
#include "../common/kernel.cuh"
#include "../common/reduce.cuh"
#include "../common/run_sum.cuh"
#include "tile.cuh"
#include "windows.cuh"

// One axis of a map, from the sources to the targets.
struct Taps {
  Window* windows;  // of the forward map
  int2* ranges;     // the windows that have each input; null in the forward map
  int source, target;

  // Unless TRANSPOSED, it has the weights too.
  template <bool TRANSPOSED>
  DEVICE Window sources(int index) const {
    if (!TRANSPOSED) return windows[index];
    const int2 range = ranges[index];
    return {range.x, range.y};
  }

  template <bool TRANSPOSED>
  DEVICE float weight(int index, const Window& sources, int source) const {
    return TRANSPOSED ? Window(windows[source]).weight(index) : sources.weight(source);
  }
};

struct Map {
  Rows source;
  Element* target;
  Taps axes[2];
  Divisor quads;  // of a tile's row
  int is_flat;    // whether the map leaves the one row of its planes where it is
};

struct Axes {
  Axis axes[2];
};

// blockIdx.y is the axis.
DEVICE void tabulate(const Map& map, const Axes& both) {
  const Axis& axis = both.axes[blockIdx.y];
  const Taps& taps = map.axes[blockIdx.y];
  const int index = blockIdx.x * THREADS + threadIdx.x;
  if (index > axis.output) return;
  const Window past{axis.input, axis.input};
  const Window window = index < axis.output ? axis.window(index) : past;
  if (index < axis.output) taps.windows[index] = window;
  if (!taps.ranges) return;
  // Windows only move forwards, so this is the first to reach, or to have left, these inputs.
  const Window before = index > 0 ? axis.window(index - 1) : Window{};
  for (int input = before.end; input < window.end; ++input) taps.ranges[input].x = index;
  for (int input = before.begin; input < window.begin; ++input) taps.ranges[input].y = index;
}

KERNEL(tabulate_windows, THREADS, tabulate, Map, Axes)

// Adding to it leaves every value as it is, the sign of a zero included.
DEVICE float empty_sum(const Window& sources) { return sources.begin < sources.end ? -0.f : 0.f; }

// A column's weights, in registers. Neither axis has more than TAPS, where 0 stands for any number.
template <bool TRANSPOSED, int TAPS>
struct ColumnTaps {
  const Taps& taps;
  const int index;
  const Window sources = taps.sources<TRANSPOSED>(index);
  float weights[TAPS ? TAPS : 1];

  DEVICE ColumnTaps(const Taps& taps, int index) : taps(taps), index(index) {
    repeat<TAPS>([&](int i) { weights[i] = has(i) ? weight(i) : 0.f; });
  }

  DEVICE float sum(const Element* values) const {
    float sum = empty_sum(sources);
    repeat<TAPS>([&](int i) {
      if (has(i)) sum = fmaf(weights[i], values[i], sum);
    });
    if (TAPS > 0 || !has(0)) return sum;
    // A forward map's long windows are means, so their one weight is applied last.
    const auto term = [&](int i) {
      return TRANSPOSED ? weight(i) * float(values[i]) : float(values[i]);
    };
    const auto run = [&](int first, auto exists) {
      float sum = term(first);
      repeat<RUN - 1>([&](int i) {
        if (exists(first + i + 1)) sum += term(first + i + 1);
      });
      return sum;
    };
    CompensatedSum total;
    int first = 0;
#pragma unroll 1
    for (; has(first + RUN - 1); first += RUN) total.add(run(first, [](int) { return true; }));
    if (has(first)) total.add(run(first, [&](int i) { return has(i); }));
    return TRANSPOSED ? total.total() : total.total() * sources.first;
  }

 private:
  static constexpr int RUN = 8;

  DEVICE bool has(int i) const { return i < sources.end - sources.begin; }
  DEVICE float weight(int i) const {
    return taps.weight<TRANSPOSED>(index, sources, sources.begin + i);
  }
};

enum Area { SOURCE, SUMS, TARGET };

template <bool TRANSPOSED, int TAPS, class Sum>
DEVICE void sum_across(const ColumnTaps<TRANSPOSED, TAPS>& taps, const ColumnWalk& walk,
                       const Tile& from, const Staged& source, Sum* sums, int pitch) {
  const Element* values = &source.at(walk.first_row, taps.sources.begin - from.across.first);
  sums += walk.first_row * pitch + walk.column;
#pragma unroll 4
  for (int row = walk.first_row; row < source.rows; row += walk.row_step) {
    *sums = taps.sum(values);
    values += walk.row_step * source.pitch, sums += walk.row_step * pitch;
  }
}

// Calls `take(row, column, four)` with the thread's quads of the tile.
template <bool TRANSPOSED, int TAPS, class Take>
DEVICE void sum_down(const Map& map, const Tiling& tiling, const Tile& from, const Tile& to,
                     const float* sums, Take take) {
  const ColumnWalk quads(map.quads);
  const int column = 4 * quads.column, pitch = tiling.pitches[SUMS];
  if (column >= to.across.count) return;
#pragma unroll 2
  for (int row = quads.first_row; row < to.rows(); row += quads.row_step) {
    const auto [plane, within] = tiling.sizes[0].divide(row);
    const int y = to.down.first + within;
    const Window sources = map.axes[0].sources<TRANSPOSED>(y);
    const float* first =
        sums + (plane * from.down.count + sources.begin - from.down.first) * pitch + column;
    const float empty = empty_sum(sources);
    CompensatedSum totals[4] = {{empty}, {empty}, {empty}, {empty}};
    const auto add = [&](int i) {
      const float weight = map.axes[0].weight<TRANSPOSED>(y, sources, sources.begin + i);
      const float4 quad = *reinterpret_cast<const float4*>(first + i * pitch);
      const float terms[] = {quad.x, quad.y, quad.z, quad.w};
      repeat<4>([&](int j) {
        if (TAPS > 0) totals[j].sum = fmaf(weight, terms[j], totals[j].sum);
        if (TAPS == 0) totals[j].add(weight * terms[j]);
      });
    };
    repeat<TAPS>([&](int i) {
      if (i < sources.end - sources.begin) add(i);
    });
#pragma unroll 4
    for (int i = 0; TAPS == 0 && i < sources.end - sources.begin; ++i) add(i);
    take(row, column, rounded<4>([&](int j) { return TAPS ? totals[j].sum : totals[j].total(); }));
  }
}

// A block keeps its place in the planes and its weights from tile to tile, and fetches the next
// during the pass down.
template <bool TRANSPOSED, int TAPS>
DEVICE void resample(const Map& map, const Tiling& tiling) {
  const Taps &down = map.axes[0], &across = map.axes[1];
  Tile to = Tile::of_block(tiling, down.target, across.target);
  Tile from = to.counterpart(tiling, down.source, across.source, [&](int axis, Span span) {
    const Taps& taps = map.axes[axis];
    return Span::between(taps.sources<TRANSPOSED>(span.first).begin,
                         taps.sources<TRANSPOSED>(span.last()).end);
  });
  const auto source = [&] {
    return Staged(map.source.data, down.source, across.source, from, tiling, SOURCE);
  };
  source().start_load(map.source.allocation_end);
  const ColumnWalk walk(tiling.sizes[1]);
  const ColumnTaps<TRANSPOSED, TAPS> taps(across,
                                          min(to.across.first + walk.column, to.across.last()));
  float* const sums = reinterpret_cast<float*>(shared_memory + tiling.starts[SUMS]);
  // Rows of whole quads go straight to global memory.
  const bool is_direct = !map.is_flat && (across.target | tiling.sizes[1].value) % 4 == 0;
  do {
    const Staged target(map.target, down.target, across.target, to, tiling, TARGET);
    await_own_copies();
    __syncthreads();
    if (walk.column < to.across.count && walk.first_row < from.rows()) {
      if (map.is_flat) sum_across(taps, walk, from, source(), target.shared, target.pitch);
      if (!map.is_flat) sum_across(taps, walk, from, source(), sums, tiling.pitches[SUMS]);
    }
    __syncthreads();
    if (from.advance(tiling)) source().start_load(map.source.allocation_end);
    if (is_direct) {
      sum_down<TRANSPOSED, TAPS>(
          map, tiling, from, to, sums, [&](int row, int column, Elements<4> four) {
            store_elements(target.global + (row * across.target + column), four);
          });
      continue;
    }
    if (!map.is_flat) {
      sum_down<TRANSPOSED, TAPS>(map, tiling, from, to, sums,
                                 [&](int row, int column, Elements<4> four) {
                                   repeat<4>([&](int j) {
                                     if (column + j < target.columns)
                                       target.at(row, column + j) = four.values[j];
                                   });
                                 });
      __syncthreads();
    }
    target.store();
  } while (to.advance(tiling));
}

// For windows that no tile holds. threadIdx.x runs over a target's sources, and threadIdx.y over
// targets.
template <bool TRANSPOSED>
DEVICE void resample_long(const Map& map, const size_t& count) {
  const Taps &down = map.axes[0], &across = map.axes[1];
  const size_t index = size_t(blockIdx.x) * blockDim.y + threadIdx.y;
  CompensatedSum of_lines;
  if (index < count) {
    const size_t row = index / across.target, plane = row / down.target;
    const int x = index - row * across.target, y = row - plane * down.target;
    const Window lines = down.sources<TRANSPOSED>(y), places = across.sources<TRANSPOSED>(x);
    const bool is_mean = !TRANSPOSED && places.first == places.later;
    for (int i = lines.begin; i < lines.end; ++i) {
      const Element* line = map.source.data + (plane * down.source + i) * across.source;
      CompensatedSum of_line;
      if (is_mean) {
        const int length = places.end - places.begin;
        of_line.add(places.first *
                    sum_of_run(line + places.begin, length, threadIdx.x, blockDim.x));
      }
      for (int j = places.begin + threadIdx.x; !is_mean && j < places.end; j += blockDim.x) {
        of_line.add(across.weight<TRANSPOSED>(x, places, j) * float(line[j]));
      }
      of_lines.add(down.weight<TRANSPOSED>(y, lines, i) * of_line.total());
    }
  }
  const Sums<1> sum = reduce_row<BlockBarrier>(Sums<1>{of_lines.total() + 0.f});
  if (threadIdx.x == 0 && index < count) map.target[index] = sum[0];
}

#define RESAMPLE(ending, TAPS)                                                                \
  MIN_BLOCKS_KERNEL(forward_##ending, THREADS, BLOCKS_PER_SM, (resample<false, TAPS>), Map,   \
                    Tiling)                                                                   \
  MIN_BLOCKS_KERNEL(transposed_##ending, THREADS, BLOCKS_PER_SM, (resample<true, TAPS>), Map, \
                    Tiling)

RESAMPLE(1, 1)
RESAMPLE(2, 2)
RESAMPLE(3, 3)
RESAMPLE(5, 5)
RESAMPLE(8, 8)
RESAMPLE(any, 0)
KERNEL(forward_long, THREADS, resample_long<false>, Map, size_t)
KERNEL(transposed_long, THREADS, resample_long<true>, Map, size_t)
