// How kernels reach a variable and its moments, in each precision of the state. A state supplies
// `for_spans`, and each span moves a few adjacent elements.
#pragma once
#include "rounding.cuh"
#include "table.cuh"

// Moments and master weights in f32.
template <int LENGTH>
struct FullSpan {
  static constexpr int N = LENGTH;
  const ParamState& param;
  size_t at;

  template <class T>
  DEVICE Run<N> load(const void* first) const {
    return load_run<N>(static_cast<const T*>(first) + at);
  }

  template <class T>
  DEVICE void store(T* first, const Run<N>& run) const {
    store_run(first + at, run);
  }

  DEVICE Run<N> moment(int k) const { return load<float>(param.moments[k]); }

  // It leaves `run` as it will be read again.
  DEVICE void set_moment(int k, Run<N>& run) const {
    store(static_cast<float*>(param.moments[k]), run);
  }

  template <class Value>
  DEVICE Run<N> values() const {
    const Run<N> seen = load<Value>(param.variable);
    if constexpr (std::is_same_v<Value, float>) return seen;
    Run<N> value = load<float>(param.master);
    repeat<N>([&](int i) {
      // Someone else has set the variable.
      if (float(Value(value[i])) != seen[i]) value[i] = seen[i];
    });
    return value;
  }

  template <class Value>
  DEVICE void set_values(const Run<N>& value) const {
    if constexpr (!std::is_same_v<Value, float>) store(param.master, value);
    store(static_cast<Value*>(param.variable), value);
  }
};

struct FullState {
  static DEVICE float root(float value) { return sqrtf(value); }
  static DEVICE float ratio(float above, float below) { return above / below; }

  template <int UNROLL, class Body>
  static DEVICE void for_spans(const ParamState& param, unsigned block, Body body) {
    for_runs<UNROLL>(param.gradient, block,
                     [&](auto n, size_t at) { body(FullSpan<n.value>{param, at}); });
  }
};

constexpr int SMALL_SPAN = 8;

// No master weights, and moments in bf16 or in 8 bits. Half a warp's spans are one block of codes.
template <bool IS_8_BIT, bool IS_WHOLE>
struct SmallSpan {
  static constexpr int N = SMALL_SPAN;
  const ParamState& param;
  size_t at;
  int count;  // of the elements that exist, which may be none
  Noise noise[N / 4];

  DEVICE bool has(int i) const { return IS_WHOLE || i < count; }
  DEVICE unsigned noise_of_value(int i) const { return noise[i / 4].words[i % 4] & 0xffff; }
  DEVICE unsigned noise_of_moment(int i) const { return noise[i / 4].words[i % 4] >> 16; }

  template <class T>
  DEVICE Run<N> load(const void* first) const {
    const T* from = static_cast<const T*>(first) + at;
    if (IS_WHOLE) return load_run<N>(from);
    Run<N> run;
    repeat<N>([&](int i) { run[i] = has(i) ? float(from[i]) : 0.f; });
    return run;
  }

  template <class T>
  DEVICE void store(T* first, const Run<N>& run) const {
    if (IS_WHOLE) return store_run(first + at, run);
    repeat<N>([&](int i) {
      if (has(i)) first[at + i] = T(run[i]);
    });
  }

  DEVICE Run<N> moment(int k) const {
    if (!IS_8_BIT) return load<__nv_bfloat16>(param.moments[k]);
    const BlockCodes codes{k == 0, has(0) ? top_of(param.tops[k][at / CODES_PER_TOP]) : 0};
    const uint8_t* from = static_cast<const uint8_t*>(param.moments[k]) + at;
    Bits<uint8_t, N> whole;
    if (IS_WHOLE) whole.fetch(from);
    Run<N> run;
    repeat<N>([&](int i) {
      const unsigned word = i < 4 ? whole.words[0].x : whole.words[0].y;
      run[i] = codes.value(IS_WHOLE ? __byte_perm(word, 0, 0x4440 + i % 4) : has(i) ? from[i] : 0);
    });
    return run;
  }

