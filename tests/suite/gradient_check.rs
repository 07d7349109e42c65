//! `check_gradients` names wrong gradients, and only those.

use candle_core::{DType, Device, Module, ModuleT, Result, Tensor};
use candle_fused::{Init, VarBuilder, VarMap, check_gradients, ops};

use crate::support::{assert_error, own_devices, random, values, variable};

fn seeded(names: &[&str], dtype: DType, device: &Device) -> (VarMap, Vec<Tensor>) {
    let variables = VarMap::new();
    let add = |(seed, name): (u64, &&str)| {
        let tensor = variable(&(random(seed, (6, 6), dtype, device) * 0.4).unwrap());
        let entry = candle_core::Var::from_tensor(&tensor).unwrap();
        variables
            .data()
            .lock()
            .unwrap()
            .insert(name.to_string(), entry);
        tensor
    };
    let tensors = (0..).zip(names).map(add).collect();
    (variables, tensors)
}

#[test]
fn each_parameter_gets_its_verdict_and_keeps_its_value() -> Result<()> {
    for device in &own_devices() {
        for dtype in [DType::F32, DType::F64] {
            let names = ["right", "routed", "tenth_lost", "folded", "idle"];
            let (variables, w) = seeded(&names, dtype, device);
            let (before, x) = (
                Vec::from_iter(w.iter().map(values)),
                random(9, (4, 6), dtype, device),
            );
            let folded = (&w[3] * 2.0)?;
            let check = check_gradients(&variables, || {
                let on_host = Tensor::from_vec(values(&w[1]), (6, 6), device)?.to_dtype(dtype)?;
                let leaky = ((&w[2] * 0.9)? + (w[2].detach() * 0.1)?)?;
                let layer = |x: Tensor, weight| ops::tanh(&x.matmul(weight)?);
                [&w[0], &on_host, &leaky, &folded]
                    .into_iter()
                    .try_fold(x.clone(), layer)
            })?;
            assert_eq!(check.agreeing, ["right"]);
            assert_eq!(check.disagreeing, ["folded", "routed", "tenth_lost"]);
            assert_eq!(check.unused, ["idle"]);
            assert!(!check.passed() && check.to_string().contains("3 disagree\n  folded"));
            assert_eq!(Vec::from_iter(w.iter().map(values)), before);
        }
    }
    Ok(())
}

#[test]
fn dropout_and_batch_norm_pass_in_training() -> Result<()> {
    for device in &own_devices() {
        let (variables, w) = seeded(&["weight"], DType::F32, device);
        let vb = VarBuilder::from_varmap(&variables, DType::F32, device);
        let (norm, layer) = (
            candle_fused::batch_norm(6, 1e-5, vb.pp("norm"))?,
            candle_fused::Linear::new(w[0].clone(), None),
        );
        let x = random(9, (16, 6), DType::F32, device);
        let check = check_gradients(&variables, || {
            ops::dropout(
                &ops::gelu(&norm.forward_t(&layer.forward(&x)?, true)?)?,
                0.5,
            )
        })?;
        assert!(check.passed());
        assert_eq!(check.agreeing, ["norm.bias", "norm.weight", "weight"]);
        assert_eq!(values(norm.running_mean()), [0.0; 6]);
    }
    Ok(())
}

#[test]
fn a_kink_at_the_parameter_is_no_disagreement() -> Result<()> {
    let variables = VarMap::new();
    let weight = variables.get(3, "weight", Init::Const(1.0), DType::F32, &Device::Cpu)?;
    let check = check_gradients(&variables, || ops::relu(&(&weight - 1.0)?))?;
    assert_eq!(check.undecided, ["weight"]);
    Ok(())
}

#[test]
fn what_cannot_be_checked_is_an_error() -> Result<()> {
    let device = &Device::Cpu;
    let (variables, w) = seeded(&["weight"], DType::F32, device);
    let noisy = || &w[0] + w[0].rand_like(0.0, 1.0)?;
    assert_error(
        check_gradients(&variables, noisy),
        &["the same when it is computed again"],
    );

    let (before, mut calls) = (values(&w[0]), 0);
    let failing = || {
        calls += 1;
        if calls > 3 {
            candle_core::bail!("the model broke")
        } else {
            w[0].sqr()
        }
    };
    assert_error(check_gradients(&variables, failing), &["the model broke"]);
    assert_eq!(values(&w[0]), before);

    variables.get(2, "narrow", Init::Const(1.0), DType::BF16, device)?;
    assert_error(
        check_gradients(&variables, || w[0].sqr()),
        &["narrow", "f32 or f64", "bf16"],
    );
    Ok(())
}
