// The two GEMMs of a gated MLP that have the gate in their epilogue, on Hopper. A LoRA adapter is a
// few more steps of the mainloop.
#if defined(__CUDA_ARCH_FEAT_SM90_ALL) && !defined(DTYPE_F32)
#include "../activation/formulas.cuh"
#include "epilogues.cuh"

struct TermMaps {
  TensorMap<BOX> inputs[2], weights[2];

  DEVICE void prefetch() const { inputs[0].prefetch(), weights[0].prefetch(); }
};

template <class Pass>
struct Gated {
  using Job = GatedGemm;
  using Maps = TermMaps;
  using Epilogue = Pass;
  static constexpr bool A_TRANSPOSED = false, B_TRANSPOSED = Pass::TRANSPOSED;

  struct Step {
    int term, box;
  };

  // The tiles go down bands of a few rows, so that those that run together find both operands in
  // the cache.
  template <class Visit>
  static DEVICE void for_tiles(const Job& job, Visit visit) {
    constexpr unsigned BAND = 8;
    const unsigned down = tiles_over(job.rows, BLOCKS * TILE_ROWS);
    const unsigned across = tiles_over(job.width, Pass::COLUMNS);
#pragma unroll 1
    for (unsigned item = blockIdx.x / BLOCKS; item < down * across; item += gridDim.x / BLOCKS) {
      const unsigned top = item / (BAND * across) * BAND, height = min(BAND, down - top);
      const unsigned within = item - top * across;
      visit(Tile{int((top + within % height) * BLOCKS + rank_in_cluster()) * TILE_ROWS,
                 int(within / height) * Pass::COLUMNS});
    }
  }

  static DEVICE int steps(const Job& job) {
    return tiles_over(job.terms[0].k, BOX) + tiles_over(job.terms[1].k, BOX);
  }

  template <class Visit>
  static DEVICE void for_steps(const Job& job, Visit visit) {
#pragma unroll 1
    for (Step step{}; step.box * BOX < job.terms[step.term].k;) {
      visit(step);
      if (++step.box * BOX >= job.terms[0].k && step.term == 0) step = {1, 0};
    }
  }

  static DEVICE BoxSource a(const Job& job, const Maps& maps, Tile tile, Step step, int box) {
    const Term& term = job.terms[step.term];
    const Operand<false> input{term.input, size_t(term.k), job.rows, term.k};
    return {maps.inputs[step.term], input.window(tile.top / BOX + box, step.box)};
  }

  static DEVICE BoxSource b(const Job& job, const Maps& maps, Tile tile, Step step, int box) {
    return {maps.weights[step.term],
            Pass::weights(job.terms[step.term], job.width, tile.left, box, step.box)};
  }
};

#define GATE(name, Formula)                            \
  GEMM_KERNEL(name##_forward, Gated<Forward<Formula>>) \
  GEMM_KERNEL(name##_backward, Gated<Backward<Formula>>)

GATE(gelu, GeluTanh)
GATE(gelu_erf, GeluErf)
GATE(silu, Silu)
#endif
