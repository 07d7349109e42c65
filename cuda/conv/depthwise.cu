// Depthwise convolutions. A block stages a tile of some planes in shared memory, in f32 and with
// its padding. A thread takes a strip of STRIP results down one column, so that each value that it
// reads serves several taps. The input's gradient is the same stencil, flipped, over a `dy` that
// has zeros between its elements. src/kernels/conv/cuda/depthwise.rs mirrors the structs.
#include "../common/divisor.cuh"
#include "../common/fetched.cuh"
#include "../common/kernel.cuh"
#include "../common/layout.cuh"
#include "../common/reduce.cuh"

// It divides the planes of the usual networks, and being odd it spreads a sequence over the banks.
constexpr int STRIP = 7;
constexpr int THREADS = 256;

// Tap `t` of target `i` is at `i * stride + origin + t * dilation`, and source `j` at `j *
// spacing`.
struct Axis {
  int source, target, taps, stride, dilation, origin;
  Divisor spacing, tiles;
  int tile;    // targets
  int staged;  // the positions that those read
};

struct Stencil {
  Axis down, across;
  Divisor strips, columns;              // of a tile
  Divisor source_rows, source_columns;  // the most that a tile reads
  int planes;                           // of a tile
};

extern __shared__ __align__(16) float staged[];

// Copies `planes` x `rows` x `columns` elements, several at a time to keep loads in flight.
// `locate(plane, row, column, from, to)` sets an element's address and place, and says if it
// exists.
template <class Locate>
DEVICE void stage(int planes, const Divisor& rows, const Divisor& columns, Locate locate) {
  constexpr int BATCH = 8;
  const int count = planes * rows.value * columns.value;
#pragma unroll 1
  for (int first = threadIdx.x; first < count; first += BATCH * blockDim.x) {
    Fetched<1> values[BATCH];
    int places[BATCH];
    repeat<BATCH>([&](int i) {
      const int index = first + i * blockDim.x;
      const auto [line, column] = columns.divide(index);
      const auto [plane, row] = rows.divide(line);
      const Element* from;
      const bool exists = locate(plane, row, column, from, places[i]) & (index < count);
      values[i].fetch(exists, from);
      if (!exists) places[i] = -1;
    });
    repeat<BATCH>([&](int i) {
      if (places[i] >= 0) staged[places[i]] = values[i][0];
    });
  }
}

// One axis of a tile.
struct Extent {
  int first, count;                // its targets
  int first_source, sources, gap;  // its sources, and the positions before the first

  DEVICE Extent(const Axis& axis, int index) {
    first = index * axis.tile, count = min(axis.tile, axis.target - first);
    const int start = first * axis.stride + axis.origin, step = axis.spacing.value;
    const auto sources_before = [&](int position) {
      return min(axis.spacing.quotient(max(position, 0) + step - 1), axis.source);
    };
    first_source = sources_before(start), gap = first_source * step - start;
    sources = sources_before(start + axis.staged) - first_source;
  }
};

struct Tile {
  const Stencil& stencil;
  // Which planes it has is up to the kernel.
  const int band;
  const Extent down, across;

  static DEVICE Tile at(const Stencil& stencil, int index) {
    const auto [rest, column] = stencil.across.tiles.divide(index);
    const auto [band, row] = stencil.down.tiles.divide(rest);
    return {stencil, band, {stencil.down, row}, {stencil.across, column}};
  }

  DEVICE int area() const { return stencil.down.staged * stencil.across.staged; }
  // What follows the source in shared memory starts here, on a 16-byte boundary.
  DEVICE int source_floats() const { return (stencil.planes * area() + 3) & -4; }

  DEVICE void clear_source() const {
    for (int i = 4 * threadIdx.x; i < source_floats(); i += 4 * blockDim.x) {
      *reinterpret_cast<float4*>(staged + i) = {};
    }
  }

  DEVICE void stage_source(const Element* first, size_t plane_stride, int planes) const {
    const int width = stencil.across.source, pitch = stencil.across.staged;
    first += down.first_source * width + across.first_source;
    stage(planes, stencil.source_rows, stencil.source_columns,
          [&](int plane, int row, int column, const Element*& from, int& to) {
            from = first + plane * plane_stride + (row * width + column);
            to = plane * area() + (down.gap + row * stencil.down.spacing.value) * pitch +
                 across.gap + column * stencil.across.spacing.value;
            return (row < down.sources) & (column < across.sources);
          });
  }

