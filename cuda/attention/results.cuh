// Writes a strip's results from the registers that summed them.
#pragma once
#include "scores.cuh"

// Lane `l` of each four gets the word `l` of them all.
DEVICE uint4 transpose_words(uint4 packed) {
  unsigned words[] = {packed.x, packed.y, packed.z, packed.w};
  repeat<4>([&](int swap) {
    const int apart = swap < 2 ? 1 : 2, low = swap < 2 ? 2 * swap : swap - 2, high = low + apart;
    const bool is_high = threadIdx.x & apart;
    const unsigned got = __shfl_xor_sync(~0u, is_high ? words[low] : words[high], apart);
    words[low] = is_high ? got : words[low], words[high] = is_high ? words[high] : got;
  });
  return make_uint4(words[0], words[1], words[2], words[3]);
}

// Writes what lies within `rows` and `columns` of `sums`, times a factor for each row.
template <class T, int N>
DEVICE void store_strip(const Job& job, T* first, size_t stride, int rows, int columns,
                        const float (&sums)[N], float2 factors) {
  Amax amax;
  repeat<2>([&](int which) {
    T* row = first + lane_row(which) * stride;
    const int width = lane_row(which) < rows ? columns : 0, own = threadIdx.x % 4;
    const auto value = [&](int i) {
      return sums[i / 2 * 4 + 2 * which + i % 2] * (which ? factors.y : factors.x);
    };
    if constexpr (sizeof(T) == sizeof(float)) {
      repeat<N / 4>([&](int i) {
        if (8 * i >= width) return;
        *reinterpret_cast<float2*>(row + 8 * i + 2 * own) = {value(2 * i), value(2 * i + 1)};
      });
    } else {
      repeat<N / 16>([&](int i) {
        const uint4 bits =
            transpose_words(narrow(pack_of([&](int j) { return value(8 * i + j); })));
        if (32 * i + 8 * own < width) store_bits(row + 32 * i + 8 * own, bits), amax.add(bits);
      });
    }
  });
  if (sizeof(T) < sizeof(float)) amax.report(job.scaling);
}

// RoPE's backward pass on a strip of whole heads from `token` on, whose pairs lie within one lane.
template <int N>
DEVICE void turn_back(const Job& job, int sample, int token, int rows, float (&sums)[N]) {
  if (N > 64 || !job.rope.cos) return;
  repeat<2>([&](int which) {
    if (lane_row(which) >= rows) return;
    const size_t first =
        sample * job.rope.batch_stride + size_t(token + lane_row(which)) * N + threadIdx.x % 4 * 2;
    repeat<N / 8>([&](int group) {
      const float2 cos = __ldg(reinterpret_cast<const float2*>(job.rope.cos + first + 8 * group));
      const float2 sin = __ldg(reinterpret_cast<const float2*>(job.rope.sin + first + 8 * group));
      repeat<2>([&](int i) {
        float &low = sums[4 * group + 2 * which + i], &high = (&low)[N / 2];
        const float a = low, b = high, c = i ? cos.y : cos.x, s = i ? sin.y : sin.x;
        low = fmaf(a, c, b * s), high = fmaf(b, c, -a * s);
      });
    });
  });
}

template <int N>
DEVICE void store_queries(const Job& job, const Heads& to, const Work& work, int head, int row,
                          const float (&sums)[N], float2 factors) {
  store_strip(job, to.at(work.sample, work.queries.from + row, head), to.token_stride,
              work.queries.length() - row, job.head_size, sums, factors);
}

template <int N>
DEVICE void store_output(const Job& job, const Work& work, int head, int row,
                         const float (&weighted)[N], const OnlineSoftmax& softmax) {
  float factors[2];
  repeat<2>([&](int which) {
    const float total = softmax.total(which);
    factors[which] = (total == 0.f ? 0.f : reciprocal(total)) * job.validity();
    const int query = work.queries.from + row + lane_row(which);
    if (!job.lse || threadIdx.x % 4 > 0 || query >= work.queries.to) return;
    job.lse[(size_t(work.sample) * job.queries.heads + head) * job.queries.count + query] =
        fmaf(__log2f(total), 1.f / LOG2_E, softmax.largest[which]);
  });
  store_queries(job, job.y, work, head, row, weighted, {factors[0], factors[1]});
}

template <int N>
DEVICE void store_dq(const Job& job, const Work& work, int head, int row, float (&sums)[N]) {
  turn_back(job, work.sample, work.queries.from + row, work.queries.length() - row, sums);
  const float factor = job.scale * job.validity();
  store_queries(job, job.dq, work, head, row, sums, {factor, factor});
}

// `dk`, or `dv` if IS_V, from `column` on. One part of several stays f32, for `sum_key_parts`.
template <bool IS_V, int N>
DEVICE void store_keys(const Job& job, const Schedule& schedule, const Work& work, int row,
                       int column, float (&sums)[N]) {
  const Heads& to = IS_V ? job.dv : job.dk;
  if (!to.data) return;
  const float factor = (IS_V ? 1.f : job.scale) * job.validity();
  const int key = work.keys.from + row, rows = work.keys.to - key, columns = job.head_size - column;
  if (!IS_V) turn_back(job, work.sample, key, rows, sums);
  if (job.parts == 1) {
    store_strip(job, to.at(work.sample, key, work.key_head) + column, to.token_stride, rows,
                columns, sums, {factor, factor});
  } else {
    const size_t part = IS_V * job.parts + work.head / schedule.heads % job.parts;
    const size_t token = (part * job.batch + work.sample) * job.keys.count + key;
    store_strip(job,
                job.key_parts + (token * job.keys.heads + work.key_head) * job.head_size + column,
                size_t(job.keys.heads) * job.head_size, rows, columns, sums, {factor, factor});
  }
}
