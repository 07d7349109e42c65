// The only ways to define a kernel.
#pragma once
#include "element.cuh"

// From capability 9.0 on, src/backend/cuda/launch.rs uses programmatic dependent launch: a kernel
// starts while the one before it is finishing. So nothing may touch memory before this returns.
DEVICE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" : : : "memory");
#endif
}

// Lets the next kernel take its place on the SMs now. It still waits for the end of this one.
DEVICE void start_later_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

#define KERNEL_WITH(name, attributes, prologue, body, First, Second)                  \
  extern "C" __global__ void attributes name(First const __grid_constant__ first,     \
                                             Second const __grid_constant__ second) { \
    prologue;                                                                         \
    await_earlier_kernels();                                                          \
    body(first, second);                                                              \
  }

// Defines the kernel `name`, which calls `body` on its two arguments.
#define KERNEL(name, max_threads, body, First, Second) \
  KERNEL_WITH(name, __launch_bounds__(max_threads), , body, First, Second)

// ptxas ignores a bound that asks for more threads than an SM has.
__host__ __device__ constexpr int resident_blocks(int threads, int wanted) {
#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ / 100 == 9 || __CUDA_ARCH__ == 1000 || \
    __CUDA_ARCH__ == 1030
  constexpr int SM_THREADS = 2048;
#elif __CUDA_ARCH__ > 800
  constexpr int SM_THREADS = 1536;
#else
  constexpr int SM_THREADS = 1024;
#endif
  return wanted * threads <= SM_THREADS ? wanted : SM_THREADS / threads;
}

// A kernel with few enough registers for `blocks` on an SM, or for as many as the SM takes.
#define MIN_BLOCKS_KERNEL(name, threads, blocks, body, First, Second)                            \
  KERNEL_WITH(name, __launch_bounds__(threads, resident_blocks(threads, blocks)), , body, First, \
              Second)

// A persistent kernel, whose blocks have an SM each. `prepare` gets the second argument ahead of
// the wait, and must leave global memory alone.
#define PERSISTENT_KERNEL(name, threads, prepare, body, First, Second) \
  KERNEL_WITH(name, __launch_bounds__(threads, 1), prepare(second), body, First, Second)

// A persistent kernel in thread block clusters of `blocks`.
#define CLUSTER_KERNEL(name, threads, blocks, prepare, body, First, Second)                        \
  KERNEL_WITH(name, __launch_bounds__(threads, 1) __cluster_dims__(blocks), prepare(second), body, \
              First, Second)

// States the size of a struct that the host writes and kernels reach through a pointer. PTX shows
// only the sizes of arguments, so build.rs takes this one from here; see src/backend/cuda/ptx.rs.
#define MIRRORED(Struct, bytes) static_assert(sizeof(Struct) == bytes);
