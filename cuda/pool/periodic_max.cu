// Max pooling by two, with windows of two or three.
#include "maximum.cuh"
#include "periodic.cuh"

template <class Down, class Across, int FINE>
DEVICE void pool(const Tensors& tensors, const Periodic& plan) {
  using Rows = FineRows<Down, Across, FINE>;
  const auto fetch = [&](const Item& item, Rows& rows) {
    rows.fetch(tensors.source, plan, item, -INFINITY);
  };
  for_items<Down, Rows>(plan, fetch, [&](const Item& item, const Rows& rows) {
    float columns[Rows::COLUMNS];
    repeat<Rows::COLUMNS>([&](int i) {
      columns[i] = rows.at(0, i);
      repeat<Down::TAPS - 1>(
          [&](int tap) { columns[i] = larger(columns[i], rows.at(tap + 1, i)); });
    });
    const auto result = rounded<FINE / 2>([&](int j) {
      const float of_two = larger(columns[2 * j], columns[2 * j + 1]);
      return Across::BEFORE ? larger(of_two, columns[2 * j + 1 + Across::BEFORE]) : of_two;
    });
    store_elements(tensors.target + size_t(item.row) * plan.across.size + item.vector * (FINE / 2),
                   result);
  });
}

// One row's part in the windows that have any of a vector's inputs. If they OVERLAP, the last of
// those is the next vector's first.
template <int FINE, int OVERLAP>
struct RowMaxima {
  static constexpr int WINDOWS = FINE / 2 + OVERLAP;
  using Inputs = Line<FINE, OVERLAP, 2 * OVERLAP>;
  using Slopes = Line<FINE / 2, 0, OVERLAP>;

  float values[WINDOWS];
  // The winner, from the window's own two inputs on; -1 is the one before them.
  int places[WINDOWS];

  DEVICE RowMaxima(const Inputs& x, const Item& item) {
    repeat<WINDOWS>([&](int j) {
      const float left = x[2 * j - OVERLAP], middle = x[2 * j], right = x[2 * j + 1];
      const bool has_left = OVERLAP && !(j == 0 && item.is_leftmost);
      const float of_two = has_left ? larger(left, middle) : middle;
      const int of_first_two = has_left & !beats(middle, left) ? -1 : 0;
      places[j] = beats(right, of_two) ? 1 : of_first_two;
      values[j] = larger(of_two, right);
    });
  }

  // The row's gradient, where window `j` gives it `share(j)`.
  template <class Share>
  DEVICE Elements<FINE> gradient(Share share) const {
    return rounded<FINE>([&](int i) {
      const float own = places[i / 2] == i % 2 ? share(i / 2) : 0.f;
      return OVERLAP && i % 2 && places[i / 2 + OVERLAP] < 0 ? own + share(i / 2 + OVERLAP) : own;
    });
  }
};

// Rows of overlapping windows are taken in strips, so that a row is ranked once for both its
// windows.
constexpr int STRIP = 8;

template <class Down, class Across, int FINE>
DEVICE void unpool(const Tensors& tensors, const Periodic& plan) {
  using Maxima = RowMaxima<FINE, Across::BEFORE>;
  using Inputs = typename Maxima::Inputs;
  using Slopes = typename Maxima::Slopes;
  const int width = plan.vectors.value * FINE;
  if constexpr (Down::TAPS == 1) {
    const auto place = [&](const Item& item) {
      return size_t(item.row) * width + item.vector * FINE;
    };
    struct Both {
      Inputs x;
      Slopes dy;
    };
    const auto fetch = [&](const Item& item, Both& both) {
      both.x.fetch(tensors.source + place(item), true, item);
      both.dy.fetch(tensors.dy + place(item) / 2, true, item);
    };
    for_items<Down, Both>(plan, fetch, [&](const Item& item, const Both& both) {
      const auto dx = Maxima(both.x, item).gradient([&](int j) { return both.dy[j]; });
      store_elements(tensors.target + place(item), dx);
    });
  } else {
    constexpr int OVERLAP = Down::BEFORE, ROWS = OVERLAP ? STRIP : 1;
    const int index = blockIdx.x * THREADS + threadIdx.x, height = plan.down.size;
    if (index >= plan.items) return;
    const Item item(plan, index);
    const int first = item.strip * ROWS, end = min(first + ROWS, height);
    const size_t row = size_t(plan.strips.quotient(item.row)) * height + first;
    const Element* x = tensors.source + row * (2 * width) + item.vector * FINE;
    const Element* dy = tensors.dy + row * (width / 2) + item.vector * (FINE / 2);
    Element* dx = tensors.target + row * (2 * width) + item.vector * FINE;

    Inputs above, upper, lower;
    Slopes next_slopes;
    const auto fetch = [&](bool exists) {
      upper.fetch(x, exists, item), lower.fetch(x + width, exists, item);
      next_slopes.fetch(dy, exists, item);
      x += 2 * width, dy += width / 2;
    };
    above.fetch(x - width, OVERLAP && first > 0, item);
    fetch(true);
    Maxima top(above, item);
    // What the top row has got from the windows above it.
    float carried[Maxima::WINDOWS] = {};
#pragma unroll 1
    for (int y = first;; ++y, dx += 2 * width) {
      const Maxima middle(upper, item), bottom(lower, item);
      const Slopes slopes = next_slopes;
      if (OVERLAP) fetch(y < end && y + 1 < height);
      float of_top[Maxima::WINDOWS], of_middle[Maxima::WINDOWS];
      repeat<Maxima::WINDOWS>([&](int j) {
        const bool top_leads = (OVERLAP && y > 0) & !beats(middle.values[j], top.values[j]);
        const bool bottom_wins =
            beats(bottom.values[j], top_leads ? top.values[j] : middle.values[j]);
        const float rest = bottom_wins ? 0.f : slopes[j];
        of_top[j] = top_leads ? carried[j] + rest : carried[j],
        of_middle[j] = top_leads ? 0.f : rest;
        carried[j] = bottom_wins ? slopes[j] : 0.f;
      });
      if (y > first) store_elements(dx - width, top.gradient([&](int j) { return of_top[j]; }));
      if (y == end) return;
      store_elements(dx, middle.gradient([&](int j) { return of_middle[j]; }));
      top = bottom;
      if (!OVERLAP || y + 1 == height) break;
    }
    store_elements(dx + width, top.gradient([&](int j) { return carried[j]; }));
  }
}

PERIODIC_KERNELS(down_22, pool, Period22)
PERIODIC_KERNELS(down_23, pool, Period23)
PERIODIC_KERNELS(up_22, unpool, Period22)
PERIODIC_KERNELS(up_23, unpool, Period23)
