//! Shapes on both sides of every decision that a skeleton or a launch plan makes.

use candle_core::{DType, Device, Tensor};
use testkit::records::elementwise::{ACTIVATIONS, LOSSES, PRELUS};
use testkit::records::{
    self, Operator, channel_norms, indexing, norms, pointwise, softmax, training,
};

use crate::harness::{Case, for_each};
use crate::support::KERNEL_DTYPES;

fn check_shapes(
    operators: impl IntoIterator<Item = &'static Operator>,
    dtypes: &[DType],
    shapes: &[&[usize]],
) {
    for_each(operators, dtypes, |operator, dtype, device| {
        for dims in shapes {
            let case = Case::new(operator, dims, dtype, device);
            case.check(&case.everything());
        }
    });
}

/// Both sides of: a vector or 16-byte pack, each count of threads per row up to a warp and a
/// block, the CPU's tile, and the widest row whose column sums fit a block's registers.
const WIDTHS: &[usize] = &[
    1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 20, 31, 32, 33, 40, 63, 64, 65, 72, 127, 128, 129, 136,
    255, 256, 257, 264, 511, 512, 513, 520, 576, 1023, 1024, 1025, 1032, 2048, 2056, 4095, 4096,
    4104, 5120, 8191, 8192, 8200, 16383, 16384, 16385, 16392,
];

#[test]
fn widths_around_each_threshold() {
    for_each(
        records::kernels(),
        &KERNEL_DTYPES,
        |operator, dtype, device| {
            for &width in WIDTHS {
                let case = Case::new(operator, &[5, width], dtype, device);
                case.check(&case.everything());
            }
        },
    );
}

/// The last width on one side of a step in the GPU's launch plans, and the next ones.
#[test]
fn widths_around_each_step_of_the_launch_plans() {
    for_each(norms::KERNELS, &KERNEL_DTYPES, |operator, dtype, device| {
        let pack = 16 / dtype.size_in_bytes();
        // Five packs for each of these many threads.
        let thread_steps = [1, 2, 4, 8, 16, 32, 64, 480, 512].map(|threads| 5 * threads * pack);
        // KB in flight that change the prefetch, and the most that leave room for two stages.
        let stage_steps = [30, 34, 44, 113]
            .into_iter()
            .flat_map(|kb| [2, 3].map(|inputs| (kb << 10) / inputs / 16 * pack));
        for step in thread_steps.into_iter().chain(stage_steps) {
            for width in [step - pack, step, step + 1, step + pack] {
                let case = Case::new(operator, &[3, width], dtype, device);
                case.check(&case.everything());
            }
        }
    });
}

#[test]
fn rows_that_outgrow_shared_memory() {
    // What a block has without opting in, and at most on an H100.
    const LIMITS: [usize; 2] = [47 << 10, 226 << 10];
    for_each(norms::KERNELS, &KERNEL_DTYPES, |operator, dtype, device| {
        let mut widths = vec![131_072, 262_147];
        for (limit, inputs) in LIMITS
            .into_iter()
            .flat_map(|limit| [(limit, 1), (limit, 2), (limit, 3)])
        {
            let widest = limit / inputs / 16 * 16 / dtype.size_in_bytes();
            widths.extend([widest - 9, widest - 1, widest, widest + 8]);
        }
        for width in widths {
            let case = Case::new(operator, &[2, width], dtype, device);
            case.check(&case.everything());
        }
    });
}

/// Enough for several threads, groups of partial sums, and turns of the GPU's persistent blocks.
#[test]
fn many_rows() {
    const SHAPES: [[usize; 2]; 8] = [
        [300_001, 8],
        [70_001, 3],
        [9001, 576],
        [9001, 333],
        [101, 4096],
        [37, 16_384],
        [37, 12_001],
        [40, 20_000],
    ];
    for_each(norms::KERNELS, &KERNEL_DTYPES, |operator, dtype, device| {
        for dims in SHAPES {
            let case = Case::new(operator, &dims, dtype, device);
            case.check(&case.everything());
        }
    });
}

