// Frozen weights in NF4: their values, and their product with a few rows. src/kernels/nf4/cuda.rs
// mirrors the structs.
#include "../common/kernel.cuh"
#include "../common/reduce.cuh"
#include "../common/run.cuh"

constexpr int BLOCK = 64, BLOCKS_PER_GROUP = 256, THREADS = 256;

__constant__ float LEVELS[16] = {-1.f,         -0.6961928f,  -0.52507305f,  -0.3949175f,
                                 -0.28444138f, -0.18477343f, -0.091050036f, 0.f,
                                 0.0795803f,   0.1609302f,   0.2461123f,    0.33791524f,
                                 0.44070983f,  0.562617f,    0.72295684f,   1.f};

struct Weight {
  const uint8_t* codes;  // two to a byte, the first in the high half
  // Each block's scale. With double quantisation: 256 levels, the offset, and each group's scale.
  const float* scales;
  const uint8_t* scale_codes;  // null without that
  size_t count;

  DEVICE float scale(size_t block) const {
    if (!scale_codes) return __ldg(scales + block);
    // bitsandbytes rounds the product before it adds.
    const float of_group = __ldg(scales + 257 + block / BLOCKS_PER_GROUP);
    return __fmul_rn(__ldg(scales + __ldg(scale_codes + block)), of_group) + __ldg(scales + 256);
  }
};

// A few weights travel as arguments, which a CUDA graph can record. Experts need the table.
struct Weights {
  Weight own[3];
  const Weight* table;

  DEVICE Weight operator[](unsigned i) const { return table ? table[i] : own[i]; }
};

// In shared memory each level has a bank of its own.
struct Levels {
  const float* values;

  DEVICE Levels() {
    __shared__ float copy[16];
    if (threadIdx.x < 16) copy[threadIdx.x] = LEVELS[threadIdx.x];
    __syncthreads();
    values = copy;
  }

  // Element `i` of the eight in `word`.
  DEVICE float of(unsigned word, int i) const { return values[word >> 4 * (i ^ 1) & 0xf]; }
};

constexpr int RUN = 8, RUNS = 4;

// The weights are counted by blockIdx.y, and their values follow one another.
DEVICE void dequantise(const Weights& weights, Element* const& values) {
  const Weight weight = weights[blockIdx.y];
  size_t before = weights.table ? blockIdx.y * weight.count : 0;
  for (unsigned i = 0; !weights.table && i < blockIdx.y; ++i) before += weights.own[i].count;
  const size_t first = (size_t(blockIdx.x) * RUNS * THREADS + threadIdx.x) * RUN;
  unsigned words[RUNS];
  float scales[RUNS];
  repeat<RUNS>([&](int r) {
    const size_t at = first + r * THREADS * RUN;
    if (at >= weight.count) return;
    words[r] = __ldg(reinterpret_cast<const unsigned*>(weight.codes + at / 2));
    scales[r] = weight.scale(at / BLOCK);
  });
  const Levels levels;
  repeat<RUNS>([&](int r) {
    const size_t at = first + r * THREADS * RUN;
    if (at >= weight.count) return;
    Run<RUN> run;
    repeat<RUN>([&](int i) { run[i] = levels.of(words[r], i) * scales[r]; });
    Element* to = values + before + at;
    if (at + RUN <= weight.count && before % RUN == 0) return store_run(to, run);
    repeat<RUN>([&](int i) {
      if (at + i < weight.count) to[i] = Element(run[i]);
    });
  });
}

// `y = x weight^T + bias + addend`, all contiguous. `k` is a multiple of PIECE.
struct Gemv {
  const Element *x, *bias, *addend;
  Element* y;
  // If not null, each weight multiplies the rows up to its end. Otherwise the first takes all.
  const unsigned* ends;
  unsigned groups, outputs, k;
};

// A lane takes a pack of codes at a time, in each of a warp's outputs.
constexpr int PIECE = 2 * PACK_BYTES, OUTPUTS = 4;

// blockIdx.y is the row.
DEVICE void gemv(const Weights& weights, const Gemv& job) {
  const Levels levels;
  const unsigned row = blockIdx.y, lane = threadIdx.x % WARP;
  const unsigned first = (blockIdx.x * blockDim.x + threadIdx.x) / WARP * OUTPUTS;
  if (first >= job.outputs) return;
  unsigned group = 0;
  // The ends are in order, so the first that lies past the row is its group's.
  for (unsigned past = 0; job.ends && !past;) {
    past = __ballot_sync(~0u, group + lane + 1 >= job.groups || job.ends[group + lane] > row);
    group += past ? __ffs(past) - 1 : WARP;
  }
  const Weight weight = weights[group];
  Sums<OUTPUTS> sums{};
#pragma unroll 1
  for (unsigned column = lane * PIECE; column < job.k; column += WARP * PIECE) {
    uint4 packs[OUTPUTS];
    float scales[OUTPUTS];
    repeat<OUTPUTS>([&](int o) {
      const size_t at = size_t(min(first + o, job.outputs - 1)) * job.k + column;
      packs[o] = __ldg(reinterpret_cast<const uint4*>(weight.codes + at / 2));
      scales[o] = weight.scale(at / BLOCK);
    });
    const Run<PIECE> x = load_run<PIECE>(job.x + size_t(row) * job.k + column);
    repeat<OUTPUTS>([&](int o) {
      const unsigned words[] = {packs[o].x, packs[o].y, packs[o].z, packs[o].w};
      float sum = 0.f;
      repeat<PIECE>([&](int i) { sum = fmaf(levels.of(words[i / 8], i % 8), x[i], sum); });
      sums[o] = fmaf(sum, scales[o], sums[o]);
    });
  }
  sums = reduce_lanes(sums, WARP, WARP);
  repeat<OUTPUTS>([&](int o) {
    if (lane != o || first + o >= job.outputs) return;
    const size_t at = size_t(row) * job.outputs + first + o;
    const float bias = job.bias ? float(job.bias[first + o]) : 0.f;
    job.y[at] = Element(sums[o] + bias + (job.addend ? float(job.addend[at]) : 0.f));
  });
}

MIRRORED(Weight, 32)

using Values = Element*;
KERNEL(nf4_dequantise, THREADS, dequantise, Weights, Values)
// With few registers all warps of a large weight run at once.
MIN_BLOCKS_KERNEL(nf4_matvec, 2 * WARP, 16, gemv, Weights, Gemv)
