//! The checks that every operator gets.

use candle_core::{D, DType, Tensor};

use crate::bounded::Bounded;
use crate::harness::{Case, for_each};
use crate::records::{self, Argument, KERNELS, VARIANTS};
use crate::reference::{Given, Row};
use crate::support::{ALL_DTYPES, KERNEL_DTYPES, finite_differences, random, values, variable};

#[test]
fn references_match_finite_differences() {
    for operator in records::all() {
        let case = Case::new(operator, &[1, 7], DType::F64, &candle_core::Device::Cpu);
        let exact = |values: &[f64]| values.iter().map(|&v| Bounded::from(v)).collect::<Row>();
        let dys: Vec<Row> = case.dys.iter().map(|dy| exact(&values(dy))).collect();
        let point: Vec<Row> = case.arguments.iter().map(|a| exact(&values(a))).collect();
        let run = |arguments: &[Row]| {
            (operator.reference)(&Given {
                arguments: &arguments.iter().map(Vec::as_slice).collect::<Vec<_>>(),
                dys: &dys.iter().map(Vec::as_slice).collect::<Vec<_>>(),
                round: |v| v,
            })
        };
        for (i, analytic) in run(&point).gradients.iter().enumerate() {
            let numeric = finite_differences(&values(&case.arguments[i]), |moved| {
                let mut arguments = point.clone();
                arguments[i] = exact(moved);
                let outputs = run(&arguments).outputs.concat();
                outputs
                    .iter()
                    .zip(dys.concat())
                    .map(|(y, dy)| y.value * dy.value)
                    .sum()
            });
            assert_eq!(analytic.len(), numeric.len());
            for (analytic, numeric) in analytic.iter().zip(numeric) {
                assert!(
                    (analytic.value - numeric).abs() < 1e-7,
                    "{} {i}",
                    operator.name
                );
            }
        }
    }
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
    for_each(KERNELS, &KERNEL_DTYPES, |operator, dtype, device| {
        for &width in WIDTHS {
            let case = Case::new(operator, &[5, width], dtype, device);
            case.check(&case.everything());
        }
    });
}

