// The epilogue for results of the operands' own dtype, on Hopper. Rounded, a warp's products take
// half the registers, so they wait there and are written while the tensor cores run the next tile.
#pragma once
#include "../tile/tma.cuh"
#include "../tile/wgmma.cuh"
#include "epilogue.cuh"

// A tile's bias, which a warpgroup fetches while it multiplies. A lane's terms are neighbours.
struct SharedBias {
  float4 terms[16][4];

  // `barrier` is the warpgroup's own.
  DEVICE void fetch(const Job& job, const Tile& tile, int barrier) {
    const int pair = threadIdx.x % WARPGROUP;
    float2 values;
    with_type(job.bias.kind, [&](auto* type) {
      const auto* from = reinterpret_cast<const std::decay_t<decltype(*type)>*>(tile.bias) +
                         min(2 * pair, tile.columns - 2);
      values = make_float2(from[0], from[1]);
    });
    sync_warpgroup(barrier);
    reinterpret_cast<float2*>(&terms[pair / 8][pair % 4])[pair % 8 / 4] = values;
    sync_warpgroup(barrier);
  }

  DEVICE Pack of_fragment(int fragment) const {
    const float4 four = terms[fragment][threadIdx.x % 4];
    return {{four.x, four.y, four.x, four.y, four.z, four.w, four.z, four.w}};
  }
};

// Exponentiates a warp's rounded logits, and sums them. A lane has two rows, eight apart.
struct RowExps {
  float shifts[2], sums[2];
  float* to;  // at the lane's first row

  DEVICE void start(const Tile& tile, int row) {
    row += threadIdx.x % WARP / 4;
    to = reinterpret_cast<float*>(tile.sums) + row;
    repeat<2>([&](int i) {
      shifts[i] = reinterpret_cast<const float*>(tile.bias)[min(row + 8 * i, tile.rows - 1)];
      sums[i] = 0.f;
    });
  }

  // `columns` of the fragment exist, in a multiple of eight.
  DEVICE Fragment of(Fragment products, int columns) {
    const Pack x = widen(products);
    const Pack exps = pack_of([&](int i) { return exponential(x[i] - shifts[i / 2 % 2]); });
    repeat<4>([&](int pair) {
      if (8 * (pair / 2) < columns) sums[pair % 2] += exps[2 * pair] + exps[2 * pair + 1];
    });
    return round_fragment(exps.values);
  }

  // `rows` of the warp's exist.
  DEVICE void finish(int rows) const {
    const int lane = threadIdx.x % WARP;
    repeat<2>([&](int i) {
      float sum = sums[i] + __shfl_xor_sync(~0u, sums[i], 1);
      sum += __shfl_xor_sync(~0u, sum, 2);
      if (lane % 4 == 0 && lane / 4 + 8 * i < rows) to[8 * i] = sum;
    });
  }
};

template <bool IS_EXP_EPILOGUE>
class Deferred {
 public:
  static constexpr int STRIPS = 4, STRIP_FRAGMENTS = 4, FRAGMENTS = STRIPS * STRIP_FRAGMENTS;
  // A fragment takes two: one of arithmetic, and one that waits for shared memory.
  static constexpr int SLICES = 2 * FRAGMENTS, STRIP_SLICES = SLICES / STRIPS;

  // `scratch` has STRIP_BYTES for this warp alone: two boxes, each for a rounded strip.
  DEVICE Deferred(const Job& job, const TensorMap<STRIP_ROWS>& map, char* scratch)
      : job(job), map(map), scratch(scratch) {}

