// Turns indices along one axis into indices of the flattened tensor. src/kernels/gather/cuda.rs
// mirrors the structs.
#include "../common/ids.cuh"
#include "../common/kernel.cuh"

struct Flatten {
  Ids ids;
  unsigned* flat;
};

// The indices are [outer, picks, inner], and the tensor [outer, size, inner].
struct Extents {
  unsigned outer, picks, size, inner;
};

DEVICE void flatten(const Flatten& op, const Extents& extents) {
  const auto [outer, picks, size, inner] = extents;
  const size_t position = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (position >= size_t(outer) * picks * inner) return;
  const long long index = op.ids[position];
  const unsigned line = unsigned(position) / inner, column = unsigned(position) - line * inner;
  // A bad index stays bad, so that it selects NaN.
  op.flat[position] = index == Ids::NOTHING ? UINT_MAX
                      : index == Ids::BAD
                          ? outer * size * inner
                          : (line / picks * size + unsigned(index)) * inner + column;
}

KERNEL(flatten_ids, 256, flatten, Flatten, Extents)
