// QK-norm and RoPE in one pass, in place on the queries and keys of a packed QKV projection.
// src/kernels/qk_norm/cuda.rs mirrors the structs.
//
// threadIdx.x runs along a head, and threadIdx.y over tokens. A thread takes the same columns of
// several heads, so that it reads the tables and the weights once for them.
#include "../common/kernel.cuh"
#include "../common/reduce.cuh"
#include "../rope/table.cuh"

constexpr int THREADS = 256, BLOCK_HEADS = 8, LARGEST_HEAD = 512;

struct HeadNorm {
  Parameter weight;
  float eps, weight_offset;
};

struct QkNorm {
  Element* qkv;     // [tokens, heads + 2 kv heads, size], or its gradient
  Element* raw;     // [tokens, heads + kv heads, size]: the forward's input, which it may not save
  float* partials;  // [blocks, (queries, keys), size] of the weights' gradients, or null
  HeadNorm norms[2];  // the queries' and the keys'
  Table cos, sin;
};

struct Geometry {
  size_t tokens, sequence;
  unsigned heads[2], size, pairs;  // the columns from 2 * pairs on are not rotated
};

// What a thread owns of each head: PARTS runs of N columns, each with its partners in the rotation.
template <int N, int PARTS>
struct Share {
  static constexpr int IN_FLIGHT = PARTS == 1 ? 2 : 1;
  using Fetched = Bits<Element, N>[IN_FLIGHT][PARTS][2];
  using Values = Run<N>[PARTS][2];

  bool of_keys, exists[PARTS];
  unsigned first_head, end_head, size, columns[PARTS][2];
  Element *qkv, *raw;
  Run<N> cos[PARTS], sin[PARTS];
  Values weights;

  DEVICE Share(const QkNorm& op, const Geometry& geometry) : size(geometry.size) {
    const unsigned queries = geometry.heads[0], keys = geometry.heads[1], pairs = geometry.pairs;
    const unsigned query_blocks = tiles_over(queries, BLOCK_HEADS);
    of_keys = blockIdx.y >= query_blocks;
    first_head =
        of_keys ? queries + (blockIdx.y - query_blocks) * BLOCK_HEADS : blockIdx.y * BLOCK_HEADS;
    end_head = min(first_head + BLOCK_HEADS, queries + of_keys * keys);
    const size_t token = size_t(blockIdx.x) * blockDim.y + threadIdx.y;
    const size_t batch = token / geometry.sequence, position = token - batch * geometry.sequence;
    qkv = op.qkv + token * (queries + 2 * keys) * size;
    raw = op.raw + token * (queries + keys) * size;
    const HeadNorm& norm = op.norms[of_keys];
    repeat<PARTS>([&](int part) {
      const unsigned pair = (part * blockDim.x + threadIdx.x) * N;
      const bool turns = pair < pairs;
      exists[part] = token < geometry.tokens && 2 * pair < size;
      columns[part][0] = turns ? pair : pair + pairs;
      columns[part][1] = turns ? pair + pairs : pair + size / 2;
      repeat<N>([&](int i) { cos[part][i] = 1.f, sin[part][i] = 0.f; });
      if (exists[part] && turns) {
        cos[part] = op.cos.load<N>(batch, position, pair);
        sin[part] = op.sin.load<N>(batch, position, pair);
      }
      repeat<2 * N>([&](int i) {
        const unsigned column = exists[part] ? columns[part][i / N] + i % N : 0;
        weights[part][i / N][i % N] = norm.weight[column] + norm.weight_offset;
      });
    });
  }

  // Calls `body(part, side, i)` on every value.
  template <class Body>
  static DEVICE void for_values(Body body) {
    repeat<PARTS * 2 * N>([&](int i) { body(i / (2 * N), i / N % 2, i % N); });
  }

  // What does not exist is zero.
  DEVICE void fetch(Fetched& bits, const Element* heads, unsigned first) const {
    repeat<IN_FLIGHT * PARTS * 2>([&](int i) {
      const int h = i / (2 * PARTS), part = i / 2 % PARTS;
      bits[h][part][i % 2] = {};
      if (!exists[part] || first + h >= end_head) return;
      bits[h][part][i % 2].fetch(heads + size_t(first + h) * size + columns[part][i % 2]);
    });
  }

  static DEVICE void widen(Values& values, const Fetched& bits, int h) {
    repeat<PARTS * 2>([&](int i) { values[i / 2][i % 2] = bits[h][i / 2][i % 2].widen(); });
  }

  DEVICE void store(Element* heads, unsigned head, const Values& values) const {
    repeat<PARTS * 2>([&](int i) {
      if (!exists[i / 2] || head >= end_head) return;
      store_run(heads + size_t(head) * size + columns[i / 2][i % 2], values[i / 2][i % 2]);
    });
  }

  // `sign` is that of the angles.
  DEVICE void rotate(Values& values, float sign) const {
    repeat<PARTS * N>([&](int index) {
      const int part = index / N, i = index % N;
      const float a = values[part][0][i], b = values[part][1][i], turn = sign * sin[part][i];
      values[part][0][i] = fmaf(a, cos[part][i], -b * turn);
      values[part][1][i] = fmaf(a, turn, b * cos[part][i]);
    });
  }
};

