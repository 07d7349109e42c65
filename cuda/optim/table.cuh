// A table of tensors of mixed dtypes, which one launch of an optimizer's kernel works through.
// src/train/optim/cuda/mod.rs mirrors the structs.
#pragma once
#include "../common/kernel.cuh"
#include "../common/reduce.cuh"
#include "../common/run.cuh"

// The elements that one block takes of one tensor.
constexpr int CHUNK = 8192;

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
  unsigned first_block;  // of the first entry, where a launch takes part of a longer table

  DEVICE unsigned block() const { return first_block + blockIdx.x; }

  // Empty tensors have no block, so it is the last that starts no later.
  DEVICE const Entry& of_block() const {
    unsigned low = 0;
    for (unsigned left = count; left > 1;) {
      const unsigned half = left / 2;
      if (entries[low + half].gradient.first_block <= block()) low += half;
      left -= half;
    }
    return entries[low];
  }
};

template <int N>
using Length = std::integral_constant<int, N>;

// Calls `body(Length<N>, first element)` on this thread's runs of the chunk of `block`. Only a
// gradient can be misaligned.
template <int UNROLL, class Body>
DEVICE void for_runs(const Gradient& gradient, unsigned block, Body body) {
  const size_t start = size_t(block - gradient.first_block) * CHUNK;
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

// The momentum becomes `kept * buffer + taken * g`, and Nesterov's direction applies that again.
struct Momentum {
  float kept, taken;
  int nesterov;

  DEVICE float after(float g, float buffer) const { return fmaf(buffer, kept, g * taken); }
  DEVICE float direction(float g, float updated) const {
    return nesterov ? after(g, updated) : updated;
  }
};

struct ParamState {
  Gradient gradient;  // of the variable's dtype, or f32
  void* variable;
  void* moments[2];
  uint16_t* tops[2];  // of 8-bit moments
  float* master;
  unsigned* steps;
  size_t first;  // the element that a shard begins with, which chooses its rounding noise
  double lr, beta1, beta2;  // only AdamW has betas
  float decay, eps;
  Kind kind;
  Momentum momentum;  // of SGD and Muon
  // `decide` writes these, for AdamW.
  float step_size, correction;
  float kept[2], taken[2];
};

struct Status {
  float loss_scale, good_steps, norm, skipped;
  float factor;  // of every gradient
};

struct Control {
  Status* before;
  Status* after;             // which the next kernel copies to `before`
  unsigned long long* bins;  // null if nothing needs the norm
  float max_norm;            // infinite if unused
  float growth_interval;     // 0 if the loss scale is fixed
};

// What `decide` has found. All of its blocks read the old status, so only a later kernel replaces
// it.
DEVICE Status take_decision(const Control& control) {
  const Status status = *control.after;
  if (blockIdx.x == 0 && threadIdx.x == 0) *control.before = status;
  return status;
}
