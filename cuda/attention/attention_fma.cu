// Attention in f32 arithmetic, for f32, and for bf16 before capability 8.0. Each lane has the
// scores and sums that tensor cores would give it.
#include "blocks.cuh"

struct Engine {
  struct Weights {
    float values[8];
  };

  static DEVICE Weights weights_of(const float* eight) {
    Weights weights;
    repeat<8>([&](int i) { weights.values[i] = eight[i]; });
    return weights;
  }

  template <int WIDTH, int N, int ROWS>
  static DEVICE void find_scores(float (&scores)[N], RowTile<ROWS> held, int row,
                                 RowTile<2 * N> streamed, int head_size) {
    const auto load = [](const char* pack) { return widen(*reinterpret_cast<const uint4*>(pack)); };
#pragma unroll 1
    for (int column = 0; column < head_size; column += PACK) {
      const Pack own[] = {load(held.pack(row + lane_row(0), column)),
                          load(held.pack(row + lane_row(1), column))};
      repeat<N / 2>([&](int j) {
        const Pack across = load(streamed.pack(j / 2 * 8 + threadIdx.x % 4 * 2 + j % 2, column));
        repeat<2>([&](int which) {
          float& score = scores[j / 2 * 4 + 2 * which + j % 2];
          for_pack([&](int i) { score = fmaf(own[which][i], across[i], score); });
        });
      });
    }
  }

  template <int N, int FRAGMENTS>
  static DEVICE void add_weighted(float (&sums)[N], const Weights (&weights)[FRAGMENTS],
                                  RowTile<16 * FRAGMENTS> streamed, int first_column) {
    struct alignas(2 * sizeof(Element)) Pair {
      Element values[2];
    };
    streamed.memory = streamed.box(first_column);
#pragma unroll 1
    for (int lane = 0; lane < 4; ++lane) {
      repeat<4 * FRAGMENTS>([&](int k) {
        float weight[2];
        repeat<2>([&](int which) {
          const float own = weights[k / 4].values[k / 2 % 2 * 4 + 2 * which + k % 2];
          weight[which] = __shfl_sync(~0u, own, lane, 4);
        });
        repeat<N / 4>([&](int j) {
          const int row = k / 2 * 8 + 2 * lane + k % 2, own = threadIdx.x % 4 * 2;
          const char* pack = streamed.box(8 * j) + chunk_offset(row, 8 * j / PACK % 8 + own / PACK);
          const Pair pair = reinterpret_cast<const Pair*>(pack)[own % PACK / 2];
          repeat<4>([&](int i) {
            sums[4 * j + i] = fmaf(weight[i / 2], float(pair.values[i % 2]), sums[4 * j + i]);
          });
        });
      });
    }
  }
};

// Width, warps, step and stages. In f32 all fit the 64 KB of the oldest GPUs.
#define ALL_PASSES(...) \
  PASS_KERNEL(forward, __VA_ARGS__) PASS_KERNEL(dq, __VA_ARGS__) PASS_KERNEL(dkv, __VA_ARGS__)
ALL_PASSES(64, 4, 32, 1)
ALL_PASSES(128, 2, 16, 1)
ALL_PASSES(256, 1, 16, 1)
