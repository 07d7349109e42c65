// Dropout, which is its own backward. src/kernels/dropout/cuda.rs mirrors the struct.
#include <type_traits>

#include "../common/elementwise.cuh"
#include "../common/philox.cuh"

// The mask's bytes for one span.
using MaskBits = std::conditional_t<PACK == 8, unsigned long long, unsigned>;

// Which elements to keep is drawn, drawn and written to the mask, or read from the mask.
enum class Choice { Drawn, Recorded, Given };

template <Choice CHOICE>
struct Dropout {
  Rows inputs[1];
  Rows y;
  unsigned char* mask;  // contiguous
  RandomKey key;
  unsigned least_kept;  // the least random word that keeps its element
  float scale;

  static constexpr int INPUTS = 1;

  template <class Span>
  DEVICE bool is_one_access(const Span& span) const {
    return span.count == PACK && reinterpret_cast<uintptr_t>(mask) % PACK == 0;
  }

  template <class Span>
  DEVICE Pack read_factors(const Span& span) const {
    MaskBits kept = 0;
    if (is_one_access(span)) {
      kept = *reinterpret_cast<const MaskBits*>(mask + span.first);
    } else {
#pragma unroll 1
      for (int i = 0; i < span.count; ++i) kept |= MaskBits(mask[span.first + i]) << 8 * i;
    }
    return pack_of([&](int i) { return kept >> 8 * i & 0xff ? scale : 0.f; });
  }

  template <class Span>
  DEVICE Pack draw_factors(const Span& span) const {
    MaskBits kept = 0;
    const Pack factors = pack_of_fours([&](int i) {
      const uint4 words = key.words((span.first + i) / 4);
      unsigned bytes = 0;
      const auto factor = [&](unsigned word, int byte) {
        if (word >= least_kept) bytes += 1u << 8 * byte;
        return word >= least_kept ? scale : 0.f;
      };
      const float4 four{factor(words.x, 0), factor(words.y, 1), factor(words.z, 2),
                        factor(words.w, 3)};
      // Otherwise the compiler draws the words again in each branch below.
      if (CHOICE == Choice::Recorded) asm volatile("" : "+r"(bytes));
      kept |= MaskBits(bytes) << 8 * i;
      return four;
    });
    if (CHOICE == Choice::Recorded && is_one_access(span)) {
      *reinterpret_cast<MaskBits*>(mask + span.first) = kept;
    } else if (CHOICE == Choice::Recorded) {
#pragma unroll 1
      for (int i = 0; i < span.count; ++i) mask[span.first + i] = kept >> 8 * i;
    }
    return factors;
  }

  template <class Span>
  DEVICE void write(const Span& span, const Pack (&in)[INPUTS]) const {
    const Pack factors = CHOICE == Choice::Given ? read_factors(span) : draw_factors(span);
    span.store(y, pack_of([&](int i) { return in[0][i] * factors[i]; }));
  }
};

ELEMENTWISE(dropout_drawn, Dropout<Choice::Drawn>)
ELEMENTWISE(dropout_recorded, Dropout<Choice::Recorded>)
ELEMENTWISE(dropout_given, Dropout<Choice::Given>)
