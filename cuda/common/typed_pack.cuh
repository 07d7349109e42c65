// A pack of another type than the module's: f32 beside half precision, or a mask's bytes.
#pragma once

#include "element.cuh"

template <class T>
struct alignas(PACK * sizeof(T) < PACK_BYTES ? PACK * sizeof(T) : PACK_BYTES) TypedPack {
  T values[PACK];

  static constexpr int BYTES = PACK * sizeof(T), WORDS = (BYTES + PACK_BYTES - 1) / PACK_BYTES;
  using Word =
      std::conditional_t<BYTES == 4, uint32_t, std::conditional_t<BYTES == 8, uint2, uint4>>;

  DEVICE void load(const T* from) {
    repeat<WORDS>([&](int i) {
      reinterpret_cast<Word*>(values)[i] = reinterpret_cast<const Word*>(from)[i];
    });
  }

  DEVICE void store(T* to) const {
    repeat<WORDS>([&](int i) {
      const Word word = reinterpret_cast<const Word*>(values)[i];
      if constexpr (sizeof(Word) == PACK_BYTES) {
        store_bits(reinterpret_cast<Word*>(to) + i, word);
      } else {
        reinterpret_cast<Word*>(to)[i] = word;
      }
    });
  }

  DEVICE Pack widened() const {
    if constexpr (std::is_same_v<T, Element>) {
      return widen(*reinterpret_cast<const uint4*>(values));
    } else {
      return pack_of([&](int i) { return float(values[i]); });
    }
  }

  static DEVICE TypedPack of(const Pack& pack) {
    TypedPack typed;
    if constexpr (std::is_same_v<T, Element>) {
      *reinterpret_cast<uint4*>(typed.values) = narrow(pack);
    } else {
      for_pack([&](int i) { typed.values[i] = T(pack[i]); });
    }
    return typed;
  }
};

// Unlike fmaxf, it keeps NaN, as PyTorch does.
DEVICE float maximum_or_nan(float a, float b) { return a > b || a != a ? a : b; }