/// Several of the CPU's pieces and tasks, in one flat row and in packed rows.
#[test]
fn large_elementwise_inputs() {
    check_shapes(
        [pointwise::KERNELS, ACTIVATIONS, PRELUS, LOSSES]
            .into_iter()
            .flatten(),
        &KERNEL_DTYPES,
        &[&[1, 140_003], &[33, 4104], &[20_001, 3]],
    );
}

/// Planes and rows for part of a warp, a warp, a block, and several blocks.
#[test]
fn sums_over_chunks_of_every_width() {
    for &width in WIDTHS {
        check_shapes(
            PRELUS.iter().chain(LOSSES),
            &KERNEL_DTYPES,
            &[&[3, 5, width]],
        );
    }
}

/// Samples of whole packs, in one group of them and in several.
#[test]
fn planes_that_end_inside_a_pack() {
    for plane in [2, 3, 5, 7, 9, 10, 15, 49, 196, 1025] {
        check_shapes(
            &PRELUS[..1],
            &KERNEL_DTYPES,
            &[&[1, 8, plane], &[35, 24, plane]],
        );
    }
}

/// Rows for one block, for a team of blocks, and up to the largest vocabulary.
#[test]
fn wide_softmax() {
    let operators = softmax::KERNELS.iter().chain(&softmax::VARIANTS[2..3]);
    let widths = [16_392, 32_768, 32_776, 50_257, 128_256, 262_144];
    for width in widths {
        check_shapes(operators.clone(), &KERNEL_DTYPES, &[&[3, width]]);
    }
}

/// Rows for part of a warp, a warp, a block and several blocks, at every offset from a 16-byte boundary.
#[test]
fn cross_entropy_of_every_width() {
    for &width in WIDTHS.iter().chain(&[50_257, 128_256]) {
        check_shapes(training::CROSS_ENTROPIES, &KERNEL_DTYPES, &[&[9, width]]);
    }
    check_shapes(training::CROSS_ENTROPIES, &KERNEL_DTYPES, &[&[70_001, 3]]);
}

/// Odd numbers of heads, heads for whole accesses and not, and rows past the CPU's pieces.
#[test]
fn rotations_of_every_width() {
    for width in [2, 4, 6, 8, 16, 24, 64, 72, 80, 128, 2048, 4100] {
        check_shapes(
            training::ROPES,
            &KERNEL_DTYPES,
            &[&[2, 5, 7, width], &[3, 1, 1, width]],
        );
    }
}

/// Several tiles and steps in depth, long sums down the rows, and a single row or input.
#[test]
fn large_and_thin_products() {
    let operators = training::LINEARS
        .iter()
        .chain(&training::LINEAR_CROSS_ENTROPIES[..2]);
    check_shapes(
        operators,
        &KERNEL_DTYPES,
        &[&[300, 1040], &[9001, 8], &[20_001, 3], &[1, 576], &[70, 1]],
    );
}

/// Sets that are columns, or whose lines are short: few and many, for one block and for a team.
#[test]
fn sets_side_by_side() {
    let operators = [
        &softmax::VARIANTS[..2],
        channel_norms::KERNELS,
        &channel_norms::VARIANTS[6..],
        indexing::VARIANTS,
    ];
    let shapes: [&[usize]; 11] = [
        &[70_001, 3],
        &[3, 20_001, 2],
        &[3000, 40],
        &[2, 700, 33],
        &[2, 33, 1100],
        &[9, 5000],
        &[3, 1001, 24],
        &[20_003, 72],
        &[600, 6, 2, 2],
        &[130, 70, 15],
        &[2, 1, 1],
    ];
    check_shapes(operators.into_iter().flatten(), &KERNEL_DTYPES, &shapes);
}

/// Planes that share a chunk, fill one, and are cut in parts; aligned and not.
#[test]
fn planes_of_every_size() {
    let shapes: [&[usize]; 12] = [
        &[9, 64, 4, 4],
        &[9, 64, 17],
        &[70, 1056, 3],
        &[37, 96, 7, 7],
        &[300, 6, 8, 8],
        &[2, 2100, 3, 8],
        &[5, 10, 28, 28],
        &[3, 14, 63, 65],
        &[3, 18, 64, 64],
        &[2, 4, 200, 200],
        &[1, 2, 301, 301],
        &[2, 70_002, 2],
    ];
    check_shapes(
        channel_norms::KERNELS
            .iter()
            .chain(&channel_norms::VARIANTS[..1]),
        &KERNEL_DTYPES,
        &shapes,
    );
}

