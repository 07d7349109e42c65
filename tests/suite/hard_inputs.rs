//! Inputs that have broken kernels like these, with results worked out from the formulas.

use candle_core::{DType, Result, Tensor};
use candle_fused::gemm::{GemmLayout, GroupedGemmOptions, grouped_gemm};
use candle_fused::{
    BatchNormOptions, GroupNormOptions, RandomKey, RmsNormOptions, backward, forward, ops,
};
use testkit::records;
use testkit::records::norms::{KERNELS, POLY_NORM, POLY_NORM_MUL};
use testkit::reference::pointwise::keeps;

use crate::harness::{Case, for_each};
use crate::support::{
    KERNEL_DTYPES, assert_close, devices, gradient, random, tensor, values, variable,
};

fn plain_layer_norm(x: &Tensor) -> Result<Tensor> {
    let ones = Tensor::ones(x.dim(candle_core::D::Minus1)?, x.dtype(), x.device())?;
    ops::layer_norm(x, &ones, &ones.zeros_like()?, 1e-5)
}

/// The last row starts past 2^31 elements and 2^32 bytes.
#[test]
fn offsets_beyond_32_bits() -> Result<()> {
    const ROWS: usize = (1 << 23) + 16;
    let _turn = crate::support::hold_all_memory();
    for device in devices() {
        let ones = Tensor::ones(256, DType::BF16, device)?;
        let x = Tensor::zeros((ROWS, 256), DType::BF16, device)?;
        // candle's own CUDA kernels index with 32 bits, so they only get views of the last rows.
        let last_rows = |t: &Tensor| t.narrow(0, ROWS - 2, 2)?.force_contiguous();
        x.slice_set(&ones.unsqueeze(0)?, 0, ROWS - 1)?;
        let options = RmsNormOptions::new(1e-5);

        let (y, stats) = forward::rms_norm(&x, &ones, options)?;
        assert_close(&last_rows(&y)?, &[[0.0; 256], [1.0; 256]].concat(), 0.0);
        assert_close(
            &y.narrow(0, 0, 32)?.force_contiguous()?,
            &[0.0; 32 * 256],
            0.0,
        );
        drop(y);

        let dy = tensor(&[1.0, -1.0].repeat(128), 256, DType::BF16, device);
        let all_dy = dy.broadcast_as(x.shape())?;
        let [dx, dweight] = backward::rms_norm(&all_dy, &x, &ones, &stats, options, [true; 2])?;
        assert_close(&last_rows(&dx.unwrap())?.get(1)?, &values(&dy), 0.0);
        assert_close(&dweight.unwrap(), &values(&dy), 0.0);

        x.slice_set(&random(0, (2, 256), DType::BF16, device), 0, ROWS - 2)?;
        other_skeletons_reach_the_last_rows(&x)?;
        products_reach_the_last_rows(&x)?;
    }
    Ok(())
}

/// The last two rows are a group of their own. The others are zero.
fn products_reach_the_last_rows(x: &Tensor) -> Result<()> {
    let (rows, device) = (x.dim(0)?, x.device());
    let last_rows = |t: &Tensor| t.narrow(0, rows - 2, 2)?.force_contiguous();
    let product = |layout, a: &Tensor, b: &Tensor, sizes: &[usize]| {
        Ok::<_, candle_core::Error>(
            grouped_gemm(layout, a, b, GroupedGemmOptions::new().with_sizes(sizes))?
                .product
                .remove(0),
        )
    };
    let (alone, narrow) = (last_rows(x)?, x.narrow(1, 0, 8)?);
    for (layout, a, alone, dims) in [
        (GemmLayout::Forward, x, alone.clone(), (2, 8, 256)),
        (
            GemmLayout::InputGradient,
            &narrow,
            alone.narrow(1, 0, 8)?,
            (2, 8, 256),
        ),
    ] {
        let weight = random(1, dims, DType::BF16, device);
        let (got, expected) = (
            product(layout, a, &weight, &[rows - 2, 2])?,
            product(layout, &alone, &weight, &[0, 2])?,
        );
        assert_close(&last_rows(&got)?, &values(&expected), 0.0);
    }
    let got = product(GemmLayout::WeightGradient, &narrow, x, &[rows - 2, 2])?;
    let expected = product(
        GemmLayout::WeightGradient,
        &alone.narrow(1, 0, 8)?,
        &alone,
        &[0, 2],
    )?;
    assert_close(&got, &values(&expected), 0.0);
    Ok(())
}

