// A tile of dq while dq_accumulator.cuh sums it: 64 queries by 128 columns. Each of eight warps has
// a strip of 64 columns, and it is laid out as their registers are.
#pragma once
#include "../common/element.cuh"

struct DqSums {
  static constexpr int WARPS = 8, ELEMENTS = WARPS * WARP * 32;

  float4 fours[WARPS][8][WARP];

  DEVICE void store(int warp, const float (&from)[32]) {
    repeat<8>([&](int i) {
      const float* four = from + 4 * i;
      fours[warp][i][threadIdx.x % WARP] = {four[0], four[1], four[2], four[3]};
    });
  }

  DEVICE void load(int warp, float (&to)[32]) const {
    repeat<8>([&](int i) {
      const float4 four = fours[warp][i][threadIdx.x % WARP];
      to[4 * i] = four.x, to[4 * i + 1] = four.y, to[4 * i + 2] = four.z, to[4 * i + 3] = four.w;
    });
  }
};
