// Sums adjacent elements that may start anywhere, with 16-byte loads between the ragged ends.
#pragma once
#include "fetched.cuh"

// A sum whose error does not grow with the number of its terms.
struct CompensatedSum {
  float sum = -0.f, lost = -0.f;

  DEVICE void add(float term) {
    const float before = sum;
    sum += term, lost += term - (sum - before);
  }

  DEVICE float total() const { return isfinite(sum) && lost != 0.f ? sum + lost : sum; }
};

// The share of `lane` among `lanes` threads.
DEVICE float sum_of_run(const Element* run, int length, int lane, int lanes) {
  const int head =
      min(length, int(-reinterpret_cast<uintptr_t>(run) % PACK_BYTES / sizeof(Element)));
  const int packs = (length - head) / PACK, ragged = length - packs * PACK;
  CompensatedSum sum;
  Fetched<1> end;
  end.fetch(lane < ragged, run + (lane < head ? lane : lane + packs * PACK));
#pragma unroll 1
  for (int first = lane; first < packs; first += 4 * lanes) {
    Fetched<PACK> four[4];
    repeat<4>([&](int k) {
      four[k].fetch(first + k * lanes < packs, run + head + (first + k * lanes) * PACK);
    });
    const auto total = [&](int k) { return sum_of([&](int i) { return four[k][i]; }); };
    sum.add((total(0) + total(1)) + (total(2) + total(3)));
  }
  sum.add(end[0]);
  for (int i = lane + lanes; i < ragged; i += lanes) sum.add(run[i < head ? i : i + packs * PACK]);
  return sum.total();
}
