// Values whose dtype is only known at run time, since a product's results need not have its own.
#pragma once
#include <type_traits>

#include "../common/element.cuh"

enum class Kind : int { F32, F16, BF16 };

// Adjacent columns that one thread finishes.
constexpr int PIECE = 8;

struct Piece {
  float values[PIECE];

  DEVICE float& operator[](int i) { return values[i]; }
  DEVICE float operator[](int i) const { return values[i]; }
};

// Calls `body(index)` with a constant, so that it can index registers. In a loop, the compiler
// would put `index` back.
template <int COUNT, class Body>
DEVICE void choose(int index, Body body) {
  if constexpr (COUNT > 1) {
    if (index < COUNT - 1) return choose<COUNT - 1>(index, body);
  }
  body(COUNT - 1);
}

// Calls `body` with a null pointer to the type of `kind`.
template <class Body>
DEVICE void with_type(Kind kind, Body body) {
  if (kind == Kind::F32) {
    body(static_cast<float*>(nullptr));
  } else if (kind == Kind::F16) {
    body(static_cast<__half*>(nullptr));
  } else {
    body(static_cast<__nv_bfloat16*>(nullptr));
  }
}

DEVICE int bytes_of(Kind kind) { return kind == Kind::F32 ? 4 : 2; }

DEVICE float load_value(const char* data, Kind kind, size_t i) {
  float value;
  with_type(kind, [&](auto* type) {
    value = reinterpret_cast<const std::decay_t<decltype(*type)>*>(data)[i];
  });
  return value;
}

DEVICE void store_value(char* data, Kind kind, size_t i, float value) {
  with_type(kind, [&](auto* type) { reinterpret_cast<decltype(type)>(data)[i] = value; });
}

// A piece on a 16-byte boundary.
template <class T>
struct alignas(PACK_BYTES) Stored {
  T values[PIECE];

  DEVICE void load(const T* from) {
    repeat<sizeof(Stored) / PACK_BYTES>([&](int i) {
      reinterpret_cast<uint4*>(values)[i] = reinterpret_cast<const uint4*>(from)[i];
    });
  }

  DEVICE void store(T* to) const {
    repeat<sizeof(Stored) / PACK_BYTES>([&](int i) {
      store_bits(reinterpret_cast<uint4*>(to) + i, reinterpret_cast<const uint4*>(values)[i]);
    });
  }
};

// `count` values at any alignment. Inlined, these two would be most of a module's code.
static __device__ __noinline__ Piece load_values(const char* data, Kind kind, int count) {
  Piece piece;
  repeat<PIECE>([&](int i) { piece[i] = i < count ? load_value(data, kind, i) : 0.f; });
  return piece;
}

static __device__ __noinline__ void store_values(char* data, Kind kind, int count, Piece piece) {
  repeat<PIECE>([&](int i) {
    if (i < count) store_value(data, kind, i, piece[i]);
  });
}
