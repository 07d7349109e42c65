// Hides scores. A warp has a strip of 16 rows as fragments from left to right, so a lane's score
// `i` is in its row `i / 2 % 2` and its column `i / 4 * 2 + i % 2`.
#pragma once
#include <cmath>

#include "work.cuh"

constexpr int STRIP = 16;

DEVICE int lane_row(int which) { return threadIdx.x % WARP / 4 + 8 * which; }

// A bit for each of a lane's columns, in both of its rows.
struct Seen {
  unsigned bits[2];

  static DEVICE Seen all() { return {{~0u, ~0u}}; }

  DEVICE bool operator[](int i) const { return bits[i / 2 % 2] >> (i / 4 * 2 + i % 2) & 1; }
};

template <bool BY_KEYS, int STEP>
struct Mask {
  static_assert(STEP <= 128, "a lane's columns must fit a word");

  const MaskBounds& bounds;
  int row;
  Range clear;  // the steps that start here hide nothing

  DEVICE Mask(const MaskBounds& bounds, int row) : bounds(bounds), row(row) {
    clear = {bounds.seen_by(row + STRIP - 1).from, bounds.seen_by(row).to - STEP + 1};
    if (BY_KEYS ? !__all_sync(~0u, keeps_key(row + threadIdx.x % STRIP)) : !!bounds.holes)
      clear = {};
  }

  DEVICE bool hides_any(int column) const { return !clear.has(column); }

  DEVICE Seen seen(int column) const {
    const unsigned kept = !BY_KEYS && bounds.holes ? kept_columns(column) : ~0u;
    Seen seen;
    repeat<2>([&](int which) {
      const int own = row + lane_row(which);
      const Range range = bounds.seen_by(own);
      seen.bits[which] =
          kept & columns_below(range.to, column) & ~columns_below(range.from, column);
      if (BY_KEYS && !keeps_key(own)) seen.bits[which] = 0;
    });
    return seen;
  }

  DEVICE void hide(float (&scores)[STEP / 2], int column) const {
    if (!hides_any(column)) return;
    const Seen is_seen = seen(column);
    repeat<STEP / 2>([&](int i) { scores[i] = is_seen[i] ? scores[i] : -INFINITY; });
  }

 private:
  DEVICE bool keeps_key(int key) const {
    return (BY_KEYS ? bounds.rows : bounds.columns).has(key) &&
           (!bounds.holes || bounds.holes[key]);
  }

  static DEVICE unsigned columns_below(int end, int first) {
    const int ahead = min(max(end, first) - first, STEP), own = threadIdx.x % 4 * 2;
    return __funnelshift_lc(~0u, 0, ahead / 8 * 2 + min(max(ahead % 8 - own, 0), 2));
  }

  DEVICE unsigned kept_columns(int column) const {
    unsigned kept = 0;
    repeat<(STEP + WARP - 1) / WARP>([&](int i) {
      const unsigned all = __ballot_sync(~0u, keeps_key(column + i * WARP + threadIdx.x % WARP));
      // The product gathers two bits of each byte in the top one.
      kept |= (all >> threadIdx.x % 4 * 2 & 0x03030303) * 0x01041040 >> 24 << 8 * i;
    });
    return kept;
  }
};
