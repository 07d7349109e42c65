// The amax of a tensor, which the kernel that writes it takes on the way, and its FP8 scale.
// src/backend/fp8.rs has the same rule on the host.
#pragma once
#include "../common/element.cuh"

// src/backend/cuda/amax.rs mirrors it.
struct ScaleTarget {
  float* scale;  // what the codes are multiplied by; starts at 0, and is null if it is not wanted
  int is_e5m2;

  // Makes the scale large enough for `largest`. A maximum is the same in any order.
  DEVICE void cover(float largest) const {
    // Both formats end at 1.75 times a power of two. Positive floats are ordered as their bits.
    const int exponent = (__float_as_uint(largest) + 0x1fffff) >> 23;
    atomicMax(reinterpret_cast<unsigned*>(scale), max(exponent - (is_e5m2 ? 15 : 8), 1) << 23);
  }
};

#if __CUDA_ARCH__ >= 890
// The elements of 32 bits, which one instruction handles together.
#if defined(DTYPE_F32)
using Word = float;
DEVICE Word zero_word() { return 0.f; }
DEVICE Word larger_size(Word size, Word value) { return fmaxf(size, fabsf(value)); }
DEVICE Word finite_or_nan(Word value) { return fmaf(value, 0.f, value); }
DEVICE float largest_in(Word sizes) { return sizes; }
#else
using Word = std::conditional_t<std::is_same_v<Element, __half>, __half2, __nv_bfloat162>;
DEVICE Word zero_word() { return {Element(0.f), Element(0.f)}; }
DEVICE Word larger_size(Word size, Word value) { return __hmax2(size, __habs2(value)); }
DEVICE Word finite_or_nan(Word value) { return __hfma2(value, zero_word(), value); }
DEVICE float largest_in(Word sizes) { return fmaxf(__low2float(sizes), __high2float(sizes)); }
#endif

// An infinity becomes NaN, which a maximum ignores, and which the conversion does not saturate.
DEVICE uint4 finite_or_nan(uint4 bits) {
  const auto of = [](unsigned word) {
    const Word value = finite_or_nan(reinterpret_cast<const Word&>(word));
    return reinterpret_cast<const unsigned&>(value);
  };
  return make_uint4(of(bits.x), of(bits.y), of(bits.z), of(bits.w));
}

// The largest finite size among a thread's packs.
struct Amax {
  Word sizes = zero_word();

  DEVICE void add(uint4 bits) {
    const uint4 finite = finite_or_nan(bits);
    const unsigned words[] = {finite.x, finite.y, finite.z, finite.w};
    repeat<4>([&](int i) { sizes = larger_size(sizes, reinterpret_cast<const Word&>(words[i])); });
  }

  // Calls `take` in one lane, with the bits of the amax of the `lanes`.
  template <class Take>
  DEVICE void reduce(unsigned lanes, Take take) const {
    const unsigned largest = __reduce_max_sync(lanes, __float_as_uint(largest_in(sizes)));
    const int lane = (threadIdx.y * blockDim.x + threadIdx.x) % WARP;
    if (lane == __ffs(lanes) - 1) take(largest);
  }

  DEVICE void report(const ScaleTarget& target, unsigned lanes = ~0u) const {
    if (target.scale) reduce(lanes, [&](unsigned bits) { target.cover(__uint_as_float(bits)); });
  }
};

// Gathers the amax of a block in shared memory, which spares most atomics on global memory.
struct BlockAmax {
  static DEVICE unsigned& bits() {
    __shared__ unsigned largest;
    return largest;
  }

  // Any threads may call it, inside `around`.
  static DEVICE void add(const Amax& amax) {
    amax.reduce(__activemask(), [](unsigned largest) { atomicMax(&bits(), largest); });
  }

  // All threads call it, and must return from `work`.
  template <class Work>
  static DEVICE void around(const ScaleTarget& target, Work work) {
    const bool is_first = threadIdx.x + threadIdx.y == 0;
    if (is_first) bits() = 0;
    __syncthreads();
    work();
    __syncthreads();
    if (is_first) target.cover(__uint_as_float(bits()));
  }
};
#else
// Older GPUs have no FP8, so no scale is asked of them.
struct Amax {
  DEVICE void add(uint4) {}
  DEVICE void report(const ScaleTarget&, unsigned = ~0u) const {}
};
#endif