  // Calls `body(plane, row, column, source)` for every `step`-th strip, with its first target and
  // what that reads first.
  template <class Body>
  DEVICE void for_strips(int planes, int first, int step, Body body) const {
    const int count = planes * stencil.strips.value * stencil.columns.value;
#pragma unroll 1
    for (int index = first; index < count; index += step) {
      const auto [line, column] = stencil.columns.divide(index);
      const auto [plane, strip] = stencil.strips.divide(line);
      const int row = strip * STRIP;
      if (row >= down.count || column >= across.count) continue;
      body(plane, row, column,
           staged + plane * area() + row * stencil.down.stride * stencil.across.staged +
               column * stencil.across.stride);
    }
  }
};

// What a strip reads for TAPS adjacent taps of one column of the filter. A STRIDE of 0 stands for
// any, with one tap.
template <int TAPS, int STRIDE>
struct Reach {
  static constexpr int STEP = STRIDE ? STRIDE : 1;
  float values[(STRIP - 1) * STEP + TAPS];

  DEVICE Reach(const Stencil& stencil, const float* first) {
    const int step = stencil.across.staged * (STRIDE ? 1 : stencil.down.stride);
    repeat<(STRIP - 1) * STEP + TAPS>([&](int i) { values[i] = first[i * step]; });
  }

  DEVICE float operator()(int target, int tap) const { return values[target * STEP + tap]; }
};

// A filter's columns are taken in chunks of at most this many taps.
template <int STRIDE>
constexpr int CHUNK = STRIDE ? 7 : 1;

template <int N>
struct Count {
  static constexpr int VALUE = N;
};

// Calls `body` with the `Count` of `taps`, or of MOST if there are more.
template <int MOST, class Body>
DEVICE void with_taps(int taps, Body body) {
  if constexpr (MOST > 1) {
    if (taps < MOST) return with_taps<MOST - 1>(taps, body);
  }
  body(Count<MOST>{});
}

struct Convolution {
  const Element* source;
  Element* target;
  Parameter weight, bias;
  Divisor channels, taps_across;
  size_t planes;
  int flips;
};

template <int STRIDE>
DEVICE void convolve(const Convolution& op, const Stencil& stencil) {
  const Axis &down = stencil.down, &across = stencil.across;
  const Tile tile = Tile::at(stencil, blockIdx.x);
  const size_t first_plane = size_t(tile.band) * stencil.planes;
  const int planes = min(size_t(stencil.planes), op.planes - first_plane);
  const int first_channel = first_plane % op.channels.value, taps = down.taps * across.taps;
  // Each plane's taps, column by column, and then its bias.
  float* const filters = staged + tile.source_floats();

  tile.clear_source();
  for (int index = threadIdx.x; index < planes * (taps + 1); index += THREADS) {
    const int plane = index / (taps + 1), tap = index - plane * (taps + 1);
    const int channel = op.channels.divide(first_channel + plane).remainder;
    const auto [y, x] = op.taps_across.divide(tap);
    if (tap == taps) {
      filters[index] = op.bias.get_or(channel, 0.f);
    } else {
      filters[index - tap + x * down.taps + y] =
          op.weight[channel * taps + (op.flips ? taps - 1 - tap : tap)];
    }
  }
  __syncthreads();
  const size_t source_area = size_t(down.source) * across.source;
  tile.stage_source(op.source + first_plane * source_area, source_area, planes);
  __syncthreads();

  tile.for_strips(planes, threadIdx.x, THREADS, [&](int plane, int row, int column, auto source) {
    const float* const filter = filters + plane * (taps + 1);
    float sums[STRIP];
    repeat<STRIP>([&](int i) { sums[i] = filter[taps]; });
#pragma unroll 1
    for (int y = 0; y < down.taps; y += CHUNK<STRIDE>) {
      with_taps<CHUNK<STRIDE>>(down.taps - y, [&](auto count) {
        constexpr int TAPS = decltype(count)::VALUE;
#pragma unroll 1
        for (int x = 0; x < across.taps; ++x) {
          const Reach<TAPS, STRIDE> reach(
              stencil, source + y * down.dilation * across.staged + x * across.dilation);
          repeat<TAPS>([&](int tap) {
            const float weight = filter[x * down.taps + y + tap];
            repeat<STRIP>([&](int i) { sums[i] = fmaf(weight, reach(i, tap), sums[i]); });
          });
        }
      });
    }
    Element* to = op.target + (first_plane + plane) * down.target * across.target +
                  ((tile.down.first + row) * across.target + tile.across.first + column);
    repeat<STRIP>([&](int i) {
      if (row + i < tile.down.count) to[i * across.target] = sums[i];
    });
  });
}

