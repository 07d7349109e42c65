// RoPE's cosines or sines. src/kernels/rope/cuda.rs mirrors the struct.
#pragma once
#include "../common/layout.cuh"
#include "../common/run.cuh"

struct Table {
  Parameter values;
  size_t batch_stride, position_stride;

  template <int N>
  DEVICE Run<N> load(size_t batch, size_t position, size_t pair) const {
    const size_t at = batch * batch_stride + position * position_stride + pair;
    return values.is_f32 ? load_run<N>(static_cast<const float*>(values.data) + at)
                         : load_run<N>(static_cast<const Element*>(values.data) + at);
  }
};
