// The grouped GEMM on Hopper: a persistent, warp-specialised kernel with 2-CTA clusters and a
// dynamic tile scheduler. In each block two producer warps start TMA loads, and two consumer
// warpgroups run wgmma on 64 x 256 each. TMA multicasts the operand that both blocks share.
#if defined(__CUDA_ARCH_FEAT_SM90_ALL) && !defined(DTYPE_F32)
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
    const Tile tile = item < items ? job.tile<TILE_COLUMNS>(slot, item, lane % BLOCKS) : Tile{};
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

enum Epilogue { AT_ONCE, DEFERRED, EXP };

template <bool A_TRANSPOSED, bool B_TRANSPOSED, Epilogue EPILOGUE>
DEVICE void multiply(const Job& job, const Maps& maps, Shared& shared, int warp) {
  constexpr bool DEFERS = EPILOGUE != AT_ONCE;
  using Later = Deferred<EPILOGUE == EXP>;
  const int lane = threadIdx.x % WARP;
  const int row = warp * STRIP_ROWS, half = warp / 4;
  SharedBias& bias = shared.biases[half];
  Later deferred(job, maps.result, shared.scratch[warp]);
  const auto release = [&](Stages::Turn stage) {
    __syncwarp();
    if (lane < BLOCKS) shared.stages.free[stage.slot()].arrive_in(lane);
  };
  float products[128] = {};
  Stages::Turn stage;
  for (Queue::Turn turn;; ++turn) {
    if (turn.count > 0) shared.release_tile(turn.previous());
    const Tile& tile = shared.await_tile(turn);
    // Votes and shuffles tell the compiler that all lanes agree.
    const int steps = __shfl_sync(~0u, tiles_over(tile.k, BOX), 0);
    const bool idle = __any_sync(~0u, tile.rows <= half * BOX || tile.columns <= 0);
    const bool has_bias = EPILOGUE == DEFERRED && !A_TRANSPOSED && job.bias.exists() &&
                          __any_sync(~0u, tile.bias != nullptr);
    const bool takes_sums = A_TRANSPOSED && __any_sync(~0u, tile.sums != nullptr);
    LineSums sums;
    if (idle || steps <= 0) {
      if (DEFERS) deferred.work_up_to(Later::SLICES);
      if (__any_sync(~0u, tile.rows == 0)) return deferred.finish();
#pragma unroll 1
      for (int step = 0; step < steps; ++step, ++stage) {
        shared.stages.await_full(stage);
        release(stage);
      }
      if (idle) continue;
      if (has_bias) bias.fetch(job, tile, 1 + half);
      const float empty = job.empty_product(tile);
      repeat<128>([&](int i) { products[i] = empty; });
    } else {
      if (has_bias) prefetch(tile.bias + min(8 * lane, tile.columns - 1) * bytes_of(job.bias.kind));
      // The last tile's epilogue is interleaved with this tile's mainloop, a slice at a time.
      const unsigned pace = tiles_over(Later::SLICES << 16, steps);
#pragma unroll 1
      for (int step = 0; step < steps; ++step, ++stage) {
        shared.stages.await_full(stage);
        const char *a = shared.boxes[stage.slot()][half], *b = shared.boxes[stage.slot()][A_BOXES];
        start_box_wgmma<A_TRANSPOSED, B_TRANSPOSED>(products, a, b, step > 0);
        if (takes_sums) {
          repeat<BOX / 16>([&](int i) { sums.add(load_fragment<true>(a, row % BOX, 16 * i)); });
        }
        if (DEFERS) deferred.work_up_to((step + 1) * pace >> 16);
        if (has_bias && step == steps / 2) bias.fetch(job, tile, 1 + half);
        if (!DEFERS && step == max(steps - STAGES, 0)) prefetch_epilogue(job, tile, row);
        wgmma_wait_for(products);
        release(stage);
      }
    }
    if (DEFERS) {
      deferred.take(tile, row, has_bias ? &bias : nullptr, products);
    } else {
      finish_fragments<4>(job, tile, products, shared.scratch[warp],
                          [&](int strip) { return make_int2(row, strip * STRIP_COLUMNS); });
    }
    if (takes_sums) {
      sums.finish([&](int line, float sum) { job.store_line_sum(tile, row + line, sum); });
    }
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

template <bool A_TRANSPOSED, bool B_TRANSPOSED, Epilogue EPILOGUE>
DEVICE void run(const Job& job, const Maps& maps) {
  if (job.exp_epilogue.gate && *job.exp_epilogue.gate == 0) return;
  Shared& shared = shared_memory();
  const int warp = __shfl_sync(~0u, threadIdx.x / WARP, 0);
  if (warp < 4) {
    shrink_registers<40>();
    if (warp == 2) copy<true, A_TRANSPOSED>(maps.a, job.a.stride, shared);
    if (warp == 3) copy<false, B_TRANSPOSED>(maps.b, job.b.stride, shared);
    if (warp == 1 && rank_in_cluster() == 0) schedule(job, shared);
    if (warp < 2) return;
  } else {
    grow_registers<232>();
    multiply<A_TRANSPOSED, B_TRANSPOSED, EPILOGUE>(job, maps, shared, warp - 4);
  }
  // The other block may still signal to this one.
  sync_cluster();
}

static_assert(sizeof(Shared) <= 227 << 10, "what src/kernels/grouped_gemm/cuda.rs asks for");

#define PRODUCT(name, A_TRANSPOSED, B_TRANSPOSED)                                                 \
  CLUSTER_KERNEL(name, THREADS, BLOCKS, prepare, (run<A_TRANSPOSED, B_TRANSPOSED, AT_ONCE>), Job, \
                 Maps)                                                                            \
  CLUSTER_KERNEL(name##_deferred, THREADS, BLOCKS, prepare,                                       \
                 (run<A_TRANSPOSED, B_TRANSPOSED, DEFERRED>), Job, Maps)

PRODUCT(neither_transposed, false, false)
PRODUCT(b_transposed, false, true)
PRODUCT(both_transposed, true, true)
#ifdef DTYPE_BF16
CLUSTER_KERNEL(powers, THREADS, BLOCKS, prepare, (run<false, false, EXP>), Job, Maps)
#endif
#endif
