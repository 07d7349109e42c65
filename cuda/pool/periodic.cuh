// The commonest windows repeat along a row: those of pooling by two, of a 3 x 3 mean, and of
// doubling. They need neither tables nor shared memory. A thread takes one vector of the finer
// tensor's row, and what goes with it of the coarser one's. src/kernels/pool/cuda/periodic.rs
// mirrors the structs.
#pragma once
#include "../common/divisor.cuh"
#include "../common/fetched.cuh"
#include "../common/kernel.cuh"

constexpr int THREADS = 256;

// Coarse position `j` goes with the STRIDE fine ones from `j * STRIDE` on, and with one more BEFORE
// or AFTER those.
template <int STRIDE_, int BEFORE_, int AFTER_>
struct Period {
  static constexpr int STRIDE = STRIDE_, BEFORE = BEFORE_, AFTER = AFTER_;
  static constexpr int TAPS = BEFORE + STRIDE + AFTER;
};

// The height of a sequence.
using Flat = Period<1, 0, 0>;

struct Tensors {
  const Element *source, *dy;
  Element* target;
};

// The weights of a coarse position's taps, which differ only at the ends.
struct PeriodicAxis {
  float first[4], middle[4], last[4];
  int size;

  template <class Period>
  DEVICE float weight(bool is_first, bool is_last, int tap) const {
    if (Period::TAPS == 1) return 1.f;
    // Copies keep the choice from becoming a branch.
    const float of_first = first[tap], of_last = last[tap], of_middle = middle[tap];
    if (Period::BEFORE == 0) return of_middle;
    return is_first ? of_first : is_last ? of_last : of_middle;
  }
};

struct Periodic {
  PeriodicAxis down, across;
  // An item is one vector of a row, in a strip of coarse rows.
  Divisor vectors, strips;
  int items;
};

struct Item {
  int row;  // of all planes' strips
  int strip, vector;
  bool is_leftmost, is_rightmost;

  DEVICE Item(const Periodic& plan, int index) {
    row = plan.vectors.quotient(index), vector = index - row * plan.vectors.value;
    strip = plan.strips.divide(row).remainder;
    is_leftmost = vector == 0, is_rightmost = vector == plan.vectors.value - 1;
  }
};

// N adjacent elements, and their neighbours as far as they are wanted and exist.
template <int N, int BEFORE, int AFTER>
struct Line {
  Fetched<N> own;
  Fetched<1> before;
  Fetched<AFTER ? AFTER : 1> after;

  DEVICE void fetch(const Element* first, bool exists, const Item& item, float absent = 0.f) {
    own.fetch(exists, first, absent);
    if (BEFORE) before.fetch(exists && !item.is_leftmost, first - 1, absent);
    if (AFTER) after.fetch(exists && !item.is_rightmost, first + N, absent);
  }

  DEVICE float operator[](int i) const { return i < 0 ? before[0] : i < N ? own[i] : after[i - N]; }
};

// Calls `fetch(item, inputs)` for the thread's items, and then `finish(item, inputs)`. In a
// sequence it has two, so that enough loads are in flight.
template <class Down, class Inputs, class Fetch, class Finish>
DEVICE void for_items(const Periodic& plan, Fetch fetch, Finish finish) {
  constexpr int ITEMS = Down::TAPS == 1 ? 2 : 1;
  const int first = blockIdx.x * ITEMS * THREADS + threadIdx.x;
  Inputs inputs[ITEMS];
  const auto item = [&](int i) { return Item(plan, min(first + i * THREADS, plan.items - 1)); };
  repeat<ITEMS>([&](int i) { fetch(item(i), inputs[i]); });
  repeat<ITEMS>([&](int i) {
    if (first + i * THREADS < plan.items) finish(item(i), inputs[i]);
  });
}

// The rows of the finer tensor that an item's coarse positions go with.
template <class Down, class Across, int FINE>
struct FineRows {
  static constexpr int COLUMNS = Across::BEFORE + FINE + Across::AFTER;
  Line<FINE, Across::BEFORE, Across::AFTER> lines[Down::TAPS];

  DEVICE void fetch(const Element* source, const Periodic& plan, const Item& item, float absent) {
    const int width = plan.vectors.value * FINE;
    source += size_t(item.row) * (Down::STRIDE * width) + item.vector * FINE;
    repeat<Down::TAPS>([&](int tap) {
      const int row = tap - Down::BEFORE;
      const bool exists =
          row < 0 ? item.strip > 0 : row < Down::STRIDE || item.strip < plan.down.size - 1;
      lines[tap].fetch(source + row * width, exists, item, absent);
    });
  }

  DEVICE float at(int tap, int column) const { return lines[tap][column - Across::BEFORE]; }
};

// Defines `body` for planes and for sequences, with vectors of a pack and of half a pack.
#define PERIODIC_KERNELS(name, body, Period)                                               \
  KERNEL(name##_planes_full, THREADS, (body<Period, Period, PACK>), Tensors, Periodic)     \
  KERNEL(name##_planes_half, THREADS, (body<Period, Period, PACK / 2>), Tensors, Periodic) \
  KERNEL(name##_rows_full, THREADS, (body<Flat, Period, PACK>), Tensors, Periodic)         \
  KERNEL(name##_rows_half, THREADS, (body<Flat, Period, PACK / 2>), Tensors, Periodic)

// Each is named by its stride and its taps.
using Period22 = Period<2, 0, 0>;
using Period23 = Period<2, 1, 0>;
using Period24 = Period<2, 1, 1>;
using Period13 = Period<1, 1, 1>;
