// Log-probabilities and divergences of a chunk of logits, whose gradient takes their place.
// src/kernels/head_loss/cuda.rs mirrors the structs, and reference.rs beside it has the formulas.
//
// A block takes a row. Its passes alternate in direction, so that each starts on what the L2 cache
// still holds.
#include "../common/kernel.cuh"
#include "../common/reduce.cuh"
#include "../cross_entropy/objective.cuh"

// It stands for the logits past a row's end. Unlike minus infinity it can meet itself, or a zero.
constexpr float LOWEST = -1e30f;
constexpr int THREADS = 1024, IN_FLIGHT = 4;

struct Logits {
  Element* data;
  float cap;  // 0 if unused
};

struct Chunk {
  Logits heads[2];           // the student's, and any teacher's
  unsigned classes, stride;  // the stride is whole packs
  float per_temperature;
  int writes_gradient;
};

// One pack of a row, capped and divided by the temperature.
struct Scores {
  Pack values, slopes;

  DEVICE Scores(const Chunk& chunk, int head, unsigned pack, uint4 bits) : values(widen(bits)) {
    const float cap = chunk.heads[head].cap, scale = chunk.per_temperature;
    if (cap == 0.f) {
      for_pack([&](int i) { values[i] *= scale, slopes[i] = scale; });
    } else {
      for_pack([&](int i) {
        const float squashed = hyperbolic_tangent(values[i] * reciprocal(cap));
        values[i] = squashed * (cap * scale), slopes[i] = fmaf(-squashed, squashed, 1.f) * scale;
      });
    }
    if ((pack + 1) * PACK <= chunk.classes) return;
    for_pack([&](int i) {
      if (pack * PACK + i >= chunk.classes) values[i] = LOWEST, slopes[i] = 0.f;
    });
  }
};

DEVICE uint4* packs_of(const Chunk& chunk, int head) {
  return reinterpret_cast<uint4*>(chunk.heads[head].data + size_t(blockIdx.x) * chunk.stride);
}

// Calls `body(pack, bits)` on this thread's packs of the row in each of the HEADS.
template <int HEADS, bool BACKWARDS, class Body>
DEVICE void for_packs(const Chunk& chunk, Body body) {
  constexpr int UNROLL = IN_FLIGHT / HEADS;
  const unsigned packs = chunk.stride / PACK, steps = tiles_over(packs, UNROLL * blockDim.x);
#pragma unroll 1
  for (unsigned step = 0; step < steps; ++step) {
    const unsigned first =
        (BACKWARDS ? steps - 1 - step : step) * UNROLL * blockDim.x + threadIdx.x;
    uint4 bits[UNROLL][HEADS];
    repeat<IN_FLIGHT>([&](int i) {
      const unsigned pack = first + i / HEADS * blockDim.x;
      if (pack < packs) bits[i / HEADS][i % HEADS] = packs_of(chunk, i % HEADS)[pack];
    });
    repeat<UNROLL>([&](int k) {
      if (first + k * blockDim.x < packs) body(first + k * blockDim.x, bits[k]);
    });
  }
}

DEVICE void write_zeros(const Chunk& chunk) {
  for (unsigned pack = threadIdx.x; pack < chunk.stride / PACK; pack += blockDim.x) {
    store_bits(packs_of(chunk, 0) + pack, uint4{});
  }
}

// The online softmax, with what the entropy needs.
struct Normaliser {
  float largest, sum, moment;  // sums of e^d and of d e^d, where d = score - largest

  DEVICE void raise(float to) {
    const float fall = fminf(largest - to, 0.f), factor = exponential(fall);
    moment = fmaf(sum, fall, moment) * factor, sum *= factor, largest = fmaxf(largest, to);
  }

  DEVICE void add(const Pack& scores) {
    float top = scores[0];
    for_pack([&](int i) { top = fmaxf(top, scores[i]); });
    raise(top);
    const Pack powers = pack_of([&](int i) { return exponential(scores[i] - largest); });
    sum += sum_of([&](int i) { return powers[i]; });
    moment += sum_of([&](int i) { return powers[i] * (scores[i] - largest); });
  }

  DEVICE void merge(Normaliser other) {
    if (other.sum == 0.f) return;
    if (sum == 0.f) largest = other.largest;
    raise(other.largest), other.raise(largest);
    sum += other.sum, moment += other.moment;
  }
};

struct Distribution {
  float largest, log_sum, entropy;

  DEVICE Distribution(const Normaliser& own, int turn) {
    const Normaliser all = reduce_row<BlockBarrier>(own, turn);
    largest = all.largest, log_sum = logf(all.sum), entropy = log_sum - all.moment / all.sum;
  }

  DEVICE float log_of(float score) const { return (score - largest) - log_sum; }
};

struct LogProbs {
  Loss loss;        // for its targets
  float* results;   // [outputs, rows] of the log-probabilities and the entropies, or null
  const float* dy;  // the same, or null for ones on the first alone
  size_t rows;      // of all chunks
  int has_entropy;
  float boost;
};

