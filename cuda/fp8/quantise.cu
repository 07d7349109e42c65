// Conversion to FP8 with per-tensor current scaling, in two passes: `measure` finds the amax and so
// the scale, unless the kernel that wrote the tensor has, and `cast` writes the codes and their
// transpose. A gate's results exist only in the registers of both. src/kernels/fp8/cuda.rs mirrors
// the structs, and src/backend/fp8.rs rounds the same on the host.
#if __CUDA_ARCH__ >= 890
#include <cuda_fp8.h>

#include "../activation/formulas.cuh"
#include "../common/kernel.cuh"
#include "amax.cuh"

// A thread takes a pack of each of ROWS rows, so that it has a word of each column's codes.
constexpr int ACROSS = 8, DOWN = 32, ROWS = 4, THREADS = ACROSS * DOWN;
constexpr int TILE_ROWS = DOWN * ROWS, TILE_COLUMNS = ACROSS * PACK;

// The rows that one pack of a transposed copy holds.
struct Band {
  unsigned first, count;
};

// Matrices of one shape, in rows of whole packs.
struct Inputs {
  const Element* data[3];
  size_t strides[3];
  size_t rows, columns;
  // If not null, it has the first input for each blockIdx.y, and their results lie one above the
  // other.
  const Element* const* table;
  // If not null, the rows are in groups, each of which starts a new pack of the transposed copy.
  // `rows` then counts that copy's places.
  const Band* bands;
};

// Either copy may be null. The transposed one's lines are filled with zeros up to a whole pack.
struct Target {
  uint8_t *codes, *transposed;
  size_t stride, transposed_stride;
  ScaleTarget scaling;
};

struct Targets {
  Target of[3];
};

// Each source makes its OUTPUTS from its INPUTS. The first MEASURED of them share the scale to be
// found.
struct Plain {
  static constexpr int INPUTS = 1, OUTPUTS = 1, MEASURED = 1;

  static DEVICE void values(const uint4 (&in)[1], uint4 (&out)[1]) { out[0] = in[0]; }
};

// As if the gate's own kernel had stored it.
template <class Formula>
DEVICE uint4 stored(Formula formula) {
  return narrow(pack_of(formula));
}

template <class Formula>
struct Gate {
  static constexpr int INPUTS = 2, OUTPUTS = 1, MEASURED = 1;

  static DEVICE void values(const uint4 (&in)[2], uint4 (&out)[1]) {
    const Pack gate = widen(in[0]), up = widen(in[1]);
    out[0] = stored([&](int i) { return Formula().value(gate[i]) * up[i]; });
  }
};

// The gradients of the gate and of `up`, and the gate's output again, whose scale is known.
template <class Formula>
struct GateGradient {
  static constexpr int INPUTS = 3, OUTPUTS = 3, MEASURED = 2;

  static DEVICE void values(const uint4 (&in)[3], uint4 (&out)[3]) {
    const Pack gate = widen(in[0]), up = widen(in[1]), dy = widen(in[2]);
    out[0] = stored([&](int i) { return Formula().gradient(dy[i] * up[i], gate[i]); });
    out[1] = stored([&](int i) { return dy[i] * Formula().value(gate[i]); });
    out[2] = stored([&](int i) { return Formula().value(gate[i]) * up[i]; });
  }
};

// A block's tile, and this thread's part of it.
struct Tile {
  size_t top, left, row, column;
  int across, down, rows;

  DEVICE Tile(const Inputs& inputs, unsigned index) {
    const unsigned tiles = (inputs.columns + TILE_COLUMNS - 1) / TILE_COLUMNS;
    top = size_t(index / tiles) * TILE_ROWS, left = size_t(index % tiles) * TILE_COLUMNS;
    across = threadIdx.x % ACROSS, down = threadIdx.x / ACROSS;
    row = top + down * ROWS, column = left + across * PACK;
    rows = row < inputs.rows && column < inputs.columns ? min(inputs.rows - row, size_t(ROWS)) : 0;
    if (inputs.bands && rows > 0) {
      const Band band = inputs.bands[row / PACK_BYTES];
      const int within = row % PACK_BYTES;
      row = band.first + within, rows = int(band.count) - within;
    }
  }

