//! Log-probabilities and divergences, against their definitions in f64.

use candle_core::{DType, Device, Result, Tensor};
use candle_fused::loss::{self, DivergenceOptions, KlDivOptions, LogProbOptions, Reduction};
use candle_fused::{backward, check_indices, forward};

use crate::sampling::by_size;
use crate::sublayer::case::{distance, rounding};
use crate::support::{
    ALL_DTYPES, assert_close, assert_error, everywhere, finite_differences, own_devices, random,
    tensor, values, variable,
};

/// Rows, width and vocabulary. The last takes a block several steps.
fn shapes() -> impl Iterator<Item = [usize; 3]> {
    [[7, 16, 37], [5, 8, 1], [70, 24, 1000], [4, 8, 40_003]]
        .into_iter()
        .take(by_size([4, 4, 3]))
}

/// Small whole numbers over 4, so that every dtype has the logits exactly, and errors are the kernels'.
fn head(seed: u64, [rows, width, vocab]: [usize; 3], dtype: DType, device: &Device) -> [Tensor; 2] {
    [(seed, rows), (seed + 1, vocab)].map(|(seed, count)| {
        let drawn = values(&random(seed, (count, width), DType::F32, &Device::Cpu));
        let coarse = Vec::from_iter(
            drawn
                .iter()
                .map(|value| (2.0 * value).round().clamp(-3.0, 3.0) as f32 / 4.0),
        );
        tensor(&coarse, (count, width), dtype, device)
    })
}

fn wide(tensor: &Tensor) -> Tensor {
    tensor
        .detach()
        .to_device(&Device::Cpu)
        .unwrap()
        .to_dtype(DType::F64)
        .unwrap()
}

/// The softmax, from its definition.
fn distribution(
    [hidden, weight]: &[Tensor; 2],
    cap: Option<f64>,
    temperature: f64,
) -> Result<Tensor> {
    let logits = hidden.matmul(&weight.t()?)?;
    let capped = cap.map_or(Ok(logits.clone()), |cap| (&logits / cap)?.tanh()? * cap)?;
    let powers = (capped / temperature)?.exp()?;
    powers.broadcast_div(&powers.sum_keepdim(1)?)
}

#[track_caller]
fn assert_near(got: &Tensor, exact: &Tensor, most: f64, what: &str) {
    assert_eq!(got.dims(), exact.dims(), "{what}");
    let (got, exact) = (values(got), values(exact));
    let is_zero = got.iter().chain(&exact).all(|value| value.abs() < 1e-6);
    assert!(
        is_zero || distance(&got, &exact) < most,
        "{}; {what}",
        distance(&got, &exact)
    );
}

/// The logits' gradient is rounded, then summed over the vocabulary in f32, and rounded again.
fn gradient_error(dtype: DType, [.., vocab]: [usize; 3]) -> f64 {
    2.0 * (rounding(dtype) + (vocab as f64).sqrt() * rounding(DType::F32)) + 1e-5
}

#[test]
fn log_probabilities_and_entropies_agree_with_f64() -> Result<()> {
    let plain = LogProbOptions::new();
    let all = plain
        .with_entropy(true)
        .with_temperature(0.7)
        .with_soft_cap(3.0)
        .with_chunk_rows(3);
    for device in &own_devices() {
        for (dtype, dims) in ALL_DTYPES
            .into_iter()
            .flat_map(|dtype| shapes().map(move |dims| (dtype, dims)))
        {
            for options in [
                plain,
                plain.with_entropy(true),
                all,
                all.with_entropy(false),
            ] {
                check_log_probs(dims, options, dtype, device)?;
            }
        }
    }
    Ok(())
}

