// Attention on mma.sync: from capability 8.0 on, and in f16 at 7.5.
#if defined(DTYPE_F16) || (defined(DTYPE_BF16) && __CUDA_ARCH__ >= 800)
#include "blocks.cuh"
#include "mma_engine.cuh"

#if __CUDA_ARCH__ >= 800
#include "one_pass.cuh"
#include "tall_forward.cuh"

MIN_BLOCKS_KERNEL(tall_forward_128, TallForward::THREADS, 2, TallForward::run, Job, Schedule)
MIN_BLOCKS_KERNEL(dqkv_128, OnePass::THREADS, 1, OnePass::run, Job, Schedule)

// All fit the 99 KB of the smaller GPUs, and up to a width of 128 two blocks fit an A100's SM.
constexpr int STAGES = 2, WIDEST_WARPS = 4;
#else
// A T4 has 64 KB, and no cp.async to fill a second stage with.
constexpr int STAGES = 1, WIDEST_WARPS = 2;
#endif

// Width, warps, step and stages.
PASS_KERNEL(forward, 64, 4, 64, STAGES)
PASS_KERNEL(forward, 128, 4, 64, STAGES)
PASS_KERNEL(forward, 256, 4, 32, STAGES)
PASS_KERNEL(dq, 64, 4, 64, STAGES)
PASS_KERNEL(dq, 128, 4, 32, STAGES)
PASS_KERNEL(dq, 256, WIDEST_WARPS, 16, STAGES)
PASS_KERNEL(dkv, 64, 4, 64, STAGES)
PASS_KERNEL(dkv, 128, 4, 32, STAGES)
PASS_KERNEL(dkv, 256, WIDEST_WARPS, 16, STAGES)
#endif
