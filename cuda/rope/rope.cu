// Rotary embeddings. src/kernels/rope/cuda.rs mirrors the structs.
#include <type_traits>

#include "../common/kernel.cuh"
#include "table.cuh"

// A thread turns the same pairs of this many heads, so that it reads the tables once for them.
constexpr int HEADS = 2;

struct Rotation {
  const Element* x;
  size_t strides[3];
  Element* y;  // it may be x
  size_t y_strides[3];
  Table cos, sin;
  float sign;  // of the angle
};

struct Geometry {
  size_t sizes[2];   // of the two middle axes
  size_t groups[2];  // the same, with the heads counted in groups
  size_t pairs, threads;
  int heads_come_first;
};

// Each thread takes N pairs.
template <int N, bool INTERLEAVED>
DEVICE void rotate(const Rotation& op, const Geometry& geometry) {
  // Wide accesses leave no time for 64-bit division.
  using Index = std::conditional_t<N == 1, size_t, unsigned>;
  const size_t thread = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (thread >= geometry.threads) return;
  Index rest = thread;
  const auto take = [&](Index size) {
    const Index index = rest % size;
    rest /= size;
    return size_t(index);
  };
  const size_t pair = take(geometry.pairs / N) * N, inner = take(geometry.groups[1]);
  const size_t middle = take(geometry.groups[0]), batch = rest;

  const bool first = geometry.heads_come_first;
  const size_t head = first ? middle : inner, position = first ? inner : middle;
  const size_t heads = first ? geometry.sizes[0] : geometry.sizes[1];
  const size_t head_step = first ? geometry.groups[0] : geometry.groups[1];
  const size_t column = INTERLEAVED ? 2 * pair : pair;
  const Element* x =
      op.x + batch * op.strides[0] + middle * op.strides[1] + inner * op.strides[2] + column;
  Element* y =
      op.y + batch * op.y_strides[0] + middle * op.y_strides[1] + inner * op.y_strides[2] + column;
  const size_t x_step = head_step * (first ? op.strides[1] : op.strides[2]);
  const size_t y_step = head_step * (first ? op.y_strides[1] : op.y_strides[2]);

  // Adjacent pairs are one access, and the two halves of a row one each.
  constexpr int PARTS = INTERLEAVED && N > 1 ? 1 : 2, LENGTH = 2 * N / PARTS;
  const size_t apart = INTERLEAVED ? 1 : geometry.pairs;
  Bits<Element, LENGTH> bits[HEADS][PARTS];
#pragma unroll
  for (int h = 0; h < HEADS; ++h) {
#pragma unroll
    for (int part = 0; part < PARTS; ++part) {
      if (head + h * head_step < heads) bits[h][part].fetch(x + h * x_step + part * apart);
    }
  }
  const Run<N> cos = op.cos.load<N>(batch, position, pair);
  const Run<N> sin = op.sin.load<N>(batch, position, pair);
#pragma unroll
  for (int h = 0; h < HEADS; ++h) {
    if (head + h * head_step >= heads) return;
    Run<LENGTH> parts[] = {bits[h][0].widen(), bits[h][PARTS - 1].widen()};
#pragma unroll
    for (int i = 0; i < N; ++i) {
      float& real = parts[0][PARTS == 1 ? 2 * i : i];
      float& imaginary = parts[PARTS - 1][PARTS == 1 ? 2 * i + 1 : i];
      const float a = real, b = imaginary, signed_sin = op.sign * sin[i];
      real = fmaf(a, cos[i], -b * signed_sin), imaginary = fmaf(a, signed_sin, b * cos[i]);
    }
#pragma unroll
    for (int part = 0; part < PARTS; ++part) store_run(y + h * y_step + part * apart, parts[part]);
  }
}

KERNEL(halves_aligned, 512, (rotate<PACK, false>), Rotation, Geometry)
KERNEL(halves_unaligned, 512, (rotate<1, false>), Rotation, Geometry)
KERNEL(interleaved_aligned, 512, (rotate<PACK / 2, true>), Rotation, Geometry)
KERNEL(interleaved_unaligned, 512, (rotate<1, true>), Rotation, Geometry)
