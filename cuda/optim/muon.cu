// Muon, around the products of its Newton-Schulz iteration, which are in f16.
// src/train/optim/cuda/muon.rs mirrors the structs.
#include "state.cuh"

// A batch of matrices of one shape, one for each entry of the table.
struct Batch {
  Control control;
  float* squares;  // of the direction, for each block of the launch
  __half* matrices;
  size_t stride;
};

// Calls `body(span, g, buffer)` on runs of the scaled gradient and of the momentum.
template <class State, class Body>
DEVICE void for_momentum(const ParamState& param, unsigned block, float factor, Body body) {
  with_type(param.gradient.kind, [&](auto zero) {
    State::template for_spans<2>(param, block, [&](auto span) {
      auto g = span.template load<decltype(zero)>(param.gradient.data);
      repeat<span.N>([&](int i) { g[i] *= factor; });
      body(span, g, span.moment(0));
    });
  });
}

template <class State>
DEVICE void update_momentum(const Table<ParamState>& table, const Batch& batch) {
  const Status status = take_decision(batch.control);
  if (status.skipped != 0.f) return;
  const ParamState param = table.of_block();
  Sums<1> squares{};
  for_momentum<State>(param, table.block(), status.factor, [&](auto span, auto g, auto buffer) {
    repeat<span.N>([&](int i) { buffer[i] = param.momentum.after(g[i], buffer[i]); });
    span.set_moment(0, buffer);
    repeat<span.N>([&](int i) {
      const float direction = param.momentum.direction(g[i], buffer[i]);
      squares[0] = fmaf(direction, direction, squares[0]);
    });
  });
  squares = reduce_row<BlockBarrier>(squares);
  if (threadIdx.x == 0) batch.squares[blockIdx.x] = squares[0];
}

// Writes each direction over its norm. Only that is sure to fit f16.
template <class State>
DEVICE void normalise(const Table<ParamState>& table, const Batch& batch) {
  const Status status = *batch.control.after;
  if (status.skipped != 0.f) return;
  const ParamState& entry = table.of_block();
  const ParamState param = entry;
  const float* terms = batch.squares + (param.gradient.first_block - table.first_block);
  const unsigned count = (param.gradient.length + CHUNK - 1) / CHUNK;
  Sums<1> squares{};
  for (unsigned i = threadIdx.x; i < count; i += blockDim.x) squares[0] += terms[i];
  const float norm = sqrtf(reduce_row<BlockBarrier>(squares)[0]);
  const float scale = 1.f / (norm < param.eps ? param.eps : norm);

  __half* matrix = batch.matrices + (&entry - table.entries) * batch.stride;
  for_momentum<State>(param, table.block(), status.factor, [&](auto span, auto g, auto buffer) {
    repeat<span.N>([&](int i) { g[i] = param.momentum.direction(g[i], buffer[i]) * scale; });
    span.store(matrix, g);
  });
}

// `lr` has the adjustment for the shape in it, and `decay` the learning rate.
template <class State>
DEVICE void descend(const Table<ParamState>& table, const Batch& batch) {
  if (batch.control.after->skipped != 0.f) return;
  const ParamState& entry = table.of_block();
  const ParamState param = entry;
  const __half* matrix = batch.matrices + (&entry - table.entries) * batch.stride;
  const float lr = param.lr;
  with_type(param.kind, [&](auto zero) {
    using Value = decltype(zero);
    State::template for_spans<2>(param, table.block(), [&](auto span) {
      constexpr int N = span.N;
      const Run<N> direction = span.template load<__half>(matrix);
      Run<N> value = span.template values<Value>();
      repeat<N>([&](int i) { value[i] -= fmaf(lr, direction[i], param.decay * value[i]); });
      span.template set_values<Value>(value);
    });
  });
}

// A batch of symmetric matrices, counted by blockIdx.y.
struct Squares {
  __half* data;
  size_t stride;
  unsigned side;
};

DEVICE void add_identity(const Squares& squares, const float& times) {
  const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= squares.side) return;
  __half& value = squares.data[blockIdx.y * squares.stride + size_t(i) * (squares.side + 1)];
  value = __half(float(value) + times);
}

constexpr int TILE = 64, MIRROR_THREADS = 256;

// The products fill each `panel` of rows up to its end on the diagonal. This copies the rest from
// below. The side and the panel are whole tiles.
DEVICE void mirror(const Squares& squares, const unsigned& panel) {
  constexpr int RUN = PACK_BYTES / sizeof(__half), RUNS = TILE / RUN;
  // The pitch is an odd number of words, which spreads a column over the banks.
  __shared__ unsigned tile[TILE][TILE / 2 + 1];
  const unsigned tiles = squares.side / TILE;
  const size_t row = blockIdx.x / tiles * TILE, column = blockIdx.x % tiles * TILE;
  if (column / panel <= row / panel) return;
  __half* matrix = squares.data + blockIdx.y * squares.stride;
  for (int i = threadIdx.x; i < TILE * RUNS; i += MIRROR_THREADS) {
    const __half* from = matrix + (column + i / RUNS) * squares.side + row + i % RUNS * RUN;
    const uint4 bits = *reinterpret_cast<const uint4*>(from);
    unsigned* to = &tile[i / RUNS][i % RUNS * 4];
    to[0] = bits.x, to[1] = bits.y, to[2] = bits.z, to[3] = bits.w;
  }
  __syncthreads();
  for (int i = threadIdx.x; i < TILE * RUNS; i += MIRROR_THREADS) {
    const int line = i / RUNS, first = i % RUNS * RUN;
    const auto pair = [&](int k) {
      return __byte_perm(tile[first + k][line / 2], tile[first + k + 1][line / 2],
                         line % 2 ? 0x7632 : 0x5410);
    };
    store_bits(matrix + (row + line) * squares.side + column + first,
               make_uint4(pair(0), pair(2), pair(4), pair(6)));
  }
}

STATE_KERNELS(muon_momentum, 512, Batch, update_momentum)
STATE_KERNELS(muon_normalise, 512, Batch, normalise)
STATE_KERNELS(muon_descend, 512, Batch, descend)
KERNEL(muon_add_identity, 256, add_identity, Squares, float)
KERNEL(muon_mirror, MIRROR_THREADS, mirror, Squares, unsigned)
