// Named barriers, for warps that do different work. Barrier 0 is the whole block's.
#pragma once
#include "../common/element.cuh"

// Waits until THREADS have come to `barrier`.
template <int THREADS>
DEVICE void sync_threads(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(THREADS) : "memory");
}

// `__syncthreads` for warps that get to it on different paths, which that does not allow.
DEVICE void sync_from_branches() { asm volatile("barrier.sync 0;" ::: "memory"); }
