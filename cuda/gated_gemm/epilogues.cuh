// What becomes of a warp's 16 x 256 products in gated_gemm.cu. They are rounded first, as if they
// had gone through memory to the kernels of activation.cu.
#pragma once
#include "../tile/mainloop.cuh"

// src/kernels/gated_gemm/mod.rs mirrors both structs. All matrices are contiguous, in whole packs.
struct Term {
  const Element* input;       // rows x k
  const Element* weights[2];  // gate's and up's, width x k; or down's alone, k x width
  int k;
};

struct GatedGemm {
  Term terms[2];     // the layer's product, then that of its LoRA adapter, whose k is 0 without one
  Element* gate_up;  // rows x 2 width: gate and up
  Element* dgate_up;
  Element* inner;  // rows x width; the backward pass may not want it
  int rows, width;
};

// The strips alternate between gate and up. A slice takes four rows of both.
template <class Formula>
struct Forward {
  static constexpr bool TRANSPOSED = false;
  static constexpr int COLUMNS = 2 * BOX, SLICES = 8;
  int top, left;

  static DEVICE Window weights(const Term& term, int width, int column, int box, int step) {
    const Operand<false> weight{term.weights[box % 2], size_t(term.k), width, term.k};
    return weight.window(column / BOX + box / 2, step);
  }

  DEVICE void start(const GatedGemm&, Tile tile) { top = tile.top, left = tile.left; }

  DEVICE void work(const GatedGemm& job, char* strips, int slice) const {
    const int lane = threadIdx.x % WARP, row = slice % 4 * 4 + lane / 8;
    const int column = left + slice / 4 * BOX + lane % 8 * PACK;
    if (top + row >= job.rows || column >= job.width) return;
    const uint4 gate = pack_in(strips, 0, row), up = pack_in(strips, 1, row);
    const size_t start = size_t(top + row) * job.width;
    store_bits(job.gate_up + 2 * start + column, gate);
    store_bits(job.gate_up + 2 * start + job.width + column, up);
    const Pack gates = widen(gate), ups = widen(up);
    const Pack inner = pack_of([&](int i) { return Formula().value(gates[i]) * ups[i]; });
    store_bits(job.inner + start + column, narrow(inner));
  }
};

// The products are the gradient of `inner`. A slice takes two rows of both strips. Its gate and up
// are read a slice ahead, and brought to L2 before that.
template <class Formula>
struct Backward {
  static constexpr bool TRANSPOSED = true;
  static constexpr int COLUMNS = 4 * BOX, SLICES = 16, PREFETCHED = 2;
  int top, left;
  uint4 gate, up;

  struct Offsets {
    int row;
    size_t in_gate_up, in_inner;
    bool exists;
  };

  static DEVICE Window weights(const Term& term, int width, int column, int box, int step) {
    const Operand<true> weight{term.weights[0], size_t(width), width, term.k};
    return weight.window(column / BOX + box, step);
  }

  DEVICE Offsets locate(const GatedGemm& job, unsigned slice) const {
    const int lane = threadIdx.x % WARP, row = slice % 8 * 2 + lane / 16;
    const int column = left + slice / 8 * 2 * BOX + lane % 16 * PACK;
    const size_t start = size_t(top + row) * job.width;
    const bool exists = slice < SLICES && top + row < job.rows && column < job.width;
    return {row, 2 * start + column, start + column, exists};
  }

  DEVICE void bring_near(const GatedGemm& job, int slice) const {
    const Offsets place = locate(job, slice);
    if (!place.exists) return;
    prefetch(job.gate_up + place.in_gate_up);
    prefetch(job.gate_up + place.in_gate_up + job.width);
  }

  DEVICE void fetch(const GatedGemm& job, int slice) {
    bring_near(job, slice + PREFETCHED);
    const Offsets place = locate(job, slice);
    if (!place.exists) return;
    gate = __ldcg(reinterpret_cast<const uint4*>(job.gate_up + place.in_gate_up));
    up = __ldcg(reinterpret_cast<const uint4*>(job.gate_up + place.in_gate_up + job.width));
  }

  DEVICE void start(const GatedGemm& job, Tile tile) {
    top = tile.top, left = tile.left;
    fetch(job, 0);
    for (int slice = 1; slice < PREFETCHED; ++slice) bring_near(job, slice);
  }

  DEVICE void work(const GatedGemm& job, char* strips, int slice) {
    const Pack gates = widen(gate), ups = widen(up);
    fetch(job, slice + 1);
    const Offsets place = locate(job, slice);
    const Pack dy = widen(pack_in(strips, threadIdx.x / 8 % 2, place.row));
    const Pack dgate = pack_of([&](int i) { return Formula().gradient(dy[i] * ups[i], gates[i]); });
    const Pack value = pack_of([&](int i) { return Formula().value(gates[i]); });
    if (!place.exists) return;
    const auto times_value = [&](const Pack& other) {
      return narrow(pack_of([&](int i) { return other[i] * value[i]; }));
    };
    store_bits(job.dgate_up + place.in_gate_up, narrow(dgate));
    store_bits(job.dgate_up + place.in_gate_up + job.width, times_value(dy));
    if (job.inner) store_bits(job.inner + place.in_inner, times_value(ups));
  }
};
