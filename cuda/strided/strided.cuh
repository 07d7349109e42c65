// The strided elementwise template: any strides, broadcasting, and a dtype for each operand. Shapes
// and strides are kernel arguments, so a call uploads nothing. src/kernels/strided/cuda.rs mirrors
// the structs. A formula supplies
//
//   static Pack apply(const Map& map, const Pack* inputs)
#pragma once

#include "../common/divisor.cuh"
#include "../common/kernel.cuh"
#include "../common/typed_pack.cuh"

constexpr int MAX_AXES = 5, MAX_INPUTS = 4;

// How a thread reaches its pack of an operand.
enum Access : int {
  FLAT,        // contiguous and aligned: one access, whatever the shape
  ROWS,        // one aligned access inside a row
  SPLAT,       // one value for the whole pack
  ELEMENTS,    // an access for each element
  TRANSPOSED,  // along the second axis, and then through shared memory
};

struct Operand {
  void* data;
  unsigned strides[MAX_AXES];  // innermost first
  Access access;
};

struct Map {
  Operand inputs[MAX_INPUTS], output;
  float factors[MAX_INPUTS], constant;
  int code;  // chooses among a formula's functions
};

struct Axes {
  Divisor sizes[MAX_AXES];  // innermost first; a tiled kernel counts the first two in tiles
  int rank, count;
  int is_reversed;  // the blocks go from the end to the start
  int extents[2];   // of the first two, in elements
};

struct Position {
  unsigned index[MAX_AXES] = {};

  DEVICE Position(const Axes& axes, int flat) {
    bool is_done = false;
    repeat<MAX_AXES>([&](int axis) {
      if (is_done) return;
      is_done = axis == MAX_AXES - 1 || axis == axes.rank - 1;
      const Divided parts = is_done ? Divided{0, flat} : axes.sizes[axis].divide(flat);
      index[axis] = parts.remainder, flat = parts.quotient;
    });
  }

  template <class T>
  DEVICE T* in(const Operand& operand) const {
    size_t offset = 0;
    repeat<MAX_AXES>([&](int axis) { offset += size_t(index[axis]) * operand.strides[axis]; });
    return static_cast<T*>(operand.data) + offset;
  }
};

// Inlined for each element, it would be most of a module's code.
template <class T>
__device__ __noinline__ T* locate(const Axes& axes, const Operand& operand, int flat) {
  return Position(axes, flat).in<T>(operand);
}

// A thread's pack of elements, counted through the axes as if they were contiguous. If ALIGNED, it
// is whole and lies in one row.
template <bool ALIGNED>
struct StridedSpan {
  const Axes& axes;
  int first, count;
  Position start;

  DEVICE StridedSpan(const Axes& axes, int first)
      : axes(axes),
        first(first),
        count(ALIGNED ? PACK : min(axes.count - first, PACK)),
        start(axes, first) {}

  template <class T, class Body>
  DEVICE void for_elements(const Operand& operand, Body body) const {
    const int width = axes.extents[0], in_row = width - start.index[0];
    if (width < PACK || count < PACK) {
      return for_pack([&](int i) {
        if (i < count) body(i, locate<T>(axes, operand, first + i));
      });
    }
    // The pack touches two rows at most.
    T *at = start.in<T>(operand), *next_row = Position(axes, first + in_row).in<T>(operand);
    for_pack([&](int i) {
      if (i == in_row) at = next_row;
      body(i, at);
      at += operand.strides[0];
    });
  }

  template <class T>
  DEVICE TypedPack<T> fetch(const Operand& operand) const {
    TypedPack<T> pack = {};
    if (operand.access == FLAT && count == PACK) {
      pack.load(static_cast<const T*>(operand.data) + first);
    } else if (operand.access == SPLAT) {
      const T value = *start.in<T>(operand);
      for_pack([&](int i) { pack.values[i] = value; });
    } else if (ALIGNED || operand.access == ROWS) {
      pack.load(start.in<T>(operand));
    } else {
      for_elements<T>(operand, [&](int i, T* at) { pack.values[i] = *at; });
    }
    return pack;
  }

  template <class T>
  DEVICE void store(const Operand& operand, const TypedPack<T>& pack) const {
    if (operand.access == FLAT && count == PACK) {
      pack.store(static_cast<T*>(operand.data) + first);
    } else if (ALIGNED || operand.access == ROWS) {
      pack.store(start.in<T>(operand));
    } else {
      for_elements<T>(operand, [&](int i, T* at) { *at = pack.values[i]; });
    }
  }
};

// The first input has a type of its own, so that it can be a mask.
template <class Formula_, int INPUTS_, class Out_ = Element, class In_ = Element,
          class First_ = In_>