DEVICE void log_probs(const Chunk& chunk, const LogProbs& op) {
  const size_t row = op.loss.first_row + blockIdx.x;
  const long long target = op.loss.target(blockIdx.x);
  const auto save = [&](float log_prob, float entropy) {
    if (!op.results || threadIdx.x > 0) return;
    op.results[row] = log_prob;
    if (op.has_entropy) op.results[op.rows + row] = entropy;
  };
  if (target < 0) {
    save(target == Ids::BAD ? NAN : 0.f, target == Ids::BAD ? NAN : 0.f);
    if (chunk.writes_gradient) write_zeros(chunk);
    return;
  }

  __shared__ float chosen;
  const unsigned target_pack = target / PACK, place = target % PACK;
  Normaliser normaliser{LOWEST};
  for_packs<1, false>(chunk, [&](unsigned pack, const uint4(&bits)[1]) {
    const Scores scores(chunk, 0, pack, bits[0]);
    normaliser.add(scores.values);
    if (pack != target_pack) return;
    chosen = sum_of([&](int i) { return i == place ? scores.values[i] : 0.f; });
  });
  __syncthreads();
  const Distribution p(normaliser, 0);
  save(p.log_of(chosen), p.entropy);
  if (!chunk.writes_gradient) return;

  const float dlog_prob = op.boost * (op.dy ? op.dy[row] : 1.f);
  const float dentropy = op.dy && op.has_entropy ? op.boost * op.dy[op.rows + row] : 0.f;
  for_packs<1, true>(chunk, [&](unsigned pack, const uint4(&bits)[1]) {
    const Scores scores(chunk, 0, pack, bits[0]);
    const unsigned hit = pack == target_pack ? place : PACK;
    const Pack gradient = pack_of([&](int i) {
      const float log_p = p.log_of(scores.values[i]), share = exponential(log_p);
      const float of_entropy = share * (log_p + p.entropy) * dentropy;
      return (((i == hit) - share) * dlog_prob - of_entropy) * scores.slopes[i];
    });
    store_bits(packs_of(chunk, 0) + pack, narrow(gradient));
  });
}

struct Divergence {
  const unsigned char* mask;  // for the chunk's rows, or null
  Stats* stats;
  const float* dy;  // for the chunk's rows, or null for ones
  float boost;
  float beta;                // the teacher's share of the mixture
  float log_odds, log_rest;  // ln(beta / (1 - beta)) and ln(1 - beta)
};

enum Kind { FORWARD_KL, REVERSE_KL, JENSEN_SHANNON };

// One class of the student's distribution s and the teacher's t.
template <Kind KIND>
struct Pair {
  float s, t;
  float student_ratio, teacher_ratio;  // the logarithms of each over what it is compared with

  DEVICE Pair(const Divergence& op, float log_s, float log_t)
      : s(exponential(log_s)), t(exponential(log_t)) {
    teacher_ratio = log_t - log_s, student_ratio = -teacher_ratio;
    if (KIND != JENSEN_SHANNON) return;
    const float odds = teacher_ratio + op.log_odds;
    student_ratio = -op.log_rest - (fmaxf(odds, 0.f) + log_of_one_plus(exponential(-fabsf(odds))));
    teacher_ratio += student_ratio;
  }
};

template <Kind KIND>
DEVICE void divergence(const Chunk& chunk, const Divergence& op) {
  if (op.mask && !op.mask[blockIdx.x]) {
    if (threadIdx.x == 0) op.stats[blockIdx.x] = {};
    if (chunk.writes_gradient) write_zeros(chunk);
    return;
  }
  Normaliser normalisers[] = {{LOWEST}, {LOWEST}};
  for_packs<2, false>(chunk, [&](unsigned pack, const uint4(&bits)[2]) {
    repeat<2>(
        [&](int head) { normalisers[head].add(Scores(chunk, head, pack, bits[head]).values); });
  });
  const Distribution student(normalisers[0], 0), teacher(normalisers[1], 1);

  const float of_student = KIND == JENSEN_SHANNON ? 1.f - op.beta : KIND == REVERSE_KL;
  const float factor = op.boost * (op.dy ? op.dy[blockIdx.x] : 1.f);
  Sums<2> kl{};
  // Forward KL's gradient does not need its value, so one pass makes both.
  const auto visit = [&](bool adds, bool writes, unsigned pack, const uint4(&bits)[2]) {
    const Scores s(chunk, 0, pack, bits[0]), t(chunk, 1, pack, bits[1]);
    Sums<2> terms{};
    const Pack gradient = pack_of([&](int i) {
      const Pair<KIND> pair(op, student.log_of(s.values[i]), teacher.log_of(t.values[i]));
      terms[0] += pair.s * pair.student_ratio, terms[1] += pair.t * pair.teacher_ratio;
      const float dscore =
          KIND == FORWARD_KL ? pair.s - pair.t : of_student * pair.s * (pair.student_ratio - kl[0]);
      return dscore * factor * s.slopes[i];
    });
    if (adds) kl.merge(terms);
    if (writes) store_bits(packs_of(chunk, 0) + pack, narrow(gradient));
  };
  for_packs<2, true>(chunk, [&](unsigned pack, const uint4(&bits)[2]) {
    visit(true, KIND == FORWARD_KL && chunk.writes_gradient, pack, bits);
  });
  kl = reduce_row<BlockBarrier>(kl);
  const float loss = KIND == FORWARD_KL   ? kl[1]
                     : KIND == REVERSE_KL ? kl[0]
                                          : of_student * kl[0] + op.beta * kl[1];
  if (threadIdx.x == 0) op.stats[blockIdx.x] = {loss, 1.f};
  if (KIND == FORWARD_KL || !chunk.writes_gradient) return;
  for_packs<2, false>(
      chunk, [&](unsigned pack, const uint4(&bits)[2]) { visit(false, true, pack, bits); });
}

KERNEL(head_log_probs, THREADS, log_probs, Chunk, LogProbs)
KERNEL(head_forward_kl, THREADS, divergence<FORWARD_KL>, Chunk, Divergence)
KERNEL(head_reverse_kl, THREADS, divergence<REVERSE_KL>, Chunk, Divergence)
KERNEL(head_jensen_shannon, THREADS, divergence<JENSEN_SHANNON>, Chunk, Divergence)
