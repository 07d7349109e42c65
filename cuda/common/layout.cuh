// How kernels are told where tensors are. src/backend/cuda/mod.rs mirrors the structs.
#pragma once
#include "element.cuh"

// A tensor as rows whose elements are adjacent. Up to three strided axes index the rows.
struct Rows {
  const Element* data;
  const char* allocation_end;
  size_t strides[3];  // outermost first
  unsigned sizes[2];  // of the two inner axes

  DEVICE size_t start(size_t row) const {
    if (sizes[1] == 1) return row * strides[0];
    const unsigned outer = unsigned(row) / sizes[1];
    return outer / sizes[0] * strides[0] + outer % sizes[0] * strides[1] +
           unsigned(row) % sizes[1] * strides[2];
  }

  DEVICE const Element* operator[](size_t row) const { return data + start(row); }
};

// A weight or bias, stored as `Element` or as f32. `data` is null when it is absent.
struct Parameter {
  const void* data;
  int is_f32;

  DEVICE float operator[](size_t i) const {
    return is_f32 ? static_cast<const float*>(data)[i]
                  : float(static_cast<const Element*>(data)[i]);
  }

  DEVICE float get_or(size_t i, float absent) const { return data ? (*this)[i] : absent; }
};

// A `Parameter` that is written. `data` is null when it is not wanted.
struct Destination {
  void* data;
  int is_f32;

  DEVICE void store(size_t i, float value) const {
    if (!data) return;
    if (is_f32) {
      static_cast<float*>(data)[i] = value;
    } else {
      static_cast<Element*>(data)[i] = Element(value);
    }
  }
};
