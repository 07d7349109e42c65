// Average pooling and resizing with periodic windows. Going down to the coarse tensor and going up
// from it are each other's gradients.
#include "periodic.cuh"

template <class Down, class Across, int FINE>
DEVICE void go_down(const Tensors& tensors, const Periodic& plan) {
  using Rows = FineRows<Down, Across, FINE>;
  constexpr int COARSE = FINE / Across::STRIDE;
  const auto fetch = [&](const Item& item, Rows& rows) {
    rows.fetch(tensors.source, plan, item, 0.f);
  };
  for_items<Down, Rows>(plan, fetch, [&](const Item& item, const Rows& rows) {
    float columns[Rows::COLUMNS];
    repeat<Rows::COLUMNS>([&](int i) { columns[i] = -0.f; });
    repeat<Down::TAPS>([&](int tap) {
      const float weight =
          plan.down.weight<Down>(item.strip == 0, item.strip == plan.down.size - 1, tap);
      repeat<Rows::COLUMNS>([&](int i) { columns[i] = fmaf(weight, rows.at(tap, i), columns[i]); });
    });
    const auto result = rounded<COARSE>([&](int j) {
      const bool is_first = j == 0 && item.is_leftmost;
      const bool is_last = j == COARSE - 1 && item.is_rightmost;
      float sum = -0.f;
      repeat<Across::TAPS>([&](int tap) {
        const float weight = plan.across.weight<Across>(is_first, is_last, tap);
        sum = fmaf(weight, columns[j * Across::STRIDE + tap], sum);
      });
      return sum;
    });
    store_elements(tensors.target + size_t(item.row) * plan.across.size + item.vector * COARSE,
                   result);
  });
}

// The neighbour on one side reaches a position with the tap that it has on the other.
template <class Down, class Across, int FINE>
DEVICE void go_up(const Tensors& tensors, const Periodic& plan) {
  constexpr int COARSE = FINE / Across::STRIDE, COLUMNS = Across::AFTER + COARSE + Across::BEFORE;
  constexpr int LINES = Down::AFTER + 1 + Down::BEFORE;
  using Rows = Line<COARSE, Across::AFTER, Across::BEFORE>[LINES];
  const int width = plan.across.size, height = plan.down.size;
  const auto fetch = [&](const Item& item, Rows& rows) {
    const Element* first = tensors.source + size_t(item.row) * width + item.vector * COARSE;
    repeat<LINES>([&](int nth) {
      const int shift = nth - Down::AFTER;
      rows[nth].fetch(first + shift * width, shift == 0 || unsigned(item.strip + shift) < height,
                      item);
    });
  };
  for_items<Down, Rows>(plan, fetch, [&](const Item& item, const Rows& rows) {
    const int fine_width = width * Across::STRIDE;
    Element* first =
        tensors.target + size_t(item.row) * (Down::STRIDE * fine_width) + item.vector * FINE;
    repeat<Down::STRIDE>([&](int row) {
      float columns[COLUMNS];
      repeat<COLUMNS>([&](int i) { columns[i] = -0.f; });
      repeat<LINES>([&](int nth) {
        const int shift = nth - Down::AFTER, tap = row + Down::BEFORE - shift * Down::STRIDE;
        if (tap < 0 || tap >= Down::TAPS) return;
        const int y = item.strip + shift;
        const float weight = plan.down.weight<Down>(y == 0, y == height - 1, tap);
        repeat<COLUMNS>(
            [&](int i) { columns[i] = fmaf(weight, rows[nth][i - Across::AFTER], columns[i]); });
      });
      const auto result = rounded<FINE>([&](int i) {
        float sum = -0.f;
        repeat<COLUMNS>([&](int column) {
          const int j = column - Across::AFTER, tap = i + Across::BEFORE - j * Across::STRIDE;
          if (tap < 0 || tap >= Across::TAPS) return;
          const int x = item.vector * COARSE + j;
          // Only with one coarse position to a vector can a neighbour's be at an end.
          const bool is_first = (j == 0 || (COARSE == 1 && j < 0)) && x == 0;
          const bool is_last = (j == COARSE - 1 || (COARSE == 1 && j > 0)) && x == width - 1;
          sum = fmaf(plan.across.weight<Across>(is_first, is_last, tap), columns[column], sum);
        });
        return sum;
      });
      store_elements(first + row * fine_width, result);
    });
  });
}

#define BOTH_WAYS(period)                                  \
  PERIODIC_KERNELS(down_##period, go_down, Period##period) \
  PERIODIC_KERNELS(up_##period, go_up, Period##period)

BOTH_WAYS(22)
BOTH_WAYS(23)
BOTH_WAYS(24)
BOTH_WAYS(13)

struct Means {
  Divisor plane;  // at least a pack
  int count;      // of all planes' elements
  float weight;
};

// The gradient of a mean over whole planes.
DEVICE void spread(const Tensors& tensors, const Means& means) {
  constexpr int ITEMS = 4;
  const int count = means.count, plane = means.plane.value;
  const auto start = [&](int i) -> int {
    return ((blockIdx.x * ITEMS + i) * THREADS + threadIdx.x) * PACK;
  };
  Elements<PACK> made[ITEMS];
  repeat<ITEMS>([&](int nth) {
    const int first = min(start(nth), count - 1), index = means.plane.quotient(first);
    const int left = (index + 1) * plane - first;
    const float lower = means.weight * float(tensors.source[index]);
    const float upper = means.weight * float(tensors.source[index + (first + left < count)]);
    made[nth] = rounded<PACK>([&](int i) { return i < left ? lower : upper; });
  });
  repeat<ITEMS>([&](int nth) {
    const int first = start(nth);
    if (first + PACK <= count) return store_elements(tensors.target + first, made[nth]);
    for_pack([&](int i) {
      if (first + i < count) tensors.target[first + i] = made[nth].values[i];
    });
  });
}

KERNEL(spread_means, THREADS, spread, Tensors, Means)
