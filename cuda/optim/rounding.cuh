// Stochastic rounding, and the codes of 8-bit moments. src/train/optim/rounding.rs has the same for
// the host, and explains both.
#pragma once
#include "../common/philox.cuh"

constexpr int CODES_PER_TOP = 128;

DEVICE RandomKey rounding_key(uint64_t stream) { return RandomKey::of(0x726f756e64696e67, stream); }

struct Noise {
  unsigned words[4];
};

// For the four elements from `first` on, which is a multiple of four.
DEVICE Noise noise_at(const RandomKey& key, size_t first) {
  const uint4 words = key.words(first / 4);
  return {{words.x, words.y, words.z, words.w}};
}

// One of the two values of `T` around `value`. `noise` has 16 bits.
template <class T>
DEVICE float round_randomly(float value, unsigned noise) {
  if (std::is_same_v<T, float> || !isfinite(value)) return value;
  if (std::is_same_v<T, __nv_bfloat16>) {
    return __uint_as_float((__float_as_uint(value) + noise) & 0xffff0000u);
  }
  // The shift gives f16's subnormals the spacing of its least normal numbers.
  const float size = fabsf(value), shift = size < 0x1p-14f ? 0x1p-14f : 0.f;
  const unsigned bits = (__float_as_uint(size + shift) + (noise >> 3)) & ~0x1fffu;
  return copysignf(__uint_as_float(bits) - shift, value);
}

DEVICE int level_of(float value, unsigned noise) {
  return (min(__float_as_uint(value) & 0x7fffffffu, 0x7f600000u) + (noise << 4)) >> 20;
}

// A block's top level is stored as the bf16 number that it stands for.
DEVICE int top_of(uint16_t stored) { return stored >> 4; }
DEVICE uint16_t stored_top(int top) { return top << 4; }

DEVICE int largest_in_half_warp(int value) {
  repeat<4>([&](int i) { value = max(value, __shfl_xor_sync(~0u, value, 1 << i)); });
  return value;
}

struct BlockCodes {
  bool is_signed;
  int top;

  DEVICE int base() const { return max(top - (is_signed ? 127 : 255), 0); }

  DEVICE unsigned code(int level, float sign) const {
    return max(level - base(), 0) | (is_signed ? __float_as_uint(sign) >> 31 << 7 : 0);
  }

  DEVICE float value(unsigned code) const {
    if (!is_signed) return __uint_as_float((code + base()) << 20);
    const unsigned size = code & 0x7f;
    return __uint_as_float((size ? (size + base()) << 20 : 0) | code >> 7 << 31);
  }
};
