// Moves a convolution's tensors between NCHW and the layouts that GEMMs take and give.
// src/kernels/conv/cuda/layouts.rs mirrors the structs.
#include "../common/divisor.cuh"
#include "../common/fetched.cuh"
#include "../common/kernel.cuh"
#include "../common/layout.cuh"
#include "../common/reduce.cuh"
#include "../common/stage.cuh"

constexpr int THREADS = 256, PACKS_PER_THREAD = 2, TILE_PACKS = THREADS * PACKS_PER_THREAD;
constexpr int MOST_PACKS_ACROSS = 8;

// A channels-last matrix: a row for each pixel of the batch.
struct ChannelsLast {
  Element* data;
  Divisor plane, column_tiles;
  int rows, columns;
  int across_bits;  // a tile has 2^this packs in a row
};

__shared__ Elements<PACK> tile_packs[TILE_PACKS];

// A block's tile of one, in shared memory. On the NCHW side, neighbouring threads take neighbouring
// pixels, and on the other neighbouring packs.
struct Transposer {
  const ChannelsLast& matrix;
  const int down_bits = 9 - matrix.across_bits;
  const Divided tile = matrix.column_tiles.divide(blockIdx.x);
  const int first_row = tile.quotient << down_bits;
  const int first_column = (tile.remainder << matrix.across_bits) * PACK;
  static_assert(TILE_PACKS == 1 << 9);

  // Calls `body(nth, held, row, column)` for each of the thread's packs that exists.
  template <bool BY_PIXEL, class Body>
  DEVICE void for_packs(Body body) const {
    repeat<PACKS_PER_THREAD>([&](int i) {
      const int index = threadIdx.x + i * THREADS, across = 1 << matrix.across_bits;
      const int row = BY_PIXEL ? index & ((1 << down_bits) - 1) : index >> matrix.across_bits;
      const int pack = BY_PIXEL ? index >> down_bits : index & (across - 1);
      const int place = row * across + pack, column = first_column + pack * PACK;
      if (first_row + row >= matrix.rows || column >= matrix.columns) return;
      // The swizzle keeps both orders free of bank conflicts.
      body(i, tile_packs[place ^ (place / 8 % 8)], first_row + row, column);
    });
  }

  // Moves a pack from or to the matrix, whose rows need not be whole packs.
  template <bool STORES>
  DEVICE void exchange(Elements<PACK>& held, int row, int column) const {
    Element* const first = matrix.data + size_t(row) * matrix.columns + column;
    Element *const to = STORES ? first : held.values, *const from = STORES ? held.values : first;
    if (matrix.columns % PACK == 0) {
      return STORES ? store_elements(to, load_elements<PACK>(from)) : copy_chunk(to, from);
    }
#pragma unroll 1
    for (int i = 0; i < min(PACK, matrix.columns - column); ++i) to[i] = from[i];
  }
};

// A tensor of any strides, as patches that do not overlap; most often those are single pixels. A
// patch's columns are (group, channel, y, x), and each group is padded with zeros.
struct Patches {
  const Element* data;
  size_t strides[4];
  size_t patch_strides[2];
  Divisor width, padded_group, taps, taps_across;
  int group_columns, group_channels;
};

DEVICE void gather_patches(const Patches& from, const ChannelsLast& to) {
  __shared__ __align__(16) ptrdiff_t offsets[MOST_PACKS_ACROSS * PACK];
  const Transposer transposer{to};
  if (threadIdx.x < PACK << to.across_bits) {
    const int column = transposer.first_column + threadIdx.x;
    const auto [group, within] = from.padded_group.divide(column);
    const auto [channel, tap] = from.taps.divide(within);
    const auto [y, x] = from.taps_across.divide(tap);
    const ptrdiff_t offset = (group * from.group_channels + channel) * from.strides[1] +
                             y * from.strides[2] + x * from.strides[3];
    offsets[threadIdx.x] = column < to.columns && within < from.group_columns ? offset : -1;
  }
  __syncthreads();
  // All of a thread's loads start before any is needed.
  Fetched<1> loaded[PACKS_PER_THREAD][PACK];
  transposer.for_packs<true>([&](int nth, Elements<PACK>&, int row, int column) {
    const auto [sample, pixel] = to.plane.divide(row);
    const auto [y, x] = from.width.divide(pixel);
    const Element* patch = from.data + sample * from.strides[0] + y * from.patch_strides[0] +
                           x * from.patch_strides[1];
    for_pack([&](int i) {
      const ptrdiff_t offset = offsets[column - transposer.first_column + i];
      loaded[nth][i].fetch(offset >= 0, patch + offset);
    });
  });
  transposer.for_packs<true>([&](int nth, Elements<PACK>& held, int, int) {
    store_elements(held.values, joined(loaded[nth]));
  });
  __syncthreads();
  transposer.for_packs<false>([&](int, Elements<PACK>& held, int row, int column) {
    transposer.exchange<true>(held, row, column);
  });
}

KERNEL(to_channels_last, THREADS, gather_patches, Patches, ChannelsLast)

