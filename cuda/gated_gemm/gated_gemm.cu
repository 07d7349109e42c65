// The two GEMMs of a gated MLP that have the gate in their epilogue, on Hopper. This is a
// persistent kernel with 2-CTA clusters, in which TMA multicasts the weights that two stacked tiles
// share. In each block two producer warps start the loads, and two consumer warpgroups run wgmma on
// 64 x 256 each. A LoRA adapter is a few more steps of the mainloop.
#if defined(__CUDA_ARCH_FEAT_SM90_ALL) && !defined(DTYPE_F32)
#include "../activation/formulas.cuh"
#include "../common/kernel.cuh"
#include "../tile/tma.cuh"
#include "../tile/wgmma.cuh"
#include "epilogues.cuh"

constexpr int TILE_ROWS = 128, A_BOXES = TILE_ROWS / BOX, B_BOXES = 4, STAGES = 4;
constexpr int BLOCKS = 2, COPYING_WARPS = 2, MULTIPLYING_WARPS = 8, THREADS = 3 * WARPGROUP;

struct Maps {
  TensorMap<BOX> inputs[2], weights[2];  // for each term
};

using Stages = Pipeline<STAGES>;

struct Shared {
  char boxes[STAGES][A_BOXES + B_BOXES][BOX_BYTES];
  char strips[MULTIPLYING_WARPS][2 * STRIP_BYTES];
  Stages stages;
};

static_assert(sizeof(Shared) <= 227 << 10, "what src/kernels/gated_gemm/mod.rs asks for");

DEVICE Shared& shared_memory() {
  extern __shared__ __align__(BOX_ALIGNMENT) char memory[];
  return *reinterpret_cast<Shared*>(memory);
}

// Calls `visit(row, column)` for this block's tiles. They go down bands of a few rows, so that
// those that run together find both operands in the cache.
template <int COLUMNS, class Visit>
DEVICE void for_tiles(const GatedGemm& job, Visit visit) {
  constexpr unsigned BAND = 8;
  const unsigned down = tiles_over(job.rows, BLOCKS * TILE_ROWS);
  const unsigned across = tiles_over(job.width, COLUMNS);
#pragma unroll 1
  for (unsigned item = blockIdx.x / BLOCKS; item < down * across; item += gridDim.x / BLOCKS) {
    const unsigned top = item / (BAND * across) * BAND, height = min(BAND, down - top);
    const unsigned within = item - top * across;
    visit(((top + within % height) * BLOCKS + rank_in_cluster()) * TILE_ROWS,
          within / height * COLUMNS);
  }
}

// `load(slot, full, row, column, term, step)` starts the copies of BOXES.
template <int COLUMNS, int BOXES, class Load>
DEVICE void copy(const GatedGemm& job, Load load) {
  Shared& shared = shared_memory();
  Stages::Turn stage;
  for_tiles<COLUMNS>(job, [&](int row, int column) {
#pragma unroll 1
    for (int term = 0, step = 0; step * BOX < job.terms[term].k; ++stage) {
      shared.stages.await_free(stage);
      if (is_elected()) {
        Barrier& full = shared.stages.full[stage.slot()];
        load(shared.boxes[stage.slot()], full, row, column, term, step);
        full.arrive_expecting(BOXES * BOX_BYTES);
      }
      __syncwarp();
      if (++step * BOX >= job.terms[0].k && term == 0) term = 1, step = 0;
    }
  });
}

template <class Epilogue>
DEVICE void multiply(const GatedGemm& job, int warp) {
  Shared& shared = shared_memory();
  const int lane = threadIdx.x % WARP;
  const int steps = tiles_over(job.terms[0].k, BOX) + tiles_over(job.terms[1].k, BOX);
  DeferredEpilogue<Epilogue> waiting(job, shared.strips[warp]);
  // The last tile's epilogue is interleaved with this tile's mainloop, a slice at a time.
  const unsigned pace = tiles_over(Epilogue::SLICES << 16, steps);
  float products[128] = {};
  Stages::Turn stage;
  for_tiles<Epilogue::COLUMNS>(job, [&](int row, int column) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ++stage) {
      shared.stages.await_full(stage);
      const auto& boxes = shared.boxes[stage.slot()];
      start_box_wgmma<false, Epilogue::TRANSPOSED>(products, boxes[warp / 4], boxes[A_BOXES],
                                                   step > 0);
      waiting.work_up_to((step + 1) * pace >> 16);
      wgmma_wait_for(products);
      if (lane < BLOCKS) shared.stages.free[stage.slot()].arrive_in(lane);
    }
    waiting.take(row + warp * STRIP_ROWS, column, products);
  });
  waiting.work_up_to(Epilogue::SLICES);
}

DEVICE void prepare(const Maps& maps) {
  if (threadIdx.x == 0) {
    maps.inputs[0].prefetch(), maps.weights[0].prefetch();
    shared_memory().stages.prepare(COPYING_WARPS, BLOCKS * MULTIPLYING_WARPS);
  }
  sync_cluster();
}

template <class Epilogue>
DEVICE void run(const GatedGemm& job, const Maps& maps) {
  const auto load_input = [&](auto& slot, Barrier& full, int row, int, int term, int step) {
    const int k = job.terms[term].k;
    const Operand<false> input{job.terms[term].input, size_t(k), job.rows, k};
    repeat<A_BOXES>([&](int box) {
      maps.inputs[term].start_load(slot[box], input.window(row / BOX + box, step), full);
    });
  };
  const auto load_weights = [&](auto& slot, Barrier& full, int, int column, int term, int step) {
    repeat<B_BOXES / BLOCKS>([&](int i) {
      const int box = i * BLOCKS + rank_in_cluster();
      const Window window = Epilogue::weights(job.terms[term], job.width, column, box, step);
      maps.weights[term].start_load(slot[A_BOXES + box], window, full, (1 << BLOCKS) - 1);
    });
  };
  const int warp = __shfl_sync(~0u, threadIdx.x / WARP, 0);
  if (warp < 4) {
    shrink_registers<40>();
    if (warp < 2) return;
    if (warp == 2) copy<Epilogue::COLUMNS, A_BOXES>(job, load_input);
    if (warp == 3) copy<Epilogue::COLUMNS, B_BOXES>(job, load_weights);
  } else {
    grow_registers<232>();
    multiply<Epilogue>(job, warp - 4);
  }
  // The other block may still signal to this one.
  sync_cluster();
}

#define GATE(name, Formula)                                                                        \
  CLUSTER_KERNEL(name##_forward, THREADS, BLOCKS, prepare, run<Forward<Formula>>, GatedGemm, Maps) \
  CLUSTER_KERNEL(name##_backward, THREADS, BLOCKS, prepare, run<Backward<Formula>>, GatedGemm, Maps)

GATE(gelu, GeluTanh)
GATE(gelu_erf, GeluErf)
GATE(silu, Silu)
#endif
