// Cross entropy of given logits. src/kernels/cross_entropy/cuda/mod.rs mirrors the structs.
#include <cfloat>

#include "../common/kernel.cuh"
#include "../common/reduce.cuh"
#include "../common/run.cuh"
#include "objective.cuh"

// The packs that a thread has in flight.
constexpr int UNROLL = 4;

struct Job {
  Rows logits;
  Rows gradient;  // may be the logits
  Stats* stats;
  Incoming incoming;
  const int* gate;  // if there is one, nothing happens while it is 0
  size_t rows;
  unsigned segments;  // blocks for each row of a backward pass
  unsigned held;      // packs of a row that stay in shared memory between two passes
  unsigned padding;   // elements after each row of a gradient in place, which get zeros
};

// A row as whole, aligned packs, and loose elements before and after them.
struct Line {
  const Element* data;
  unsigned head, loose, packs;

  DEVICE Line(const Element* data, size_t width) : data(data) {
    head = min(size_t(-reinterpret_cast<uintptr_t>(data) % PACK_BYTES / sizeof(Element)), width);
    packs = (width - head) / PACK, loose = width - size_t(packs) * PACK;
  }

  DEVICE size_t column(unsigned pack) const { return head + size_t(pack) * PACK; }
  DEVICE uint4 fetch(unsigned pack) const {
    return *reinterpret_cast<const uint4*>(data + column(pack));
  }

  template <class Body>
  DEVICE void for_loose(Body body) const {
    for (unsigned i = threadIdx.x; i < loose; i += blockDim.x) {
      body(i < head ? i : i + size_t(packs) * PACK);
    }
  }

  // Calls `body(pack, fetch(pack))` on this thread's packs of one step along the row.
  template <class Fetch, class Body>
  DEVICE void for_step(unsigned step, Fetch fetch, Body body) const {
    const unsigned first = step * UNROLL * blockDim.x + threadIdx.x;
    uint4 bits[UNROLL];
#pragma unroll
    for (int k = 0; k < UNROLL; ++k) {
      if (first + k * blockDim.x < packs) bits[k] = fetch(first + k * blockDim.x);
    }
#pragma unroll
    for (int k = 0; k < UNROLL; ++k) {
      if (first + k * blockDim.x < packs) body(first + k * blockDim.x, bits[k]);
    }
  }

  DEVICE unsigned steps() const {
    return (packs + UNROLL * blockDim.x - 1) / (UNROLL * blockDim.x);
  }
};

template <bool GENERAL>
DEVICE Stats reduce_logits(const Loss& loss, const Line& line, long long target, unsigned held) {
  extern __shared__ uint4 kept[];
  const float chosen = target < 0 ? 0.f : loss.capped<GENERAL>(line.data[target]).value;
  const bool smooths = GENERAL && loss.smooth != 0.f;
  // Not minus infinity, which would meet itself in a subtraction.
  OnlineSoftmax softmax{-FLT_MAX};
  const auto weigh = [&](float weight, float x) {
    softmax.weight += weight, softmax.deficit = fmaf(weight, chosen - x, softmax.deficit);
  };
  const auto add_pack = [&](unsigned pack, uint4 bits) {
    if (pack < held) kept[pack] = bits;
    const Pack raw = widen(bits);
    const Pack x = pack_of([&](int i) { return loss.capped<GENERAL>(raw[i]).value; });
    float largest = x[0];
    for_pack([&](int i) { largest = fmaxf(largest, x[i]); });
    softmax.raise(largest);
    softmax.sum += sum_of([&](int i) { return exponential(x[i] - softmax.largest); });
    if (!smooths) return;
    const Pack weights = loss.weights_from(line.column(pack));
    for_pack([&](int i) { weigh(weights[i], x[i]); });
  };
  const auto fetch = [&](unsigned pack) { return line.fetch(pack); };
  for (unsigned step = 0, end = line.steps(); step < end; ++step) {
    line.for_step(step, fetch, add_pack);
  }
  line.for_loose([&](size_t column) {
    const float x = loss.capped<GENERAL>(line.data[column]).value;
    softmax.raise(x);
    softmax.sum += exponential(x - softmax.largest);
    if (smooths) weigh(loss.class_weights.get_or(column, 1.f), x);
  });
  softmax = reduce_row<BlockBarrier>(softmax);
  return loss.stats(target, chosen, softmax);
}

template <bool GENERAL>
struct RowGradient {
  const Loss& loss;
  const Line& line;
  Element* row;
  long long target;
  float largest, per_power, per_weight, of_target;

  DEVICE RowGradient(const Loss& loss, const Line& line, const Job& job, size_t index,
                     long long target, const Stats& stats)
      : loss(loss), line(line), row(const_cast<Element*>(job.gradient[index])), target(target) {
    const float dy = job.incoming[index];
    largest = stats.largest, per_power = dy * stats.mass * exponential(-stats.log_sum);
    per_weight = dy * loss.smooth, of_target = dy * loss.hard * stats.weight;
  }

  DEVICE bool smooths() const { return GENERAL && loss.smooth != 0.f; }

  DEVICE float at(float logit, float weight, bool is_target) const {
    const Curve x = loss.capped<GENERAL>(logit);
    const float share = (is_target ? of_target : 0.f) + (GENERAL ? per_weight * weight : -0.f);
    return fmaf(per_power, exponential(x.value - largest), -share) * x.slope;
  }