  // Calls `body(r, outputs)` for each row. What lies outside is zero.
  template <class Source, class Body>
  DEVICE void for_rows(const Inputs& inputs, Body body) const {
    uint4 bits[ROWS][Source::INPUTS] = {};
    const Element* first = inputs.table ? inputs.table[blockIdx.y] : inputs.data[0];
    repeat<ROWS>([&](int r) {
      repeat<Source::INPUTS>([&](int k) {
        const Element* from = (k ? inputs.data[k] : first) + (row + r) * inputs.strides[k] + column;
        __builtin_assume(__isGlobal(from));
        if (r < rows) bits[r][k] = *reinterpret_cast<const uint4*>(from);
      });
    });
    repeat<ROWS>([&](int r) {
      uint4 out[Source::OUTPUTS];
      Source::values(bits[r], out);
      body(r, out);
    });
  }
};

template <class Source>
DEVICE void measure(const Inputs& inputs, const Targets& targets) {
  // From the end, which the L2 cache has from the kernel before. `cast` then finds the start there.
  const Tile tile(inputs, gridDim.x - 1 - blockIdx.x);
  Amax amax;
  tile.for_rows<Source>(inputs, [&](int, const auto& out) {
    repeat<Source::MEASURED>([&](int k) { amax.add(out[k]); });
  });
  BlockAmax::around(targets.of[0].scaling, [&] { BlockAmax::add(amax); });
}

// The codes of the four values from `first` on.
DEVICE unsigned encode(const Pack& values, int first, float factor, bool is_e5m2) {
  const auto pair = [&](int i) -> unsigned {
    const float2 both = make_float2(values[i] * factor, values[i + 1] * factor);
    return is_e5m2 ? __nv_cvt_float2_to_fp8x2(both, __NV_SATFINITE, __NV_E5M2)
                   : __nv_cvt_float2_to_fp8x2(both, __NV_SATFINITE, __NV_E4M3);
  };
  return pair(first) | pair(first + 2) << 16;
}

template <class Source>
DEVICE void cast(const Inputs& inputs, const Targets& targets) {
  constexpr int OUTPUTS = Source::OUTPUTS, WORDS = PACK / 4;
  // Each line is a column's codes. Its packs are swizzled, so that a warp writes to all banks.
  __shared__ alignas(PACK_BYTES) unsigned lines[OUTPUTS][TILE_COLUMNS][DOWN];
  const Tile tile(inputs, blockIdx.x);
  const size_t above = blockIdx.y * inputs.rows;
  float factors[OUTPUTS];
  // The reciprocal of a power of two.
  repeat<OUTPUTS>([&](int k) {
    factors[k] = __uint_as_float((254u << 23) - __float_as_uint(*targets.of[k].scaling.scale));
  });

  unsigned words[OUTPUTS][WORDS][ROWS];
  tile.for_rows<Source>(inputs, [&](int r, const auto& out) {
    repeat<OUTPUTS>([&](int k) {
      const Target& target = targets.of[k];
      const Pack values = widen(finite_or_nan(out[k]));
      repeat<WORDS>([&](int w) {
        words[k][w][r] = encode(values, 4 * w, factors[k], target.scaling.is_e5m2);
      });
      if (!target.codes || r >= tile.rows) return;
      uint8_t* to = target.codes + (above + tile.row + r) * target.stride + tile.column;
      if constexpr (WORDS == 2) {
        *reinterpret_cast<uint2*>(to) = make_uint2(words[k][0][r], words[k][WORDS - 1][r]);
      } else {
        *reinterpret_cast<unsigned*>(to) = words[k][0][r];
      }
    });
  });

  repeat<OUTPUTS>([&](int k) {
    if (!targets.of[k].transposed) return;
    repeat<PACK>([&](int c) {
      const auto& rows = words[k][c / 4];
      const unsigned two_columns = c % 4 < 2 ? 0x5140 : 0x7362;
      lines[k][tile.across * PACK + c][tile.down ^ 4 * tile.across] =
          __byte_perm(__byte_perm(rows[0], rows[1], two_columns),
                      __byte_perm(rows[2], rows[3], two_columns), c % 2 ? 0x7632 : 0x5410);
    });
  });
  __syncthreads();
  repeat<OUTPUTS>([&](int k) {
    const Target& target = targets.of[k];
    if (!target.transposed) return;
    repeat<TILE_COLUMNS / DOWN>([&](int pass) {
      const int line = pass * DOWN + tile.down;
      const size_t column = tile.left + line, row = tile.top + tile.across * PACK_BYTES;
      if (column >= inputs.columns || row >= inputs.rows) return;
      store_bits(target.transposed + column * target.transposed_stride + above + row,
                 *reinterpret_cast<const uint4*>(&lines[k][line][4 * (tile.across ^ line / PACK)]));
    });
  });
}