  // Takes the warp's rows of `tile`, from `row` on. The last tile must have been written.
  DEVICE void take(const Tile& tile, int row, const SharedBias* bias,
                   const float (&products)[8 * FRAGMENTS]) {
    if (bias) {
      repeat<FRAGMENTS>([&](int f) {
        const Pack terms = bias->of_fragment(f);
        const Pack sums = pack_of([&](int i) { return products[8 * f + i] + terms[i]; });
        fragments[f] = round_fragment(sums.values);
      });
    } else {
      repeat<FRAGMENTS>([&](int f) { fragments[f] = round_fragment(products + 8 * f); });
    }
    // Staged at once, the first strip leaves its registers to GELU.
    await_scratch<1>();
    repeat<STRIP_FRAGMENTS>([&](int f) { store_fragment(box(0), 16 * f, fragments[f]); });
    result = reinterpret_cast<Element*>(tile.result) + row * job.result.stride;
    before_gelu = reinterpret_cast<Element*>(tile.before_gelu) + row * job.result.stride;
    rows = tile.rows - row, columns = tile.columns, current = fragments[0], done = 0;
    if (IS_EXP_EPILOGUE) exps.start(tile, row);
  }

  // Works until at least `count` of the tile's slices are done.
  DEVICE void work_up_to(unsigned count) {
    const unsigned end = min(count, SLICES);
    if (!IS_EXP_EPILOGUE && job.gelu == Gelu::NONE) {
#pragma unroll 1
      for (; done < end; done += STRIP_SLICES) write_strip(done / STRIP_SLICES);
    } else {
#pragma unroll 1
      for (; done < end; ++done) {
        if (done % 2 == 1) {
          exchange(done / STRIP_SLICES, done % STRIP_SLICES / 2);
          if (IS_EXP_EPILOGUE && done == SLICES - 1) exps.finish(rows);
        } else if (IS_EXP_EPILOGUE) {
          current = exps.of(current, columns - 8 * int(done));
        } else {
          apply_gelu();
        }
      }
    }
  }

  // Shared memory must outlast the stores.
  DEVICE void finish() const { await_scratch<0>(); }

 private:
  static DEVICE int lane() { return threadIdx.x % WARP; }
  DEVICE char* box(int half) const { return scratch + half * (STRIP_BYTES / 2); }

  template <int UNFINISHED>
  DEVICE void await_scratch() const {
    await_box_stores<UNFINISHED>();
    __syncwarp();
  }

  DEVICE void stage(char* to, int strip) const {
    if (strip == 0) return;
    await_scratch<1>();
    choose<STRIPS - 1>(strip - 1, [&](int i) {
      repeat<STRIP_FRAGMENTS>(
          [&](int f) { store_fragment(to, 16 * f, fragments[STRIP_FRAGMENTS * (i + 1) + f]); });
    });
  }

  DEVICE void send(const char* from, Element* to, int strip) const {
    const int column = strip * STRIP_COLUMNS;
    fence_shared_for_tma();
    const Window window{to + column, job.result.stride, rows, columns - column};
    if (is_elected()) map.start_store(from, window);
  }

  DEVICE void write_strip(int strip) {
    stage(box(strip % 2), strip);
    send(box(strip % 2), result, strip);
  }

  DEVICE void apply_gelu() {
    const Pack values = widen(current);
    with_gelu(job.gelu, [&](auto gelu) {
      current = round_fragment(pack_of([&](int i) { return gelu.value(values[i]); }).values);
    });
  }

  // Puts `current` in the second box, and gets the next fragment. That is read back from the first
  // box, because registers have no index.
  DEVICE void exchange(int strip, int fragment) {
    if (fragment == 0) {
      await_scratch<0>();
      if (!IS_EXP_EPILOGUE && job.before_gelu.exists()) send(box(0), before_gelu, strip);
    }
    store_fragment(box(1), 16 * fragment, current);
    if (fragment == STRIP_FRAGMENTS - 1) {
      send(box(1), result, strip);
      if (strip == STRIPS - 1) return;
      stage(box(0), strip + 1);
      __syncwarp();
    }
    current = load_fragment<false>(box(0), 0, 16 * ((fragment + 1) % STRIP_FRAGMENTS));
  }

  const Job& job;
  const TensorMap<STRIP_ROWS>& map;
  char* scratch;
  Fragment fragments[FRAGMENTS], current;
  Element *result, *before_gelu;  // at the warp's first row
  int rows, columns;              // that exist from there on
  unsigned done = SLICES;
  RowExps exps;
};
