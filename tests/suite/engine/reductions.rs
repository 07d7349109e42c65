//! Sums, maxima and minima, on seeded random layouts, against loops over the elements.

use candle_core::{DType, Result, Tensor};
use rand::Rng;

use super::strided::{for_cases, random_dims, random_view};
use crate::support::{KERNEL_DTYPES, assert_close, devices, tensor, values};

fn folded(
    x: &[f64],
    dims: &[usize],
    axes: &[usize],
    start: f64,
    fold: fn(f64, f64) -> f64,
) -> Vec<f64> {
    let mut totals = vec![start; x.len() / axes.iter().map(|&axis| dims[axis]).product::<usize>()];
    for (mut rest, &value) in x.iter().enumerate() {
        let (mut place, mut stride) = (0, 1);
        for axis in (0..dims.len()).rev() {
            if !axes.contains(&axis) {
                (place, stride) = (place + rest % dims[axis] * stride, stride * dims[axis]);
            }
            rest /= dims[axis];
        }
        totals[place] = fold(totals[place], value);
    }
    totals
}

#[test]
fn any_axes_of_any_layout_are_reduced() -> Result<()> {
    for_cases(300, |rng, dtype, device| {
        let dims = random_dims(rng);
        let (x, elements) = random_view(rng, &dims, dtype, device)?;
        let axes = Vec::from_iter((0..dims.len()).filter(|_| rng.random_bool(0.5)));
        // These sums are exact in f32, so rounding them once gives one right answer.
        let sums = Vec::from_iter(
            folded(&elements, &dims, &axes, 0.0, |a, b| a + b)
                .into_iter()
                .map(|sum| sum as f32),
        );
        assert_eq!(
            values(&x.sum(axes.clone())?),
            values(&tensor(&sums, sums.len(), dtype, device))
        );
        for &axis in axes.iter().take(1) {
            assert_eq!(
                values(&x.max(axis)?),
                folded(&elements, &dims, &[axis], -9.0, f64::max)
            );
            assert_eq!(
                values(&x.min_keepdim(axis)?),
                folded(&elements, &dims, &[axis], 9.0, f64::min)
            );
        }
        Ok(())
    })
}

#[test]
fn many_columns_are_reduced() -> Result<()> {
    for (device, dtype) in devices()
        .iter()
        .flat_map(|device| KERNEL_DTYPES.map(|dtype| (device, dtype)))
    {
        let dims = [2, 520, 2056];
        let elements =
            Vec::from_iter((0..dims.iter().product()).map(|i: usize| (i * i % 5) as f32 - 2.0));
        let x = tensor(&elements, &dims[..], dtype, device);
        let elements = values(&x);
        let sums = Vec::from_iter(
            folded(&elements, &dims, &[1], 0.0, |a, b| a + b)
                .into_iter()
                .map(|sum| sum as f32),
        );
        assert_eq!(
            values(&x.sum(1)?),
            values(&tensor(&sums, sums.len(), dtype, device))
        );
        assert_eq!(
            values(&x.min(0)?),
            folded(&elements, &dims, &[0], 9.0, f64::min)
        );
    }
    Ok(())
}

#[test]
fn long_sums_stay_accurate() -> Result<()> {
    for device in devices() {
        for (dims, axis) in [
            ([1 << 21, 3], 0),
            ([1 << 19, 8], 0),
            ([3, (1 << 21) + 1], 1),
            ([2, 1 << 21], 1),
        ] {
            let x = Tensor::full(0.1f32, &dims[..], device)?;
            assert_close(&x.mean(axis)?, &vec![0.1; dims[1 - axis]], 1e-6);
            assert_close(
                &x.to_dtype(DType::BF16)?.mean(axis)?,
                &vec![0.1; dims[1 - axis]],
                1e-4,
            );
        }
    }
    Ok(())
}
