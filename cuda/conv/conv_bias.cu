// The partial sums of a convolution's bias gradient. src/kernels/conv/cuda/bias.rs mirrors the
// structs.
#include "../common/kernel.cuh"
#include "../common/reduce.cuh"
#include "../common/run_sum.cuh"

struct Gradient {
  const Element* data;  // [batch, channels, plane]
  size_t batch, channels;
  int plane;
};

// A part is `samples` of a channel, and `length` elements of their planes.
struct Parts {
  float* partials;  // [parts, channels]
  size_t count;     // of all channels together
  int samples, length, pieces;
};

// threadIdx.x runs within a part, and threadIdx.y over parts.
DEVICE void sum_parts(const Gradient& dy, const Parts& parts) {
  const size_t index = size_t(blockIdx.x) * blockDim.y + threadIdx.y;
  Sums<1> sum{};
  if (index < parts.count) {
    const size_t part = index / dy.channels, channel = index - part * dy.channels;
    const size_t first = part / parts.pieces * parts.samples;
    const int start = part % parts.pieces * parts.length;
    for (size_t sample = first; sample < min(first + parts.samples, dy.batch); ++sample) {
      const Element* run = dy.data + (sample * dy.channels + channel) * dy.plane + start;
      sum[0] += sum_of_run(run, min(parts.length, dy.plane - start), threadIdx.x, blockDim.x);
    }
  }
  sum = reduce_lanes(sum, blockDim.x, blockDim.x);
  if (threadIdx.x == 0 && index < parts.count) parts.partials[index] = sum[0];
}

KERNEL(sum_channel_parts, 256, sum_parts, Gradient, Parts)
