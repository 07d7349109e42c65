// Chooses each token's experts, and moves between tokens and the experts' rows. A warp takes one
// item of each kernel. src/kernels/routing/cuda.rs mirrors the structs.
#include "../common/ids.cuh"
#include "../common/kernel.cuh"
#include "../common/layout.cuh"
#include "../common/reduce.cuh"

constexpr int THREADS = 256;

struct Sizes {
  size_t tokens, top_k;
  size_t width;  // the experts, or a row's columns
};

DEVICE size_t item_of_warp() { return size_t(blockIdx.x) * blockDim.y + threadIdx.y; }

DEVICE float sum_across_warp(float value) { return reduce_lanes(Sums<1>{value}, WARP, WARP)[0]; }

struct Choose {
  const float* probabilities;  // [tokens, experts]
  unsigned* experts;           // [tokens, top_k]
  float* routing_weights;      // the same; in the backward, their gradient
  float* dprobabilities;
  int normalises;
};

DEVICE void choose(const Choose& op, const Sizes& sizes) {
  const size_t token = item_of_warp(), first = token * sizes.top_k;
  if (token >= sizes.tokens) return;
  const float* row = op.probabilities + token * sizes.width;
  // Probabilities are not negative, so their bits have their order, with NaN above all. With the
  // expert below them no two keys are equal, and each choice is the greatest below the last.
  using Key = unsigned long long;
  Key last = ~Key(0);
  float total = 0.f;
  for (unsigned choice = 0; choice < sizes.top_k; ++choice) {
    Key best = 0;
    for (unsigned expert = threadIdx.x; expert < sizes.width; expert += WARP) {
      const Key key = Key(__float_as_uint(row[expert])) << 32 | unsigned(sizes.width - expert);
      if (key < last) best = max(best, key);
    }
    for (int other = WARP / 2; other > 0; other /= 2) {
      best = max(best, __shfl_xor_sync(~0u, best, other));
    }
    last = best;
    total += __uint_as_float(last >> 32);
    if (choice % WARP == threadIdx.x) op.experts[first + choice] = sizes.width - unsigned(last);
  }
  for (unsigned choice = threadIdx.x; choice < sizes.top_k; choice += WARP) {
    op.routing_weights[first + choice] =
        row[op.experts[first + choice]] / (op.normalises ? total : 1.f);
  }
}

DEVICE void choose_backward(const Choose& op, const Sizes& sizes) {
  const size_t token = item_of_warp();
  if (token >= sizes.tokens) return;
  const float *row = op.probabilities + token * sizes.width,
              *drouting_weights = op.routing_weights + token * sizes.top_k;
  const unsigned* experts = op.experts + token * sizes.top_k;
  const auto sum_over_choices = [&](auto term) {
    float sum = 0.f;
    for (unsigned choice = threadIdx.x; choice < sizes.top_k; choice += WARP) sum += term(choice);
    return sum_across_warp(sum);
  };
  float total = 1.f, mean = 0.f;
  if (op.normalises) {
    total = sum_over_choices([&](int i) { return row[experts[i]]; });
    mean = sum_over_choices([&](int i) { return row[experts[i]] / total * drouting_weights[i]; });
  }
  float* to = op.dprobabilities + token * sizes.width;
  for (unsigned expert = threadIdx.x; expert < sizes.width; expert += WARP) to[expert] = 0.f;
  __syncwarp();
  for (unsigned i = threadIdx.x; i < sizes.top_k; i += WARP)
    to[experts[i]] = (drouting_weights[i] - mean) / total;
}

struct PlaceRows {
  const Entry* sorted;  // by row
  unsigned *rows, *tokens;
};

DEVICE void place(const PlaceRows& op, const Sizes& sizes) {
  const size_t row = item_of_warp() * WARP + threadIdx.x;
  if (row >= sizes.tokens * sizes.top_k) return;
  const unsigned position = op.sorted[row].position;
  op.rows[position] = row, op.tokens[row] = position / unsigned(sizes.top_k);
}

