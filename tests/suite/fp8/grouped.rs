//! The grouped GEMM and the experts in FP8.

use std::collections::HashMap;

use candle_core::{DType, Device, Module, Result, Tensor};
use candle_fused::sublayer::MixtureOfExperts;
use candle_fused::{
    GeluOptions, GroupedLinearOptions, MoeConfig, RmsNorm, VarBuilder, check_indices, fp8_autocast,
    ops,
};

use super::{FORMATS, at_any_size, passes, product, rounded, sums_error};
use crate::harness::unit_roundoff;
use crate::sampling::is_left_out;
use crate::sublayer::case::distance;
use crate::support::{assert_error, own_devices, random, values, variable};

/// Other GPUs keep their groups in the input's dtype.
fn on_kernels() -> impl Iterator<Item = (&'static Device, DType)> {
    let has_kernel = cfg!(hopper) && std::env::var("CANDLE_FUSED_GEMM").is_err();
    super::on_kernels().filter(move |(device, _)| device.is_cpu() || has_kernel)
}

#[test]
fn all_three_products_match_f64() -> Result<()> {
    let many = Vec::from_iter((0..1024).map(|group| group * 7 % 3));
    // Each has its groups' sizes, the rows past them, K and N.
    let cases: [(&[usize], usize, usize, usize); 7] = [
        (&[37, 0, 1, 150, 16], 5, 48, 80),
        (&[700], 0, 656, 32),
        (&[0, 130, 300, 0], 140, 272, 272),
        (&[0, 0], 3, 16, 16),
        (&many, 0, 16, 32),
        // Sums that are promoted many times.
        (&[20, 70], 0, 14352, 16),
        (&[9000, 513], 0, 16, 16),
    ];
    for (case, (sizes, spare, k, n)) in cases.into_iter().enumerate() {
        for (device, dtype) in on_kernels().filter(|(_, dtype)| !is_left_out((case, *dtype))) {
            let (format, used) = (FORMATS[case % 2], sizes.iter().sum::<usize>());
            let ends = Vec::from_iter(
                (1..=sizes.len()).map(|count| sizes[..count].iter().sum::<usize>() as u32),
            );
            // The rows past the groups are large, and must not set a scale.
            let draw = |seed, width| {
                let sizes = Tensor::from_iter(
                    (0..used + spare).map(|row| if row < used { 1f32 } else { 4096.0 }),
                    device,
                )?;
                random(seed, (used + spare, width), DType::F32, device)
                    .broadcast_mul(&sizes.unsqueeze(1)?)?
                    .to_dtype(dtype)
            };
            let (x, dy, on_device) = (
                variable(&draw(0, k)?),
                draw(1, n)?,
                Tensor::new(&ends[..], device)?,
            );
            let weight = variable(&(random(2, (sizes.len(), n, k), dtype, device) * 0.1)?);
            let bias = variable(&random(3, (sizes.len(), n), dtype, device));
            let forward = || ops::grouped_linear(&x, &weight, Some(&bias), &on_device);
            let got = passes(
                Some(at_any_size().with_gradient_format(format)),
                forward,
                &dy,
                &[&x, &weight, &bias],
            )?;

            let (x8, w8) = (
                rounded(&x.narrow(0, 0, used)?, FORMATS[0]),
                rounded(&weight, FORMATS[0]),
            );
            let (dy8, dy, bias) = (
                rounded(&dy.narrow(0, 0, used)?, format),
                values(&dy),
                values(&bias),
            );
            let mut expected: [Vec<f64>; 4] = Default::default();
            for (group, (&rows, &end)) in sizes.iter().zip(&ends).enumerate() {
                let start = end as usize - rows;
                let (x8, dy8, w8) = (&x8[start * k..], &dy8[start * n..], &w8[group * n * k..]);
                let y = product([x8, w8], [rows, n, k], [false, true]);
                expected[0].extend(
                    y.iter()
                        .zip(bias[group * n..][..n].iter().cycle())
                        .map(|(y, bias)| y + bias),
                );
                expected[1].extend(product([dy8, w8], [rows, k, n], [false; 2]));
                expected[2].extend(product([dy8, x8], [n, k, rows], [true, false]));
                expected[3].extend(product(
                    [&vec![1.0; rows], &dy[start * n..]],
                    [1, n, rows],
                    [false; 2],
                ));
            }
            for (i, (got, mut expected)) in got.iter().zip(expected).enumerate() {
                expected.resize(got.len(), 0.0);
                let (error, most) = (
                    distance(got, &expected),
                    unit_roundoff(dtype) + sums_error(device),
                );
                assert!(
                    *got == expected || error < most,
                    "result {i} of case {case} in {dtype:?} on {device:?}: {error}"
                );
            }
        }
    }
    Ok(())
}