template <int N, int PARTS>
DEVICE void forward(const QkNorm& op, const Geometry& geometry) {
  using Own = Share<N, PARTS>;
  const Own own(op, geometry);
  const float per_size = 1.f / own.size, eps = op.norms[own.of_keys].eps;
#pragma unroll 1
  for (unsigned head = own.first_head; head < own.end_head; head += Own::IN_FLIGHT) {
    typename Own::Fetched bits;
    own.fetch(bits, own.qkv, head);
    repeat<Own::IN_FLIGHT>([&](int h) {
      typename Own::Values x;
      Own::widen(x, bits, h);
      if (op.raw) own.store(own.raw, head + h, x);
      Sums<1> squares{};
      Own::for_values([&](int p, int s, int i) { squares[0] += x[p][s][i] * x[p][s][i]; });
      squares = reduce_lanes(squares, blockDim.x, blockDim.x);
      const float inv_rms = inverse_sqrt(squares[0] * per_size + eps);
      Own::for_values([&](int p, int s, int i) { x[p][s][i] *= inv_rms * own.weights[p][s][i]; });
      own.rotate(x, 1.f);
      own.store(own.qkv, head + h, x);
    });
  }
}

// Adds up the block's tokens in a fixed order. The other norm's half of the row is zero.
template <class Own>
DEVICE void write_partials(const Own& own, typename Own::Values& sums, float* partials) {
  __shared__ float per_warp[THREADS / WARP][LARGEST_HEAD];
  const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x;
  for (unsigned apart = blockDim.x; apart < WARP; apart *= 2) {
    Own::for_values(
        [&](int p, int s, int i) { sums[p][s][i] += __shfl_xor_sync(~0u, sums[p][s][i], apart); });
  }
  Own::for_values([&](int p, int s, int i) {
    if (thread % WARP >= blockDim.x || own.columns[p][1] >= own.size) return;
    per_warp[thread / WARP][own.columns[p][s] + i] = sums[p][s][i];
  });
  __syncthreads();
  float* row = partials + (size_t(blockIdx.y) * gridDim.x + blockIdx.x) * 2 * own.size;
  for (unsigned column = thread; column < own.size; column += THREADS) {
    float total = 0.f;
    repeat<THREADS / WARP>([&](int warp) { total += per_warp[warp][column]; });
    row[column] = own.of_keys ? 0.f : total, row[own.size + column] = own.of_keys ? total : 0.f;
  }
}

// With g the gradient turned back, and n the normalised head:
//   dx = inv_rms * (g * weight - n * mean(g * weight * n)), and dweight sums g * n.
template <int N, int PARTS>
DEVICE void backward(const QkNorm& op, const Geometry& geometry) {
  using Own = Share<N, PARTS>;
  const Own own(op, geometry);
  const float per_size = 1.f / own.size, eps = op.norms[own.of_keys].eps;
  typename Own::Values dweights = {};
#pragma unroll 1
  for (unsigned head = own.first_head; head < own.end_head; head += Own::IN_FLIGHT) {
    typename Own::Fetched x_bits, dy_bits;
    own.fetch(x_bits, own.raw, head), own.fetch(dy_bits, own.qkv, head);
    repeat<Own::IN_FLIGHT>([&](int h) {
      typename Own::Values x, g;
      Own::widen(x, x_bits, h), Own::widen(g, dy_bits, h);
      own.rotate(g, -1.f);
      Sums<2> sums{};
      Own::for_values([&](int p, int s, int i) {
        sums[0] += x[p][s][i] * x[p][s][i];
        sums[1] += g[p][s][i] * own.weights[p][s][i] * x[p][s][i];
      });
      sums = reduce_lanes(sums, blockDim.x, blockDim.x);
      // With an eps of 0, a head that does not exist would add NaN to the weights' gradient.
      const bool exists = own.exists[0] && head + h < own.end_head;
      const float inv_rms = exists ? inverse_sqrt(sums[0] * per_size + eps) : 0.f;
      const float projection = sums[1] * inv_rms * per_size;
      Own::for_values([&](int p, int s, int i) {
        const float n = x[p][s][i] * inv_rms;
        dweights[p][s][i] += g[p][s][i] * n;
        g[p][s][i] = (g[p][s][i] * own.weights[p][s][i] - n * projection) * inv_rms;
      });
      own.store(own.qkv, head + h, g);
    });
  }
  if (op.partials) write_partials(own, dweights, op.partials);
}

constexpr int SINGLE_PAIRS = LARGEST_HEAD / 2 / WARP;

MIN_BLOCKS_KERNEL(qk_norm_forward_aligned, THREADS, 3, (forward<PACK, 1>), QkNorm, Geometry)
MIN_BLOCKS_KERNEL(qk_norm_backward_aligned, THREADS, 2, (backward<PACK, 1>), QkNorm, Geometry)
KERNEL(qk_norm_forward_unaligned, THREADS, (forward<1, SINGLE_PAIRS>), QkNorm, Geometry)
KERNEL(qk_norm_backward_unaligned, THREADS, (backward<1, SINGLE_PAIRS>), QkNorm, Geometry)
