// Adds up f32 partial sums in a fixed order. src/backend/cuda/sum_rows.rs mirrors the structs.
#include "kernel.cuh"
#include "layout.cuh"

struct Partials {
  const float* data;  // [rows, width]
  size_t rows, width;
};

struct Totals {
  size_t split;      // columns from here on go to `tail`
  Destination head;  // [gridDim.y, split]
  Destination tail;  // [width - split]
};

// threadIdx.x runs over columns; threadIdx.y, a power of two, and blockIdx.y over rows.
DEVICE void add_up(const Partials& in, const Totals& out) {
  __shared__ float totals[1024];
  const size_t column = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
  float total = 0.f;
  if (column < in.width) {
    const size_t step = gridDim.y * blockDim.y;
    // A batch's loads are in flight together, also at the end.
    constexpr int BATCH = 8;
    for (size_t row = blockIdx.y * blockDim.y + threadIdx.y; row < in.rows; row += BATCH * step) {
      float terms[BATCH];
      repeat<BATCH>([&](int i) {
        const size_t at = row + i * step;
        terms[i] = at < in.rows ? in.data[at * in.width + column] : 0.f;
      });
      repeat<BATCH>([&](int i) { total += terms[i]; });
    }
  }
  float* mine = totals + threadIdx.y * blockDim.x + threadIdx.x;
  *mine = total;
  for (int half = blockDim.y / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.y < half) *mine += mine[half * blockDim.x];
  }
  if (threadIdx.y > 0 || column >= in.width) return;
  if (column < out.split) {
    out.head.store(blockIdx.y * out.split + column, *mine);
  } else {
    out.tail.store(column - out.split, *mine);
  }
}

KERNEL(sum_rows, 1024, add_up, Partials, Totals)