  DEVICE void set_moment(int k, Run<N>& run) const {
    if (!IS_8_BIT) {
      repeat<N>([&](int i) { run[i] = round_randomly<__nv_bfloat16>(run[i], noise_of_moment(i)); });
      return store(static_cast<__nv_bfloat16*>(param.moments[k]), run);
    }
    int levels[N], top = 0;
    repeat<N>([&](int i) {
      levels[i] = has(i) ? level_of(run[i], noise_of_moment(i)) : 0;
      top = max(top, levels[i]);
    });
    // The old top has been read by now, since every level depends on it.
    const BlockCodes codes{k == 0, largest_in_half_warp(top)};
    if (has(0) && at % CODES_PER_TOP == 0)
      param.tops[k][at / CODES_PER_TOP] = stored_top(codes.top);
    uint8_t* to = static_cast<uint8_t*>(param.moments[k]) + at;
    unsigned words[2] = {};
    repeat<N>([&](int i) {
      const unsigned code = codes.code(levels[i], run[i]);
      words[i / 4] += code << 8 * (i % 4), run[i] = codes.value(code);
      if (!IS_WHOLE && has(i)) to[i] = code;
    });
    if (IS_WHOLE) __stwb(reinterpret_cast<uint2*>(to), make_uint2(words[0], words[1]));
  }

  template <class Value>
  DEVICE Run<N> values() const {
    return load<Value>(param.variable);
  }

  template <class Value>
  DEVICE void set_values(Run<N> value) const {
    repeat<N>([&](int i) { value[i] = round_randomly<Value>(value[i], noise_of_value(i)); });
    store(static_cast<Value*>(param.variable), value);
  }
};

template <bool IS_8_BIT>
struct SmallState {
  // These steps are bound by arithmetic, and their results have far fewer bits than these miss.
  static DEVICE float root(float value) {
    asm("sqrt.approx.f32 %0, %0;" : "+f"(value));
    return value;
  }
  static DEVICE float ratio(float above, float below) { return above * reciprocal(below); }

  template <int, class Body>
  static DEVICE void for_spans(const ParamState& param, unsigned block, Body body) {
    constexpr int N = SMALL_SPAN, PER_WARP = N * WARP;
    static_assert(PER_WARP == 2 * CODES_PER_TOP && CHUNK % PER_WARP == 0);
    const size_t start = size_t(block - param.gradient.first_block) * CHUNK;
    const int length = min(param.gradient.length - start, size_t(CHUNK));
    const bool is_aligned = reinterpret_cast<uintptr_t>(param.gradient.data) % PACK_BYTES == 0;
    const int whole = is_aligned ? length / PER_WARP * PER_WARP : 0;
    const RandomKey key = rounding_key(*param.steps);
    const size_t first = param.first + start;
    const auto visit = [&](auto is_whole, int i) {
      body(SmallSpan<IS_8_BIT, is_whole.value>{
          param, start + i, length - i, {noise_at(key, first + i), noise_at(key, first + i + 4)}});
    };
    int i = N * threadIdx.x;
#pragma unroll 1
    for (; i < whole; i += N * blockDim.x) visit(std::true_type(), i);
#pragma unroll 1
    for (; i / PER_WARP * PER_WARP < length; i += N * blockDim.x) visit(std::false_type(), i);
  }
};

// Defines `name`, `name_bf16_state` and `name_8bit_state`. `body` takes the state, then the rest.
#define STATE_KERNELS(name, threads, Second, body, ...)                                           \
  KERNEL(name, threads, (body<FullState, ##__VA_ARGS__>), Table<ParamState>, Second)              \
  KERNEL(name##_bf16_state, threads, (body<SmallState<false>, ##__VA_ARGS__>), Table<ParamState>, \
         Second)                                                                                  \
  KERNEL(name##_8bit_state, threads, (body<SmallState<true>, ##__VA_ARGS__>), Table<ParamState>,  \
         Second)
