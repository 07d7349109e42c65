//! Large logits, NaN, empty axes, huge tensors and second derivatives.

use candle_core::{DType, Device, IndexOp, Result, Tensor};
use candle_fused::{AttentionOptions, backward, forward, ops};

use super::case::Spec;
use super::{ALL, with_all_options, with_every_dtype, with_kernels};
use crate::sampling::thinned;
use crate::support::{assert_close, finite_differences, gradient, tensor, values, variable};

#[test]
fn large_logits() -> Result<()> {
    for (dtype, device) in with_kernels() {
        for (size, scale) in [(64, 4.0), (128, 8.0), (8, 1000.0), (136, -50.0)] {
            Spec {
                scale,
                ..Spec::new([1, 150, 270], [2, 1, size])
            }
            .case(dtype, device)
            .check(ALL);
        }
        // All far from zero, either way, but near each other.
        for offset in [-2000.0, -200.0, 200.0, 2000.0] {
            let mut case = Spec::new([1, 70, 200], [1, 1, 16]).case(dtype, device);
            for (tensor, value) in case.tensors.iter_mut().zip([offset, 4.0]) {
                let rest = tensor.narrow(3, 1, 15)?;
                *tensor = Tensor::cat(&[rest.narrow(3, 0, 1)?.affine(0.0, value)?, rest], 3)?;
            }
            case.check(ALL);
        }
    }
    Ok(())
}

#[test]
fn a_huge_logit_takes_the_whole_weight() -> Result<()> {
    for (dtype, device) in with_kernels() {
        for scale in [3.3e5, 7.7e11, 1.1e30] {
            // Key 150 is the best for every query.
            let column = |value: fn(usize) -> f32, tokens| {
                let values: Vec<f32> = (0..tokens).flat_map(|token| [value(token); 8]).collect();
                tensor(&values, (1, tokens, 1, 8), dtype, device)
            };
            let q = column(|query| 1.0 + query as f32, 3);
            let (k, v) = (
                column(|key| 7.0 - key.abs_diff(150) as f32, 200),
                column(|key| key as f32, 200),
            );
            let options = AttentionOptions::new(scale);
            let (y, lse) = forward::attention(&q, &k, &v, &options)?;
            assert_close(&y, &[150.0; 24], 0.0);
            let gradients =
                backward::attention(&y.ones_like()?, &q, &k, &v, &y, &lse, &options, ALL)?;
            let [dq, dk, dv] = gradients.map(Option::unwrap);
            assert_close(&dq, &[0.0; 24], 0.0);
            assert_close(&dk, &[0.0; 1600], 0.0);
            assert_close(
                &dv,
                &values(&column(|key| if key == 150 { 3.0 } else { 0.0 }, 200)),
                0.0,
            );
        }
    }
    Ok(())
}

#[test]
fn a_nan_stays_in_its_sequence() -> Result<()> {
    for (dtype, device) in thinned(with_kernels(), 3) {
        for size in [64, 128, 256] {
            let offsets = vec![0, 70, 75, 200];
            let spec = Spec {
                offsets: Some([offsets.clone(), offsets]),
                ..Spec::new([1, 200, 200], [2, 1, size])
            };
            let clean = spec.case(dtype, device);
            let (y, _, gradients) = clean.run(ALL);
            let mut case = clean.clone();
            for tensor in &mut case.tensors {
                let nan = tensor.narrow(1, 70, 5)?.affine(0.0, f64::NAN)?;
                *tensor = Tensor::cat(
                    &[tensor.narrow(1, 0, 70)?, nan, tensor.narrow(1, 75, 125)?],
                    1,
                )?;
            }
            let (spoiled_y, _, spoiled) = case.run(ALL);
            let spoiled = spoiled.into_iter().flatten().chain([spoiled_y]);
            for (got, expected) in spoiled.zip(gradients.into_iter().flatten().chain([y])) {
                assert!(
                    values(&got.narrow(1, 70, 5)?)
                        .iter()
                        .all(|value| value.is_nan())
                );
                for (first, count) in [(0, 70), (75, 125)] {
                    assert_eq!(
                        values(&got.narrow(1, first, count)?),
                        values(&expected.narrow(1, first, count)?)
                    );
                }
            }
        }
    }
    Ok(())
}

