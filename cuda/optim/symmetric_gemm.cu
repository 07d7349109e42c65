// Batched products whose results are symmetric, for Muon on Hopper. As in a SYRK, only the tiles up
// to the diagonal are multiplied. The epilogue also writes each one's mirror image.
#if defined(__CUDA_ARCH_FEAT_SM90_ALL) && defined(DTYPE_F16)
#include "../tile/mainloop.cuh"

// The tiles of a cluster make a square.
constexpr int SIDE = BLOCKS * TILE_ROWS;
static_assert(SIDE == B_BOXES * BOX);

struct Factors {
  const Element* first;
  size_t stride, batch_stride;
};

// `result = scale * a b + weight * addend`. The side and the strides are whole packs.
// src/train/optim/cuda/symmetric.rs mirrors the structs.
struct SymmetricGemm {
  Factors a, b;
  const Element* addend;  // like the result, or null
  Element* result;
  size_t batch_stride;
  int side, k;
  unsigned count;
  float scale, weight;
};

struct FactorMaps {
  TensorMap<BOX> a, b;

  DEVICE void prefetch() const { a.prefetch(), b.prefetch(); }
};

// A slice is a strip. Its addend is read a slice ahead.
struct Mirroring {
  static constexpr int SLICES = 4, PACKS = STRIP_ROWS / 4;
  Tile tile;
  uint4 addends[PACKS];

  // Calls `body(i, row, offset)` for this lane's packs of a strip that exist.
  template <class Body>
  DEVICE void for_packs(const SymmetricGemm& job, int slice, Body body) const {
    const int lane = threadIdx.x % WARP, column = tile.left + slice * BOX + lane % 8 * PACK;
    repeat<PACKS>([&](int i) {
      const int row = 4 * i + lane / 8;
      if (slice >= SLICES || tile.top + row >= job.side || column >= job.side) return;
      body(i, row, tile.matrix * job.batch_stride + size_t(tile.top + row) * job.side + column);
    });
  }

  DEVICE void fetch(const SymmetricGemm& job, int slice) {
    if (!job.addend) return;
    for_packs(job, slice, [&](int i, int, size_t offset) {
      addends[i] = __ldcg(reinterpret_cast<const uint4*>(job.addend + offset));
    });
  }

  DEVICE void start(const SymmetricGemm& job, Tile own) { tile = own, fetch(job, 0); }

  DEVICE void work(const SymmetricGemm& job, char* strips, int slice) {
    for_packs(job, slice, [&](int i, int row, size_t offset) {
      uint4& staged = pack_in(strips, slice % 2, row);
      const Pack products = widen(staged), addend = widen(addends[i]);
      const uint4 bits =
          narrow(pack_of([&](int j) { return fmaf(job.scale, products[j], job.weight * addend[j]); }));
      store_bits(job.result + offset, bits);
      staged = bits;
    });
    fetch(job, slice + 1);
    __syncwarp();
    if (tile.left / SIDE < tile.top / SIDE) mirror(job, strips + slice % 2 * STRIP_BYTES, slice);
  }

  // The rows that ldmatrix is given are shuffled, so that each lane gets eight rows of one column.
  DEVICE void mirror(const SymmetricGemm& job, const char* strip, int slice) const {
    const int lane = threadIdx.x % WARP, first_row = tile.top + lane % 2 * 8;
    const int given_row = lane / 2 % 2 * 8 + lane / 8 * 2 + lane % 2;
    repeat<4>([&](int i) {
      const char* given = strip + chunk_offset(given_row, i + lane / 4 % 2 * 4);
      const Fragment turned = load_matrices<true>(shared_address(given));
      const auto& w = turned.words;
      const int column = tile.left + slice * BOX + (i + lane / 2 % 2 * 4) * PACK + lane / 4;
      if (first_row >= job.side) return;
      store_bits(job.result + tile.matrix * job.batch_stride + size_t(column) * job.side + first_row,
                 make_uint4(w[0], w[1], w[2], w[3]));
    });
  }
};

template <bool A_IS_TRANSPOSED, bool B_IS_TRANSPOSED>
struct Symmetric {
  using Job = SymmetricGemm;
  using Maps = FactorMaps;
  using Epilogue = Mirroring;
  static constexpr bool A_TRANSPOSED = A_IS_TRANSPOSED, B_TRANSPOSED = B_IS_TRANSPOSED;

  template <class Visit>
  static DEVICE void for_tiles(const Job& job, Visit visit) {
    const unsigned across = tiles_over(job.side, SIDE), triangle = across * (across + 1) / 2;
#pragma unroll 1
    for (unsigned item = blockIdx.x / BLOCKS; item < job.count * triangle;
         item += gridDim.x / BLOCKS) {
      int row = 0, column = item % triangle;
#pragma unroll 1
      while (column > row) column -= ++row;
      visit(Tile{row * SIDE + rank_in_cluster() * TILE_ROWS, column * SIDE, item / triangle});
    }
  }

  static DEVICE int steps(const Job& job) { return tiles_over(job.k, BOX); }

  template <class Visit>
  static DEVICE void for_steps(const Job& job, Visit visit) {
#pragma unroll 1
    for (int step = 0; step * BOX < job.k; ++step) visit(step);
  }

  template <bool TRANSPOSED>
  static DEVICE Operand<TRANSPOSED> operand(const Job& job, const Factors& of, Tile tile) {
    return {of.first + tile.matrix * of.batch_stride, of.stride, job.side, job.k};
  }

  static DEVICE BoxSource a(const Job& job, const Maps& maps, Tile tile, int step, int box) {
    return {maps.a, operand<A_TRANSPOSED>(job, job.a, tile).window(tile.top / BOX + box, step)};
  }

  static DEVICE BoxSource b(const Job& job, const Maps& maps, Tile tile, int step, int box) {
    return {maps.b, operand<B_TRANSPOSED>(job, job.b, tile).window(tile.left / BOX + box, step)};
  }
};

using GramOfRows = Symmetric<false, false>;
using GramOfColumns = Symmetric<true, true>;
using Product = Symmetric<false, true>;

GEMM_KERNEL(symmetric_gram_of_rows, GramOfRows)
GEMM_KERNEL(symmetric_gram_of_columns, GramOfColumns)
GEMM_KERNEL(symmetric_product, Product)
#endif
