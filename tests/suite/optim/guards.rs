//! The global norm, steps that are left out, accumulation and loss scaling.

use candle_core::{DType, Device, Result, Tensor, Var};
use candle_fused::optim::{AdamWOptions, LossScale};
use candle_fused::{AdamW, Optimizer, ParamsAdamW, SaveOptions, VarMap};

use super::{one, ones, store, var, without_decay};
use crate::sampling::thinned;
use crate::support::{
    KERNEL_DTYPES, assert_close, assert_error, devices, everywhere, random, tensor, values,
};

#[test]
fn a_step_that_is_not_finite_changes_nothing() -> Result<()> {
    let guards = [
        AdamWOptions::new().with_skip_non_finite(true),
        AdamWOptions::new().with_max_grad_norm(1.0),
    ];
    for ((device, dtype), guard) in
        everywhere().flat_map(|place| guards.map(|guard| (place, guard)))
    {
        let run = |bad: Option<f32>| {
            let variables = [9000, 5].map(|len| var(&random(1, len, dtype, device)));
            let mut optimizer = AdamW::new_with(variables.to_vec(), without_decay(0.1), guard)?;
            for step in 0..3 {
                let mut gradients = store(
                    variables
                        .iter()
                        .map(|v| (v, random(step, v.shape(), dtype, device))),
                );
                optimizer.step(&gradients)?;
                assert!(!optimizer.last_step()?.unwrap().skipped);
                if let Some(bad) = bad {
                    gradients.insert(
                        &variables[1],
                        tensor(&[0., 0., 0., 0., bad], 5, dtype, device),
                    );
                    optimizer.step(&gradients)?;
                    let report = optimizer.last_step()?.unwrap();
                    assert!(report.skipped && !report.grad_norm.unwrap().is_finite());
                    assert_eq!(report.grad_norm.map(f64::is_nan), Some(bad.is_nan()));
                }
            }
            Ok::<_, candle_core::Error>(variables.map(|v| values(&v)))
        };
        assert!(run(Some(f32::NAN))? == run(None)? && run(Some(f32::NEG_INFINITY))? == run(None)?);
    }
    Ok(())
}

#[test]
fn the_order_of_the_variables_changes_no_bit() -> Result<()> {
    for device in devices() {
        // More than one table's upload and one block of decisions.
        let run = |stride: usize| {
            let draw = |seed, i: usize| {
                random(
                    seed + i as u64,
                    1 + i * i % 700,
                    KERNEL_DTYPES[i % 3],
                    device,
                )
            };
            let variables: Vec<Var> = (0..701).map(|i| var(&draw(0, i))).collect();
            let gradients = store((0..701).map(|i| {
                (
                    &variables[i],
                    (draw(1000, i) * 1.5f64.powi(i as i32 % 20 - 10)).unwrap(),
                )
            }));
            let shuffled = (0..701)
                .map(|i| variables[i * stride % 701].clone())
                .collect();
            let params = ParamsAdamW {
                eps: 0.1,
                ..without_decay(0.5)
            };
            let mut optimizer = AdamW::new_with(
                shuffled,
                params,
                AdamWOptions::new().with_max_grad_norm(1000.0),
            )?;
            optimizer.step(&gradients)?;
            assert!(
                (0..701)
                    .filter(|i| i % 3 == 0)
                    .all(|i| values(&variables[i]) != values(&draw(0, i)))
            );
            Ok::<_, candle_core::Error>((
                optimizer.last_step()?,
                variables.iter().map(|v| values(v)).collect::<Vec<_>>(),
            ))
        };
        assert!(run(1)? == run(700)? && run(1)? == run(123)?);
    }
    Ok(())
}

#[test]
fn gradients_accumulate_in_f32() -> Result<()> {
    for (device, dtype) in thinned(everywhere(), 4) {
        let [large, late] = [9001, 4].map(|len| var(&Tensor::zeros(len, dtype, device).unwrap()));
        let params = ParamsAdamW {
            eps: 100.0,
            ..without_decay(1.0)
        };
        let mut optimizer = AdamW::new_with(
            vec![large.clone(), late.clone()],
            params,
            AdamWOptions::new().with_max_grad_norm(f64::INFINITY),
        )?;
        let (mut norm, gradients) = (Vec::new(), ones([&large]));
        (0..600).try_for_each(|_| optimizer.accumulate(&gradients, 0.5))?;
        assert_close(&large, &[0.0; 9001], 0.0);
        optimizer.step_accumulated()?;
        norm.extend(optimizer.last_step()?.and_then(|report| report.grad_norm));
        assert_close(&large, &[-0.75; 9001], 1e-6);

        optimizer.accumulate(&ones([&late]), 2.0)?;
        optimizer.step(&ones([&late]))?;
        norm.extend(optimizer.last_step()?.and_then(|report| report.grad_norm));
        assert_close(&large, &[-0.75; 9001], 1e-6);
        assert_close(
            &Tensor::new(norm, &Device::Cpu)?,
            &[300.0 * 9001f64.sqrt(), 6.0],
            0.01,
        );
    }
    Ok(())
}

