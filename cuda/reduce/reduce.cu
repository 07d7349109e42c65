// One pass of a sum, maximum or minimum over the middle axis of [outer, length, inner], which
// leaves [outer, parts, inner]. src/kernels/reduce/cuda.rs mirrors the structs.
#include "../common/kernel.cuh"
#include "../common/layout.cuh"
#include "../common/typed_pack.cuh"

struct Reduce {
  const void* x;
  Destination y;
  float sign;  // 0 for a sum, 1 for a maximum, -1 for a minimum
  int lanes;   // that share a part of a row
};

struct Pass {
  size_t outer, length, inner, parts;
};

constexpr int THREADS = 256, IN_FLIGHT = 4;

template <bool IS_SUM>
struct Accumulator {
  float value = IS_SUM ? 0.f : -INFINITY;

  DEVICE void add(float term, float sign) {
    value = IS_SUM ? value + term : maximum_or_nan(value, sign * term);
  }
  DEVICE float result(float sign) const { return IS_SUM ? value : sign * value; }
};

// Calls `body(i, value)` for the WIDTH adjacent elements at each of `count` places, `step` apart.
template <class T, int WIDTH, class Body>
DEVICE void for_terms(const T* at, size_t step, int count, Body body) {
  constexpr int BATCH = WIDTH == 1 ? 4 * IN_FLIGHT : IN_FLIGHT;
  for (; count > 0; count -= BATCH) {
    std::conditional_t<WIDTH == 1, T, TypedPack<T>> terms[BATCH] = {};
    repeat<BATCH>([&](int j) {
      if (j >= count) return;
      if constexpr (WIDTH == 1) {
        terms[j] = *at;
      } else {
        terms[j].load(at);
      }
      at += step;
    });
    repeat<BATCH>([&](int j) {
      if (j >= count) return;
      if constexpr (WIDTH == 1) {
        body(0, float(terms[j]));
      } else {
        const Pack pack = terms[j].widened();
        for_pack([&](int i) { body(i, pack[i]); });
      }
    });
  }
}

// How many of first, first + step, ... are below `end`.
DEVICE int steps_below(size_t end, size_t first, size_t step) {
  return first < end ? (end - first + step - 1) / step : 0;
}

// With `inner` of 1. Parts are interleaved, so that neighbouring threads read neighbouring memory.
template <class T, int WIDTH, bool IS_SUM>
DEVICE void along_rows(const Reduce& op, const Pass& pass) {
  const size_t thread = size_t(blockIdx.x) * THREADS + threadIdx.x, per_row = pass.parts * op.lanes;
  const size_t row = thread / per_row, first = (thread - row * per_row) * WIDTH;
  const int count = row < pass.outer ? steps_below(pass.length, first, per_row * WIDTH) : 0;
  Accumulator<IS_SUM> totals[WIDTH], total;
  const T* start = static_cast<const T*>(op.x) + row * pass.length + first;
  for_terms<T, WIDTH>(start, per_row * WIDTH, count,
                      [&](int i, float term) { totals[i].add(term, op.sign); });
  repeat<WIDTH>([&](int i) { total.add(totals[i].value, 1.f); });
  for (int distance = op.lanes / 2; distance > 0; distance /= 2) {
    total.add(__shfl_xor_sync(~0u, total.value, distance), 1.f);
  }
  const int lane_bits = __ffs(op.lanes) - 1;
  if (row < pass.outer && (threadIdx.x & (op.lanes - 1)) == 0)
    op.y.store(thread >> lane_bits, total.result(op.sign));
}

template <class T, int WIDTH, bool IS_SUM>
DEVICE void down_columns(const Reduce& op, const Pass& pass) {
  const size_t place = (size_t(blockIdx.x) * THREADS + threadIdx.x) * WIDTH,
               step = pass.parts * pass.inner;
  const size_t outer = place / step, first = place - outer * step, size = pass.length * pass.inner;
  if (outer >= pass.outer) return;
  Accumulator<IS_SUM> totals[WIDTH];
  const T* start = static_cast<const T*>(op.x) + outer * size + first;
  for_terms<T, WIDTH>(start, step, steps_below(size, first, step),
                      [&](int i, float term) { totals[i].add(term, op.sign); });
  repeat<WIDTH>([&](int i) { op.y.store(place + i, totals[i].result(op.sign)); });
}

template <class T, int WIDTH>
DEVICE void reduce(const Reduce& op, const Pass& pass) {
  if (pass.inner == 1) {
    op.sign == 0.f ? along_rows<T, WIDTH, true>(op, pass) : along_rows<T, WIDTH, false>(op, pass);
  } else {
    op.sign == 0.f ? down_columns<T, WIDTH, true>(op, pass)
                   : down_columns<T, WIDTH, false>(op, pass);
  }
}

KERNEL(reduce_aligned, THREADS, (reduce<Element, PACK>), Reduce, Pass)
KERNEL(reduce_unaligned, THREADS, (reduce<Element, 1>), Reduce, Pass)
#ifndef DTYPE_F32
KERNEL(reduce_from_f32_aligned, THREADS, (reduce<float, PACK>), Reduce, Pass)
KERNEL(reduce_from_f32_unaligned, THREADS, (reduce<float, 1>), Reduce, Pass)
#endif