fn check_log_probs(
    dims: [usize; 3],
    options: LogProbOptions,
    dtype: DType,
    device: &Device,
) -> Result<()> {
    let (what, [rows, _, vocab]) = (format!("{dims:?} {options:?} {dtype:?} {device:?}"), dims);
    let inputs = head(0, dims, dtype, device).each_ref().map(variable);
    let classes = Tensor::from_iter(
        (0..rows).map(|row| ((vocab - 1 + row * 11) % vocab) as i64),
        &Device::Cpu,
    )?;
    let is_kept = Tensor::from_iter((0..rows).map(|row| u8::from(row % 4 != 1)), &Device::Cpu)?;
    let targets = is_kept
        .where_cond(&classes, &Tensor::full(-100i64, rows, &Device::Cpu)?)?
        .to_device(device)?;
    let output_dtype = if dtype == DType::F64 {
        dtype
    } else {
        DType::F32
    };
    let [dlog_probs, dentropy] = [8, 9].map(|seed| random(seed, rows, output_dtype, device));
    let dentropy = options.entropy.then_some(&dentropy);

    let precise = inputs.each_ref().map(|input| variable(&wide(input)));
    let (p, kept) = (
        distribution(&precise, options.soft_cap, options.temperature)?,
        wide(&is_kept),
    );
    let log_probs = (p.log()?.gather(&classes.unsqueeze(1)?, 1)?.squeeze(1)? * &kept)?;
    let entropy = ((&p * p.log()?)?.sum(1)?.neg()? * &kept)?;
    let of_entropy = &entropy * dentropy.map_or(kept.zeros_like()?, wide);
    let exact = ((&log_probs * wide(&dlog_probs))? + of_entropy?)?.backward()?;

    // Under a frozen head, the forward pass computes the gradient.
    for weight in [inputs[1].clone(), inputs[1].detach()] {
        let output = loss::linear_log_probs_with(&inputs[0], &weight, &targets, options)?;
        assert_near(&output.log_probs, &log_probs, 1e-5, &what);
        let mut total = (output.log_probs * &dlog_probs)?;
        if let Some(dentropy) = dentropy {
            assert_near(output.entropy.as_ref().unwrap(), &entropy, 1e-5, &what);
            total = (total + output.entropy.unwrap() * dentropy)?;
        }
        // The second pass has nothing saved.
        for gradients in [total.backward()?, total.backward()?] {
            for (input, precise) in [&inputs[0], &weight]
                .into_iter()
                .zip(&precise)
                .filter(|pair| pair.0.track_op())
            {
                assert_near(
                    gradients.get(input).unwrap(),
                    exact.get(precise).unwrap(),
                    gradient_error(dtype, dims),
                    &what,
                );
            }
        }
    }
    let [dhidden, dweight] = backward::linear_log_probs(
        &dlog_probs,
        dentropy,
        &inputs[0],
        &inputs[1],
        &targets,
        options,
        [false, true],
    )?;
    assert!(dhidden.is_none());
    assert_near(
        &dweight.unwrap(),
        exact.get(&precise[1]).unwrap(),
        gradient_error(dtype, dims),
        &what,
    );
    Ok(())
}

#[test]
fn divergences_agree_with_f64() -> Result<()> {
    for device in &own_devices() {
        for (dtype, dims) in ALL_DTYPES
            .into_iter()
            .flat_map(|dtype| shapes().map(move |dims| (dtype, dims)))
        {
            let mask = Tensor::from_iter((0..dims[0]).map(|row| u8::from(row % 3 != 1)), device)?;
            for (beta, reduction) in [
                (0.0, Reduction::None),
                (1.0, Reduction::Sum),
                (0.3, Reduction::Mean),
            ] {
                let plain = DivergenceOptions::jensen_shannon(beta);
                check_divergence(dims, &plain, dtype, device)?;
                let all = plain
                    .with_temperature(2.0)
                    .with_soft_caps(Some(3.0), Some(5.0))
                    .with_chunk_rows(3);
                check_divergence(
                    dims,
                    &all.with_mask(mask.clone()).with_reduction(reduction),
                    dtype,
                    device,
                )?;
            }
        }
    }
    Ok(())
}

