// Accumulators, and their reduction over a row's threads in a fixed order. An accumulator is a
// struct of floats whose zero value stands for no columns.
#pragma once
#include "math.cuh"

template <int N>
struct Sums {
  float values[N];

  DEVICE float& operator[](int i) { return values[i]; }
  DEVICE float operator[](int i) const { return values[i]; }
  DEVICE void merge(const Sums& other) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] += other[i];
  }
};

// Welford's running mean and sum of squared deviations, which do not cancel under a large mean.
struct Moments {
  // `residue` is what rounding has taken from `mean`. Under a large mean, merging would take that
  // error for a difference between the parts.
  float count, mean, residue, squares;

  // Deviations from one of the span's own elements are exactly zero on a constant row.
  template <class Span>
  static DEVICE Moments of(const Span& span, const Pack& x) {
    const float count = span.count();
    const float per_count = Span::WHOLE ? 1.f / PACK : reciprocal(fmaxf(count, 1.f));
    const float pivot = !Span::ALIGNED || span.has(0) ? x[0] : x[PACK - 1];
    const Pack offset = pack_of([&](int i) { return i > 0 && span.has(i) ? x[i] - pivot : 0.f; });
    const float shift = sum_of([&](int i) { return offset[i]; }) * per_count;
    const float squares = sum_of([&](int i) {
      const float deviation = span.has(i) ? offset[i] - shift : 0.f;
      return deviation * deviation;
    });
    const float mean = pivot + shift;
    return {count, mean, shift - (mean - pivot), squares};
  }

  DEVICE void merge(const Moments& other) {
    const float total = count + other.count;
    if (count == 0.f) mean = other.mean, residue = other.residue;
    const float delta = (other.mean - mean) + (other.residue - residue);
    const float step = count == 0.f ? 0.f : delta * (other.count * reciprocal(total));
    const float before = mean, move = step + residue;
    mean += move;
    residue = move - (mean - before);
    // The factor that can be zero comes first, so that a huge delta never meets it as infinity.
    squares += other.squares + (count * step) * delta;
    count = total;
  }
};

template <class Accumulator, class Shuffle>
DEVICE Accumulator shuffled(Accumulator acc, Shuffle shuffle) {
  float* fields = reinterpret_cast<float*>(&acc);
#pragma unroll
  for (int i = 0; i < int(sizeof(Accumulator) / sizeof(float)); ++i) fields[i] = shuffle(fields[i]);
  return acc;
}

// Merges the first `filled` lanes of each group of `group` lanes, and hands the group the result.
template <class Accumulator>
DEVICE Accumulator reduce_lanes(Accumulator acc, int filled, int group) {
#pragma unroll
  for (int offset = WARP / 2; offset > 0; offset /= 2) {
    if (offset < filled) {
      acc.merge(shuffled(acc, [&](float v) { return __shfl_xor_sync(~0u, v, offset); }));
    }
  }
  // Merging is not exactly commutative, so all take one lane's bits.
  return shuffled(acc, [&](float v) { return __shfl_sync(~0u, v, 0, group); });
}

// Ways for the threads of a row to meet.
struct BlockBarrier {
  static DEVICE void wait() { __syncthreads(); }
};

// Lets a block's rows drift apart. It reserves all 16 barriers, which limits the blocks per SM.
struct RowBarrier {
  static DEVICE void wait() {
    asm volatile("bar.sync %0, %1;" : : "r"(1 + threadIdx.y), "r"(blockDim.x) : "memory");
  }
};

// Reduces over threadIdx.x. blockDim.x is a power of two below 32, or a multiple of 32.
// Successive calls must alternate `turn`, which spares a second barrier.
template <class Barrier, class Accumulator>
DEVICE Accumulator reduce_row(Accumulator acc, int turn = 0) {
  const int lanes = min(int(blockDim.x), WARP);
  acc = reduce_lanes(acc, lanes, lanes);
  if (blockDim.x <= WARP) return acc;

  __shared__ Accumulator per_warp[2][WARP];
  const int warps = blockDim.x / WARP, lane = threadIdx.x % WARP;
  Accumulator* row = per_warp[turn] + threadIdx.y * warps;
  if (lane == 0) row[threadIdx.x / WARP] = acc;
  Barrier::wait();
  return reduce_lanes(lane < warps ? row[lane] : Accumulator{}, warps, WARP);
}

// Reduces over threadIdx.y, in a block of at most ACROSS_THREADS. blockDim.y is a power of two.
constexpr int ACROSS_THREADS = 256;

template <class Accumulator>
DEVICE Accumulator reduce_across(Accumulator acc) {
  if (blockDim.y == 1) return acc;
  __shared__ Accumulator per_thread[ACROSS_THREADS];
  Accumulator* mine = per_thread + threadIdx.y * blockDim.x + threadIdx.x;
  __syncthreads();
  *mine = acc;
  for (int half = blockDim.y / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.y < half) mine->merge(mine[half * blockDim.x]);
  }
  __syncthreads();
  return per_thread[threadIdx.x];
}