/// Bundles of eight, four and two channels, in one block and in several.
#[test]
fn bundles_of_small_planes() {
    let shapes: [&[usize]; 5] = [
        &[3, 8, 7, 7],
        &[333, 16, 7, 7],
        &[70, 12, 14, 14],
        &[45, 6, 14, 14],
        &[700, 8, 3, 3],
    ];
    let all = channel_norms::KERNELS.iter().chain(channel_norms::VARIANTS);
    check_shapes(
        all.filter(|op| op.family() == "batch_norm"),
        &KERNEL_DTYPES,
        &shapes,
    );
}

/// Lines that start and end at every place in a 16-byte access.
#[test]
fn lines_at_every_offset() {
    for length in 15..=25 {
        let operators = softmax::KERNELS
            .iter()
            .chain(&softmax::VARIANTS[2..3])
            .chain(channel_norms::KERNELS);
        check_shapes(
            operators,
            &KERNEL_DTYPES,
            &[&[9, 2, length], &[9, 3, length]],
        );
    }
}

/// More blocks than a GPU runs at once, and sets too large for its shared memory, which it reads twice.
#[test]
fn sets_that_outgrow_the_gpu() {
    let operators = [
        &softmax::SOFTMAX,
        &channel_norms::GROUP_NORM,
        &channel_norms::BATCH_NORM,
    ];
    check_shapes(
        operators,
        &[DType::F32],
        &[&[1, 1, 5_000_000], &[40, 4, 40_000]],
    );
    check_shapes(
        [&channel_norms::BATCH_NORM],
        &[DType::BF16],
        &[&[150_000, 33]],
    );
}

/// From 32 MB on, the CPU may write aligned rows past its cache. These rows alternate, and have tails.
#[test]
fn outputs_too_large_for_the_cache() {
    let operators = [
        &norms::ADD_RMS_NORM,
        &pointwise::SWIGLU,
        &softmax::ALONG_SECOND,
    ];
    for (operator, (dtype, width)) in operators
        .into_iter()
        .flat_map(|op| [(op, (DType::F32, 1030)), (op, (DType::BF16, 2060))])
    {
        let block = Case::new(operator, &[43, 3, width], dtype, &Device::Cpu);
        let repeat = |t: &Tensor| Tensor::cat(&[t; 64], 0).unwrap();
        let mut whole = block.clone();
        whole
            .tensors()
            .filter(|t| t.rank() == 3)
            .for_each(|t| *t = repeat(t));
        let [expected, got] = [block, whole].map(|case| {
            let (outputs, _, gradients) = case.run(&case.everything());
            [outputs, vec![gradients[0].clone().unwrap()]].concat()
        });
        for (expected, got) in expected.iter().zip(&got) {
            let bits = |t: &Tensor| {
                t.to_dtype(DType::F32)
                    .unwrap()
                    .flatten_all()
                    .unwrap()
                    .to_vec1::<f32>()
                    .unwrap()
            };
            assert!(bits(&repeat(expected)) == bits(got), "{}", operator.name);
        }
    }
}

/// The same for selected rows, and for the rows of a table that one index or none names.
#[test]
fn selections_too_large_for_the_cache() {
    for dtype in [DType::F32, DType::BF16] {
        let case = Case::new(&indexing::EMBEDDING, &[4100, 2054], dtype, &Device::Cpu);
        case.check(&case.everything());
    }
}

/// Planes of over 4 KB, which start at every 16 bytes of a cache line.
#[test]
fn planes_too_large_for_the_cache() {
    for operator in [&channel_norms::GROUP_NORM, &channel_norms::BATCH_NORM] {
        for (dtype, plane) in [(DType::F32, 1028), (DType::BF16, 2056)] {
            let case = Case::new(operator, &[683, 12, plane], dtype, &Device::Cpu);
            case.check(&case.everything());
        }
    }
}