fn check_divergence(
    dims: [usize; 3],
    options: &DivergenceOptions,
    dtype: DType,
    device: &Device,
) -> Result<()> {
    let what = format!("{dims:?} {options:?} {dtype:?} {device:?}");
    let student = head(0, dims, dtype, device).each_ref().map(variable);
    let teacher = head(2, [dims[0], 16, dims[2]], dtype, device);

    let precise = student.each_ref().map(|input| variable(&wide(input)));
    let s = distribution(&precise, options.soft_caps[0], options.temperature)?;
    let t = distribution(
        &teacher.each_ref().map(wide),
        options.soft_caps[1],
        options.temperature,
    )?;
    let kl = |from: &Tensor, to: &Tensor| (from * (from / to)?.log()?)?.sum(1);
    let rows = match options.beta {
        0.0 => kl(&t, &s)?,
        1.0 => kl(&s, &t)?,
        beta => {
            let mixture = ((&t * beta)? + (&s * (1.0 - beta))?)?;
            ((kl(&t, &mixture)? * beta)? + (kl(&s, &mixture)? * (1.0 - beta))?)?
        }
    };
    let kept = options.mask.as_ref().map_or(rows.ones_like()?, wide);
    let expected = match options.reduction {
        Reduction::None => (rows * kept)?,
        Reduction::Sum => (rows * kept)?.sum_all()?,
        _ => ((rows * &kept)?.sum_all()? / kept.sum_all()?)?,
    };

    let (own, other) = (student.each_ref(), teacher.each_ref());
    let loss = loss::linear_divergence(own, other, options)?;
    assert_near(&loss, &expected, 2e-5, &what);
    // As a loss scale does, it keeps a mean's gradients normal numbers in f16.
    let size = if options.reduction == Reduction::Mean {
        1024.0
    } else {
        4.0
    };
    let dy = random(8, loss.shape(), loss.dtype(), device).affine(1.0, size)?;
    let (gradients, exact) = (
        (&loss * &dy)?.backward()?,
        (expected * wide(&dy))?.backward()?,
    );
    let saved = forward::linear_divergence(own, other, options, [true, false])?.1;
    let by_hand = backward::linear_divergence(&dy, own, other, &saved, options, [true; 2])?;
    for ((input, precise), by_hand) in student.iter().zip(&precise).zip(by_hand) {
        for got in [gradients.get(input).unwrap(), &by_hand.unwrap()] {
            assert_near(
                got,
                exact.get(precise).unwrap(),
                gradient_error(dtype, dims),
                &what,
            );
        }
    }
    Ok(())
}

/// Probabilities that underflow must not become NaN under a logarithm.
#[test]
fn models_that_are_sure_and_disagree_have_finite_losses() -> Result<()> {
    for (device, dtype) in everywhere() {
        let hidden = tensor(&[1.0], (1, 1), dtype, device);
        let [student, teacher] =
            [[512.0, 0.0, 0.0], [0.0, 512.0, 0.0]].map(|all| tensor(&all, (3, 1), dtype, device));
        let student = variable(&student);
        for (beta, expected, dweight) in [
            (0.0, 512.0, [1.0, -1.0, 0.0]),
            (1.0, 512.0, [0.0; 3]),
            (0.5, 2f64.ln(), [0.0; 3]),
        ] {
            let options = DivergenceOptions::jensen_shannon(beta);
            let loss = loss::linear_divergence([&hidden, &student], [&hidden, &teacher], &options)?;
            assert_close(&loss, &[expected], 1e-4);
            assert_close(loss.backward()?.get(&student).unwrap(), &dweight, 1e-4);
        }
        let (target, options) = (
            Tensor::new(&[1u32], device)?,
            LogProbOptions::new().with_entropy(true),
        );
        let output = loss::linear_log_probs_with(&hidden, &student, &target, options)?;
        let entropy = output.entropy.unwrap();
        assert_close(
            &Tensor::cat(&[&output.log_probs, &entropy], 0)?,
            &[-512.0, 0.0],
            1e-4,
        );
        assert_close(entropy.backward()?.get(&student).unwrap(), &[0.0; 3], 1e-4);
    }
    Ok(())
}

#[test]
fn no_rows_or_none_kept_give_zeros() -> Result<()> {
    for (device, dtype) in everywhere() {
        for rows in [0, 3] {
            let [hidden, weight] = head(0, [3, 8, 5], dtype, device);
            let (hidden, weight) = (hidden.narrow(0, 0, rows)?, variable(&weight));
            let options =
                DivergenceOptions::kl().with_mask(Tensor::zeros(rows, DType::U8, device)?);
            let teacher = (weight.detach() * 2.0)?;
            let loss = loss::linear_divergence([&hidden, &weight], [&hidden, &teacher], &options)?;
            assert_close(&loss, &[0.0], 0.0);
            assert_close(loss.backward()?.get(&weight).unwrap(), &[0.0; 40], 0.0);
            let targets = Tensor::new(&[u32::MAX; 3], device)?.narrow(0, 0, rows)?;
            assert_close(
                &loss::linear_log_probs(&hidden, &weight, &targets)?,
                &vec![0.0; rows],
                0.0,
            );
        }
    }
    Ok(())
}

