// Stages rows in shared memory with cp.async. The copies hold no registers while in flight, so a
// block can have whole rows on their way, and they leave the L1 cache to the weights.
#pragma once
#include "element.cuh"

// Copies are slower if they straddle the 128-byte lines of shared memory.
constexpr int STAGE_ALIGNMENT = 128;

DEVICE void copy_chunk(void* shared, const void* global) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
               :
               : "r"(unsigned(__cvta_generic_to_shared(shared))), "l"(global)
               : "memory");
#else
  *static_cast<uint4*>(shared) = *static_cast<const uint4*>(global);
#endif
}

// The same, or zeros in its place.
DEVICE void copy_chunk_if(bool exists, void* shared, const void* global) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(unsigned(__cvta_generic_to_shared(shared))), "l"(global), "r"(exists ? 16 : 0)
               : "memory");
#else
  *static_cast<uint4*>(shared) = exists ? *static_cast<const uint4*>(global) : uint4{};
#endif
}

// The same for a chunk that may reach past the end of its allocation. That part is left undefined.
DEVICE void copy_chunk(void* shared, const void* global, const char* allocation_end) {
  const char* source = static_cast<const char*>(global);
  if (source + PACK_BYTES <= allocation_end) return copy_chunk(shared, global);
#pragma unroll 1
  for (char* to = static_cast<char*>(shared); source < allocation_end;) *to++ = *source++;
}

// How far into its stage a row starts: rows keep their offset from a 16-byte boundary.
template <class Span>
DEVICE int lead_bytes(const Element* row) {
  return Span::ALIGNED ? 0 : reinterpret_cast<uintptr_t>(row) % PACK_BYTES;
}

// Starts copying the 16-byte chunks that cover a row. An allocation starts on such a boundary, but
// may end inside the row's last chunk, which is then copied byte by byte.
template <class Span>
DEVICE void start_copy(char* stage, const Element* row, int width, const char* allocation_end) {
  const int lead = lead_bytes<Span>(row), end = lead + width * sizeof(Element);
  const char* source = reinterpret_cast<const char*>(row) - lead;
  const bool cut_short = !Span::ALIGNED && source + end + PACK_BYTES > allocation_end;
  const int chunks_end = cut_short ? end & -PACK_BYTES : end;
#pragma unroll 1
  for (int at = threadIdx.x * PACK_BYTES; at < chunks_end; at += blockDim.x * PACK_BYTES) {
    copy_chunk(stage + at, source + at);
  }
  if (cut_short && chunks_end + threadIdx.x < end) {
    stage[chunks_end + threadIdx.x] = source[chunks_end + threadIdx.x];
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

DEVICE void await_own_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// Makes one batch of the copies that this thread has started since the last.
DEVICE void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all of this thread's batches but the latest few.
template <int UNFINISHED>
DEVICE void await_copy_batches() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(UNFINISHED) : "memory");
#endif
}

template <class Span, class Barrier>
DEVICE void await_copies() {
  await_own_copies();
  share_stage<Span, Barrier>();
}
