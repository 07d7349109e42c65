// A box is 64 rows of 64 half-precision elements in shared memory: the unit that tiles are made of.
// Its 16-byte chunks are swizzled, so that eight rows of one column lie in different banks. TMA
// writes this layout, and both kinds of tensor-core instruction read it.
#pragma once
#include "../common/stage.cuh"

constexpr int BOX = 64, BOX_ROW_BYTES = 128, BOX_BYTES = BOX * BOX_ROW_BYTES;
// The swizzle repeats after eight rows, and counts from an address that is a multiple of this.
constexpr int BOX_ALIGNMENT = 8 * BOX_ROW_BYTES;

DEVICE unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

DEVICE int chunk_offset(int row, int chunk) {
  return row * BOX_ROW_BYTES + (chunk ^ (row & 7)) * PACK_BYTES;
}

// A box's place in global memory. What lies past `rows` and `columns`, which may be outside 0..BOX,
// is read as zero and never written.
// `first`, the stride and `columns` must be whole chunks.
struct Window {
  const Element* first;
  size_t stride;
  int rows, columns;
};

// A matrix that is multiplied along its `k`: its rows if TRANSPOSED, and otherwise its columns.
template <bool TRANSPOSED>
struct Operand {
  const Element* first;
  size_t stride;
  int extent, k;

  DEVICE Window window(int box, int step) const {
    const int across = box * BOX, along = step * BOX;
    if (TRANSPOSED) return {first + along * stride + across, stride, k - along, extent - across};
    return {first + across * stride + along, stride, extent - across, k - along};
  }
};

// 16 x 16 elements of a box in a warp's registers. Lane `l` has two neighbours along K in each
// word, from `2 (l % 4)` on, in line `l / 4`. Odd words are 8 lines on, the last two 8 deeper.
struct Fragment {
  unsigned words[4];
};

// ldmatrix: each eight lanes give the addresses of the rows of one 8 x 8 matrix.
template <bool TRANSPOSED>
DEVICE Fragment load_matrices(unsigned address) {
  Fragment fragment;
  auto& w = fragment.words;
  if (TRANSPOSED) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "r"(address)
                 : "memory");
  }
  return fragment;
}

// `line` and `k` are multiples of 16, so a lane's own part of the address has only four values. A
// RIGHT operand has its middle words swapped, so that those of one line are neighbours.
template <bool TRANSPOSED, bool RIGHT = false>
DEVICE Fragment load_fragment(const char* box, int line, int k) {
  const unsigned lane = threadIdx.x % WARP, row = TRANSPOSED ? k : line,
                 column = TRANSPOSED ? line : k;
  const unsigned own = TRANSPOSED != RIGHT ? chunk_offset(lane / 16 * 8 + lane % 8, lane / 8 % 2)
                                           : chunk_offset(lane % 16, lane / 16);
  return load_matrices<TRANSPOSED>(shared_address(box) + (own ^ column * sizeof(Element)) +
                                   row * BOX_ROW_BYTES);
}

// Writes a fragment whose lines are the box's first 16 rows.
DEVICE void store_fragment(char* box, int column, const Fragment& fragment) {
  const int lane = threadIdx.x % WARP;
  const auto& w = fragment.words;
#if __CUDA_ARCH__ >= 900
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(shared_address(box + chunk_offset(lane % 16, column / 8 + lane / 16))),
                 "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3])
               : "memory");
#else
  const unsigned own = chunk_offset(lane / 4, 0) + lane % 4 * 4;
  repeat<4>([&](int i) {
    char* row = box + i % 2 * 8 * BOX_ROW_BYTES;
    *reinterpret_cast<unsigned*>(row + (own ^ (column + i / 2 * 8) * sizeof(Element))) = w[i];
  });
#endif
}

// Eight products that belong together as a fragment's elements do, in its order.
DEVICE Fragment round_fragment(const float* products) {
  const uint4 bits = narrow(pack_of([&](int i) { return products[i]; }));
  return {{bits.x, bits.y, bits.z, bits.w}};
}

DEVICE Pack widen(const Fragment& fragment) {
  const auto& w = fragment.words;
  return widen(make_uint4(w[0], w[1], w[2], w[3]));
}

// Sums of 16 lines along K.
struct LineSums {
  float upper = 0.f, lower = 0.f;

  DEVICE void add(const Fragment& fragment) {
    const Pack v = widen(fragment);
    upper += (v[0] + v[1]) + (v[4] + v[5]), lower += (v[2] + v[3]) + (v[6] + v[7]);
  }

  // Calls `take(line, sum)` for each line, in one lane.
  template <class Take>
  DEVICE void finish(Take take) {
    for (int other = 1; other < 4; other *= 2) {
      upper += __shfl_xor_sync(~0u, upper, other), lower += __shfl_xor_sync(~0u, lower, other);
    }
    const int lane = threadIdx.x % WARP;
    if (lane % 4 < 2) take(lane / 4 + lane % 4 * 8, lane % 4 ? lower : upper);
  }
};

#if defined(DTYPE_F16)
#define TENSOR_TYPES ".f16.f16"
#else
#define TENSOR_TYPES ".bf16.bf16"
#endif