#[test]
fn bad_arguments_are_named() -> Result<()> {
    for device in &own_devices() {
        let [hidden, weight] = head(0, [2, 8, 5], DType::F32, device);
        let (own, targets) = ([&hidden, &weight], Tensor::new(&[1u32, 5], device)?);
        let log_probs = |options| loss::linear_log_probs_with(&hidden, &weight, &targets, options);
        let outcome = log_probs(LogProbOptions::new()).and_then(|_| check_indices(device));
        assert_error(
            outcome,
            &["linear_log_probs", "targets", "got 5 at position 1"],
        );
        assert_error(
            log_probs(LogProbOptions::new().with_temperature(0.0)),
            &["temperature"],
        );
        let (dy, options) = (random(0, 2, DType::F32, device), LogProbOptions::new());
        let extra = backward::linear_log_probs(
            &dy,
            Some(&dy),
            &hidden,
            &weight,
            &targets,
            options,
            [true; 2],
        );
        assert_error(extra, &["dentropy"]);

        let kl = DivergenceOptions::kl;
        assert_error(
            loss::linear_divergence(own, [&hidden, &variable(&weight)], &kl()),
            &["teacher", "detached"],
        );
        let fewer = loss::linear_divergence(own, [&hidden, &weight.narrow(0, 0, 4)?], &kl());
        assert_error(fewer, &["teacher's weight", "[5, 8]", "[4, 8]"]);
        for (options, expected) in [
            (DivergenceOptions::jensen_shannon(1.5), "beta"),
            (kl().with_temperature(f64::NAN), "temperature"),
            (kl().with_soft_caps(None, Some(-1.0)), "soft_cap"),
            (kl().with_mask(targets.clone()), "mask"),
            (kl().with_chunk_rows(0), "chunk_rows"),
        ] {
            assert_error(
                loss::linear_divergence(own, own, &options),
                &["linear_divergence", expected],
            );
        }
    }
    Ok(())
}

#[test]
fn kl_div_agrees_with_its_formula() -> Result<()> {
    for (device, dtype) in everywhere() {
        for (log_target, dims) in [
            (false, [3, 21]),
            (true, [3, 21]),
            (false, [2, 64]),
            (true, [2, 64]),
        ] {
            let [inp, target] = [0, 1].map(|seed| {
                random(seed, &dims, DType::F32, device)
                    .affine(1.0, -2.0)
                    .unwrap()
            });
            let target = if log_target { target } else { target.exp()? };
            let [inp, target] =
                [inp, target].map(|input| variable(&input.to_dtype(dtype).unwrap()));
            let formula = |both: &[f64]| {
                let (x, t) = both.split_at(both.len() / 2);
                let term = |(x, t): (&f64, &f64)| {
                    if log_target {
                        t.exp() * (t - x)
                    } else {
                        t * (t.ln() - x)
                    }
                };
                x.iter().zip(t).map(term).sum::<f64>() / dims[0] as f64
            };
            let point = [values(&inp), values(&target)].concat();
            let loss = loss::kl_div_with(
                &inp,
                &target,
                KlDivOptions::new().with_log_target(log_target),
            )?;
            let most = rounding(dtype) + 2e-6;
            assert!(
                distance(&values(&loss), &[formula(&point)]) < most,
                "{dtype:?}"
            );
            let gradients = loss.backward()?;
            let got = [&inp, &target]
                .map(|input| values(gradients.get(input).unwrap()))
                .concat();
            assert!(
                distance(&got, &finite_differences(&point, formula)) < most,
                "{dtype:?}"
            );
        }
    }
    Ok(())
}

#[test]
fn kl_div_leaves_out_what_has_no_probability() -> Result<()> {
    const NONE: f32 = f32::NEG_INFINITY;
    for (device, dtype) in everywhere() {
        for (log_target, target) in [(false, [1.0, 0.0, 0.0]), (true, [0.0, NONE, NONE])] {
            let [inp, target] = [[-2.0, -1.0, NONE], target]
                .map(|all| variable(&tensor(&all, (1, 3), dtype, device)));
            let loss = loss::kl_div_with(
                &inp,
                &target,
                KlDivOptions::new().with_log_target(log_target),
            )?;
            let gradients = loss.backward()?;
            assert_close(&loss, &[2.0], 1e-6);
            assert_close(gradients.get(&inp).unwrap(), &[-1.0, 0.0, 0.0], 1e-6);
            assert_close(gradients.get(&target).unwrap(), &[3.0, 0.0, 0.0], 1e-6);
        }
        let [zero, negative] = [0.0, -0.5].map(|value| tensor(&[value], 1, dtype, device));
        assert!(values(&loss::kl_div(&zero, &negative)?)[0].is_nan());
    }
    Ok(())
}
