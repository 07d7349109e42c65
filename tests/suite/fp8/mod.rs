//! Linear layers in FP8, against f64 loops on operands that are rounded by the formats' definition.

mod grouped;
mod sublayers;

use candle_core::{DType, Device, Module, Result, Tensor, Var};
use candle_fused::{
    AdamW, Fp8Format, Fp8Options, Linear, Lora, Optimizer, PassGraph, checkpoint, fp8_autocast,
    loss, reuse_fp8_weights,
};

use crate::harness::unit_roundoff;
use crate::sampling::is_left_out;
use crate::sublayer::case::distance;
use crate::support::{KERNEL_DTYPES, random, tensor, values, variable};

const FORMATS: [Fp8Format; 2] = [Fp8Format::E4M3, Fp8Format::E5M2];

pub fn at_any_size() -> Fp8Options {
    Fp8Options::new().with_min_size(0, 0)
}

/// A GPU without FP8 must say so.
pub fn has_fp8(device: &Device) -> bool {
    let ones = Tensor::ones((16, 16), DType::F32, device).unwrap();
    let outcome = fp8_autocast(at_any_size(), || {
        Linear::new(ones.clone(), None).forward(&ones)
    });
    let explains = |error: &candle_core::Error| {
        assert!(error.to_string().contains("capability 8.9"), "{error}")
    };
    outcome.inspect_err(explains).is_ok()
}

fn devices() -> impl Iterator<Item = &'static Device> {
    crate::support::devices()
        .iter()
        .filter(|device| has_fp8(device))
}

/// FP8 tensor cores keep about 14 bits of a partial sum, until they add it to the f32 one.
fn sums_error(device: &Device) -> f64 {
    if device.is_cuda() { 1e-3 } else { 1e-6 }
}

fn on_kernels() -> impl Iterator<Item = (&'static Device, DType)> {
    devices().flat_map(|device| KERNEL_DTYPES.map(|dtype| (device, dtype)))
}

/// The nearest values in `format`, under the least power of two that brings the largest into its range.
fn rounded(tensor: &Tensor, format: Fp8Format) -> Vec<f64> {
    let (mantissa_bits, least_exponent, end) = match format {
        Fp8Format::E4M3 => (3.0, -6.0, 448.0),
        Fp8Format::E5M2 => (2.0, -14.0, 57344.0),
    };
    let values = values(tensor);
    let largest = values
        .iter()
        .fold(f64::MIN_POSITIVE, |most, v| most.max(v.abs()));
    let scale = (largest / end).log2().ceil().exp2();
    let nearest = |value: &f64| {
        let step = scale
            * ((value / scale).abs().log2().floor().max(least_exponent) - mantissa_bits).exp2();
        (value / step).round_ties_even() * step
    };
    values.iter().map(nearest).collect()
}

/// `a b` of row-major matrices, where each may be stored transposed.
fn product([a, b]: [&[f64]; 2], [m, n, k]: [usize; 3], transposed: [bool; 2]) -> Vec<f64> {
    let term = |i: usize, j: usize, l: usize| {
        a[if transposed[0] { l * m + i } else { i * k + l }]
            * b[if transposed[1] { j * k + l } else { l * n + j }]
    };
    (0..m * n)
        .map(|at| (0..k).map(|l| term(at / n, at % n, l)).sum())
        .collect()
}

/// The output and the gradients of `inputs`. The backward pass runs outside the scope.
fn passes(
    options: Option<Fp8Options>,
    forward: impl FnOnce() -> Result<Tensor>,
    dy: &Tensor,
    inputs: &[&Tensor],
) -> Result<Vec<Vec<f64>>> {
    let y = fp8_autocast(options, forward)?;
    let gradients = y.mul(dy)?.backward()?;
    let of = |input: &&Tensor| {
        let gradient = gradients.get(input).unwrap();
        assert_eq!(
            (gradient.dims(), gradient.dtype()),
            (input.dims(), input.dtype())
        );
        values(gradient)
    };
    Ok([values(&y)]
        .into_iter()
        .chain(inputs.iter().map(of))
        .collect())
}

