// Groups positions by their index, with a stable radix sort: one count and one scatter per byte.
// src/backend/cuda/sort.rs mirrors the structs.
#include "ids.cuh"
#include "kernel.cuh"

constexpr int THREADS = 1024, WARPS = THREADS / WARP, DIGITS = 256;

struct Source {
  Ids ids;               // read in the first pass
  const Entry* entries;  // in later ones; otherwise null
  long long skipped;     // an index to leave out, or a negative number
  size_t count;

  // What is left out gets the key `ids.limit`, and so comes last.
  DEVICE Entry operator[](size_t i) const {
    if (entries) return entries[i];
    const long long index = ids[i];
    return {unsigned(index < 0 || index == skipped ? ids.limit : index), unsigned(i)};
  }
};

struct RadixPass {
  unsigned* counts;  // [gridDim.x, DIGITS]
  Entry* sorted;
  size_t block_entries;  // a multiple of THREADS
  int shift;
};

// Calls `body(entry, digit, peers)` in every thread, for each batch of the block's entries.
// `peers` are the warp's lanes with the same digit, which is DIGITS past the last entry.
template <class Body>
DEVICE void for_entries(const Source& source, const RadixPass& pass, Body body) {
  const size_t first = blockIdx.x * pass.block_entries;
  const size_t end = min(first + pass.block_entries, source.count);
  for (size_t batch = first; batch < end; batch += THREADS) {
    const bool exists = batch + threadIdx.x < end;
    const Entry entry = exists ? source[batch + threadIdx.x] : Entry{};
    const unsigned digit = exists ? (entry.key >> pass.shift) % DIGITS : DIGITS;
    body(entry, digit, __match_any_sync(~0u, digit));
  }
}

DEVICE int rank_among(unsigned peers) { return __popc(peers & ((1u << threadIdx.x % WARP) - 1)); }

DEVICE void count(const Source& source, const RadixPass& pass) {
  __shared__ unsigned counts[DIGITS + 1];
  if (threadIdx.x <= DIGITS) counts[threadIdx.x] = 0;
  __syncthreads();
  for_entries(source, pass, [&](Entry, unsigned digit, unsigned peers) {
    if (rank_among(peers) == 0) atomicAdd(counts + digit, __popc(peers));
  });
  __syncthreads();
  if (threadIdx.x < DIGITS) pass.counts[blockIdx.x * DIGITS + threadIdx.x] = counts[threadIdx.x];
}

// In thread `digit`, where the block's first entry with that digit goes.
DEVICE unsigned first_place(const RadixPass& pass) {
  __shared__ unsigned totals[DIGITS], earlier[DIGITS];
  const unsigned digit = threadIdx.x % DIGITS;
  if (threadIdx.x < DIGITS) totals[digit] = earlier[digit] = 0;
  __syncthreads();
  unsigned total = 0, before = 0;
#pragma unroll 8
  for (unsigned block = threadIdx.x / DIGITS; block < gridDim.x; block += THREADS / DIGITS) {
    const unsigned count = pass.counts[block * DIGITS + digit];
    total += count, before += block < blockIdx.x ? count : 0;
  }
  atomicAdd(totals + digit, total), atomicAdd(earlier + digit, before);
  __syncthreads();
  if (threadIdx.x >= DIGITS) return 0;
  unsigned place = earlier[digit];
#pragma unroll 16
  for (unsigned lower = 0; lower < digit; ++lower) place += totals[lower];
  return place;
}

DEVICE void scatter(const Source& source, const RadixPass& pass) {
  __shared__ unsigned places[WARPS][DIGITS + 1];
  unsigned place = first_place(pass);
  unsigned* mine = places[threadIdx.x / WARP];
  for_entries(source, pass, [&](Entry entry, unsigned digit, unsigned peers) {
    for (int other = threadIdx.x % WARP; other < DIGITS; other += WARP) mine[other] = 0;
    __syncwarp();
    if (rank_among(peers) == 0) mine[digit] = __popc(peers);
    __syncthreads();
    for (int warp = 0; warp < WARPS && threadIdx.x < DIGITS; ++warp) {
      const unsigned count = places[warp][threadIdx.x];
      places[warp][threadIdx.x] = place;
      place += count;
    }
    __syncthreads();
    if (digit < DIGITS) pass.sorted[mine[digit] + rank_among(peers)] = entry;
    __syncwarp();
  });
}

struct Starts {
  unsigned* data;  // [ids.limit + 1]: where each key's entries begin
};

DEVICE void search(const Source& sorted, const Starts& starts) {
  const size_t key = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (key > sorted.ids.limit) return;
  size_t low = 0, high = sorted.count;
  while (low < high) {
    const size_t middle = (low + high) / 2;
    if (sorted.entries[middle].key < key) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  starts.data[key] = low;
}

KERNEL(count_digits, THREADS, count, Source, RadixPass)
KERNEL(scatter_digits, THREADS, scatter, Source, RadixPass)
KERNEL(find_starts, THREADS, search, Source, Starts)
