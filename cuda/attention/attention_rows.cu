// What attention needs before and after its passes. src/kernels/attention/cuda/job.rs mirrors the
// structs.
#include "../common/ids.cuh"
#include "../common/kernel.cuh"
#include "dq_sums.cuh"
#include "results.cuh"

constexpr int PLAN_THREADS = 256;

struct Offsets {
  Ids of[2];  // the queries' and the keys'
};

DEVICE bool report_bad(const Ids& offsets, int count) {
  __shared__ int first_bad;
  const auto lowest = [&](int i) { return i > 0 ? offsets.raw(i - 1) : 0; };
  if (threadIdx.x == 0) first_bad = count;
  __syncthreads();
  for (int i = threadIdx.x; i < count; i += PLAN_THREADS) {
    if (offsets.raw(i) < lowest(i) || offsets.raw(i) >= offsets.limit) atomicMin(&first_bad, i);
  }
  __syncthreads();
  const int bad = first_bad;
  if (threadIdx.x == 0 && bad < count) offsets.report(offsets.raw(bad), bad, lowest(bad));
  return __syncthreads_or(bad < count);
}

DEVICE void find_kept_keys(const Job& job) {
  __shared__ int from, to, count;
  if (threadIdx.x == 0) from = job.keys.count, to = count = 0;
  __syncthreads();
  const unsigned char* padding = job.padding + size_t(blockIdx.x) * job.keys.count;
  Range own{job.keys.count, 0};
  int kept = 0;
  for (int key = threadIdx.x; key < job.keys.count; key += PLAN_THREADS) {
    if (padding[key]) own = {min(own.from, key), key + 1}, ++kept;
  }
  atomicMin(&from, own.from), atomicMax(&to, own.to), atomicAdd(&count, kept);
  __syncthreads();
  if (threadIdx.x == 0) job.plan->kept[blockIdx.x] = {{from, to}, count < to - from};
}

// A block for each sample if there is padding, and otherwise one.
DEVICE void make_plan(const Job& job, const Offsets& offsets) {
  start_later_kernel();
  if (job.padding) find_kept_keys(job);
  if (blockIdx.x > 0) return;
  const bool is_bad = job.queries.offsets && (report_bad(offsets.of[0], job.sequences + 1) ||
                                              report_bad(offsets.of[1], job.sequences + 1));
  if (threadIdx.x == 0) job.plan->claimed[0] = job.plan->claimed[1] = 0;
  if (threadIdx.x == 0) job.plan->has_bad_offsets = is_bad;
}

// A block's `rows` of one head, among the padded rows of the statistics.
struct PaddedRows {
  int sample, head, tile;
  Range tokens;  // to the end of the sequence

  DEVICE PaddedRows(const Job& job, int rows) {
    const unsigned line = blockIdx.x / job.queries.heads;
    const int pieces = job.stats_tiles / (rows / RowStats::ROWS), segments = job.segments();
    const int per_slot = RowStats::PADDED_ROWS / rows, piece = line % pieces;
    head = blockIdx.x % job.queries.heads, sample = line / pieces;
    tile = piece * (rows / RowStats::ROWS);
    const int segment = job.queries.segment_of(piece / per_slot, segments, RowStats::PADDED_ROWS);
    const int first = job.queries.first_slot(segment, segments, RowStats::PADDED_ROWS) * per_slot;
    tokens = job.queries.range(segment, segments);
    tokens.from += min(piece - first, tiles_over(tokens.length(), rows)) * rows;
  }
};

constexpr int ROW_LANES = 4, STATS_THREADS = RowStats::PADDED_ROWS * ROW_LANES;

