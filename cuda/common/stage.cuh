// Asynchronous copies of rows into shared memory. They hold no registers while in flight, so a
// block can have whole rows on their way, and they leave the L1 cache to the weights.
#pragma once
#include "element.cuh"

// Copies the first `bytes` of a 16-byte chunk.
DEVICE void copy_chunk(char* shared, const char* global, int bytes) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(unsigned(__cvta_generic_to_shared(shared))), "l"(global), "r"(bytes)
               : "memory");
#else
  if (bytes == PACK_BYTES) {
    *reinterpret_cast<uint4*>(shared) = *reinterpret_cast<const uint4*>(global);
  } else {
    for (int i = 0; i < bytes; ++i) shared[i] = global[i];
  }
#endif
}

// How far into its stage a row starts: rows keep their offset from a 16-byte boundary.
template <class Span>
DEVICE int lead_bytes(const Element* row) {
  return Span::ALIGNED ? 0 : reinterpret_cast<uintptr_t>(row) % PACK_BYTES;
}

// Starts copying a row. The lead lies inside the row's allocation, as those are 16-byte aligned.
template <class Span>
DEVICE void start_copy(char* stage, const Element* row, int width) {
  const int lead = lead_bytes<Span>(row), end = lead + width * sizeof(Element);
  const char* source = reinterpret_cast<const char*>(row) - lead;
#pragma unroll 1
  for (int at = threadIdx.x * PACK_BYTES; at < end; at += blockDim.x * PACK_BYTES) {
    copy_chunk(stage + at, source + at, Span::ALIGNED ? PACK_BYTES : min(end - at, PACK_BYTES));
  }
}

// A thread reads back only the chunks that it copied when spans are aligned; otherwise the row's
// threads must meet between copying and reading.
template <class Span, class Barrier>
DEVICE void share_stage() {
  if (Span::ALIGNED) return;
  if (blockDim.x == WARP) {
    __syncwarp();
  } else {
    Barrier::wait();
  }
}

template <class Span, class Barrier>
DEVICE void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
  share_stage<Span, Barrier>();
}