DEVICE void scatter_planes(Element* const& planes, const ChannelsLast& from) {
  const Transposer transposer{from};
  transposer.for_packs<false>([&](int, Elements<PACK>& held, int row, int column) {
    transposer.exchange<false>(held, row, column);
  });
  await_own_copies();
  __syncthreads();
  transposer.for_packs<true>([&](int, const Elements<PACK>& held, int row, int column) {
    const auto [sample, pixel] = from.plane.divide(row);
    const size_t plane = from.plane.value;
    Element* first = planes + (size_t(sample) * from.columns + column) * plane + pixel;
    const Elements<PACK> pack = load_elements<PACK>(held.values);
    if (column + PACK <= from.columns)
      return for_pack([&](int i) { first[i * plane] = pack.values[i]; });
#pragma unroll 1
    for (int i = 0; i < from.columns - column; ++i) first[i * plane] = held.values[i];
  });
}

KERNEL(to_planes, THREADS, scatter_planes, Element*, ChannelsLast)

// A strided convolution's dgrad is computed a phase at a time: position `i` along an axis is number
// `i / stride` of phase `i % stride`. Some have no taps, and are not stored.
struct PhaseAxis {
  Divisor size, stride;
  int phases, count;
};

struct Phases {
  const Element* data;  // [planes, phases down, phases across, count down, count across]
  Parameter bias;
  Divisor channels;
  PhaseAxis down, across;
};

struct Interleaved {
  Element* data;
  int count, first_channel;
  int vector;  // the elements of a store, which rows and the address are a multiple of
};

DEVICE void interleave(const Phases& from, const Interleaved& to) {
  const PhaseAxis &down = from.down, &across = from.across;
  const int area = down.count * across.count;
  with_vector(to.vector, [&](auto unit) {
    constexpr int COUNT = decltype(unit)::COUNT;
    const auto start = [](int nth) -> int {
      return (blockIdx.x * PACK + nth * COUNT) * THREADS + threadIdx.x * COUNT;
    };
    Fetched<1> loaded[PACK / COUNT][COUNT];
    repeat<PACK / COUNT>([&](int nth) {
      const int row = across.size.quotient(start(nth)), x = start(nth) - row * across.size.value;
      const auto [plane, y] = down.size.divide(row);
      const auto [line, phase_down] = down.stride.divide(y);
      const bool has_row = start(nth) < to.count && phase_down < down.phases && line < down.count;
      const Element* first = from.data + line * across.count +
                             (size_t(plane) * down.phases + phase_down) * across.phases * area;
      const float absent =
          from.bias.get_or(from.channels.divide(to.first_channel + plane).remainder, 0.f);
      repeat<COUNT>([&](int i) {
        const auto [place, phase] = across.stride.divide(x + i);
        const bool exists = has_row & (phase < across.phases) & (place < across.count);
        loaded[nth][i].fetch(exists, first + (phase * area + place), absent);
      });
    });
    repeat<PACK / COUNT>([&](int nth) {
      if (start(nth) < to.count) store_elements(to.data + start(nth), joined(loaded[nth]));
    });
  });
}

KERNEL(interleave_phases, THREADS, interleave, Phases, Interleaved)

// A split-K wgrad's partial sums: `[splits, outputs, taps, padded inputs]`. They are f32, but for
// the one of cuDNN's.
struct FilterPartials {
  Parameter sums;
  size_t count;  // of one split
  Divisor inputs, padded_inputs, taps;
  int splits;
};

// threadIdx.x runs over fours of elements, and threadIdx.y over the splits.
DEVICE void sum_filter(const FilterPartials& partials, const Destination& gradient) {
  const size_t first = 4 * (size_t(blockIdx.x) * blockDim.x + threadIdx.x);
  Sums<4> sums{};
  if (first < partials.count) {
#pragma unroll 4
    for (int split = threadIdx.y; split < partials.splits; split += blockDim.y) {
      const float4 four = *reinterpret_cast<const float4*>(
          static_cast<const float*>(partials.sums.data) + split * partials.count + first);
      sums.merge({four.x, four.y, four.z, four.w});
    }
  }
  sums = reduce_across(sums);
  if (threadIdx.y > 0 || first >= partials.count) return;
  const auto [line, input] = partials.padded_inputs.divide(first);
  const auto [output, tap] = partials.taps.divide(line);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (input + i >= partials.inputs.value) return;
    gradient.store((output * partials.inputs.value + input + i) * partials.taps.value + tap,
                   sums[i]);
  }
}

KERNEL(sum_filter_partials, ACROSS_THREADS, sum_filter, FilterPartials, Destination)

// With few splits the stores matter more than the loads, so threads go in the gradient's order.
DEVICE void gather_filter(const FilterPartials& partials, const Destination& gradient) {
  float sums[4] = {};
  int places[4];
  const int first = blockIdx.x * 4 * THREADS + threadIdx.x, padded = partials.padded_inputs.value;
  repeat<4>([&](int i) {
    const auto [line, tap] = partials.taps.divide(first + i * THREADS);
    const auto [output, input] = partials.inputs.divide(line);
    places[i] = (output * partials.taps.value + tap) * padded + input;
  });
  for (int split = 0; split < partials.splits; ++split) {
    repeat<4>([&](int i) {
      if (unsigned(places[i]) < partials.count)
        sums[i] += partials.sums[split * partials.count + places[i]];
    });
  }
  repeat<4>([&](int i) {
    if (unsigned(places[i]) < partials.count) gradient.store(first + i * THREADS, sums[i]);
  });
}

KERNEL(gather_filter_partials, THREADS, gather_filter, FilterPartials, Destination)