DEVICE void make_stats(const Job& job, int) {
  const PaddedRows rows(job, RowStats::PADDED_ROWS);
  const int row = threadIdx.x / ROW_LANES, query = rows.tokens.from + row;
  float lse = INFINITY, delta = 0.f;
  if (query < rows.tokens.to) {
    lse =
        job.lse[(size_t(rows.sample) * job.queries.heads + rows.head) * job.queries.count + query];
    const auto packs = [&](const Heads& of) {
      return reinterpret_cast<const uint4*>(of.at(rows.sample, query, rows.head));
    };
    const uint4 *y = packs(job.y), *dy = packs(job.dy);
    for (int first = threadIdx.x % ROW_LANES; first < job.head_size / PACK;
         first += 2 * ROW_LANES) {
      const bool has_second = first + ROW_LANES < job.head_size / PACK;
      const uint4 bits[] = {y[first], dy[first], has_second ? y[first + ROW_LANES] : uint4{},
                            has_second ? dy[first + ROW_LANES] : uint4{}};
      repeat<2>([&](int i) {
        const Pack a = widen(bits[2 * i]), b = widen(bits[2 * i + 1]);
        delta += sum_of([&](int j) { return a[j] * b[j]; });
      });
    }
  }
  delta = across_row(delta, [](float a, float b) { return a + b; });
  if (lse == -INFINITY) lse = INFINITY;
  const bool subtracts = ALWAYS_SUBTRACTS || !Logits{job.scale, job.cap}.are_plain() ||
                         __syncthreads_or(fabsf(lse) > LARGE_LOGIT && lse != INFINITY);
  if (threadIdx.x % ROW_LANES > 0) return;
  const size_t index = job.stats_index(rows.sample, rows.head, rows.tile + row / RowStats::ROWS);
  RowStats& stats = job.stats[index];
  const int place = RowStats::place(row % RowStats::ROWS);
  stats.lse[place] = subtracts ? lse : lse * LOG2_E, stats.delta[place] = delta;
  if (place == 0) stats.subtracts = subtracts;
  if (place == 0 && job.dq_turns) job.dq_turns[index] = 0;
}

// A block for each of the tiles of the dq accumulator.
DEVICE void round_dq(const Job& job, int) {
  const PaddedRows rows(job, RowStats::ROWS);
  const size_t index = job.stats_index(rows.sample, rows.head, rows.tile);
  const int warp = threadIdx.x / WARP, row = warp % 4 * STRIP, column = warp / 4 * 64;
  if (row >= rows.tokens.length()) return;
  float sums[32] = {};
  DqSums& tile = reinterpret_cast<DqSums*>(job.dq_sums)[index];
  if (job.dq_turns[index] > 0 && job.rope.cos) {
    // A pair's columns belong to two warps, and each turns both.
    float head[64];
    repeat<2>([&](int half) {
      tile.load(warp % 4 + 4 * half, sums);
      repeat<32>([&](int i) { head[32 * half + i] = sums[i]; });
    });
    turn_back(job, rows.sample, rows.tokens.from + row, rows.tokens.length() - row, head);
    repeat<32>([&](int i) { sums[i] = column ? head[32 + i] : head[i]; });
  } else if (job.dq_turns[index] > 0) {
    tile.load(warp, sums);
  }
  const float factor = job.scale * job.validity();
  store_strip(job, job.dq.at(rows.sample, rows.tokens.from + row, rows.head) + column,
              job.dq.token_stride, rows.tokens.length() - row, job.head_size - column, sums,
              {factor, factor});
}

constexpr int SUM_THREADS = 256;

// A thread for each pack of dk, and in the grid's second row of dv.
DEVICE void sum_parts(const Job& job, int) {
  const Heads& to = blockIdx.y ? job.dv : job.dk;
  const size_t size = size_t(job.batch) * job.keys.count * job.keys.heads * job.head_size;
  const size_t first = (size_t(blockIdx.x) * SUM_THREADS + threadIdx.x) * PACK;
  if (!to.data || first >= size) return;
  Pack sum{};
  for (int part = 0; part < job.parts; ++part) {
    const float* terms = job.key_parts + (blockIdx.y * job.parts + part) * size + first;
    const Pack term =
        pack_of_fours([&](int i) { return *reinterpret_cast<const float4*>(terms + i); });
    for_pack([&](int i) { sum[i] += term[i]; });
  }
  Amax amax;
  amax.add(narrow(sum));
  amax.report(job.scaling, __activemask());
  const size_t row = first / job.head_size, token = row / job.keys.heads;
  store_bits(to.at(token / job.keys.count, token % job.keys.count, row % job.keys.heads) +
                 first % job.head_size,
             narrow(sum));
}

KERNEL(plan_attention, PLAN_THREADS, make_plan, Job, Offsets)
KERNEL(row_stats, STATS_THREADS, make_stats, Job, int)
KERNEL(finish_dq, DqSums::STRIPS* WARP, round_dq, Job, int)
KERNEL(sum_key_parts, SUM_THREADS, sum_parts, Job, int)
