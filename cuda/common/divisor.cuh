// Division by a number that the host knows, as a multiplication and a shift.
// src/backend/cuda/divisor.rs makes it.
#pragma once
#include "element.cuh"

struct Divided {
  int quotient, remainder;
};

struct Divisor {
  int value;
  unsigned multiplier, shift;

  // `n` must not be negative.
  DEVICE int quotient(int n) const { return (__umulhi(n, multiplier) + n) >> shift; }

  DEVICE Divided divide(int n) const {
    const int whole = quotient(n);
    return {whole, n - whole * value};
  }
};
