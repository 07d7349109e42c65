//! What the generic checks leave open about losses: tails, long sums, and further axes.

use candle_core::{DType, Device, Result, Tensor};
use candle_fused::loss::{self, CrossEntropyOptions, Reduction};
use candle_fused::{backward, forward};

use crate::harness::unit_roundoff;
use crate::support::{
    assert_close, assert_error, devices, everywhere, gradient, random, tensor, values, variable,
};

#[test]
fn binary_cross_entropy_is_finite_for_confident_logits() -> Result<()> {
    let tail = |x: f64| (-x).exp().ln_1p();
    for (device, dtype) in everywhere() {
        for (logit, target, expected, slope) in [
            (17.0, 1.0, tail(17.0), -tail(17.0)),
            (-17.0, 0.0, tail(17.0), tail(17.0)),
            (17.0, 0.0, 17.0 + tail(17.0), 1.0 - tail(17.0)),
            (7.0, 1.0, tail(7.0), -1.0 / (1.0 + 7f64.exp())),
            (-1024.0, 1.0, 1024.0, -1.0),
            (0.0, 0.25, 2f64.ln(), 0.25),
        ] {
            let x = variable(&tensor(&[logit], 1, dtype, device));
            let y =
                loss::binary_cross_entropy_with_logit(&x, &tensor(&[target], 1, dtype, device))?;
            // The smallest are subnormal in f16.
            let least = if dtype == DType::F16 { 3e-8 } else { 0.0 };
            let within = |value: f64| value.abs() * (unit_roundoff(dtype) + 2e-6) + least;
            assert_close(&y, &[expected], within(expected));
            assert_close(&gradient(&y, &x), &[slope], within(slope));
        }
    }
    Ok(())
}

#[test]
fn long_means_are_summed_in_f32() -> Result<()> {
    for (device, dtype) in everywhere() {
        for len in [4096, 1 << 21] {
            let (ones, zeros) = (
                Tensor::ones(len, dtype, device)?,
                Tensor::zeros(len, dtype, device)?,
            );
            assert_close(&loss::mse(&ones, &zeros)?, &[1.0], 0.0);
            assert_close(&loss::huber(&ones, &zeros, 1.0)?, &[0.5], 0.0);
            let y = loss::binary_cross_entropy_with_logit(&zeros, &ones)?;
            assert_close(&y, &[2f64.ln()], unit_roundoff(dtype) + 1e-6);
        }
    }
    Ok(())
}

#[test]
fn hubers_loss_takes_any_delta_that_is_not_negative() -> Result<()> {
    for (device, dtype) in everywhere() {
        let x = variable(&tensor(&[0.0, 2.0, -2.0, 4.0], 4, dtype, device));
        for (delta, expected, slopes) in [
            (2.0, 2.5, [0.0, 0.5, -0.5, 0.5]),
            (f64::INFINITY, 3.0, [0.0, 0.5, -0.5, 1.0]),
            (0.0, 0.0, [0.0; 4]),
        ] {
            let y = loss::huber(&x, &x.zeros_like()?, delta)?;
            assert_close(&y, &[expected], 0.0);
            assert_close(&gradient(&y, &x), &slopes, 0.0);
        }
        assert_error(
            loss::huber(&x, &x, -1.0),
            &["huber: delta must not be negative, got -1"],
        );
    }
    Ok(())
}

#[test]
fn cross_entropy_takes_further_axes() -> Result<()> {
    const DIMS: [usize; 4] = [2, 3, 4, 5];
    let class = |i: usize| if i % 7 == 3 { -100 } else { (i * i % 3) as i64 };
    for device in devices() {
        let x = variable(&random(0, &DIMS, DType::F32, device));
        let targets = Tensor::from_iter((0..40).map(class), device)?.reshape((2, 4, 5))?;
        let (given, mut losses, mut slopes) = (values(&x), vec![0.0; 40], vec![0.0; 120]);
        for pixel in (0..40).filter(|&pixel| class(pixel) >= 0) {
            let at = |c: usize| (pixel / 20 * 3 + c) * 20 + pixel % 20;
            let total: f64 = (0..3).map(|c| given[at(c)].exp()).sum();
            losses[pixel] = total.ln() - given[at(class(pixel) as usize)];
            for c in 0..3 {
                slopes[at(c)] = given[at(c)].exp() / total - f64::from(c as i64 == class(pixel));
            }
        }
        let each = CrossEntropyOptions::new().with_reduction(Reduction::None);
        let y = loss::cross_entropy_with(&x, &targets, &each)?;
        assert_eq!(y.dims(), targets.dims());
        assert_close(&y, &losses, 1e-5);
        assert_close(&gradient(&y, &x), &slopes, 1e-6);

        let (y, stats) = forward::cross_entropy(&x, &targets, &each)?;
        let dx = backward::cross_entropy(&y.ones_like()?, &x, &targets, &stats, &each)?;
        assert!(dx.dims() == DIMS && !y.track_op() && !dx.track_op());
        assert_close(&dx, &slopes, 1e-6);

        let mean = [losses.iter().sum::<f64>() / 34.0];
        assert_close(&loss::cross_entropy(&x, &targets)?, &mean, 1e-5);
        let log_probabilities = candle_fused::ops::log_softmax(&x, 1)?;
        assert_close(&loss::nll(&log_probabilities, &targets)?, &mean, 1e-5);
    }
    let classes_last = Tensor::zeros((2, 4, 3), DType::F32, &Device::Cpu)?;
    assert_error(
        loss::cross_entropy(
            &classes_last,
            &Tensor::zeros((2, 4), DType::U32, &Device::Cpu)?,
        ),
        &["cross_entropy: targets must have shape [2, 3], got [2, 4]"],
    );
    Ok(())
}

#[test]
fn the_byte_255_is_a_class_and_a_row_like_any_other() -> Result<()> {
    for (device, dtype) in everywhere() {
        let bytes = Tensor::new(&[3u8, 255], device)?;
        let words = bytes.to_dtype(DType::U32)?;
        let flat = Tensor::zeros((2, 256), dtype, device)?;
        assert_close(
            &loss::cross_entropy(&flat, &bytes)?,
            &[256f64.ln()],
            6.0 * unit_roundoff(dtype) + 1e-6,
        );

        let table = variable(&random(0, (256, 8), dtype, device));
        let hidden = random(1, (2, 8), dtype, device);
        type Call<'a> = &'a dyn Fn(&Tensor) -> Result<Tensor>;
        let calls: [Call; 4] = [
            &|ids| candle_fused::ops::embedding(&table, ids, Default::default()),
            &|ids| loss::linear_cross_entropy(&hidden, &table, ids),
            &|ids| loss::cross_entropy(&table.t()?.narrow(0, 0, 2)?, ids),
            &|ids| loss::nll(&table.t()?.narrow(0, 0, 2)?, ids),
        ];
        for call in calls {
            let (got, expected) = (call(&bytes)?, call(&words)?);
            assert_eq!(values(&got), values(&expected));
            assert_eq!(
                values(&gradient(&got, &table)),
                values(&gradient(&expected, &table))
            );
        }
    }
    Ok(())
}
