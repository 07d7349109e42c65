// What the kernels of both cross entropies are asked for. src/kernels/cross_entropy/cuda/mod.rs
// mirrors the structs, and src/kernels/cross_entropy/reference.rs has the formulas.
#pragma once
#include "../common/ids.cuh"
#include "../common/layout.cuh"
#include "../common/math.cuh"

struct Stats {
  float loss, weight, largest, log_sum;
  float mass;  // what the probabilities are multiplied by in the gradient
};

struct OnlineSoftmax {
  float largest, sum;     // of e^(x - largest)
  float weight, deficit;  // sums of the class weights, and of those times (the target's x - x)

  DEVICE void raise(float to) {
    to = fmaxf(to, largest);
    sum *= exponential(largest - to), largest = to;
  }

  DEVICE void merge(const OnlineSoftmax& other) {
    weight += other.weight, deficit += other.deficit;
    if (other.sum == 0.f) return;
    if (sum == 0.f) largest = other.largest;
    raise(other.largest);
    sum = fmaf(other.sum, exponential(other.largest - largest), sum);
  }
};

struct Loss {
  Ids targets;  // their limit is the number of classes
  long long ignore_index;
  size_t first_row;  // among the targets
  Parameter class_weights;
  float hard, smooth;  // the target's share, and every class's
  float z_loss, cap;   // 0 if unused

  static constexpr long long LEFT_OUT = -3;

  DEVICE long long target(size_t row) const {
    const long long raw = targets.raw(first_row + row);
    if (raw == ignore_index || (targets.bytes == 4 && raw == UINT_MAX)) return LEFT_OUT;
    return targets[first_row + row];
  }

  // The capped logit, and its derivative. Only GENERAL kernels cap or smooth.
  template <bool GENERAL>
  DEVICE Curve capped(float x) const {
    if (!GENERAL || cap == 0.f) return {x, 1.f};
    const float squashed = tanhf(x * reciprocal(cap));
    return {cap * squashed, fmaf(-squashed, squashed, 1.f)};
  }

  // The class weights of one pack of columns.
  DEVICE Pack weights_from(size_t column) const {
    if (!class_weights.data) return pack_of([](int) { return 1.f; });
    const float* at = static_cast<const float*>(class_weights.data) + column;
    if (class_weights.is_f32 && reinterpret_cast<uintptr_t>(at) % PACK_BYTES == 0) {
      return pack_of_fours([&](int i) { return *reinterpret_cast<const float4*>(at + i); });
    }
    return pack_of([&](int i) { return class_weights[column + i]; });
  }

  // `chosen` is the target's logit.
  DEVICE Stats stats(long long target, float chosen, const OnlineSoftmax& softmax) const {
    if (target < 0) return {target == Ids::BAD ? NAN : 0.f, target == Ids::NOTHING ? 1.f : 0.f};
    const float weight = class_weights.get_or(target, 1.f), log_sum = logf(softmax.sum);
    float mass = hard * weight + smooth * softmax.weight;
    float value = mass * (softmax.largest - chosen + log_sum) + smooth * softmax.deficit;
    if (z_loss != 0.f) {
      const float normaliser = softmax.largest + log_sum, pull = z_loss * weight * normaliser;
      value += pull * normaliser, mass += 2.f * pull;
    }
    return {value, weight, softmax.largest, log_sum, mass};
  }
};

// The incoming gradient of a row's loss.
struct Incoming {
  Parameter dy;  // absent means 1
  size_t stride;
  const Stats* totals;  // for a mean
  float scale;

  DEVICE float operator[](size_t row) const {
    const float value = scale * dy.get_or(row * stride, 1.f);
    if (!totals) return value;
    return totals->weight == 0.f ? 0.f : value / totals->weight;
  }
};