  // A row without a target gets zeros, whatever its logits are.
  template <class Fetch>
  DEVICE void write_step(unsigned step, Fetch fetch) const {
    const auto fetch_if_used = [&](unsigned pack) { return target < 0 ? uint4{} : fetch(pack); };
    const bool is_aligned = reinterpret_cast<uintptr_t>(row + line.head) % PACK_BYTES == 0;
    line.for_step(step, fetch_if_used, [&](unsigned pack, uint4 bits) {
      const size_t column = line.column(pack);
      const int place = min(size_t(target) - column, size_t(PACK));
      const Pack x = widen(bits), weights = smooths() ? loss.weights_from(column) : Pack{};
      const Pack gradient = pack_of([&](int i) { return at(x[i], weights[i], i == place); });
      if (is_aligned) return store_bits(row + column, target < 0 ? uint4{} : narrow(gradient));
      for_pack([&](int i) { row[column + i] = Element(target < 0 ? 0.f : gradient[i]); });
    });
  }

  DEVICE void write_loose() const {
    line.for_loose([&](size_t column) {
      const float weight = smooths() ? loss.class_weights.get_or(column, 1.f) : 0.f;
      row[column] = Element(target < 0 ? 0.f : at(line.data[column], weight, column == target));
    });
  }
};

// threadIdx.x runs along a row, and threadIdx.y over rows. If it WRITES, the gradient follows.
template <bool GENERAL, bool WRITES>
DEVICE void forward(const Loss& loss, const Job& job) {
  extern __shared__ uint4 kept[];
  if (WRITES && job.gate && *job.gate == 0) return;
  const size_t row = size_t(blockIdx.x) * blockDim.y + threadIdx.y, width = loss.targets.limit;
  const long long target = row < job.rows ? loss.target(row) : Loss::LEFT_OUT;
  const Element* logits = job.logits[min(row, job.rows - 1)];
  const Stats stats = reduce_logits<GENERAL>(loss, Line(logits, target < 0 ? 0 : width), target,
                                             WRITES ? job.held : 0);
  // The target's logit has been read before it is overwritten.
  __syncwarp();
  if (row >= job.rows) return;
  if (threadIdx.x == 0) job.stats[row] = stats;
  if (!WRITES) return;

  const Line line(logits, width);
  const RowGradient<GENERAL> gradient(loss, line, job, row, target, stats);
  const auto fetch = [&](unsigned pack) { return pack < job.held ? kept[pack] : line.fetch(pack); };
  // Backwards, because what shared memory had no room for is still in the L2 cache.
  for (unsigned step = line.steps(); step-- > 0;) gradient.write_step(step, fetch);
  gradient.write_loose();
  // cuBLAS reads a row's last element together with the one after it.
  for (unsigned i = threadIdx.x; i < job.padding; i += blockDim.x) gradient.row[width + i] = 0.f;
}

template <bool GENERAL>
DEVICE void backward(const Loss& loss, const Job& job) {
  const size_t row = size_t(blockIdx.x / job.segments) * blockDim.y + threadIdx.y;
  if (row >= job.rows) return;
  const unsigned step = blockIdx.x % job.segments;
  const Line line(job.logits[row], loss.targets.limit);
  const RowGradient<GENERAL> gradient(loss, line, job, row, loss.target(row), job.stats[row]);
  gradient.write_step(step, [&](unsigned pack) { return line.fetch(pack); });
  if (step == 0) gradient.write_loose();
}

KERNEL(forward_plain, 256, (forward<false, false>), Loss, Job)
KERNEL(forward_general, 256, (forward<true, false>), Loss, Job)
KERNEL(both_plain, 1024, (forward<false, true>), Loss, Job)
KERNEL(both_general, 512, (forward<true, true>), Loss, Job)
KERNEL(backward_plain, 1024, backward<false>, Loss, Job)
KERNEL(backward_general, 1024, backward<true>, Loss, Job)

struct Values {
  const float* data;
  Destination to;
  size_t count;
};

// From `Stats` to each one's loss, divided as its gradient would be.
DEVICE void pick_losses(const Values& values, const Incoming& incoming) {
  const size_t i = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i >= values.count) return;
  values.to.store(i, reinterpret_cast<const Stats*>(values.data)[i].loss * incoming[0]);
}

// Multiplies a gradient that was computed ahead of its `dy`, and rounds it to `Element`.
DEVICE void rescale(const Values& values, const Incoming& incoming) {
  const size_t first = (size_t(blockIdx.x) * blockDim.x + threadIdx.x) * PACK;
  Element* to = static_cast<Element*>(values.to.data) + first;
  if (first + PACK <= values.count && reinterpret_cast<uintptr_t>(to) % PACK_BYTES == 0) {
    Run<PACK> run = load_run<PACK>(values.data + first);
    const float factor = incoming[0];
    for_pack([&](int i) { run[i] *= factor; });
    return store_run(to, run);
  }
  for (size_t i = first; i < min(first + PACK, values.count); ++i) {
    values.to.store(i, values.data[i] * incoming[0]);
  }
}

// What `Role` in src/kernels/cross_entropy/targets.rs says of each target.
DEVICE void find_roles(const Values& values, const Loss& loss) {
  const size_t row = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (row >= values.count) return;
  values.to.store(row, min(loss.target(row), 0ll));
}

KERNEL(losses, 256, pick_losses, Values, Incoming)
KERNEL(rescaled, 512, rescale, Values, Incoming)
KERNEL(roles, 256, find_roles, Values, Loss)
