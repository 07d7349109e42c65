//! grouped_linear, in the graph and as `forward::*` and `backward::*`.

use candle_core::{DType, Device, Result, Tensor};
use candle_fused::{GeluOptions, GroupedLinearOptions, backward, forward, ops};
use testkit::reference::Row;

use super::case::{LAYOUTS, Product, ends_of, gelu};
use crate::environment::rerun;
use crate::harness::exact;
use crate::sampling::thinned;
use crate::support::{
    ALL_DTYPES, assert_close, finite_differences, gradient, own_devices, random, values, variable,
};

fn all_options() -> [GroupedLinearOptions; 3] {
    let (plain, tanh) = (GroupedLinearOptions::new(), GeluOptions::new());
    [
        plain,
        plain.with_gelu(tanh),
        plain.with_gelu(tanh.with_erf(true)),
    ]
}

#[test]
fn both_passes_match_f64() -> Result<()> {
    let sizes = [70, 0, 1, 140];
    for device in &own_devices() {
        for (dtype, [k, n]) in
            thinned(ALL_DTYPES, 4).flat_map(|dtype| [(dtype, [72, 40]), (dtype, [9, 5])])
        {
            let product = Product::random(LAYOUTS[0], &sizes, 3, [k, n], dtype, device);
            let (x, weight, ends) = (&product.a, &product.b, ends_of(&sizes, device));
            let dy = random(7, (214, n), dtype, device);
            let wide = if dtype == DType::F64 {
                dtype
            } else {
                DType::F32
            };
            for (options, bias_dtype) in all_options().into_iter().zip([dtype, wide, dtype]) {
                let bias = random(8, (4, n), bias_dtype, device);
                let (y, before_gelu) =
                    forward::grouped_linear(x, weight, Some(&bias), &ends, options)?;
                let (biases, mut expected) = (exact(&bias), product.exact().to_vec());
                let groups = (0..4).flat_map(|group| vec![group; sizes[group]]);
                for (row, group) in expected.chunks_mut(n).zip(groups) {
                    (0..n).for_each(|j| row[j] = row[j] + biases[group * n + j]);
                }
                product.compare(
                    "the sum",
                    &[before_gelu.clone().unwrap_or(y.clone())],
                    &expected,
                );
                let mut dz = dy.clone();
                if let (Some(form), Some(seen)) = (options.gelu, &before_gelu) {
                    let expected: Row = exact(seen)
                        .into_iter()
                        .map(|z| gelu(form.erf, z, dtype)[0])
                        .collect();
                    product.compare("y", std::slice::from_ref(&y), &expected);
                    dz = if form.erf {
                        backward::gelu_erf(&dy, seen)?
                    } else {
                        backward::gelu(&dy, seen)?
                    };
                }
                let dx = Product::new(LAYOUTS[1], dz.clone(), weight.clone(), &sizes);
                let dweight = Product::new(LAYOUTS[2], dz.clone(), x.clone(), &sizes);
                let dbias = dweight.column_sums(&exact(&dz), n);

                for mask in thinned(0..8, 3) {
                    let (needs_grad, arguments) =
                        ([1, 2, 4].map(|bit| mask & bit != 0), [x, weight, &bias]);
                    let gradients = backward::grouped_linear(
                        &dy,
                        x,
                        weight,
                        Some(&bias),
                        &ends,
                        before_gelu.as_ref(),
                        options,
                        needs_grad,
                    )?;
                    let leaves = [0, 1, 2].map(|i| {
                        if needs_grad[i] {
                            variable(arguments[i])
                        } else {
                            arguments[i].clone()
                        }
                    });
                    let tracked = ops::grouped_linear_with(
                        &leaves[0],
                        &leaves[1],
                        Some(&leaves[2]),
                        &ends,
                        options,
                    )?;
                    assert_eq!(
                        (values(&tracked), tracked.track_op()),
                        (values(&y), mask != 0)
                    );
                    let store = (tracked * &dy)?.backward()?;
                    for (i, (product, expected)) in [
                        (&dx, dx.exact()),
                        (&dweight, dweight.exact()),
                        (&dweight, &dbias),
                    ]
                    .into_iter()
                    .enumerate()
                    {
                        assert_eq!(
                            gradients[i].as_ref().map(values),
                            store.get(&leaves[i]).map(values)
                        );
                        assert_eq!(gradients[i].is_some(), needs_grad[i]);
                        let Some(got) = &gradients[i] else { continue };
                        assert_eq!(
                            (got.dims(), got.dtype(), got.track_op()),
                            (arguments[i].dims(), arguments[i].dtype(), false)
                        );
                        product.compare("a gradient", std::slice::from_ref(got), expected);
                    }
                }
            }
        }
    }
    Ok(())
}

#[test]
fn an_empty_expert_and_rows_past_the_last() -> Result<()> {
    for device in &own_devices() {
        for dtype in ALL_DTYPES {
            let ones = |dims: &[usize]| variable(&Tensor::ones(dims, dtype, device).unwrap());
            let (x, weight) = (ones(&[4, 8]), ones(&[3, 8, 8]));
            let y = ops::grouped_linear(&x, &weight, None, &Tensor::new(&[2u32, 2, 3], device)?)?;
            let rows = [[8.0; 8], [8.0; 8], [8.0; 8], [0.0; 8]].concat();
            assert_close(&y, &rows, 0.0);
            assert_close(&gradient(&y, &x), &rows, 0.0);
            assert_close(
                &gradient(&y, &weight),
                &[[2.0; 64], [0.0; 64], [1.0; 64]].concat(),
                0.0,
            );

            let y = ops::grouped_linear(
                &Tensor::zeros((0, 8), dtype, device)?,
                &weight,
                None,
                &Tensor::new(&[0u32; 3], device)?,
            )?;
            assert_close(&gradient(&y.sum_all()?, &weight), &[0.0; 192], 0.0);
        }
    }
    Ok(())
}

/// A squared norm of y, or of its gradient, as a function of all three arguments in one vector.
fn check_by_finite_differences(second_order: bool) {
    for options in all_options() {
        let loss = |point: &Tensor| -> Result<Tensor> {
            let (x, weight, bias) = (
                point.narrow(0, 0, 15)?.reshape((5, 3))?,
                point.narrow(0, 15, 18)?.reshape((3, 2, 3))?,
                point.narrow(0, 33, 6)?.reshape((3, 2))?,
            );
            let ends = ends_of(&[3, 0, 1], point.device());
            let loss = ops::grouped_linear_with(&x, &weight, Some(&bias), &ends, options)?
                .sqr()?
                .sum_all()?;
            if second_order {
                gradient(&loss, point).sqr()?.sum_all()
            } else {
                Ok(loss)
            }
        };
        let expected =
            finite_differences(&values(&random(0, 39, DType::F64, &Device::Cpu)), |moved| {
                values(&loss(&variable(&Tensor::new(moved, &Device::Cpu).unwrap())).unwrap())[0]
            });
        let largest = expected.iter().fold(0.0, |largest, v| v.abs().max(largest));
        for device in &own_devices() {
            let point = variable(&random(0, 39, DType::F32, device));
            assert_close(
                &gradient(&loss(&point).unwrap(), &point),
                &expected,
                1e-5 * largest,
            );
        }
    }
}

#[test]
fn gradients_match_finite_differences() {
    check_by_finite_differences(false);
    rerun(
        &["gemm::linear::second_order"],
        &[("CANDLE_GRAD_DO_NOT_DETACH", "1")],
    );
}

#[test]
#[ignore = "run by gradients_match_finite_differences"]
fn second_order() {
    check_by_finite_differences(true);
}
