// What every optimizer does before its update: it sums gradients, takes their norm, and decides on
// the step. src/train/optim/step.rs has the same decisions for the host.
#include "rounding.cuh"
#include "table.cuh"

// One for each exponent of an f32.
constexpr int BINS = 256;

// Integers add up exactly, so the norm depends on the order of neither blocks nor tensors.
DEVICE void add_squares(const Table<ParamState>& table, const Control& control) {
  const Gradient gradient = table.of_block().gradient;
  const float unscale = 1.f / control.before->loss_scale;
  Sums<1> squares{};
  with_type(gradient.kind, [&](auto zero) {
    for_runs<8>(gradient, table.block(), [&](auto n, size_t at) {
      const Run<n.value> run =
          load_run<n.value>(static_cast<const decltype(zero)*>(gradient.data) + at);
#pragma unroll
      for (int i = 0; i < n.value; ++i)
        squares[0] = fmaf(run[i] * unscale, run[i] * unscale, squares[0]);
    });
  });
  const unsigned bits = __float_as_uint(reduce_row<BlockBarrier>(squares)[0]);
  const unsigned exponent = bits >> 23 & 0xff, fraction = bits & 0x7fffff;
  if (threadIdx.x > 0) return;
  // The last bin counts infinities in its low half, and NaNs in its high half.
  const unsigned long long term = exponent == BINS - 1 ? (fraction ? 1ull << 32 : 1)
                                  : exponent == 0      ? 2 * fraction
                                                       : fraction | 1 << 23;
  atomicAdd(control.bins + exponent, term);
}

DEVICE float norm_of(const unsigned long long* bins) {
  __shared__ double terms[BINS];
  terms[threadIdx.x] = ldexp(double(bins[threadIdx.x]), int(threadIdx.x) - 150);
  for (int half = BINS / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) terms[threadIdx.x] += terms[threadIdx.x + half];
  }
  __syncthreads();
  if (bins[BINS - 1] != 0) return bins[BINS - 1] >> 32 ? NAN : INFINITY;
  return sqrt(terms[0]);
}

// Blocks of BINS threads, one for each variable. All of them reach the same status.
DEVICE void decide_step(const Table<ParamState>& table, const Control& control) {
  Status status = *control.before;
  status.norm = control.bins ? norm_of(control.bins) : 0.f;
  const bool is_skipped = !isfinite(status.norm);
  const float room = control.max_norm / (status.norm + 1e-6f);
  status.factor = (isinf(control.max_norm) || room >= 1.f ? 1.f : room) / status.loss_scale;
  status.skipped = is_skipped;
  if (control.growth_interval > 0.f) {
    status.good_steps = is_skipped ? 0.f : status.good_steps + 1.f;
    if (is_skipped) status.loss_scale = fmaxf(status.loss_scale / 2.f, 1.f);
    if (status.good_steps >= control.growth_interval) {
      status.good_steps = 0.f, status.loss_scale = fminf(2.f * status.loss_scale, 0x1p64f);
    }
  }
  const unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index == 0) *control.after = status;
  if (is_skipped || index >= table.count) return;

  ParamState& param = table.entries[index];
  const double steps = *param.steps = max(*param.steps, *param.steps + 1);
  param.step_size = param.lr / (1. - pow(param.beta1, steps));
  param.correction = 1. / sqrt(1. - pow(param.beta2, steps));
  param.kept[0] = param.beta1, param.taken[0] = 1. - param.beta1;
  param.kept[1] = param.beta2, param.taken[1] = 1. - param.beta2;
}

struct Term {
  Gradient gradient;
  void* sum;
  int is_first;
  Kind kind;  // of the sum
};

struct Weighing {
  uint64_t stream;  // of the noise that rounds a sum in half precision
  float weight;
};

template <class Stored, class Sum>
DEVICE void add_as(const Term& term, unsigned block, const Weighing& weighing) {
  const RandomKey key = rounding_key(weighing.stream);
  for_runs<1>(term.gradient, block, [&](auto n, size_t at) {
    constexpr int N = n.value;
    Sum* to = static_cast<Sum*>(term.sum) + at;
    const Run<N> run = load_run<N>(static_cast<const Stored*>(term.gradient.data) + at);
    Run<N> sum = term.is_first ? Run<N>{} : load_run<N>(to);
    Noise noise = noise_at(key, at);
    repeat<4>([&](int i) {
      if (N == 1 && at % 4 == i) noise.words[0] = noise.words[i];
    });
    repeat<N>([&](int i) {
      sum[i] = round_randomly<Sum>(fmaf(run[i], weighing.weight, sum[i]), noise.words[i] & 0xffff);
    });
    store_run(to, sum);
  });
}

DEVICE void add_chunk(const Table<Term>& table, const Weighing& weighing) {
  const Term term = table.of_block();
  with_type(term.gradient.kind, [&](auto stored) {
    with_type(term.kind, [&](auto sum) {
      add_as<decltype(stored), decltype(sum)>(term, table.block(), weighing);
    });
  });
}

MIRRORED(ParamState, 160)
MIRRORED(Term, 40)
MIRRORED(Status, 20)

KERNEL(squares, 1024, add_squares, Table<ParamState>, Control)
KERNEL(decide, BINS, decide_step, Table<ParamState>, Control)
KERNEL(accumulate, 1024, add_chunk, Table<Term>, Weighing)