/// With the identity as the other operand, each product shows one copy's values exactly.
#[test]
fn every_copy_rounds_as_its_format_says() -> Result<()> {
    const SIDE: usize = 144;
    for ((device, dtype), format) in
        on_kernels().flat_map(|place| FORMATS.map(|format| (place, format)))
    {
        // The largest value is at the end of the range, or just past it, or far from 1.
        for (case, largest) in [448.0, 450.0, 1e-20, 1e20].into_iter().enumerate() {
            if (dtype == DType::F16 && case > 1) || is_left_out((dtype, format, case)) {
                continue;
            }
            // All fractions of five bits, so with every tie, over more than either format's range.
            let value = |i: usize| {
                let size =
                    (32 + i % 32) as f32 * 2f32.powi(2 - (i / 64 % 36) as i32) / 448.0 * largest;
                if i == 77 {
                    -largest
                } else if i / 32 % 2 == 1 {
                    -size
                } else {
                    size
                }
            };
            let all = tensor(
                &Vec::from_iter((0..SIDE * SIDE).map(value)),
                (SIDE, SIDE),
                dtype,
                device,
            );
            let identity = Tensor::eye(SIDE, DType::F32, &Device::Cpu)?
                .to_dtype(dtype)?
                .to_device(device)?;
            let run = |x: &Tensor, weight: &Tensor, dy: &Tensor| {
                let (x, weight, options) = (
                    variable(x),
                    variable(weight),
                    at_any_size().with_gradient_format(format),
                );
                passes(
                    Some(options),
                    || Linear::new(weight.clone(), None).forward(&x),
                    dy,
                    &[&x, &weight],
                )
            };
            let in_dtype = |tensor: &Tensor, format| {
                let exact = Tensor::new(rounded(tensor, format), &Device::Cpu).unwrap();
                values(&exact.to_dtype(dtype).unwrap())
            };
            let [plain, turned] =
                [all.clone(), all.t()?].map(|t| FORMATS.map(|format| in_dtype(&t, format)));
            let (what, own) = (
                format!("{format:?}, {largest} in {dtype:?} on {device:?}"),
                usize::from(format == FORMATS[1]),
            );
            let [as_x, as_weight, as_dy] = [
                run(&all, &identity, &identity)?,
                run(&identity, &all, &identity)?,
                run(&identity, &identity, &all)?,
            ];
            assert!(as_x[0] == plain[0] && as_x[2] == plain[0], "x; {what}");
            assert!(
                as_weight[0] == turned[0] && as_weight[1] == plain[0],
                "the weight; {what}"
            );
            assert!(
                as_dy[1] == plain[own] && as_dy[2] == turned[own],
                "dy; {what}"
            );
        }
    }
    Ok(())
}

#[test]
fn all_three_products_match_f64() -> Result<()> {
    let shapes = [[1, 16, 16], [37, 48, 80], [129, 208, 32], [300, 64, 144]];
    for ((device, dtype), (case, [rows, inputs, outputs])) in on_kernels().flat_map(|place| {
        shapes
            .into_iter()
            .enumerate()
            .map(move |shape| (place, shape))
    }) {
        if is_left_out((dtype, case)) {
            continue;
        }
        // The cases differ in strides, offsets, the parameters' dtype and what is frozen too.
        let (format, own) = (
            FORMATS[case % 2],
            if case == 2 { DType::F32 } else { dtype },
        );
        let pool = variable(&random(0, (rows, inputs + case), dtype, device));
        let x = pool.narrow(1, case, inputs)?;
        let stored = (random(1, (outputs, inputs), own, device) * 0.1)?;
        let weight = if case == 3 { stored } else { variable(&stored) };
        let bias = variable(&random(2, outputs, dtype, device).to_dtype(own)?);
        let dy = random(3, (outputs, rows), dtype, device).t()?;
        let layer = Linear::new(weight.clone(), Some(bias.clone()));
        let tracked = &[&pool, &bias, &weight][..if case == 3 { 2 } else { 3 }];
        let got = passes(
            Some(at_any_size().with_gradient_format(format)),
            || layer.forward(&x),
            &dy,
            tracked,
        )?;

        let [x8, w8, dy8] = [
            rounded(&x, FORMATS[0]),
            rounded(&weight, FORMATS[0]),
            rounded(&dy, format),
        ];
        let mut y = product([&x8, &w8], [rows, outputs, inputs], [false, true]);
        y.iter_mut()
            .zip(values(&bias).iter().cycle())
            .for_each(|(y, bias)| *y += bias);
        let dx = product([&dy8, &w8], [rows, inputs, outputs], [false; 2]);
        let dpool = dx
            .chunks(inputs)
            .flat_map(|row| [&vec![0.0; case], row].concat())
            .collect();
        let dbias = product(
            [&vec![1.0; rows], &values(&dy)],
            [1, outputs, rows],
            [false; 2],
        );
        let dweight = product([&dy8, &x8], [outputs, inputs, rows], [true, false]);
        let most = unit_roundoff(dtype) + sums_error(device);
        for (i, (got, expected)) in got.iter().zip([y, dpool, dbias, dweight]).enumerate() {
            let error = distance(got, &expected);
            assert!(
                error < most,
                "result {i} of case {case} in {dtype:?} on {device:?}: {error}"
            );
        }
    }
    Ok(())
}

