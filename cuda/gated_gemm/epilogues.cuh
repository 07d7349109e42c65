// What becomes of a warp's 16 x 256 products in gated_gemm.cu. They are rounded first, as if they
// had gone through memory to the kernels of activation.cu.
#pragma once
#include "../tile/box.cuh"

// src/kernels/gated_gemm/mod.rs mirrors it. All are contiguous, in whole packs.
struct Gated {
  const Element* input;       // rows x depth: the normed input, or the output's gradient
  const Element* weights[2];  // gate's and up's, width x depth; or down's alone, depth x width
  Element* wide;              // rows x 2 width: gate and up
  Element* dwide;
  Element* inner;  // rows x width; the backward pass may not want it
  int rows, width, depth;
};

// A strip is a warp's rows of one box. Two are in shared memory at a time, which is half a tile.
constexpr int STRIP_ROWS = 16, STRIP_BYTES = STRIP_ROWS * BOX_ROW_BYTES;

DEVICE uint4 read_pack(const char* strips, int strip, int row) {
  const char* pack = strips + strip * STRIP_BYTES + chunk_offset(row, threadIdx.x % 8);
  return *reinterpret_cast<const uint4*>(pack);
}

// The strips alternate between gate and up. A chore takes four rows of both.
template <class Formula>
struct Forward {
  static constexpr bool TRANSPOSED = false;
  static constexpr int COLUMNS = 2 * BOX, CHORES = 8;
  int top, left;

  static DEVICE Window weights(const Gated& job, int column, int box, int step) {
    const Factor<false> weight{job.weights[box % 2], size_t(job.depth), job.width, job.depth};
    return weight.window(column / BOX + box / 2, step);
  }

  DEVICE void start(const Gated&) {}

  DEVICE void work(const Gated& job, const char* strips, int chore) const {
    const int lane = threadIdx.x % WARP, row = chore % 4 * 4 + lane / 8;
    const int column = left + chore / 4 * BOX + lane % 8 * PACK;
    if (top + row >= job.rows || column >= job.width) return;
    const uint4 gate = read_pack(strips, 0, row), up = read_pack(strips, 1, row);
    const size_t start = size_t(top + row) * job.width;
    store_bits(job.wide + 2 * start + column, gate);
    store_bits(job.wide + 2 * start + job.width + column, up);
    const Pack gates = widen(gate), ups = widen(up);
    const Pack inner = pack_of([&](int i) { return Formula().value(gates[i]) * ups[i]; });
    store_bits(job.inner + start + column, narrow(inner));
  }
};

// The products are the gradient of `inner`. A chore takes two rows of both strips. Its gate and up
// are read a chore ahead, and brought to L2 before that.
template <class Formula>
struct Backward {
  static constexpr bool TRANSPOSED = true;
  static constexpr int COLUMNS = 4 * BOX, CHORES = 16, PREFETCHED = 2;
  int top, left;
  uint4 gate, up;

  struct Place {
    int row;
    size_t in_wide, in_inner;
    bool exists;
  };

  static DEVICE Window weights(const Gated& job, int column, int box, int step) {
    const Factor<true> weight{job.weights[0], size_t(job.width), job.width, job.depth};
    return weight.window(column / BOX + box, step);
  }

  DEVICE Place locate(const Gated& job, unsigned chore) const {
    const int lane = threadIdx.x % WARP, row = chore % 8 * 2 + lane / 16;
    const int column = left + chore / 8 * 2 * BOX + lane % 16 * PACK;
    const size_t start = size_t(top + row) * job.width;
    const bool exists = chore < CHORES && top + row < job.rows && column < job.width;
    return {row, 2 * start + column, start + column, exists};
  }

  DEVICE void bring_near(const Gated& job, int chore) const {
    const Place place = locate(job, chore);
    if (!place.exists) return;
    prefetch(job.wide + place.in_wide);
    prefetch(job.wide + place.in_wide + job.width);
  }

  DEVICE void fetch(const Gated& job, int chore) {
    bring_near(job, chore + PREFETCHED);
    const Place place = locate(job, chore);
    if (!place.exists) return;
    gate = __ldcg(reinterpret_cast<const uint4*>(job.wide + place.in_wide));
    up = __ldcg(reinterpret_cast<const uint4*>(job.wide + place.in_wide + job.width));
  }

  DEVICE void start(const Gated& job) {
    fetch(job, 0);
    for (int chore = 1; chore < PREFETCHED; ++chore) bring_near(job, chore);
  }

  DEVICE void work(const Gated& job, const char* strips, int chore) {
    const Pack gates = widen(gate), ups = widen(up);
    fetch(job, chore + 1);
    const Place place = locate(job, chore);
    const Pack dy = widen(read_pack(strips, threadIdx.x / 8 % 2, place.row));
    const Pack dgate = pack_of([&](int i) { return Formula().gradient(dy[i] * ups[i], gates[i]); });
    const Pack value = pack_of([&](int i) { return Formula().value(gates[i]); });
    if (!place.exists) return;
    const auto times_value = [&](const Pack& other) {
      return narrow(pack_of([&](int i) { return other[i] * value[i]; }));
    };
    store_bits(job.dwide + place.in_wide, narrow(dgate));
    store_bits(job.dwide + place.in_wide + job.width, times_value(dy));
    if (job.inner) store_bits(job.inner + place.in_inner, times_value(ups));
  }
};

// Holds a tile's products while the tensor cores run the next: half in `strips`, half in registers.
template <class Epilogue>
class Waiting {
 public:
  DEVICE Waiting(const Gated& job, char* strips) : job(job), strips(strips) {}

  // The last tile's chores must be done.
  DEVICE void take(int top, int left, const float (&products)[128]) {
    epilogue.top = top, epilogue.left = left, done = 0;
    epilogue.start(job);
    stage([&](int f) { return round_fragment(products + 8 * f); });
    repeat<HALF>([&](int f) { held[f] = round_fragment(products + 8 * (HALF + f)); });
  }

  DEVICE void work_up_to(unsigned count) {
#pragma unroll 1
    for (; done < min(count, Epilogue::CHORES); ++done) {
      if (done == Epilogue::CHORES / 2) stage([&](int f) { return held[f]; });
      epilogue.work(job, strips, done);
    }
  }

 private:
  static constexpr int HALF = 8;

  template <class Get>
  DEVICE void stage(Get fragment) const {
    __syncwarp();
    repeat<HALF>(
        [&](int f) { store_fragment(strips + f / 4 * STRIP_BYTES, f % 4 * 16, fragment(f)); });
    __syncwarp();
  }

  const Gated& job;
  char* strips;
  Epilogue epilogue{};
  Fragment held[HALF];
  unsigned done = Epilogue::CHORES;
};