/// The last width on one side of a step in the GPU's launch plans, and the next ones.
#[test]
fn widths_around_each_step_of_the_launch_plans() {
    for_each(KERNELS, &KERNEL_DTYPES, |operator, dtype, device| {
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
    for_each(KERNELS, &KERNEL_DTYPES, |operator, dtype, device| {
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
    for_each(KERNELS, &KERNEL_DTYPES, |operator, dtype, device| {
        for dims in SHAPES {
            let case = Case::new(operator, &dims, dtype, device);
            case.check(&case.everything());
        }
    });
}

/// From 32 MB on, the CPU writes aligned rows past its cache. These rows alternate, and have tails.
#[test]
fn outputs_too_large_for_the_cache() {
    for (dtype, width) in [(DType::F32, 1030), (DType::BF16, 2060)] {
        let block = Case::new(
            &records::ADD_RMS_NORM,
            &[129, width],
            dtype,
            &candle_core::Device::Cpu,
        );
        let repeat = |t: &Tensor| Tensor::cat(&[t; 64], 0).unwrap();
        let mut whole = block.clone();
        whole
            .tensors()
            .filter(|t| t.rank() == 2)
            .for_each(|t| *t = repeat(t));
        let [expected, got] = [block, whole].map(|case| {
            let (outputs, _, gradients) = case.run(&[true, false, false]);
            [outputs, vec![gradients[0].clone().unwrap()]].concat()
        });
        for (expected, got) in expected.iter().zip(&got) {
            assert!(values(&repeat(expected)) == values(got));
        }
    }
}

#[test]
fn options_and_ranks() {
    for_each(records::all(), &ALL_DTYPES, |operator, dtype, device| {
        for dims in [
            &[13][..],
            &[4, 24],
            &[3, 5, 7],
            &[2, 3, 4, 520],
            &[2, 1, 2, 2, 9000],
        ] {
            if dims.len() >= operator.axes {
                let case = Case::new(operator, dims, dtype, device);
                case.check(&case.everything());
                case.check_graph(&case.everything());
            }
        }
    });
}

#[test]
fn every_mask_and_every_set_of_frozen_inputs() {
    for_each(records::all(), &ALL_DTYPES, |operator, dtype, device| {
        for dims in [[3, 6, 40], [3, 2, 37], [2, 1, 16_400]] {
            let case = Case::new(operator, &dims, dtype, device);
            let count = case.arguments.len();
            for bits in 0..1 << count {
                let mask: Vec<bool> = (0..count).map(|i| bits >> i & 1 == 1).collect();
                case.check(&mask);
                if bits > 0 {
                    case.check_graph(&mask);
                }
            }
        }
    });
}

#[test]
fn f32_parameters_under_half_precision() {
    for_each(
        records::all(),
        &[DType::F16, DType::BF16],
        |operator, dtype, device| {
            for dims in [[20, 2, 64], [20, 2, 77], [2, 1, 16_400]] {
                let mut case = Case::new(operator, &dims, dtype, device);
                // One at a time, so that mixed pairs are covered too.
                for (i, (_, kind)) in operator.arguments.iter().enumerate() {
                    if *kind != Argument::Activation {
                        case.arguments[i] =
                            random(7, case.arguments[i].shape(), DType::F32, device);
                        case.check(&case.everything());
                        case.check_graph(&case.everything());
                    }
                }
            }
        },
    );
}

/// Views of the same shape with other layouts.
fn views(t: &Tensor) -> candle_core::Result<Vec<Tensor>> {
    let (rank, width) = (t.rank(), t.dim(D::Minus1)?);
    let nan = |t: &Tensor| t.affine(0.0, f64::NAN);
    let flat = t.flatten_all()?;
    let after_one = Tensor::cat(&[nan(&flat.narrow(0, 0, 1)?)?, flat.clone()], 0)?;
    let packed = Tensor::cat(&[nan(t)?, t.clone()], D::Minus1)?;
    let padded = Tensor::cat(&[t.clone(), nan(&t.narrow(D::Minus1, 0, 1)?)?], D::Minus1)?;
    let spaced = Tensor::stack(&[t.clone(), nan(t)?], rank)?;
    let mut views = vec![
        after_one
            .narrow(0, 1, flat.elem_count())?
            .reshape(t.shape())?,
        packed.narrow(D::Minus1, width, width)?,
        padded.narrow(D::Minus1, 0, width)?,
        spaced.narrow(rank, 0, 1)?.squeeze(rank)?,
        flat.get(0)?.broadcast_as(t.shape())?,
        t.narrow(0, 1.min(t.dim(0)? - 1), 1)?
            .broadcast_as(t.shape())?,
    ];
    for (a, b) in [(0, 1), (1, 2), (0, 2), (0, 3), (2, 3), (3, 4)] {
        if b < rank {
            views.push(t.transpose(a, b)?.contiguous()?.transpose(a, b)?);
        }
    }
    Ok(views)
}

#[test]
fn any_layout_of_any_tensor() {
    for_each(records::all(), &KERNEL_DTYPES, |operator, dtype, device| {
        for dims in [&[2, 3, 4, 16][..], &[3, 2, 2, 2, 5], &[2, 1, 1024]] {
            let mut plain = Case::new(operator, dims, dtype, device);
            for i in 0..plain.tensors().count() {
                let views = views(plain.tensors().nth(i).unwrap()).unwrap();
                for view in views {
                    let mut case = plain.clone();
                    *case.tensors().nth(i).unwrap() = view;
                    case.check(&case.everything());
                }
            }
        }
    });
}

#[test]
fn statistics_of_any_layout() {
    for_each(KERNELS, &KERNEL_DTYPES, |operator, dtype, device| {
        let case = Case::new(operator, &[2, 3, 16], dtype, device);
        let (outputs, stats, expected) = case.run(&case.everything());
        for view in views(&stats)
            .unwrap()
            .iter()
            .filter(|view| values(view) == values(&stats))
        {
            let saved = records::Saved {
                arguments: &case.arguments,
                outputs: &outputs,
                stats: view,
                dys: &case.dys,
            };
            let got = (operator.backward)(saved, &case.everything()).unwrap();
            assert_eq!(all_values(got), all_values(expected.clone()));
        }
    });
}

fn all_values(tensors: Vec<Option<Tensor>>) -> Vec<Vec<f64>> {
    tensors.iter().flatten().map(values).collect()
}

#[test]
fn empty_inputs_give_zero_gradients() {
    for_each(records::all(), &ALL_DTYPES, |operator, dtype, device| {
        for dims in [[3, 0, 8], [0, 2, 8], [2, 3, 0]] {
            let case = Case::new(operator, &dims, dtype, device);
            let (outputs, _, direct) = case.run(&case.everything());
            assert_eq!(outputs[0].dims(), dims);
            let leaves: Vec<_> = case.arguments.iter().map(variable).collect();
            let store = (operator.apply)(&leaves).unwrap()[0]
                .sum_all()
                .unwrap()
                .backward()
                .unwrap();
            for (leaf, direct) in leaves.iter().zip(&direct) {
                for gradient in [store.get(leaf).unwrap(), direct.as_ref().unwrap()] {
                    assert_eq!(gradient.dims(), leaf.dims());
                    assert_eq!(values(gradient), vec![0.0; leaf.elem_count()]);
                }
            }
            let later = Case::new(operator, &[2, 2, 8], dtype, device);
            later.check(&later.everything());
        }
    });
}

/// Every result's values, for comparing bits.
pub fn results(case: &Case) -> Vec<Vec<f64>> {
    let (outputs, stats, gradients) = case.run(&case.everything());
    all_values(
        outputs
            .into_iter()
            .chain([stats])
            .map(Some)
            .chain(gradients)
            .collect(),
    )
}

#[test]
fn results_repeat_and_inputs_stay_untouched() {
    for_each(
        KERNELS.iter().chain(&VARIANTS[..1]),
        &KERNEL_DTYPES,
        |operator, dtype, device| {
            for dims in [[1500, 576], [70, 4097]] {
                let mut case = Case::new(operator, &dims, dtype, device);
                let before: Vec<_> = case.tensors().map(|t| values(t)).collect();
                let first = results(&case);
                assert!((0..3).all(|_| results(&case) == first), "{}", operator.name);
                assert!(
                    case.tensors().map(|t| values(t)).eq(before),
                    "{}",
                    operator.name
                );
            }
        },
    );
}

#[test]
fn only_tracked_inputs_build_a_graph() {
    for_each(records::all(), &ALL_DTYPES, |operator, dtype, device| {
        let mut case = Case::new(operator, &[2, 3, 8], dtype, device);
        let outputs = (operator.apply)(&case.arguments).unwrap();
        assert!(!outputs.iter().any(Tensor::track_op));
        assert_eq!(values(&outputs[0]), results(&case)[0]);

        case.tensors().for_each(|t| *t = variable(t));
        case.check(&case.everything());
        assert!(
            !case
                .run(&case.everything())
                .2
                .iter()
                .flatten()
                .any(Tensor::track_op)
        );
    });
}
