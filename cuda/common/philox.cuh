// Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3", 2011).
// src/backend/rng/mod.rs has the same for the CPU.
#pragma once
#include "element.cuh"

// Mirrored in src/kernels/dropout/cuda.rs. The host works out each round's key, so that no thread
// does.
struct RandomKey {
  static constexpr int ROUNDS = 10;
  uint64_t stream;
  unsigned round_keys[ROUNDS][2];

  // For a constant seed, whose round keys the compiler works out.
  static DEVICE RandomKey of(uint64_t seed, uint64_t stream) {
    RandomKey key{stream};
    repeat<ROUNDS>([&](int round) {
      key.round_keys[round][0] = unsigned(seed) + round * 0x9E3779B9u;
      key.round_keys[round][1] = unsigned(seed >> 32) + round * 0xBB67AE85u;
    });
    return key;
  }

  // Words 4 * block to 4 * block + 3 of the stream.
  DEVICE uint4 words(uint64_t block) const {
    uint4 state = make_uint4(block, block >> 32, stream, stream >> 32);
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      const uint64_t first = uint64_t(state.x) * 0xD2511F53u;
      const uint64_t second = uint64_t(state.z) * 0xCD9E8D57u;
      state = make_uint4(unsigned(second >> 32) ^ state.y ^ round_keys[round][0], second,
                         unsigned(first >> 32) ^ state.w ^ round_keys[round][1], first);
    }
    return state;
  }
};