struct Signature {
  using Formula = Formula_;
  using Out = Out_;
  using In = In_;
  using First = First_;
  static constexpr int INPUTS = INPUTS_;
};

template <bool ALIGNED, class S>
DEVICE void strided(const Map& map, const Axes& axes) {
  const int block = axes.is_reversed ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  const int first = (block * blockDim.x + threadIdx.x) * PACK;
  if (first >= axes.count) return;
  const StridedSpan<ALIGNED> span(axes, first);
  // All loads are issued before any is waited for.
  const auto leading = span.template fetch<typename S::First>(map.inputs[0]);
  TypedPack<typename S::In> others[S::INPUTS];
  repeat<S::INPUTS - 1>(
      [&](int k) { others[k] = span.template fetch<typename S::In>(map.inputs[k + 1]); });
  Pack packs[S::INPUTS] = {leading.widened()};
  repeat<S::INPUTS - 1>([&](int k) { packs[k + 1] = others[k].widened(); });
  span.store(map.output, TypedPack<typename S::Out>::of(S::Formula::apply(map, packs)));
}

constexpr int TILE = 64, TILE_THREADS = 256, TILE_STEP = TILE_THREADS / TILE,
              PER_THREAD = TILE / TILE_STEP;

// A thread's elements of a tile: a warp runs along one of the first two axes, and steps down the
// other.
template <class T, class Body>
DEVICE void for_tile(const Operand& operand, const Axes& axes, const Position& corner, Body body) {
  const bool is_transposed = operand.access == TRANSPOSED;
  const int x = threadIdx.x % TILE, y = threadIdx.x / TILE;
  const int room[2] = {int(axes.extents[0] - corner.index[0]),
                       int(axes.extents[1] - corner.index[1])};
  const size_t along = is_transposed ? operand.strides[1] : operand.strides[0];
  const size_t down = is_transposed ? operand.strides[0] : operand.strides[1];
  const int lines =
      x < (is_transposed ? room[1] : room[0]) ? (is_transposed ? room[0] : room[1]) - y : 0;
  T* at = corner.in<T>(operand) + x * along + y * down;
  repeat<PER_THREAD>([&](int j) {
    if (j * TILE_STEP < lines) body(j, at);
    at += TILE_STEP * down;
  });
}

// A tiled transpose, so that every operand's accesses coalesce. The odd pitch avoids bank
// conflicts.
template <class S>
DEVICE void tiled(const Map& map, const Axes& axes) {
  using In = typename S::In;
  using Out = typename S::Out;
  __shared__ float tile[TILE][TILE + 1];
  Position corner(axes, blockIdx.x);
  corner.index[0] *= TILE, corner.index[1] *= TILE;

  In fetched[S::INPUTS][PER_THREAD] = {};
  repeat<S::INPUTS>([&](int k) {
    for_tile<In>(map.inputs[k], axes, corner, [&](int j, In* at) { fetched[k][j] = *at; });
  });
  Pack packs[PER_THREAD / PACK][S::INPUTS];
  repeat<S::INPUTS>([&](int k) {
    const int x = threadIdx.x % TILE, y = threadIdx.x / TILE;
    if (map.inputs[k].access != TRANSPOSED) {
      return repeat<PER_THREAD>(
          [&](int j) { packs[j / PACK][k][j % PACK] = float(fetched[k][j]); });
    }
    if (k > 0) __syncthreads();
    repeat<PER_THREAD>([&](int j) { tile[y + j * TILE_STEP][x] = float(fetched[k][j]); });
    __syncthreads();
    repeat<PER_THREAD>([&](int j) { packs[j / PACK][k][j % PACK] = tile[x][y + j * TILE_STEP]; });
  });
  TypedPack<Out> results[PER_THREAD / PACK];
  repeat<PER_THREAD / PACK>(
      [&](int p) { results[p] = TypedPack<Out>::of(S::Formula::apply(map, packs[p])); });
  for_tile<Out>(map.output, axes, corner,
                [&](int j, Out* at) { *at = results[j / PACK].values[j % PACK]; });
}

// Defines the kernels `name_aligned` and `name_unaligned`.
#define STRIDED(name, ...)                                                                \
  using name##_Signature = Signature<__VA_ARGS__>;                                        \
  MIN_BLOCKS_KERNEL(name##_aligned, 512, 4, (strided<true, name##_Signature>), Map, Axes) \
  KERNEL(name##_unaligned, 512, (strided<false, name##_Signature>), Map, Axes)

// The same, and `name_tiled`.
#define STRIDED_AND_TILED(name, ...) \
  STRIDED(name, __VA_ARGS__)         \
  KERNEL(name##_tiled, TILE_THREADS, tiled<name##_Signature>, Map, Axes)