/// Each pass gives the last two rows of `x` what it gives them alone.
fn other_skeletons_reach_the_last_rows(x: &Tensor) -> Result<()> {
    let (rows, device) = (x.dim(0)?, x.device());
    let last_rows = |t: &Tensor| t.narrow(0, t.dim(0)? - 2, 2)?.force_contiguous();
    let planes = |x: &Tensor| x.reshape(((), 4, 64));
    let ones = Tensor::ones(4, DType::F32, device)?;
    let (groups, evaluation) = (
        GroupNormOptions::new(2, 1e-5),
        BatchNormOptions::new(1e-5, false),
    );
    let ids_of = |x: &Tensor| Tensor::arange(0, x.dim(0)? as u32, device);
    type Pass<'a> = &'a dyn Fn(&Tensor) -> Result<Tensor>;
    let passes: [Pass; 7] = [
        &ops::relu,
        &ops::swiglu,
        &|x| backward::softmax(x, x, 1, DType::BF16),
        &|x| ops::group_norm(&planes(x)?, None, None, groups),
        &|x| ops::batch_norm(&planes(x)?, Some((&ones, &ones)), None, None, evaluation),
        &|x| ops::index_select(x, &ids_of(x)?, 0),
        &|x| backward::index_select(x, x, &ids_of(x)?, 0),
    ];
    for pass in passes {
        assert_close(&last_rows(&pass(x)?)?, &values(&pass(&last_rows(x)?)?), 0.0);
    }
    let dropped = last_rows(&ops::dropout_with_key(x, 0.5, RandomKey::new(1, 2))?)?;
    let kept = |(i, value): (usize, f64)| {
        2.0 * value * f64::from(keeps((rows - 2) * 256 + i, 0.5, [1, 2]))
    };
    let expected: Vec<f64> = values(&last_rows(x)?)
        .into_iter()
        .enumerate()
        .map(kept)
        .collect();
    assert_close(&dropped, &expected, 0.0);
    Ok(())
}

#[test]
fn more_rows_than_a_grid_axis_takes() -> Result<()> {
    for device in devices() {
        let x = tensor(&[0.0, 2.0].repeat(65_537), (65_537, 2), DType::F32, device);
        assert_close(&plain_layer_norm(&x)?, &[-1.0, 1.0].repeat(65_537), 1e-5);
    }
    Ok(())
}

#[test]
fn a_gradient_shared_with_the_residual_path() -> Result<()> {
    for device in devices() {
        let x = variable(&Tensor::new(&[3f32, 4.0], device)?);
        let y = (&x + ops::rms_norm(&x, &x.ones_like()?, 0.0)?)?;
        assert_close(&gradient(&y, &x), &[1.04525, 0.96606], 1e-5);

        let (ones, options) = (x.ones_like()?, RmsNormOptions::new(0.0));
        let (_, stats) = forward::rms_norm(&x, &ones, options)?;
        let [dx, _] =
            backward::add_rms_norm(&ones, Some(&ones), &x, &ones, &stats, options, [true; 2])?;
        assert_close(&dx.unwrap(), &[1.04525, 0.96606], 1e-5);
        assert_close(&ones, &[1.0, 1.0], 0.0);
    }
    Ok(())
}

#[test]
fn the_outputs_of_add_rms_norm_alone_and_together() -> Result<()> {
    for device in devices() {
        let x = variable(&Tensor::new(&[1.5f32, 2.0], device)?);
        let (normed, sum) = ops::add_rms_norm(&x, &x, &x.ones_like()?, 0.0)?;
        assert_close(&gradient(&sum, &x), &[2.0, 2.0], 0.0);
        assert_close(&gradient(&normed, &x), &[0.09051, -0.06788], 1e-5);
        assert_close(&gradient(&(normed + sum)?, &x), &[2.09051, 1.93212], 1e-5);
    }
    Ok(())
}