#[test]
fn gelu_follows_the_product() -> Result<()> {
    for (device, dtype) in on_kernels() {
        let (x, weight) = (
            variable(&random(0, (40, 32), dtype, device)),
            variable(&random(1, (2, 48, 32), dtype, device)),
        );
        let (ends, dy) = (
            Tensor::new(&[9u32, 40], device)?,
            random(2, (40, 48), dtype, device),
        );
        let gelu = GroupedLinearOptions::new().with_gelu(GeluOptions::new());
        let together = || ops::grouped_linear_with(&x, &weight, None, &ends, gelu);
        let apart = || ops::gelu(&ops::grouped_linear(&x, &weight, None, &ends)?);
        let together = passes(Some(at_any_size()), together, &dy, &[&x, &weight])?;
        let apart = passes(Some(at_any_size()), apart, &dy, &[&x, &weight])?;
        assert!(
            together
                .iter()
                .zip(&apart)
                .all(|(a, b)| distance(a, b) < unit_roundoff(dtype) + 1e-5)
        );
    }
    Ok(())
}

#[test]
fn bad_ends_are_an_error() -> Result<()> {
    for device in own_devices().iter().filter(|device| super::has_fp8(device)) {
        let (x, weight) = (
            random(0, (40, 32), DType::BF16, device),
            variable(&random(1, (2, 48, 32), DType::BF16, device)),
        );
        for ends in [[30u32, 20], [10, 41], [u32::MAX, 3]] {
            let forward = || ops::grouped_linear(&x, &weight, None, &Tensor::new(&ends, device)?);
            let both = || {
                fp8_autocast(at_any_size(), forward)?
                    .backward()
                    .and_then(|_| check_indices(device))
            };
            assert_error(both(), &["grouped_linear", "ends"]);
        }
    }
    Ok(())
}

#[test]
fn experts_are_near_their_plain_selves_and_recompute_the_same() -> Result<()> {
    const EXPERTS: usize = 5;
    for (device, dtype) in on_kernels() {
        let mut shapes = vec![("gate".to_string(), [EXPERTS, 32])];
        for expert in 0..EXPERTS {
            shapes.extend(
                [("w1", [48, 32]), ("w3", [48, 32]), ("w2", [32, 48])]
                    .map(|(name, dims)| (format!("experts.{expert}.{name}"), dims)),
            );
        }
        let draw = |seed: usize, dims: &[usize], size| {
            variable(
                &random(seed as u64, dims, dtype, device)
                    .affine(size, -0.25 * size)
                    .unwrap(),
            )
        };
        let weights = Vec::from_iter(
            shapes
                .iter()
                .enumerate()
                .map(|(i, (name, dims))| (format!("{name}.weight"), draw(i, dims, 0.15))),
        );
        let vb = VarBuilder::from_tensors(HashMap::from_iter(weights.clone()), dtype, device);
        let moe = candle_fused::moe(MoeConfig::mixtral(32, 48, EXPERTS, 2), vb)?;
        let (x, dy) = (
            draw(100, &[150, 32], 1.0),
            draw(101, &[150, 32], 1.0).detach(),
        );
        let inputs = Vec::from_iter(weights.iter().map(|(_, weight)| weight).chain([&x]));

        let [plain, fp8] = [None, Some(at_any_size())]
            .map(|options| passes(options, || moe.forward(&x), &dy, &inputs).unwrap());
        let errors = Vec::from_iter(
            fp8.iter()
                .zip(&plain)
                .map(|(fp8, plain)| distance(fp8, plain)),
        );
        assert!(
            errors.iter().all(|error| (0.02..0.12).contains(error)),
            "{errors:?} in {dtype:?} on {device:?}"
        );

        let norm = RmsNorm::new(Tensor::ones(32, dtype, device)?, 1e-5);
        let [plain, kept, recomputed] = [
            (None, false),
            (Some(at_any_size()), false),
            (Some(at_any_size()), true),
        ]
        .map(|(options, recomputes)| {
            let layer = MixtureOfExperts::new(norm.clone(), moe.clone())
                .unwrap()
                .with_checkpointing(recomputes);
            passes(options, || layer.forward(&x), &dy, &inputs).unwrap()
        });
        assert!(kept == recomputed && (0.02..0.12).contains(&distance(&kept[2], &plain[2])));
    }
    Ok(())
}
