// TMA loads and stores of boxes, from capability 9.0 on.
#pragma once
#include "pipeline.cuh"

// Serves every window of one stride, wherever it is, so no map is built for a group or a matrix.
// Its four axes are a box's columns and ROWS, and the low and high bits of an address. A window is
// moved towards the far corner of the first two, until the part that must not be touched hangs
// over. src/backend/cuda/tensor_map.rs builds it.
template <int ROWS>
struct alignas(128) TensorMap {
  char opaque[128];
  size_t origin;  // what the address axes count from, modulo 2^64

  DEVICE void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this)); }

  // Counts the box's bytes on `barrier`. With `blocks`, a mask of cluster ranks, it multicasts to
  // each.
  DEVICE void start_load(char* box, const Window& from, Barrier& barrier,
                         uint16_t blocks = 0) const {
    const int4 at = locate(from);
#define LOAD_BOX(variant, mask)                                                             \
  asm volatile(                                                                             \
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes" variant \
      " [%0], [%1, {%2, %3, %4, %5}], [%6]" mask ";" ::"r"(shared_address(box)),            \
      "l"(this), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(shared_address(&barrier)), \
      "h"(blocks)                                                                           \
      : "memory")
    if (blocks) {
      LOAD_BOX(".multicast::cluster", ", %7");
    } else {
      LOAD_BOX("", "");
    }
#undef LOAD_BOX
  }

  // Whoever wrote the box must have called `fence_shared_for_tma`.
  DEVICE void start_store(const char* box, const Window& to) const {
    const int4 at = locate(to);
    asm volatile(
        "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5}], [%0];"
        "cp.async.bulk.commit_group;" ::"r"(shared_address(box)),
        "l"(this), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w)
        : "memory");
  }

 private:
  DEVICE int4 locate(const Window& window) const {
    constexpr int LOW_BITS = 34;
    const int column = BOX - min(max(window.columns, 0), BOX),
              row = ROWS - min(max(window.rows, 0), ROWS);
    const size_t corner =
        reinterpret_cast<size_t>(window.first - row * window.stride - column) - origin;
    return make_int4(column, row, corner % (size_t(1) << LOW_BITS) / PACK_BYTES,
                     corner >> LOW_BITS);
  }
};

// Counts the bytes, which are whole packs, on `barrier`.
DEVICE void start_bytes_load(void* to, const void* from, int bytes, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(&barrier))
      : "memory");
}

// Stores whole packs of floats, or `adds` them to what is there.
DEVICE void start_floats_store(float* to, const void* from, int bytes, bool adds) {
#define STORE_FLOATS(instruction)                                                    \
  asm volatile(instruction " [%0], [%1], %2; cp.async.bulk.commit_group;" ::"l"(to), \
               "r"(shared_address(from)), "r"(bytes)                                 \
               : "memory")
  if (adds) {
    STORE_FLOATS("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32");
  } else {
    STORE_FLOATS("cp.async.bulk.global.shared::cta.bulk_group");
  }
#undef STORE_FLOATS
}

// Orders this thread's accesses to global memory and those that it has TMA make.
DEVICE void fence_global_for_tma() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// Makes what the warp has written to shared memory visible to the stores that it starts next.
DEVICE void fence_shared_for_tma() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncwarp();
}

// Waits until all of this thread's stores but the latest few have read their boxes.
template <int UNFINISHED>
DEVICE void await_box_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(UNFINISHED) : "memory");
}

// Waits until all of this thread's stores have been written.
DEVICE void await_stored() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }
