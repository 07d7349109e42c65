// What Hopper's grouped GEMMs share: a persistent, warp-specialised kernel with 2-CTA clusters and
// a dynamic tile scheduler. In each block two producer warps start TMA loads, and two consumer
// warpgroups run wgmma on 64 x 256 each. TMA multicasts the operand that both blocks share.
#pragma once
#include "../common/kernel.cuh"
#include "../tile/tma.cuh"
#include "../tile/wgmma.cuh"
#include "deferred.cuh"

constexpr int TILE_COLUMNS = 256, A_BOXES = TILE_ROWS / BOX, B_BOXES = TILE_COLUMNS / BOX;
constexpr int STAGES = 4;
// The tile that is multiplied, the one that is copied, and the one that is looked up.
constexpr int QUEUED = 3;
constexpr int BLOCKS = 2, COPYING_WARPS = 2, MULTIPLYING_WARPS = 8, THREADS = 3 * WARPGROUP;

struct Maps {
  TensorMap<BOX> a, b;
  TensorMap<STRIP_ROWS> result;
};

using Stages = Pipeline<STAGES>;
using Queue = Pipeline<QUEUED>;

struct Shared {
  char boxes[STAGES][A_BOXES + B_BOXES][BOX_BYTES];
  char scratch[MULTIPLYING_WARPS][STRIP_BYTES];
  SharedBias biases[A_BOXES];
  Tile tiles[QUEUED];  // one without rows ends the work
  Stages stages;
  Queue queue;

  DEVICE const Tile& await_tile(Queue::Turn turn) {
    queue.await_full(turn);
    return tiles[turn.slot()];
  }

  DEVICE void release_tile(Queue::Turn turn) {
    __syncwarp();
    if (is_elected()) queue.free[turn.slot()].arrive_in(0);
  }
};

// One warp of the cluster is the tile scheduler. It works ahead, since a lookup takes several trips
// to memory.
template <bool ALONG_K>
DEVICE void schedule(const Job& job, Shared& shared) {
  const unsigned lane = threadIdx.x % WARP, pairs = gridDim.x / BLOCKS, items = job.plan->items;
  unsigned item = blockIdx.x / BLOCKS;
  for (Queue::Turn turn;; ++turn) {
    shared.queue.await_free(turn);
    if (turn.count == 1) {
      // Backwards, because the longest items come first.
      item = 2 * pairs - 1 - item;
    } else if (turn.count > 1) {
      item = 2 * pairs + __shfl_sync(~0u, lane == 0 ? atomicAdd(&job.plan->claimed, 1) : 0, 0);
    }
    // Looked up either way, so that both loads travel together.
    const Slot slot = job.plan->find(item, job.groups);
    const Tile tile =
        item < items ? job.tile<TILE_COLUMNS, ALONG_K>(slot, item, lane % BLOCKS) : Tile{};
    if (lane < BLOCKS)
      shared.queue.full[turn.slot()].send_to(lane, shared.tiles + turn.slot(), tile);
    if (item >= items) return;
  }
}

// One warp starts the copies of each operand. Its lanes stay together: idle ones would spin, and
// take turns from the warps that multiply.
template <bool IS_A, bool TRANSPOSED>
DEVICE void copy(const TensorMap<BOX>& map, size_t stride, Shared& shared) {
  constexpr int BOXES = IS_A ? A_BOXES : B_BOXES;
  Stages::Turn stage;
  for (Queue::Turn turn;; ++turn) {
    const Tile& tile = shared.await_tile(turn);
    if (tile.rows == 0) return;
    const Operand<TRANSPOSED> factor{IS_A ? tile.a : tile.b, stride,
                                     IS_A ? tile.rows : tile.columns, tile.k};
    const bool is_common = tile.side_by_side == IS_A;
    // Other boxes keep their old values, which only reach products that are never written.
    const int needed = tiles_over(max(factor.extent, 0), BOX);
#pragma unroll 1
    for (int step = 0; step * BOX < factor.k; ++step, ++stage) {
      shared.stages.await_free(stage);
      Barrier& full = shared.stages.full[stage.slot()];
      const auto load = [&](int box, uint16_t blocks) {
        char* to = shared.boxes[stage.slot()][(IS_A ? 0 : A_BOXES) + box];
        if (box < needed) map.start_load(to, factor.window(box, step), full, blocks);
      };
      if (is_elected()) {
        if (is_common) {
          repeat<BOXES / BLOCKS>(
              [&](int i) { load(i * BLOCKS + rank_in_cluster(), (1 << BLOCKS) - 1); });
        } else {
          repeat<BOXES>([&](int box) { load(box, 0); });
        }
        full.arrive_expecting(needed * BOX_BYTES);
      }
      __syncwarp();
    }
    shared.release_tile(turn);
  }
}

DEVICE Shared& shared_memory() {
  extern __shared__ __align__(BOX_ALIGNMENT) char memory[];
  return *reinterpret_cast<Shared*>(memory);
}

DEVICE void prepare(const Maps& maps) {
  if (threadIdx.x == 0) {
    maps.a.prefetch(), maps.b.prefetch(), maps.result.prefetch();
    shared_memory().stages.prepare(COPYING_WARPS, BLOCKS * MULTIPLYING_WARPS);
    shared_memory().queue.prepare(1, BLOCKS * (MULTIPLYING_WARPS + COPYING_WARPS));
  }
  sync_cluster();
}

// Gives each warp its role. The consumers call `multiply(shared, warp)`.
template <bool A_TRANSPOSED, bool B_TRANSPOSED, bool ALONG_K = false, class Multiply>
DEVICE void run_roles(const Job& job, const Maps& maps, Multiply multiply) {
  Shared& shared = shared_memory();
  const int warp = __shfl_sync(~0u, threadIdx.x / WARP, 0);
  if (warp < 4) {
    shrink_registers<40>();
    if (warp == 2) copy<true, A_TRANSPOSED>(maps.a, job.a.stride, shared);
    if (warp == 3) copy<false, B_TRANSPOSED>(maps.b, job.b.stride, shared);
    if (warp == 1 && rank_in_cluster() == 0) schedule<ALONG_K>(job, shared);
    if (warp < 2) return;
  } else {
    grow_registers<232>();
    multiply(shared, warp - 4);
  }
  // The other block may still signal to this one.
  sync_cluster();
}

static_assert(sizeof(Shared) <= 227 << 10, "what src/kernels/grouped_gemm/cuda/mod.rs asks for");
