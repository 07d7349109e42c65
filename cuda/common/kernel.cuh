// The one way to define a kernel.
#pragma once
#include "element.cuh"

// From capability 9.0 on, src/plumbing/cuda/launch.rs lets a kernel start while the one before it
// is finishing. So nothing may touch memory before this returns.
DEVICE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" : : : "memory");
#endif
}

// Defines the kernel `name`, which calls `body` on its two arguments.
#define KERNEL(name, max_threads, body, First, Second)                                   \
  extern "C" __global__ void __launch_bounds__(max_threads)                              \
      name(const __grid_constant__ First first, const __grid_constant__ Second second) { \
    await_earlier_kernels();                                                             \
    body(first, second);                                                                 \
  }