constexpr int MAX_GROUPS = 1024;

struct Groups {
  const unsigned* ends;
  unsigned count, rows;
};

struct Padding {
  Band* bands;
  unsigned* ends;  // in the transposed copy, counted in pairs of codes
  unsigned band_count;
};

// One block lays the groups out in bands. After bad ends, which the product reports, all are empty.
DEVICE void pad_groups(const Groups& groups, const Padding& padding) {
  __shared__ unsigned starts[MAX_GROUPS + 1], first_bands[MAX_GROUPS + 1];
  const unsigned group = threadIdx.x;
  const bool exists = group < groups.count;
  const unsigned start = exists && group > 0 ? groups.ends[group - 1] : 0,
                 end = exists ? groups.ends[group] : 0;
  const bool any_bad = __syncthreads_or(end < start || end > groups.rows);
  if (group == 0) starts[0] = first_bands[0] = 0;
  starts[group + 1] = any_bad ? 0 : end;
  __syncthreads();
  if (exists) {
    unsigned bands = 0;
    for (unsigned i = 0; i <= group; ++i)
      bands += tiles_over(starts[i + 1] - starts[i], PACK_BYTES);
    first_bands[group + 1] = bands;
    padding.ends[group] = bands * (PACK_BYTES / 2);
  }
  __syncthreads();
  for (unsigned band = threadIdx.x; band < padding.band_count; band += blockDim.x) {
    // The last group that starts no later. Past all of them it is `count`.
    unsigned own = 0;
    for (unsigned step = MAX_GROUPS; step > 0; step /= 2) {
      if (own + step <= groups.count && first_bands[own + step] <= band) own += step;
    }
    const unsigned first = starts[own] + (band - first_bands[own]) * PACK_BYTES;
    padding.bands[band] = own < groups.count
                              ? Band{first, min(starts[own + 1] - first, unsigned(PACK_BYTES))}
                              : Band{};
  }
}

KERNEL(fp8_pad_groups, MAX_GROUPS, pad_groups, Groups, Padding)

#define QUANTISE(name, Source)                                         \
  KERNEL(fp8_measure##name, THREADS, measure<Source>, Inputs, Targets) \
  KERNEL(fp8_cast##name, THREADS, cast<Source>, Inputs, Targets)

#define QUANTISE_GATE(name, Formula) \
  QUANTISE(name, Gate<Formula>)      \
  QUANTISE(name##_gradient, GateGradient<Formula>)

QUANTISE(, Plain)
QUANTISE_GATE(_silu, Silu)
QUANTISE_GATE(_gelu, GeluTanh)
QUANTISE_GATE(_gelu_erf, GeluErf)
#endif
