//! What the generic checks leave open about softmax and log_softmax.

use candle_core::{D, DType, Result, Tensor};
use candle_fused::{backward, ops};
use testkit::records::softmax::{KERNELS, VARIANTS};

use crate::harness::{Case, for_each};
use crate::support::{
    ALL_DTYPES, KERNEL_DTYPES, assert_close, assert_error, devices, gradient, random, tensor,
    values, variable,
};

#[test]
fn hard_rows() -> Result<()> {
    let mut late = vec![f32::NEG_INFINITY; 65_536];
    late[65_535] = 0.0;
    let one_hot: Vec<f64> = late.iter().map(|v| f64::from(v.exp())).collect();
    for device in devices() {
        // As a row, and as the first of two columns.
        for columns in [1, 2] {
            let run = |function: fn(&Tensor, usize) -> Result<Tensor>, row: &[f32], dtype| {
                let x = tensor(row, (row.len(), 1), dtype, device).repeat((1, columns))?;
                function(&x.contiguous()?, 0)?.narrow(1, 0, 1)
            };
            for dtype in ALL_DTYPES {
                assert_close(&run(ops::softmax, &late, dtype)?, &one_hot, 0.0);
                let logarithms = values(&run(ops::log_softmax, &late, dtype)?);
                assert!(
                    logarithms
                        .into_iter()
                        .eq(late.iter().map(|&v| f64::from(v)))
                );
                assert_close(
                    &run(ops::softmax, &[0.0; 4096], dtype)?,
                    &[1.0 / 4096.0; 4096],
                    0.0,
                );
            }
            for value in [-1e7, f32::MIN, f32::MAX] {
                assert_close(
                    &run(ops::softmax, &[value; 3], DType::F32)?,
                    &[1.0 / 3.0; 3],
                    1e-7,
                );
                assert_close(
                    &run(ops::log_softmax, &[value; 3], DType::F32)?,
                    &[-1.098_612_3; 3],
                    1e-6,
                );
            }
            assert_close(
                &run(ops::softmax, &[f32::MIN, f32::MAX], DType::F32)?,
                &[0.0, 1.0],
                0.0,
            );
        }
    }
    Ok(())
}

#[test]
fn a_row_without_a_finite_maximum_is_nan_and_no_other() -> Result<()> {
    for (device, dtype) in devices()
        .iter()
        .flat_map(|d| ALL_DTYPES.map(|dtype| (d, dtype)))
    {
        for width in [1, 5, 64, 40_000] {
            let mut with_infinity = vec![0.0; width];
            with_infinity[0] = f32::INFINITY;
            let rows = [
                vec![f32::NEG_INFINITY; width],
                vec![1.0; width],
                with_infinity,
            ]
            .concat();
            let x = tensor(&rows, (3, width), dtype, device);
            for function in [ops::softmax, ops::log_softmax] {
                for y in [function(&x, 1)?, function(&x.t()?.contiguous()?, 0)?.t()?] {
                    let is_nan: Vec<bool> = values(&y).iter().map(|v| v.is_nan()).collect();
                    assert!(is_nan == [true, false, true].map(|nan| vec![nan; width]).concat());
                }
            }
        }
    }
    Ok(())
}

#[test]
fn masked_elements_get_no_gradient() -> Result<()> {
    for device in devices() {
        let x = variable(&Tensor::new(&[0.0, f32::NEG_INFINITY, 0.0], device)?);
        let first = |y: Tensor| y.get(0);
        assert_close(
            &gradient(&first(ops::softmax(&x, 0)?)?, &x),
            &[0.25, 0.0, -0.25],
            1e-7,
        );
        assert_close(
            &gradient(&first(ops::log_softmax(&x, 0)?)?, &x),
            &[0.5, 0.0, -0.5],
            1e-7,
        );
    }
    Ok(())
}

/// Each new maximum rescales the GPU's running sum.
#[test]
fn rising_and_widely_spread_rows() {
    for_each(
        KERNELS.iter().chain(VARIANTS),
        &KERNEL_DTYPES,
        |operator, dtype, device| {
            let mut case = Case::new(operator, &[2, 9, 5000], dtype, device);
            let rising: Vec<f32> = (0..90_000)
                .map(|i| (i % 5000) as f32 * 0.01 + (i / 5000) as f32)
                .collect();
            for x in [
                tensor(&rising, (2, 9, 5000), dtype, device),
                (&case.arguments[0] * 30.0).unwrap(),
            ] {
                case.arguments[0] = x;
                case.check(&case.everything());
            }
        },
    );
}

#[test]
fn the_output_outlives_a_loss_on_it() -> Result<()> {
    for device in devices() {
        let x = variable(&Tensor::new(&[[0f32, 0.0]], device)?);
        let p = ops::softmax(&x, D::Minus1)?;
        let loss = candle_fused::loss::cross_entropy(&p, &Tensor::new(&[0u32], device)?)?;
        assert_close(&gradient(&loss, &x), &[-0.25, 0.25], 1e-7);
        assert_close(&p, &[0.5, 0.5], 0.0);
    }
    Ok(())
}

#[test]
fn bad_arguments() {
    let y = random(0, (2, 5), DType::F16, &devices()[0]);
    assert_error(ops::softmax(&y, 2), &["softmax", "2", "[2, 5]"]);
    for dtype in [DType::F32, DType::BF16, DType::U32] {
        let parts = ["log_softmax: dtype must", "f16", dtype.as_str()];
        assert_error(backward::log_softmax(&y, &y, 1, dtype), &parts);
    }
}
