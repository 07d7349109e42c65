// AdamW over a table of tensors of mixed dtypes. src/train/optim/cuda.rs mirrors the structs, and
// src/train/optim/rule.rs has the same decisions for the host.
#include <cfloat>

#include "../common/kernel.cuh"
#include "../common/reduce.cuh"
#include "../common/run.cuh"

// The elements that one block takes of one tensor.
constexpr int CHUNK = 8192;
// One for each exponent of an f32.
constexpr int BINS = 256;

enum Kind : int { F32, F16, BF16 };

// Calls `body` with a zero of that type.
template <class Body>
DEVICE void with_type(Kind kind, Body body) {
  if (kind == F32) return body(float{});
  if (kind == F16) return body(__half{});
  body(__nv_bfloat16{});
}

struct Gradient {
  const void* data;
  size_t length;
  unsigned first_block;
  Kind kind;
};

template <class Entry>
struct Table {
  Entry* entries;
  unsigned count;

  // Empty tensors have no block, so it is the last that starts no later.
  DEVICE const Entry& of_block() const {
    unsigned low = 0;
    for (unsigned left = count; left > 1;) {
      const unsigned half = left / 2;
      if (entries[low + half].gradient.first_block <= blockIdx.x) low += half;
      left -= half;
    }
    return entries[low];
  }
};

template <int N>
using Length = std::integral_constant<int, N>;

// Calls `body(Length<N>, exp_avg element)` on this thread's runs of the block's chunk. Only a
// gradient can be misaligned.
template <int UNROLL, class Body>
DEVICE void for_runs(const Gradient& gradient, Body body) {
  const size_t start = size_t(blockIdx.x - gradient.first_block) * CHUNK;
  const unsigned length = min(gradient.length - start, size_t(CHUNK));
  const bool is_aligned = reinterpret_cast<uintptr_t>(gradient.data) % PACK_BYTES == 0;
  const unsigned in_fours = is_aligned ? length / 4 * 4 : 0;
#pragma unroll UNROLL
  for (unsigned i = 4 * threadIdx.x; i < in_fours; i += 4 * blockDim.x)
    body(Length<4>(), start + i);
#pragma unroll 1
  for (unsigned i = in_fours + threadIdx.x; i < length; i += blockDim.x)
    body(Length<1>(), start + i);
}

struct ParamState {
  Gradient gradient;  // of the variable's dtype, or f32
  void* variable;
  float *exp_avg, *exp_avg_sq, *master;
  unsigned* steps;
  double lr, beta1, beta2;
  float decay, eps;  // `decay` has the learning rate in it
  Kind kind;
  // `decide` writes these.
  float step_size, correction;
  float kept[2], taken[2];
};

struct Status {
  float loss_scale, good_steps, norm, skipped;
  float factor;  // of every gradient
};

struct Control {
  Status* before;
  Status* after;             // which `update` then copies to `before`
  unsigned long long* bins;  // null if nothing needs the norm
  float max_norm;            // infinite if unused
  float growth_interval;     // 0 if the loss scale is fixed
};

// Integers add up exactly, so the norm depends on the order of neither blocks nor tensors.
DEVICE void add_squares(const Table<ParamState>& table, const Control& control) {
  const Gradient gradient = table.of_block().gradient;
  const float unscale = 1.f / control.before->loss_scale;
  Sums<1> squares{};
  with_type(gradient.kind, [&](auto zero) {
    for_runs<8>(gradient, [&](auto n, size_t at) {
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

// Blocks of BINS threads, one for each slot. All of them reach the same status.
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

template <class Value, class Stored>
DEVICE void update_as(const ParamState& param, float factor) {
  constexpr bool HAS_MASTER = !std::is_same_v<Value, float>;
  for_runs<1>(param.gradient, [&](auto n, size_t at) {
    Value* variable = static_cast<Value*>(param.variable) + at;
    const Run<n.value> gradient =
        load_run<n.value>(static_cast<const Stored*>(param.gradient.data) + at);
    const Run<n.value> seen = load_run<n.value>(variable);
    Run<n.value> exp_avg = load_run<n.value>(param.exp_avg + at),
                 exp_avg_sq = load_run<n.value>(param.exp_avg_sq + at);
    Run<n.value> value = HAS_MASTER ? load_run<n.value>(param.master + at) : seen;
#pragma unroll
    for (int i = 0; i < n.value; ++i) {
      // Someone else has set the variable.
      if (HAS_MASTER && float(Value(value[i])) != seen[i]) value[i] = seen[i];
      const float g = gradient[i] * factor;
      exp_avg[i] = fmaf(exp_avg[i], param.kept[0], g * param.taken[0]);
      exp_avg_sq[i] = fmaf(exp_avg_sq[i], param.kept[1], g * param.taken[1] * g);
      const float direction = exp_avg[i] / fmaf(sqrtf(exp_avg_sq[i]), param.correction, param.eps);
      value[i] -= fmaf(param.step_size, direction, param.decay * value[i]);
    }
    store_run(param.exp_avg + at, exp_avg), store_run(param.exp_avg_sq + at, exp_avg_sq);
    if (HAS_MASTER) store_run(param.master + at, value);
    store_run(variable, value);
  });
}

DEVICE void update_chunk(const Table<ParamState>& table, const Control& control) {
  const Status status = *control.after;
  if (blockIdx.x == 0 && threadIdx.x == 0) *control.before = status;
  if (status.skipped != 0.f) return;
  const ParamState param = table.of_block();
  with_type(param.kind, [&](auto zero) {
    using Value = decltype(zero);
    if (param.gradient.kind == F32) return update_as<Value, float>(param, status.factor);
    if constexpr (!std::is_same_v<Value, float>) update_as<Value, Value>(param, status.factor);
  });
}

struct Term {
  Gradient gradient;
  float* sum;
  int is_first;
};

DEVICE void add_chunk(const Table<Term>& table, const float& weight) {
  const Term term = table.of_block();
  with_type(term.gradient.kind, [&](auto zero) {
    for_runs<1>(term.gradient, [&](auto n, size_t at) {
      const Run<n.value> run =
          load_run<n.value>(static_cast<const decltype(zero)*>(term.gradient.data) + at);
      Run<n.value> sum = term.is_first ? Run<n.value>{} : load_run<n.value>(term.sum + at);
#pragma unroll
      for (int i = 0; i < n.value; ++i) sum[i] = fmaf(run[i], weight, sum[i]);
      store_run(term.sum + at, sum);
    });
  });
}

MIRRORED(ParamState, 128)
MIRRORED(Term, 40)
MIRRORED(Status, 20)

KERNEL(squares, 1024, add_squares, Table<ParamState>, Control)
KERNEL(decide, BINS, decide_step, Table<ParamState>, Control)
KERNEL(update, 1024, update_chunk, Table<ParamState>, Control)
KERNEL(accumulate, 1024, add_chunk, Table<Term>, float)