#[test]
fn nothing_along_an_axis() -> Result<()> {
    for (dtype, device) in with_every_dtype() {
        let shapes = [
            ([0, 3, 3], [2, 1, 8]),
            ([2, 0, 3], [2, 1, 8]),
            ([2, 3, 0], [2, 1, 8]),
            ([2, 3, 3], [0, 0, 8]),
            ([2, 3, 3], [2, 1, 0]),
        ];
        for (tokens, heads) in shapes {
            let case = Spec::new(tokens, heads).case(dtype, &device);
            let (y, lse, direct) = case.run(ALL);
            assert_eq!(
                (y.dims(), lse.dims()),
                (
                    case.tensors[3].dims(),
                    &[tokens[0], heads[0], tokens[1]][..]
                )
            );
            assert_close(&y, &vec![0.0; y.elem_count()], 0.0);
            let [q, k, v, _] = case.tensors.each_ref().map(variable);
            let store = ops::attention_with(&q, &k, &v, &case.options)?
                .sum_all()?
                .backward()?;
            for (leaf, direct) in [q, k, v].iter().zip(direct) {
                for gradient in [store.get(leaf).unwrap(), &direct.unwrap()] {
                    assert_eq!(gradient.dims(), leaf.dims());
                    assert_close(gradient, &vec![0.0; leaf.elem_count()], 0.0);
                }
            }
        }
        let no_sequence = Spec {
            offsets: Some([vec![2], vec![0]]),
            ..Spec::new([1, 3, 3], [2, 1, 8])
        };
        no_sequence.case(dtype, &device).check(ALL);
    }
    Ok(())
}

#[test]
fn offsets_past_32_bits() -> Result<()> {
    const BATCH: usize = (1 << 19) + 3;
    let _turn = crate::support::hold_all_memory();
    for device in crate::support::gpus() {
        let case = Spec::new([1, 64, 64], [1, 1, 64]).case(DType::BF16, device);
        let (expected_y, _, expected) = case.run(ALL);
        let [q, k, v, dy] = case
            .tensors
            .each_ref()
            .map(|one| one.broadcast_as((BATCH, 64, 1, 64)).unwrap());
        let (y, lse) = forward::attention(&q, &k, &v, &case.options)?;
        let gradients = backward::attention(
            &dy,
            &q,
            &k,
            &v,
            &y,
            &lse,
            &case.options,
            [true, true, false],
        )?;
        let got = [y].into_iter().chain(gradients.into_iter().flatten());
        for (got, expected) in got.zip(
            [expected_y]
                .into_iter()
                .chain(expected.into_iter().flatten()),
        ) {
            assert_eq!(
                values(&got.i(BATCH - 1)?.force_contiguous()?),
                values(&expected)
            );
        }
    }
    Ok(())
}

#[test]
#[ignore = "run by environment::second_order_gradients"]
fn second_order_gradients() -> Result<()> {
    // A squared norm of dq, as in a gradient penalty.
    let penalty = |dtype, device: &Device, k: &Tensor| {
        let case = with_all_options().case(dtype, device);
        let (q, [_, _, v, dy]) = (variable(&case.tensors[0]), &case.tensors);
        gradient(&(ops::attention_with(&q, k, v, &case.options)? * dy)?, &q)
            .sqr()?
            .sum_all()
    };
    let k = &with_all_options().case(DType::F64, &Device::Cpu).tensors[1];
    let expected = finite_differences(&values(k), |moved| {
        let moved = Tensor::from_slice(moved, k.shape(), &Device::Cpu).unwrap();
        values(&penalty(DType::F64, &Device::Cpu, &moved).unwrap())[0]
    });
    for device in crate::support::own_devices() {
        let k = variable(&k.to_dtype(DType::F32)?.to_device(&device)?);
        assert_close(
            &gradient(&penalty(DType::F32, &device, &k)?, &k),
            &expected,
            1e-5,
        );
    }
    Ok(())
}
