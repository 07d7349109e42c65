// Producer-consumer pipelines on mbarriers, between the warps of a cluster, from capability 9.0 on.
#pragma once
#include "box.cuh"

DEVICE int rank_in_cluster() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// Among the threads that have not ended. It orders no memory but the barriers that were prepared.
DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// True in one lane of a whole warp, always the same. The compiler knows that, unlike `lane == 0`.
DEVICE bool is_elected() {
  int elected;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.b32 %0, 1, 0, one; }"
               : "=r"(elected));
  return elected;
}

// The same place in the shared memory of the cluster's block `rank`.
DEVICE unsigned address_in(int rank, const void* local) {
  unsigned address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(local)), "r"(rank));
  return address;
}

// A phase ends when every thread that is counted has arrived, and every expected byte.
struct Barrier {
  uint64_t state;

  DEVICE void expect_threads(int count) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(count)
                 : "memory");
  }

  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                 "r"(bytes)
                 : "memory");
  }

  // Says that this thread has finished reading.
  DEVICE void arrive_in(int rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in(rank, this))
                 : "memory");
  }

  // Arrives in block `rank`, where the phase also waits for `value` to reach `place`.
  template <class T>
  DEVICE void send_to(int rank, T* place, const T& value) {
    const unsigned barrier = address_in(rank, this), to = address_in(rank, place);
    asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;" ::"r"(barrier),
                 "n"(sizeof(T))
                 : "memory");
    uint4 packs[sizeof(T) / PACK_BYTES];
    memcpy(packs, &value, sizeof(T));
#pragma unroll
    for (int i = 0; i < sizeof(T) / PACK_BYTES; ++i) {
      asm volatile(
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, "
          "%4}, [%5];" ::"r"(to + i * PACK_BYTES),
          "r"(packs[i].x), "r"(packs[i].y), "r"(packs[i].z), "r"(packs[i].w), "r"(barrier)
          : "memory");
    }
  }

  DEVICE void await(int parity) {
    asm volatile(
        "{ .reg .pred over; again: mbarrier.try_wait.parity.shared.b64 over, [%0], %1; @!over bra "
        "again; }" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

// Producers wait for a stage to be `free`, and consumers for it to be `full`. Each counts its own
// turns.
template <int SLOTS>
struct Pipeline {
  Barrier full[SLOTS], free[SLOTS];

  struct Turn {
    unsigned count = 0;

    DEVICE int slot() const { return count % SLOTS; }
    DEVICE int parity() const { return count / SLOTS % 2; }
    DEVICE Turn previous() const { return {count - 1}; }
    DEVICE void operator++() { ++count; }
  };

  // By one thread, before the threads meet.
  DEVICE void prepare(int writers, int readers) {
    for (int slot = 0; slot < SLOTS; ++slot) {
      full[slot].expect_threads(writers), free[slot].expect_threads(readers);
    }
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  // The phase before the first counts as over, so every slot starts free.
  DEVICE void await_free(Turn turn) { free[turn.slot()].await(turn.parity() ^ 1); }
  DEVICE void await_full(Turn turn) { full[turn.slot()].await(turn.parity()); }

  // By a whole warp, which counts as one reader in this block, for slots that only products read.
  DEVICE void release(Turn turn) {
    if (is_elected()) free[turn.slot()].arrive();
  }

  // By each thread that reads the slot itself: an election orders none of the other lanes' reads,
  // and racecheck does not follow a `__syncwarp()` on to a barrier.
  DEVICE void release_as_thread(Turn turn) { free[turn.slot()].arrive(); }
};
