// The element type of this module. build.rs compiles every .cu file once per dtype, so a process
// pays the driver's PTX compilation only for the dtypes that it uses.
#pragma once
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstddef>
#include <cstdint>
#include <type_traits>

#if defined(DTYPE_F32)
using Element = float;
#elif defined(DTYPE_F16)
using Element = __half;
#elif defined(DTYPE_BF16)
using Element = __nv_bfloat16;
#else
#error "define DTYPE_F32, DTYPE_F16 or DTYPE_BF16"
#endif

#define DEVICE __device__ __forceinline__

constexpr int WARP = 32;
// The widest access that one thread can make.
constexpr int PACK_BYTES = 16;
constexpr int PACK = PACK_BYTES / sizeof(Element);

DEVICE unsigned tiles_over(unsigned size, unsigned tile) { return (size + tile - 1) / tile; }

template <int COUNT, class Body>
DEVICE void repeat(Body body) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) body(i);
}

// One pack of elements, widened for arithmetic.
struct Pack {
  float values[PACK];

  DEVICE float& operator[](int i) { return values[i]; }
  DEVICE float operator[](int i) const { return values[i]; }
};

// A pack whose element `i` is `formula(i)`.
template <class Formula>
DEVICE Pack pack_of(Formula formula) {
  Pack pack;
#pragma unroll
  for (int i = 0; i < PACK; ++i) pack[i] = formula(i);
  return pack;
}

// A pack whose elements from `i` on are the float4 `four(i)`.
template <class Four>
DEVICE Pack pack_of_fours(Four four) {
  Pack pack;
#pragma unroll
  for (int i = 0; i < PACK; i += 4) {
    const float4 part = four(i);
    pack[i] = part.x, pack[i + 1] = part.y, pack[i + 2] = part.z, pack[i + 3] = part.w;
  }
  return pack;
}

template <class Body>
DEVICE void for_pack(Body body) {
#pragma unroll
  for (int i = 0; i < PACK; ++i) body(i);
}

// Adding a pack's terms up first keeps a thread's running sum short, and so accurate.
template <class Term>
DEVICE float sum_of(Term term) {
  float sum = term(0);
#pragma unroll
  for (int i = 1; i < PACK; ++i) sum += term(i);
  return sum;
}

// Conversions work on whole 32-bit words, because one instruction rounds two halves at once.
DEVICE Pack widen(uint4 bits) {
  const unsigned words[] = {bits.x, bits.y, bits.z, bits.w};
  return pack_of([&](int i) {
#if defined(DTYPE_F32)
    return __uint_as_float(words[i]);
#elif defined(DTYPE_F16)
    return __half2float(__ushort_as_half(i % 2 ? words[i / 2] >> 16 : words[i / 2]));
#else
    return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000u : words[i / 2] << 16);
#endif
  });
}

DEVICE uint4 narrow(const Pack& pack) {
  const auto word = [&](int i) {
#if defined(DTYPE_F32)
    const float bits = pack[i];
#elif defined(DTYPE_F16)
    const __half2 bits = __floats2half2_rn(pack[2 * i], pack[2 * i + 1]);
#else
    const __nv_bfloat162 bits = __floats2bfloat162_rn(pack[2 * i], pack[2 * i + 1]);
#endif
    return reinterpret_cast<const unsigned&>(bits);
  };
  return make_uint4(word(0), word(1), word(2), word(3));
}

// One 16-byte store to global memory. In some kernels the compiler splits an assignment into four.
DEVICE void store_bits(void* to, uint4 bits) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};"
               :
               : "l"(to), "r"(bits.x), "r"(bits.y), "r"(bits.z), "r"(bits.w));
}

DEVICE void prefetch(const void* data) { asm volatile("prefetch.global.L2 [%0];" ::"l"(data)); }

// From a 16-byte boundary. It does nothing before capability 9.0.
DEVICE void prefetch_packs(const void* data, unsigned packs) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(data), "r"(packs * PACK_BYTES));
#endif
}

// Adjacent elements that move in one access.
template <int N>
struct alignas(N * sizeof(Element)) Elements {
  static constexpr int COUNT = N;
  Element values[N];
};

// Left to itself, the compiler moves a struct of halves by its members.
template <int N>
using BitsOf = std::conditional_t<
    sizeof(Elements<N>) == 16, uint4,
    std::conditional_t<sizeof(Elements<N>) == 8, uint2,
                       std::conditional_t<sizeof(Elements<N>) == 4, uint32_t, uint16_t>>>;

template <int N>
DEVICE Elements<N> load_elements(const Element* from) {
  const BitsOf<N> bits = *reinterpret_cast<const BitsOf<N>*>(from);
  return reinterpret_cast<const Elements<N>&>(bits);
}

template <int N>
DEVICE void store_elements(Element* to, const Elements<N>& elements) {
  *reinterpret_cast<BitsOf<N>*>(to) = reinterpret_cast<const BitsOf<N>&>(elements);
}

// Those whose element `i` is `formula(i)`.
template <int N, class Formula>
DEVICE Elements<N> rounded(Formula formula) {
  const uint4 bits = narrow(pack_of([&](int i) { return formula(i % N); }));
  return reinterpret_cast<const Elements<N>&>(bits);
}

// Calls `body` with an `Elements` of `count`, which is a power of two up to PACK.
template <int N = PACK, class Body>
DEVICE void with_vector(int count, Body body) {
  if constexpr (N > 1) {
    if (count < N) return with_vector<N / 2>(count, body);
  }
  body(Elements<N>{});
}
