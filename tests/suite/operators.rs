//! The checks that every operator gets.

use approx::abs_diff_eq;
use candle_core::{D, DType, Tensor};
use testkit::bounded::Bounded;
use testkit::records::{self, Argument};

use crate::harness::{Case, for_each};
use crate::sampling::is_left_out;
use crate::support::{ALL_DTYPES, KERNEL_DTYPES, finite_differences, random, values, variable};

#[test]
fn references_match_finite_differences() {
    for operator in records::all() {
        let case = Case::new(operator, &[2, 4, 3], DType::F64, &candle_core::Device::Cpu);
        let dys: Vec<f64> = case.dys.iter().flat_map(values).collect();
        let point = case.exact_arguments();
        for (i, analytic) in case.expected(&point, None).gradients.iter().enumerate() {
            let numeric = finite_differences(&values(&case.arguments[i]), |moved| {
                let mut arguments = point.clone();
                arguments[i] = moved.iter().map(|&v| Bounded::from(v)).collect();
                let outputs = case.expected(&arguments, None).outputs.concat();
                outputs.iter().zip(&dys).map(|(y, dy)| y.value * dy).sum()
            });
            assert_eq!(analytic.len(), numeric.len());
            for (analytic, numeric) in analytic.iter().zip(numeric) {
                assert!(
                    abs_diff_eq!(analytic.value, numeric, epsilon = 1e-7),
                    "{} {i}",
                    operator.name
                );
            }
        }
    }
}

#[test]
fn options_and_ranks() {
    for_each(records::all(), &ALL_DTYPES, |operator, dtype, device| {
        for dims in [
            &[][..],
            &[13],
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
                    if !matches!(kind, Argument::Activation | Argument::Packed) {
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
pub fn views(t: &Tensor) -> candle_core::Result<Vec<Tensor>> {
    if t.rank() == 0 {
        return Ok(vec![
            Tensor::stack(&[&t.affine(0.0, f64::NAN)?, t], 0)?.get(1)?,
        ]);
    }
    let (rank, width) = (t.rank(), t.dim(D::Minus1)?);
    let nan = |t: &Tensor| t.affine(0.0, f64::NAN);
    let flat = t.flatten_all()?;
    let after_one = Tensor::cat(&[nan(&flat.narrow(0, 0, 1)?)?, flat.clone()], 0)?;
    let packed = Tensor::cat(&[nan(t)?, t.clone()], D::Minus1)?;
    let padded = Tensor::cat(&[t.clone(), nan(&t.narrow(D::Minus1, 0, 1)?)?], D::Minus1)?;
    // Rows as far from a 16-byte boundary as the contiguous ones, but at other strides.
    let gap = [&t.dims()[..rank - 1], &[8]].concat();
    let gap = nan(&Tensor::zeros(gap, t.dtype(), t.device())?)?;
    let far_apart = Tensor::cat(&[t, &gap], D::Minus1)?.contiguous()?;
    let spaced = Tensor::stack(&[t.clone(), nan(t)?], rank)?;
    let mut views = vec![
        after_one
            .narrow(0, 1, flat.elem_count())?
            .reshape(t.shape())?,
        packed.narrow(D::Minus1, width, width)?,
        padded.narrow(D::Minus1, 0, width)?,
        far_apart.narrow(D::Minus1, 0, width)?,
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
        for dims in [
            &[2, 3, 4, 16][..],
            &[3, 2, 2, 2, 5],
            &[3, 2, 19],
            &[2, 1, 1024],
        ] {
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
    for_each(
        records::kernels().chain(records::training::CROSS_ENTROPIES),
        &KERNEL_DTYPES,
        |operator, dtype, device| {
            let case = Case::new(operator, &[2, 3, 16], dtype, device);
            let (outputs, Some(stats), expected) = case.run(&case.everything()) else {
                return;
            };
            for view in views(&stats)
                .unwrap()
                .iter()
                .filter(|view| values(view) == values(&stats))
            {
                let saved = records::Saved {
                    arguments: &case.with_constants(&case.arguments),
                    outputs: &outputs,
                    stats: Some(view),
                    dys: &case.dys,
                };
                let got = (operator.backward)(saved, &case.everything()).unwrap();
                assert_eq!(all_values(got), all_values(expected.clone()));
            }
        },
    );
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
            assert_eq!(outputs[0].dims(), case.dys[0].dims());
            assert!(values(&outputs[0]).iter().all(|&value| value == 0.0));
            let leaves: Vec<_> = case.arguments.iter().map(variable).collect();
            let store = case.apply(&leaves).unwrap()[0]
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
            .chain(stats)
            .map(Some)
            .chain(gradients)
            .collect(),
    )
}

#[test]
fn results_repeat_and_inputs_stay_untouched() {
    for_each(
        records::kernels()
            .chain(records::training::all())
            .chain(records::images::ALL),
        &KERNEL_DTYPES,
        |operator, dtype, device| {
            for dims in [&[600, 576][..], &[30, 4097], &[20, 2, 9000]] {
                if is_left_out((operator.name, dims)) {
                    continue;
                }
                let mut case = Case::new(operator, dims, dtype, device);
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
        let outputs = case.apply(&case.arguments).unwrap();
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