#[test]
fn the_loss_scale_saves_small_gradients_and_adapts() -> Result<()> {
    for device in devices() {
        let (weight, params) = (
            one(DType::F16, device),
            ParamsAdamW {
                eps: 0.0,
                ..without_decay(0.125)
            },
        );
        let options =
            AdamWOptions::new().with_loss_scale(LossScale::dynamic().with_growth_interval(2));
        let mut optimizer = AdamW::new_with(vec![weight.clone()], params, options)?;
        let mut step = |slope: f64| {
            optimizer.backward_step(&(weight.to_dtype(DType::F32)? * slope)?)?;
            let report = optimizer.last_step()?.unwrap();
            Ok::<_, candle_core::Error>((
                report.skipped,
                report.loss_scale,
                values(&weight)[0],
                report.grad_norm.unwrap(),
            ))
        };
        // Unscaled, f16 would make it zero.
        let tiny = 2f64.powi(-30);
        assert_eq!(step(tiny)?, (false, 65536.0, 0.875, tiny));
        assert_eq!(step(1.0)?, (true, 32768.0, 0.875, f64::INFINITY));
        assert_eq!(step(tiny)?, (false, 32768.0, 0.75, tiny));
        assert_eq!(step(tiny)?, (false, 65536.0, 0.625, tiny));

        let options = AdamWOptions::new().with_loss_scale(LossScale::fixed(8.0));
        let mut fixed = AdamW::new_with(vec![weight.clone()], without_decay(0.1), options)?;
        fixed.backward_step(&(weight.as_tensor() * 1e4)?)?;
        assert_eq!(
            fixed
                .last_step()?
                .map(|report| (report.skipped, report.loss_scale)),
            Some((true, 8.0))
        );
    }
    Ok(())
}

#[test]
fn a_loss_scale_that_was_not_applied_is_an_error() -> Result<()> {
    for device in devices() {
        let weight = one(DType::F32, device);
        let options = AdamWOptions::new().with_loss_scale(LossScale::fixed(8.0));
        let mut optimizer = AdamW::new_with(vec![weight.clone()], without_decay(0.125), options)?;
        let loss = || weight.affine(3.0, 0.0);
        for _ in 0..2 {
            let before = values(&weight);
            // Scaling a loss does nothing for the gradients of another.
            optimizer.scale_loss(&loss()?)?;
            let unscaled = loss()?.backward()?;
            assert_error(
                optimizer.step(&unscaled),
                &["AdamW: the gradients must be those of `scale_loss"],
            );
            assert_error(optimizer.accumulate(&unscaled, 1.0), &["scale_loss"]);
            assert_eq!(values(&weight), before);

            let scaled = optimizer.scale_loss(&loss()?)?.backward()?;
            let by_hand = store([(&weight, scaled.get(&weight).unwrap().clone())]);
            optimizer.accumulate(&by_hand, 1.0)?;
            assert_error(optimizer.accumulate(&unscaled, 1.0), &["scale_loss"]);
            optimizer.step(&scaled)?;
            assert_eq!(optimizer.last_step()?.unwrap().grad_norm, Some(6.0));
        }
    }
    Ok(())
}

#[test]
fn weights_that_are_not_finite_do_not_replace_a_good_file() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("run.safetensors");
    for (device, dtype) in everywhere() {
        let (variables, weight) = (
            VarMap::new(),
            var(&tensor(&[6e4; 6], (2, 3), dtype, device)),
        );
        variables
            .data()
            .lock()
            .unwrap()
            .insert("w".into(), weight.clone());
        let optimizer = AdamW::new_lr(variables.all_vars(), 0.1)?;
        optimizer.save(&variables, &path)?;
        let good = std::fs::read(&path)?;
        for bad in [f32::NAN, f32::NEG_INFINITY] {
            weight.set(&tensor(&[0., 0., 0., 0., bad, 0.], (2, 3), dtype, device))?;
            for options in [true, false].map(|whole| SaveOptions::new().with_variables(whole)) {
                let outcome = optimizer.save_with(&variables, &path, &options);
                assert_error(
                    outcome,
                    &["run.safetensors was not written: w is not finite"],
                );
            }
        }
        assert!(std::fs::read(&path)? == good);
    }
    Ok(())
}