struct FilterGradient {
  const Element *x, *dy;
  float* partials;  // [splits, teams, channels, taps]
  size_t batch;
  Divisor rows;  // of a tile
  int channels, splits, tiles;
  // A team has a warp for each of `jobs` chunks of the filter.
  int jobs, teams;
};

// A block takes every `splits`-th tile of one channel, whose planes are samples.
template <int STRIDE>
DEVICE void correlate(const FilterGradient& op, const Stencil& stencil) {
  const Axis &down = stencil.down, &across = stencil.across;
  const int channel = blockIdx.x % op.channels, rest = blockIdx.x / op.channels;
  const int split = rest % op.splits, warp = threadIdx.x / WARP, team = warp / op.jobs;
  const int job = rest / op.splits * op.jobs + warp % op.jobs;
  const int x = job % across.taps, y = job / across.taps * CHUNK<STRIDE>;
  const size_t source_area = size_t(down.source) * across.source;
  const size_t target_area = size_t(down.target) * across.target;

  Sums<CHUNK<STRIDE>> sums{};
#pragma unroll 1
  for (int index = split; index < op.tiles; index += op.splits) {
    const Tile tile = Tile::at(stencil, index);
    const size_t sample = size_t(tile.band) * stencil.planes;
    const size_t first_plane = sample * op.channels + channel;
    const int planes = min(size_t(stencil.planes), op.batch - sample);
    // Tiles that are whole planes keep their padding in the same places.
    if (index == split || down.tiles.value * across.tiles.value > 1) tile.clear_source();
    __syncthreads();
    tile.stage_source(op.x + first_plane * source_area, op.channels * source_area, planes);

    const Element* const dy =
        op.dy + first_plane * target_area + (tile.down.first * across.target + tile.across.first);
    const auto place = [&](int plane, int row, int column) {
      return tile.source_floats() + (plane * down.tile + row) * across.tile + column;
    };
    stage(planes, op.rows, stencil.columns,
          [&](int plane, int row, int column, const Element*& from, int& to) {
            from = dy + plane * (op.channels * target_area) + (row * across.target + column);
            to = place(plane, row, column);
            return (row < tile.down.count) & (column < tile.across.count);
          });
    __syncthreads();

    if (y < down.taps) {
      with_taps<CHUNK<STRIDE>>(down.taps - y, [&](auto count) {
        constexpr int TAPS = decltype(count)::VALUE;
        const int lane = team * WARP + threadIdx.x % WARP;
        tile.for_strips(
            planes, lane, op.teams * WARP, [&](int plane, int row, int column, auto source) {
              const Reach<TAPS, STRIDE> reach(
                  stencil, source + y * down.dilation * across.staged + x * across.dilation);
              repeat<STRIP>([&](int i) {
                if (row + i >= tile.down.count) return;
                const float slope = staged[place(plane, row + i, column)];
                repeat<TAPS>([&](int tap) { sums[tap] = fmaf(slope, reach(i, tap), sums[tap]); });
              });
            });
      });
    }
    __syncthreads();
  }

  sums = reduce_lanes(sums, WARP, WARP);
  const size_t filter = size_t(split * op.teams + team) * op.channels + channel;
  repeat<CHUNK<STRIDE>>([&](int tap) {
    if (threadIdx.x % WARP > 0 || y + tap >= down.taps) return;
    op.partials[(filter * down.taps + y + tap) * across.taps + x] = sums[tap];
  });
}

#define DEPTHWISE(ending, STRIDE)                                                          \
  MIN_BLOCKS_KERNEL(convolve_##ending, THREADS, 4, convolve<STRIDE>, Convolution, Stencil) \
  MIN_BLOCKS_KERNEL(correlate_##ending, THREADS, 4, correlate<STRIDE>, FilterGradient, Stencil)

DEPTHWISE(by_one, 1)
DEPTHWISE(by_two, 2)
DEPTHWISE(by_any, 0)
