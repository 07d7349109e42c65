// The kernels of GroupNorm, BatchNorm and weight_norm. src/kernels/channel_norm/cuda/mod.rs mirrors
// the structs.
#include "ops.cuh"

STRIDED_REDUCE(channel_norm_forward, Forward<false>)
STRIDED_REDUCE(channel_norm_backward, Backward<false>)
STRIDED_REDUCE(group_norm_forward, Forward<true>)
STRIDED_REDUCE(group_norm_backward, Backward<true>)

struct RunningStats {
  Destination stats[2];  // [channels] each: mean and variance
  const float* moments;  // [channels, 2]
  size_t channels;
};

// new = old * kept + moment * taken
struct Blend {
  float kept, taken[2];
};

DEVICE void blend_in(const RunningStats& running, const Blend& blend) {
  const size_t channel = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
#pragma unroll
  for (int k = 0; k < 2; ++k) {
    const Destination& stat = running.stats[k];
    if (channel >= running.channels || !stat.data) continue;
    const float old = Parameter{stat.data, stat.is_f32}[channel];
    stat.store(channel, fmaf(running.moments[2 * channel + k], blend.taken[k], old * blend.kept));
  }
}

KERNEL(update_running_stats, 1024, blend_in, RunningStats, Blend)
