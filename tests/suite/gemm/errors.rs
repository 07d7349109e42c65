//! Bad arguments to the grouped product.

use candle_core::{DType, Device, Result, Tensor, Var};
use candle_fused::gemm::{GemmLayout, GroupedGemmOptions, Groups, grouped_gemm};
use candle_fused::{GeluOptions, GroupedLinearOptions, backward, check_indices, ops};

use super::case::{LAYOUTS, Product};
use crate::support::{KERNEL_DTYPES, assert_error, own_devices, random, values};

#[test]
fn bad_ends() -> Result<()> {
    for device in &own_devices() {
        let cases = [
            ([5, 2, 6], "ends must be in 5..7, got 2 at position 1"),
            ([1, 2, 7], "ends must be in 2..7, got 7 at position 2"),
            (
                [u32::MAX, 0, 3],
                "ends must be in 0..7, got 4294967295 at position 0",
            ),
        ];
        for (layout, dtype) in LAYOUTS
            .into_iter()
            .flat_map(|layout| KERNEL_DTYPES.map(|dtype| (layout, dtype)))
        {
            let product = Product::random(layout, &[1, 2, 3], 0, [8, 8], dtype, device);
            let total = random(
                9,
                if product.b.rank() == 2 {
                    vec![3, 8, 8]
                } else {
                    vec![6, 8]
                },
                DType::F32,
                device,
            );
            let before = values(&total);
            for (ends, message) in cases {
                let ends = Tensor::new(&ends, device)?;
                let fresh = GroupedGemmOptions::new()
                    .with_ends(&ends)
                    .with_bias_gradient(layout != GemmLayout::Forward);
                for options in [fresh, fresh.with_output(&total).with_accumulate(true)] {
                    let result =
                        grouped_gemm(layout, &product.a, &product.b, options).and_then(|got| {
                            if got.product[0].id() != total.id() {
                                assert!(
                                    got.product
                                        .iter()
                                        .chain(&got.bias_gradient)
                                        .flat_map(values)
                                        .all(f64::is_nan)
                                );
                            }
                            check_indices(device)
                        });
                    assert_error(result, &["grouped_gemm", message]);
                }
                assert_eq!(values(&total), before);
                if layout == GemmLayout::Forward {
                    let y = ops::grouped_linear(&product.a, &product.b, None, &ends);
                    assert_error(
                        y.and_then(|_| check_indices(device)),
                        &["grouped_linear", message],
                    );
                }
            }
            product.check(super::Form::Ends, super::Epilogue::default());
            check_indices(device)?;
        }
    }
    Ok(())
}

fn zeros(dims: &[usize]) -> Tensor {
    Tensor::zeros(dims, DType::F32, &Device::Cpu).unwrap()
}

#[test]
fn wrong_shapes_name_the_group_and_both_shapes() -> Result<()> {
    let (x, weight, plain) = (
        [zeros(&[2, 8]), zeros(&[3, 8])],
        zeros(&[2, 4, 8]),
        GroupedGemmOptions::new(),
    );
    let forward = |b: Groups, options| grouped_gemm(GemmLayout::Forward, &x, b, options).map(drop);
    assert_error(
        forward((&[zeros(&[4, 8]), zeros(&[4, 7])]).into(), plain),
        &["grouped_gemm: weight of group 1 must have shape [4, 8] to match x [3, 8], got [4, 7]"],
    );
    assert_error(
        grouped_gemm(
            GemmLayout::WeightGradient,
            &x,
            &[zeros(&[2, 4]), zeros(&[4, 4])],
            plain,
        ),
        &["x of group 1 must have shape [3, 4] to match dy [3, 8], got [4, 4]"],
    );
    assert_error(
        grouped_gemm(GemmLayout::InputGradient, &x, &weight, plain),
        &["weight of group 0 must have shape [8, 8] to match dy [2, 8], got [4, 8]"],
    );
    let (bias, outputs) = ([zeros(&[4]), zeros(&[5])], [zeros(&[2, 4]), zeros(&[2, 4])]);
    for (options, message) in [
        (
            plain.with_bias(&bias),
            "bias of group 1 must have shape [4] to match x [3, 8] and weight [4, 8], got [5]",
        ),
        (
            plain.with_output(&outputs),
            "output of group 1 must have shape [3, 4]",
        ),
        (
            plain.with_gelu_gradient(GeluOptions::new(), &outputs),
            "before_gelu of group 1 must have shape [3, 4]",
        ),
        (
            plain.with_sizes(&[3, 2]),
            "x of group 0 must have shape [3, 8] to match its size, got [2, 8]",
        ),
        (
            plain.with_sizes(&[5]),
            "x must have 1 groups, got a list of 2",
        ),
        (
            plain.with_output(&outputs[0]),
            "output must have 5 rows, got shape [2, 4]",
        ),
        (
            plain.with_bias(&bias[0]),
            "bias must have rank 2, got shape [4]",
        ),
    ] {
        assert_error(
            grouped_gemm(GemmLayout::Forward, &x, &weight, options),
            &[message],
        );
    }
    assert_error(
        forward((&[zeros(&[4, 8]), zeros(&[5, 8])]).into(), plain),
        &["weight of group 1", "[4, 8]", "[5, 8]", "one per group"],
    );

    let ends = Tensor::new(&[2u32, 5], &Device::Cpu)?;
    assert_error(
        ops::grouped_linear(&zeros(&[5, 7]), &weight, None, &ends),
        &["grouped_linear: weight of group 0 must have shape [4, 7] to match x [5, 7], got [4, 8]"],
    );
    assert_error(
        ops::grouped_linear(&zeros(&[5, 8]), &zeros(&[3, 4, 8]), None, &ends),
        &["weight must have 2 groups, got shape [3, 4, 8]"],
    );
    Ok(())
}

