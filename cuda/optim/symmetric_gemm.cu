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

// A strip takes four slices that write four rows each, and four that mirror sixteen columns each.
// Short slices never leave the tensor cores waiting. An addend is read a slice ahead.
struct Mirroring {
  static constexpr int PER_STRIP = 8, SLICES = 4 * PER_STRIP;
  Tile tile;
  uint4 addend;

  struct Place {
    int row;  // in the strip
    size_t offset;
    bool exists;
  };

  DEVICE Place locate(const SymmetricGemm& job, int slice) const {
    const int lane = threadIdx.x % WARP, row = slice % 4 * 4 + lane / 8;
    const int column = tile.left + slice / PER_STRIP * BOX + lane % 8 * PACK;
    return {row, tile.matrix * job.batch_stride + size_t(tile.top + row) * job.side + column,
            slice < SLICES && tile.top + row < job.side && column < job.side};
  }

  DEVICE void fetch(const SymmetricGemm& job, int slice) {
    const Place place = locate(job, slice), later = locate(job, slice + PER_STRIP);
    if (!job.addend) return;
    if (place.exists) addend = __ldcg(reinterpret_cast<const uint4*>(job.addend + place.offset));
    if (later.exists) prefetch(job.addend + later.offset);
  }

  DEVICE void start(const SymmetricGemm& job, Tile own) { tile = own, fetch(job, 0); }

  DEVICE void work(const SymmetricGemm& job, char* strips, int slice) {
    const int strip = slice / PER_STRIP % 2;
    if (slice % PER_STRIP >= 4) return mirror(job, strips + strip * STRIP_BYTES, slice);
    const Place place = locate(job, slice);
    uint4& staged = pack_in(strips, strip, place.row);
    const Pack products = widen(staged), terms = widen(addend);
    const uint4 bits =
        narrow(pack_of([&](int i) { return fmaf(job.scale, products[i], job.weight * terms[i]); }));
    fetch(job, slice % 4 < 3 ? slice + 1 : slice + 5);
    if (place.exists) store_bits(job.result + place.offset, bits);
    staged = bits;
    __syncwarp();
  }

  // The rows that ldmatrix is given are shuffled, so that each lane gets eight rows of one column.
  DEVICE void mirror(const SymmetricGemm& job, const char* strip, int slice) const {
    if (tile.left / SIDE == tile.top / SIDE) return;
    const int lane = threadIdx.x % WARP, chunk = slice % 4;
    const int given_row = lane / 2 % 2 * 8 + lane / 8 * 2 + lane % 2;
    const char* given = strip + chunk_offset(given_row, chunk + lane / 4 % 2 * 4);
    const Fragment turned = load_matrices<true>(shared_address(given));
    const int row = tile.top + lane % 2 * 8;
    const int column =
        tile.left + slice / PER_STRIP * BOX + (chunk + lane / 2 % 2 * 4) * PACK + lane / 4;
    if (row >= job.side) return;
    const auto& w = turned.words;
    store_bits(job.result + tile.matrix * job.batch_stride + size_t(column) * job.side + row,
               make_uint4(w[0], w[1], w[2], w[3]));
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
