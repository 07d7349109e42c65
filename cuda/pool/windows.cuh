// Which inputs each output reads along one axis. src/kernels/pool/windows.rs mirrors the formulas,
// and src/kernels/pool/cuda/mod.rs the struct.
#pragma once
#include "../common/divisor.cuh"

// The inputs from `begin` to `end`. The first has one weight, and all later ones another.
struct alignas(16) Window {
  int begin, end;
  float first, later;

  DEVICE float weight(int input) const { return input == begin ? first : later; }
};

enum class Rule : int { SLIDING, ADAPTIVE, NEAREST, LINEAR };

struct Axis {
  double scale, offset;
  Rule rule;
  int input, output, kernel, padding, counts_padding;
  Divisor stride;

  // The inputs of a sliding window.
  DEVICE int2 covered(int index) const {
    const int start = index * stride.value - padding;
    return {max(start, 0), min(start + kernel, input)};
  }

  // The sliding windows that have any of the inputs from `first` to `last`, as a begin and an end.
  DEVICE int2 covering(int first, int last) const {
    const int end = min(stride.quotient(last + padding) + 1, output);
    return {min(stride.quotient(max(first + padding - kernel + stride.value, 0)), end), end};
  }

  DEVICE Window window(int index) const {
    const auto mean = [](int begin, int end, int count) {
      return Window{begin, end, 1.f / count, 1.f / count};
    };
    if (rule == Rule::SLIDING) {
      const auto [begin, end] = covered(index);
      const int padded = min(kernel, input + 2 * padding - index * stride.value);
      return mean(begin, end, counts_padding ? padded : end - begin);
    }
    if (rule == Rule::ADAPTIVE) {
      const int begin = size_t(index) * input / output;
      const int end = (size_t(index + 1) * input + output - 1) / output;
      return mean(begin, end, end - begin);
    }
    if (rule == Rule::NEAREST) {
      const bool in_f32 = max(input, output) <= 1 << 24;
      const int begin = min(in_f32 ? int(index * float(scale)) : int(index * scale), input - 1);
      return mean(begin, begin + 1, 1);
    }
    double source = fmin(fmax(fma(double(index), scale, offset), 0.), input - 1.);
    if (fabs(source - rint(source)) < (source + 1.) * 0x1p-49) source = rint(source);
    const int begin = source;
    const double share = source - begin;
    return {begin, begin + 1 + (share > 0.), float(1. - share), float(share)};
  }
};