#[test]
fn an_adapter_keeps_its_precision_and_a_checkpoint_its_scope() -> Result<()> {
    for (device, dtype) in on_kernels() {
        let [x, dy] = [0, 1].map(|seed| variable(&random(seed, (2, 21, 32), dtype, device)));
        let [a, b] =
            [(3, 32), (32, 3)].map(|shape| variable(&random(2, shape, DType::F32, device)));
        let weight = variable(&random(4, (32, 32), dtype, device));
        let layer =
            Linear::new(weight.clone(), None).with_lora(Lora::new(a.clone(), b.clone(), 0.1)?)?;
        let (inputs, dy) = ([&x, &weight, &a, &b], dy.detach());
        let [plain, fp8] = [None, Some(at_any_size())]
            .map(|options| passes(options, || layer.forward(&x), &dy, &inputs).unwrap());
        let errors = Vec::from_iter(
            fp8.iter()
                .zip(&plain)
                .map(|(fp8, plain)| distance(fp8, plain)),
        );
        assert!(
            errors[..3].iter().all(|error| (0.02..0.06).contains(error)) && errors[3..] == [0.0; 2],
            "{errors:?}"
        );
        let recomputed = passes(
            Some(at_any_size()),
            || checkpoint(&x, move |x| layer.forward(x)),
            &dy,
            &inputs,
        )?;
        assert!(recomputed == fp8);
    }
    Ok(())
}

#[test]
fn zeros_infinities_and_nans_reach_what_they_do_without_fp8() -> Result<()> {
    let cases = [0.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN];
    for ((device, dtype), special) in
        on_kernels().flat_map(|place| cases.map(|special| (place, special)))
    {
        for (place, format) in [
            (0, FORMATS[0]),
            (1, FORMATS[0]),
            (2, FORMATS[0]),
            (2, FORMATS[1]),
        ] {
            if is_left_out((dtype, special.to_bits(), place, format)) {
                continue;
            }
            let [x, weight, dy] = [0, 1, 2].map(|i| {
                let mut all: Vec<f32> = values(&random(i, 1024, dtype, &Device::Cpu))
                    .iter()
                    .map(|&v| v as f32)
                    .collect();
                match (i == place, special == 0.0) {
                    (true, true) => all.fill(0.0),
                    (true, false) => all[37] = special,
                    _ => {}
                }
                variable(&tensor(&all, (32, 32), dtype, device))
            });
            let [plain, fp8] =
                [None, Some(at_any_size().with_gradient_format(format))].map(|options| {
                    let forward = || Linear::new(weight.clone(), None).forward(&x);
                    passes(options, forward, &dy.detach(), &[&x, &weight])
                        .unwrap()
                        .concat()
                });
            for (plain, fp8) in plain.iter().zip(fp8) {
                let agrees = match plain.is_finite() {
                    true => (plain - fp8).abs() < 2.5 && (*plain != 0.0 || fp8 == 0.0),
                    false => !fp8.is_finite(),
                };
                assert!(
                    agrees,
                    "{fp8} for {plain}, with {special} in operand {place} in {dtype:?} on {device:?}"
                );
            }
        }
    }
    Ok(())
}