// A pack of a row that has `left` more columns. If ALIGNED, it is whole and one access.
template <bool ALIGNED>
DEVICE Pack load_pack(const Element* from, size_t left) {
  if (ALIGNED) return widen(*reinterpret_cast<const uint4*>(from));
  return pack_of([&](int i) { return i < left ? float(from[i]) : 0.f; });
}

template <bool ALIGNED>
DEVICE void store_pack(Element* to, size_t left, const Pack& pack) {
  if (ALIGNED) return store_bits(to, narrow(pack));
  for_pack([&](int i) {
    if (i < left) to[i] = pack[i];
  });
}

struct Combine {
  const unsigned* rows;          // [tokens, top_k]
  const float* routing_weights;  // the same, or null for ones
  Rows values, more;             // the second may be absent
  Rows residual;                 // a row for each token, or absent
  Element* y;
};

// An item is WARP packs of a token.
template <bool ALIGNED>
DEVICE void combine(const Combine& op, const Sizes& sizes) {
  const size_t spans = (sizes.width + WARP * PACK - 1) / (WARP * PACK),
               token = item_of_warp() / spans;
  const size_t column = ((item_of_warp() - token * spans) * WARP + threadIdx.x) * PACK,
               left = sizes.width - column;
  if (token >= sizes.tokens || column >= sizes.width) return;
  Pack sums = op.residual.data ? load_pack<ALIGNED>(op.residual[token] + column, left) : Pack{};
#pragma unroll 4
  for (size_t at = token * sizes.top_k; at < (token + 1) * sizes.top_k; ++at) {
    const float routing_weight = op.routing_weights ? op.routing_weights[at] : 1.f;
    const auto add = [&](const Rows& values) {
      const Pack terms = load_pack<ALIGNED>(values[op.rows[at]] + column, left);
      for_pack([&](int i) { sums[i] = fmaf(terms[i], routing_weight, sums[i]); });
    };
    add(op.values);
    if (op.more.data) add(op.more);
  }
  store_pack<ALIGNED>(op.y + token * sizes.width + column, left, sums);
}

struct Spread {
  const unsigned* rows;
  const float* routing_weights;
  Rows dy, values;
  Element* dvalues;
  float* drouting_weights;
};

// An item is one of a token's rows, so that neighbouring warps read the same `dy`.
template <bool ALIGNED>
DEVICE void spread(const Spread& op, const Sizes& sizes) {
  const size_t at = item_of_warp();
  if (at >= sizes.tokens * sizes.top_k) return;
  const size_t row = op.rows[at];
  const Element *dy = op.dy[unsigned(at) / unsigned(sizes.top_k)], *values = op.values[row];
  const float routing_weight = op.routing_weights[at];
  float dot = 0.f;
#pragma unroll 4
  for (size_t column = threadIdx.x * PACK; column < sizes.width; column += WARP * PACK) {
    const size_t left = sizes.width - column;
    const Pack gradient = load_pack<ALIGNED>(dy + column, left),
               value = load_pack<ALIGNED>(values + column, left);
    dot += sum_of([&](int i) { return gradient[i] * value[i]; });
    store_pack<ALIGNED>(op.dvalues + row * sizes.width + column, left,
                        pack_of([&](int i) { return gradient[i] * routing_weight; }));
  }
  dot = sum_across_warp(dot);
  if (threadIdx.x == 0) op.drouting_weights[at] = dot;
}

KERNEL(choose_experts, THREADS, choose, Choose, Sizes)
KERNEL(choose_experts_backward, THREADS, choose_backward, Choose, Sizes)
KERNEL(place_rows, THREADS, place, PlaceRows, Sizes)
KERNEL(combine_rows_aligned, THREADS, combine<true>, Combine, Sizes)
KERNEL(combine_rows_unaligned, THREADS, combine<false>, Combine, Sizes)
KERNEL(spread_rows_aligned, THREADS, spread<true>, Spread, Sizes)
KERNEL(spread_rows_unaligned, THREADS, spread<false>, Spread, Sizes)
