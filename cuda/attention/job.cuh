// One call of attention. src/kernels/attention/cuda/job.rs mirrors the structs.
#pragma once
#include "../fp8/amax.cuh"
#include "../tile/box.cuh"

struct Range {
  int from, to;

  DEVICE int length() const { return to - from; }
  DEVICE bool has(int i) const { return from <= i && i < to; }
  DEVICE Range within(Range other) const { return {max(from, other.from), min(to, other.to)}; }
};

// [batch, tokens, heads, head size], in whole packs. `data` is null when it is not wanted.
struct Heads {
  Element* data;
  size_t batch_stride, token_stride, head_stride;

  DEVICE Element* at(int batch, int token, int head) const {
    return data + batch * batch_stride + token * token_stride + head * head_stride;
  }
};

// The queries or the keys of a sample, in segments. With `offsets` (cu_seqlens), each packed
// sequence is a segment, and so are the tokens before the first and after the last. Otherwise there
// is one.
struct Tokens {
  const unsigned* offsets;
  int count, heads;

  DEVICE int start(int segment, int segments) const {
    return segment == 0 ? 0 : segment == segments ? count : offsets[segment - 1];
  }

  DEVICE Range range(int segment, int segments) const {
    return {start(segment, segments), start(segment + 1, segments)};
  }

  // Each segment is cut into tiles of `rows`. Numbering them so needs no running sum, but leaves
  // some slots without a tile.
  DEVICE int first_slot(int segment, int segments, int rows) const {
    return unsigned(start(segment, segments)) / rows + segment;
  }

  DEVICE int segment_of(int slot, int segments, int rows) const {
    int first = 0;
    for (int last = segments - 1; first < last;) {
      const int middle = (first + last + 1) / 2;
      if (first_slot(middle, segments, rows) <= slot) {
        first = middle;
      } else {
        last = middle - 1;
      }
    }
    return first;
  }
};

// The first to the last key that a sample's padding keeps.
struct KeptKeys {
  Range range;
  int has_holes;
};

struct Plan {
  unsigned claimed[2];  // count the items that blocks have asked for, by queries and by keys
  int has_bad_offsets;
  KeptKeys kept[1];  // for each sample, if there is padding
};

// What the backward pass needs of 64 queries. Those that see nothing have an infinite `lse`.
struct alignas(16) RowStats {
  static constexpr int ROWS = 64;
  // A segment's rows are padded to a multiple of this.
  static constexpr int PADDED_ROWS = 128;

  float lse[ROWS];    // to base 2, unless it `subtracts`
  float delta[ROWS];  // y . dy, which is the mean of the weights' gradients under the weights
  int subtracts;      // whether logits must be made first; the same for all PADDED_ROWS

  // The four of every 16 that are one lane's columns are neighbours.
  static DEVICE int place(int row) { return (row & 0x31) | (row & 6) << 1 | (row & 8) >> 2; }
};

// RoPE's f32 tables, by which dq and dk are turned back. `cos` is null if they are not.
struct Rope {
  const float *cos, *sin;  // [batch or none, tokens, head size / 2]
  size_t batch_stride;
};

struct Job {
  Heads q, k, v, y, dy, dq, dk, dv;
  Tokens queries, keys;
  const unsigned char* padding;  // [batch, keys], 0 where a key is hidden; or null
  Plan* plan;
  float* lse;        // [batch, heads, queries], or null
  RowStats* stats;   // [batch, heads, stats_tiles]
  float* key_parts;  // [2, parts, batch, keys, key heads, head size] if there are several parts
  float* dq_sums;    // a tile for each of `stats`, if the pass by keys also makes dq
  int* dq_turns;     // for each of those: one more than the last tile of keys that it holds
  Rope rope;
  ScaleTarget scaling;  // of a half-precision `y`, or of the three gradients together
  int batch, head_size, sequences, stats_tiles;
  int parts;          // that the query heads of one key head are split into, in the pass by keys
  int before, after;  // how far a query sees from the key that it is aligned with
  float scale, cap;   // no cap is 0

  DEVICE bool has_bad_offsets() const { return queries.offsets && plan->has_bad_offsets; }
  DEVICE int segments() const { return queries.offsets && !has_bad_offsets() ? sequences + 2 : 1; }
  DEVICE int group() const { return queries.heads / keys.heads; }

  // The factor of every result: bad offsets make them NaN.
  DEVICE float validity() const { return has_bad_offsets() ? __int_as_float(0x7fffffff) : 1.f; }

  DEVICE size_t stats_index(int sample, int head, int tile) const {
    return (size_t(sample) * queries.heads + head) * stats_tiles + tile;
  }
};

// A head's rows from `first_row` of a sequence's `tokens` on.
DEVICE Window rows_of(const Job& job, const Heads& from, int sample, Range tokens, int first_row,
                      int head) {
  return {from.at(sample, tokens.from + first_row, head), from.token_stride,
          tokens.length() - first_row, job.head_size};
}
