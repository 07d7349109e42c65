// Indices, and the record of one that was out of range. src/backend/cuda/ids.rs mirrors both.
#pragma once
#include <climits>

#include "element.cuh"

struct IndexErrorRecord {
  unsigned long long caller;  // 0 while there is no fault
  long long index;
  unsigned long long position, lowest, limit;
};

struct Ids {
  const void* data;  // contiguous u8, u32 or i64
  IndexErrorRecord* error_record;
  size_t limit;
  int bytes;
  int caller;

  // What `operator[]` gives out of range: the type's maximum selects nothing, and the rest are bad.
  static constexpr long long NOTHING = -1, BAD = -2;

  DEVICE long long raw(size_t position) const {
    return bytes == 8   ? static_cast<const long long*>(data)[position]
           : bytes == 4 ? static_cast<const unsigned*>(data)[position]
                        : static_cast<const unsigned char*>(data)[position];
  }

  DEVICE long long operator[](size_t position) const {
    const long long index = raw(position);
    if (size_t(index) < limit) return index;
    if (index == (bytes == 8 ? LLONG_MAX : bytes == 4 ? UINT_MAX : UCHAR_MAX)) return NOTHING;
    report(index, position, 0);
    return BAD;
  }

  DEVICE void report(long long index, size_t position, size_t lowest) const {
    if (error_record->caller != 0 || atomicCAS(&error_record->caller, 0, caller) != 0) return;
    error_record->index = index, error_record->position = position, error_record->lowest = lowest,
    error_record->limit = limit;
  }
};

// A position and its index, as sort_ids.cu orders them.
struct alignas(8) Entry {
  unsigned key, position;
};
