// The mainloop of Hopper's dense GEMMs, which epilogues plug into. This is a persistent kernel with
// 2-CTA clusters, in which TMA multicasts the B that two stacked tiles share. In each block two
// producer warps start the loads, and two consumer warpgroups run wgmma on 64 x 256 each.
//
// A problem supplies
//
//   Job, Maps, A_TRANSPOSED, B_TRANSPOSED
//   for_tiles(job, visit(Tile))          this block's tiles
//   steps(job), for_steps(job, visit)    a tile's boxes along K
//   a(job, maps, tile, step, box), b(..) where a box comes from
//   Epilogue                             SLICES, start(job, tile), work(job, strips, slice)
#pragma once
#include "../common/kernel.cuh"
#include "tma.cuh"
#include "wgmma.cuh"

constexpr int TILE_ROWS = 128, A_BOXES = TILE_ROWS / BOX, B_BOXES = 4, STAGES = 4;
constexpr int BLOCKS = 2, COPYING_WARPS = 2, MULTIPLYING_WARPS = 8, THREADS = 3 * WARPGROUP;
// A strip is a warp's rows of one box. Two are in shared memory at a time, which is half a tile.
constexpr int STRIP_ROWS = 16, STRIP_BYTES = STRIP_ROWS * BOX_ROW_BYTES;

struct Tile {
  int top, left;
  unsigned matrix;  // of a batch
};

struct BoxSource {
  const TensorMap<BOX>& map;
  Window window;
};

using Stages = Pipeline<STAGES>;

struct Shared {
  char boxes[STAGES][A_BOXES + B_BOXES][BOX_BYTES];
  char strips[MULTIPLYING_WARPS][2 * STRIP_BYTES];
  Stages stages;
};

static_assert(sizeof(Shared) <= 227 << 10, "what src/backend/cuda/mainloop.rs asks for");

DEVICE Shared& shared_memory() {
  extern __shared__ __align__(BOX_ALIGNMENT) char memory[];
  return *reinterpret_cast<Shared*>(memory);
}

// This lane's pack in a row of a strip, of which eight lanes have one each.
DEVICE uint4& pack_in(char* strips, int strip, int row) {
  char* pack = strips + strip * STRIP_BYTES + chunk_offset(row, threadIdx.x % 8);
  return *reinterpret_cast<uint4*>(pack);
}

// Holds a tile's rounded products while the tensor cores run the next: half in `strips`, and half
// in registers.
template <class Job, class Epilogue>
class DeferredEpilogue {
 public:
  DEVICE DeferredEpilogue(const Job& job, char* strips) : job(job), strips(strips) {}

  // The last tile's slices must be done. `own` starts at the warp's rows.
  DEVICE void take(Tile own, const float (&products)[128]) {
    done = 0;
    epilogue.start(job, own);
    stage([&](int f) { return round_fragment(products + 8 * f); });
    repeat<HALF>([&](int f) { held[f] = round_fragment(products + 8 * (HALF + f)); });
  }

  DEVICE void work_up_to(unsigned count) {
#pragma unroll 1
    for (; done < min(count, Epilogue::SLICES); ++done) {
      if (done == Epilogue::SLICES / 2) stage([&](int f) { return held[f]; });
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

  const Job& job;
  char* strips;
  Epilogue epilogue{};
  Fragment held[HALF];
  unsigned done = Epilogue::SLICES;
};

// `load(slot, full, tile, step)` starts the copies that bring this block BOXES.
template <class Problem, int BOXES, class Load>
DEVICE void produce(const typename Problem::Job& job, Load load) {
  Shared& shared = shared_memory();
  Stages::Turn stage;
  Problem::for_tiles(job, [&](Tile tile) {
    Problem::for_steps(job, [&](auto step) {
      shared.stages.await_free(stage);
      if (is_elected()) {
        Barrier& full = shared.stages.full[stage.slot()];
        load(shared.boxes[stage.slot()], full, tile, step);
        full.arrive_expecting(BOXES * BOX_BYTES);
      }
      __syncwarp();
      ++stage;
    });
  });
}

template <class Problem>
DEVICE void consume(const typename Problem::Job& job, int warp) {
  using Epilogue = typename Problem::Epilogue;
  Shared& shared = shared_memory();
  const int lane = threadIdx.x % WARP, steps = Problem::steps(job);
  DeferredEpilogue<typename Problem::Job, Epilogue> waiting(job, shared.strips[warp]);
  // The last tile's epilogue is interleaved with this tile's mainloop, a slice at a time.
  const unsigned pace = tiles_over(Epilogue::SLICES << 16, steps);
  float products[128] = {};
  Stages::Turn stage;
  Problem::for_tiles(job, [&](Tile tile) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ++stage) {
      shared.stages.await_full(stage);
      const auto& boxes = shared.boxes[stage.slot()];
      start_box_wgmma<Problem::A_TRANSPOSED, Problem::B_TRANSPOSED>(products, boxes[warp / 4],
                                                                    boxes[A_BOXES], step > 0);
      waiting.work_up_to((step + 1) * pace >> 16);
      wgmma_wait_for(products);
      if (lane < BLOCKS) shared.stages.free[stage.slot()].arrive_in(lane);
    }
    tile.top += warp * STRIP_ROWS;
    waiting.take(tile, products);
  });
  waiting.work_up_to(Epilogue::SLICES);
}

template <class Maps>
DEVICE void prepare(const Maps& maps) {
  if (threadIdx.x == 0) {
    maps.prefetch();
    shared_memory().stages.prepare(COPYING_WARPS, BLOCKS * MULTIPLYING_WARPS);
  }
  sync_cluster();
}

template <class Problem>
DEVICE void run(const typename Problem::Job& job, const typename Problem::Maps& maps) {
  const auto load_a = [&](auto& slot, Barrier& full, Tile tile, auto step) {
    repeat<A_BOXES>([&](int box) {
      const BoxSource from = Problem::a(job, maps, tile, step, box);
      from.map.start_load(slot[box], from.window, full);
    });
  };
  const auto load_b = [&](auto& slot, Barrier& full, Tile tile, auto step) {
    repeat<B_BOXES / BLOCKS>([&](int i) {
      const int box = i * BLOCKS + rank_in_cluster();
      const BoxSource from = Problem::b(job, maps, tile, step, box);
      from.map.start_load(slot[A_BOXES + box], from.window, full, (1 << BLOCKS) - 1);
    });
  };
  const int warp = __shfl_sync(~0u, threadIdx.x / WARP, 0);
  if (warp < 4) {
    shrink_registers<40>();
    if (warp < 2) return;
    if (warp == 2) produce<Problem, A_BOXES>(job, load_a);
    if (warp == 3) produce<Problem, B_BOXES>(job, load_b);
  } else {
    grow_registers<232>();
    consume<Problem>(job, warp - 4);
  }
  // The other block may still signal to this one.
  sync_cluster();
}

#define GEMM_KERNEL(name, Problem) \
  CLUSTER_KERNEL(name, THREADS, BLOCKS, prepare, run<Problem>, Problem::Job, Problem::Maps)