#[test]
fn small_or_odd_layers_and_f64_keep_their_bits() -> Result<()> {
    let options = Fp8Options::new().with_min_size(32, 8);
    for device in devices() {
        for ([rows, inputs, outputs], dtype, applies) in [
            ([16, 80, 80], DType::BF16, true),
            // It is within the bounds, but too near them for a layer by itself.
            ([16, 64, 64], DType::BF16, false),
            ([7, 320, 320], DType::BF16, false),
            ([99, 16, 320], DType::BF16, false),
            ([99, 320, 16], DType::BF16, false),
            ([16, 88, 80], DType::BF16, false),
            ([16, 80, 88], DType::BF16, false),
            ([16, 80, 80], DType::F64, false),
        ] {
            let (x, layer) = (
                random(0, (rows, inputs), dtype, device),
                Linear::new(random(1, (outputs, inputs), dtype, device), None),
            );
            let run = || values(&layer.forward(&x).unwrap());
            assert_eq!(
                fp8_autocast(options, run) != run(),
                applies,
                "{rows}, {inputs}, {outputs}"
            );
            assert_eq!(fp8_autocast(options, || fp8_autocast(None, run)), run());
        }
        let (empty, layer) = (
            Tensor::zeros((0, 32), DType::F32, device)?,
            Linear::new(random(1, (32, 32), DType::F32, device), None),
        );
        assert_eq!(
            fp8_autocast(at_any_size(), || layer.forward(&empty))?.dims(),
            [0, 32]
        );
    }
    Ok(())
}

#[test]
#[cfg_attr(feature = "cuda", ignore = "run by pass_graph::on_a_gpu")]
fn reused_weights_give_the_same_bits_through_steps_and_replays() -> Result<()> {
    for (device, dtype) in on_kernels() {
        let train = || {
            let weight = Var::from_tensor(&random(0, (48, 32), dtype, device))?;
            let layer = Linear::new(weight.as_tensor().clone(), None);
            let mut optimizer = AdamW::new_lr(vec![weight.clone()], 0.1)?;
            let target = random(9, (20, 48), dtype, device);
            let mut graph = PassGraph::new(|x: &Tensor| loss::mse(&layer.forward(x)?, &target));
            for batch in 1..=8 {
                let x = random(batch, (20, 32), dtype, device);
                let passes = fp8_autocast(at_any_size(), || graph.run(&x))?;
                optimizer.accumulate(&passes.gradients, 0.5)?;
                if batch % 2 == 0 {
                    optimizer.step(&Default::default())?;
                }
            }
            assert_eq!(graph.is_recorded(), device.is_cuda());
            Result::Ok(values(&weight))
        };
        assert_eq!(
            reuse_fp8_weights(train)?,
            train()?,
            "{dtype:?} on {device:?}"
        );
    }
    Ok(())
}

#[test]
fn a_weight_that_was_set_is_converted_again() -> Result<()> {
    for device in devices() {
        let weight = candle_core::Var::ones((16, 16), DType::F32, device)?;
        let (layer, x) = (
            Linear::new(weight.as_detached_tensor(), None),
            Tensor::ones(16, DType::F32, device)?,
        );
        let run = || values(&fp8_autocast(at_any_size(), || layer.forward(&x)).unwrap());
        assert_eq!(run(), [16.0; 16]);
        weight.set(&(weight.as_tensor() * 1024.0)?)?;
        assert_eq!(run(), [16384.0; 16]);
    }
    Ok(())
}

#[test]
fn a_reused_weight_follows_var_set() -> Result<()> {
    for device in devices() {
        let weight = Var::ones((16, 16), DType::F32, device)?;
        let layer = Linear::new(weight.as_tensor().clone(), None);
        let x = Tensor::ones(16, DType::F32, device)?;
        let run = || values(&fp8_autocast(at_any_size(), || layer.forward(&x)).unwrap());
        reuse_fp8_weights(|| {
            assert_eq!(run(), [16.0; 16]);
            weight.set(&(weight.as_tensor() * 1024.0)?)?;
            assert_eq!(run(), [16384.0; 16]);
            Result::Ok(())
        })?;
    }
    Ok(())
}