#[test]
fn a_bias_gradient_sums_every_leading_axis() -> Result<()> {
    for device in devices() {
        let x = Tensor::arange(0f32, 24.0, device)?.reshape((2, 3, 4))?;
        let bias = variable(&Tensor::zeros(4, DType::F32, device)?);
        let y = ops::layer_norm(&x, &bias.ones_like()?, &bias, 1e-5)?;
        assert_close(&gradient(&y, &bias), &[6.0; 4], 0.0);
    }
    Ok(())
}

#[test]
fn a_large_mean_does_not_cancel_the_variance() -> Result<()> {
    for device in devices() {
        for repeats in [1, 3, 1024, 5001] {
            let row = [40_000.0, 40_001.0, 40_002.0, 40_003.0].repeat(repeats);
            let y = plain_layer_norm(&tensor(&row, row.len(), DType::F32, device))?;
            assert_close(
                &y,
                &[-1.3416, -0.4472, 0.4472, 1.3416].repeat(repeats),
                1e-4,
            );
        }
    }
    Ok(())
}

#[test]
fn a_constant_row_normalises_to_exactly_zero() -> Result<()> {
    for device in devices() {
        for (value, width) in [(0.1, 7), (12_345.678, 576), (-3e20, 1001), (1e30, 5120)] {
            let x = tensor(&vec![value; width], width, DType::F32, device);
            assert_close(&plain_layer_norm(&x)?, &vec![0.0; width], 0.0);
        }
    }
    Ok(())
}

#[test]
fn extreme_rows() {
    let with_x = |case: &Case, x: Vec<f32>| {
        let (mut case, like) = (case.clone(), &case.arguments[0]);
        case.arguments[0] = tensor(&x, like.shape(), like.dtype(), like.device());
        case.check(&case.everything());
    };
    for_each(records::all(), &KERNEL_DTYPES, |operator, dtype, device| {
        let case = Case::new(operator, &[2, 1, 100], dtype, device);
        let scaled = |by: f64| {
            values(&case.arguments[0])
                .iter()
                .map(|v| (v * by) as f32)
                .collect()
        };
        let len = case.arguments[0].elem_count();
        // Zeros have no direction.
        if operator.family() != "weight_norm" {
            with_x(&case, vec![0.0; len]);
        }
        with_x(&case, scaled(1e-4));
        with_x(&case, scaled(1e4));
        with_x(
            &case,
            (0..len)
                .map(|i| if i % 100 == 0 { 6e4 } else { 0.01 })
                .collect(),
        );
    });
    // The sixth power of the largest f16, across a wide row. An f32 weight's gradient has room.
    for_each(
        [&POLY_NORM, &POLY_NORM_MUL],
        &[DType::F16],
        |operator, dtype, device| {
            let mut case = Case::new(operator, &[1, 131_072], dtype, device);
            let weight = case.arguments.len() - 2;
            for parameter in &mut case.arguments[weight..] {
                *parameter = parameter.to_dtype(DType::F32).unwrap();
            }
            case.dys[0] = (&case.dys[0] * 512.0).unwrap();
            with_x(&case, [65_504.0, -65_504.0].repeat(65_536));
        },
    );
}

#[test]
fn a_nan_reaches_only_what_depends_on_it() {
    for_each(
        records::kernels(),
        &KERNEL_DTYPES,
        |operator, dtype, device| {
            for width in [3, 8, 45, 2048] {
                let mut case = Case::new(operator, &[3, 4, width], dtype, device);
                let mut x: Vec<f32> = values(&case.arguments[0])
                    .iter()
                    .map(|&v| v as f32)
                    .collect();
                let middle = x.len() / 2;
                x[middle - 1] = f32::NAN;
                case.arguments[0] = tensor(&x, case.arguments[0].shape(), dtype, device);
                case.check(&case.everything());
            }
        },
    );
}

#[test]
fn a_sum_that_overflows_gives_nan_instead_of_a_wrong_value() {
    for_each(
        KERNELS,
        &[DType::F32, DType::BF16],
        |operator, dtype, device| {
            let mut case = Case::new(operator, &[1, 8], dtype, device);
            let huge = if operator.name.starts_with("poly_norm") {
                1e7
            } else {
                1e20
            };
            case.arguments[0] = tensor(&[huge, -huge].repeat(4), (1, 8), dtype, device);
            let y = &(operator.apply)(&case.arguments).unwrap()[0];
            assert!(values(y).iter().all(|v| v.is_nan()), "{y}");
        },
    );
}