#[test]
fn other_bad_arguments() -> Result<()> {
    let (x, weight, ends) = (
        zeros(&[4, 4]),
        zeros(&[2, 4, 4]),
        Tensor::new(&[2u32, 4], &Device::Cpu)?,
    );
    let (plain, split) = (
        GroupedGemmOptions::new(),
        GroupedGemmOptions::new().with_sizes(&[2, 2]),
    );
    let (total, signed) = (
        Tensor::ones((4, 4), DType::F32, &Device::Cpu)?,
        ends.to_dtype(DType::I64)?,
    );
    let (transposed, overlapping) = (total.t()?, [total.narrow(0, 0, 2)?, total.narrow(0, 1, 2)?]);
    for (options, message) in [
        (plain, "must be split by sizes or ends"),
        (
            plain.with_sizes(&[]),
            "the groups must number 1 to 1024, got 0",
        ),
        (plain.with_sizes(&[0; 1025]), "got 1025"),
        (plain.with_sizes(&[usize::MAX, 5]), "at most"),
        (
            plain.with_sizes(&[2, 1]),
            "x must have 3 rows, got shape [4, 4]",
        ),
        (
            plain.with_ends(&signed),
            "ends must have dtype u32, got i64",
        ),
        (
            plain.with_ends(&ends).with_one_per_group(true),
            "split by sizes for one result per group",
        ),
        (
            plain.with_ends(&ends).with_output(&overlapping),
            "output must be packed",
        ),
        (
            split.with_accumulate(true),
            "output must be given to accumulate",
        ),
        (
            split.with_bias_gradient(true),
            "layout must be a gradient's",
        ),
        (
            split.with_output_dtype(DType::F64),
            "output must have dtype f32, f16 or bf16, got f64",
        ),
        (
            split.with_output(&total).with_output_dtype(DType::F16),
            "output must have dtype f16, got f32",
        ),
        (
            split.with_output(&x),
            "must not share storage with an input",
        ),
        (split.with_output(&overlapping), "must not overlap"),
        (split.with_output(&transposed), "output must be contiguous"),
    ] {
        assert_error(
            grouped_gemm(GemmLayout::Forward, &x, &weight, options),
            &["grouped_gemm", message],
        );
    }
    assert_eq!(values(&total), [1.0; 16]);
    assert_error(
        grouped_gemm(
            GemmLayout::WeightGradient,
            &x,
            &x,
            split.with_gelu(GeluOptions::new()),
        ),
        &["layout", "WeightGradient"],
    );
    assert_error(
        grouped_gemm(GemmLayout::Forward, &[], &[], plain),
        &["got 0"],
    );

    let half = weight.to_dtype(DType::BF16)?;
    assert_error(
        ops::grouped_linear(&x, &half, None, &ends),
        &["weight must have dtype f32, got bf16"],
    );
    assert_error(
        ops::grouped_linear(&x, &weight, Some(&half.sum(2)?), &ends),
        &["bias must have dtype f32, got bf16"],
    );
    assert_error(
        ops::grouped_linear(&x.to_dtype(DType::U8)?, &weight, None, &ends),
        &["x must have a float dtype"],
    );
    let with_gelu = GroupedLinearOptions::new().with_gelu(GeluOptions::new());
    assert_error(
        backward::grouped_linear(&x, &x, &weight, None, &ends, None, with_gelu, [true; 3]),
        &["before_gelu must be given"],
    );
    for gpu in crate::support::gpus() {
        assert_error(
            ops::grouped_linear(&x.to_device(gpu)?, &weight.to_device(gpu)?, None, &ends),
            &["ends must be on the device of x"],
        );
    }
    Ok(())
}

#[test]
fn the_general_call_cuts_no_gradient_silently() -> Result<()> {
    let (x, weight) = (zeros(&[4, 4]), Var::from_tensor(&zeros(&[1, 4, 4]))?);
    let options = GroupedGemmOptions::new().with_sizes(&[4]);
    let y = grouped_gemm(GemmLayout::Forward, &x, &weight, options)?
        .product
        .remove(0);
    assert_error(
        y.backward(),
        &["grouped_gemm has no backward pass", "grouped_linear"],
    );
    assert!(!grouped_gemm(GemmLayout::InputGradient, &x, &weight, options)?.product[0].track_op());
    Ok(())
}
