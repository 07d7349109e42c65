//! The layers keep candle-nn's names, methods and values, and gain gradients.

use std::collections::HashMap;

use candle_core::{DType, Device, Module, Result, Tensor};
use candle_fused::{
    LayerNorm, LayerNormConfig, LayerNormOptions, RmsNorm, RmsNormOptions, VarBuilder, VarMap, ops,
};

use crate::support::{assert_close, assert_error, devices, random, values, variable};

type Build = fn(VarBuilder) -> Result<Box<dyn Module>>;

fn boxed(layer: Result<impl Module + 'static>) -> Result<Box<dyn Module>> {
    Ok(Box::new(layer?))
}

const fn config(remove_mean: bool, affine: bool) -> LayerNormConfig {
    let eps = 1e-3;
    LayerNormConfig {
        eps,
        remove_mean,
        affine,
    }
}

/// The same constructor call on this crate and on candle-nn.
macro_rules! both {
    ($constructor:ident($($argument:expr),*)) => {
        (
            |vb| boxed(candle_fused::$constructor($($argument,)* vb)),
            |vb| boxed(candle_nn::$constructor($($argument,)* vb)),
        )
    };
}

fn contents(variables: &VarMap) -> HashMap<String, Vec<f64>> {
    let data = variables.data().lock().unwrap();
    data.iter()
        .map(|(name, value)| (name.clone(), values(value)))
        .collect()
}

#[test]
fn layers_match_candle_nn_and_train() -> Result<()> {
    let pairs: [(Build, Build); 6] = [
        both!(rms_norm(6, 1e-3)),
        both!(layer_norm(6, 1e-3)),
        both!(layer_norm_no_bias(6, 1e-3)),
        both!(layer_norm(6, config(true, false))),
        both!(layer_norm(6, config(false, true))),
        both!(layer_norm(6, config(false, false))),
    ];
    for device in devices() {
        for (ours, stock) in pairs {
            let (variables, stock_variables) = (VarMap::new(), VarMap::new());
            let layer = ours(VarBuilder::from_varmap(&variables, DType::F32, device))?;
            stock(VarBuilder::from_varmap(
                &stock_variables,
                DType::F32,
                device,
            ))?;
            assert_eq!(contents(&variables), contents(&stock_variables));

            let mut leaves = variables.all_vars();
            for (seed, parameter) in (0..).zip(&leaves) {
                parameter.set(&random(seed, 6, DType::F32, device))?;
            }
            let stock = stock(VarBuilder::from_varmap(&variables, DType::F32, device))?;
            let x = candle_core::Var::from_tensor(&random(9, (4, 6), DType::F32, device))?;
            // candle-nn keeps the gradient of a strided input only.
            let strided = x.t()?.contiguous()?.t()?;
            let (y, expected) = (layer.forward(&x)?, stock.forward(&strided)?);
            assert_close(&y, &values(&expected), 1e-5);

            let (got, expected) = (y.sqr()?.backward()?, expected.sqr()?.backward()?);
            leaves.push(x);
            for leaf in &leaves {
                assert_close(
                    got.get(leaf).unwrap(),
                    &values(expected.get(leaf).unwrap()),
                    1e-4,
                );
            }
        }
    }
    Ok(())
}

#[test]
fn checkpoints_may_say_gamma_and_beta() -> Result<()> {
    let entry =
        |name: &str, value: f32| (name.into(), Tensor::new(&[value], &Device::Cpu).unwrap());
    let tensors = HashMap::from([entry("gamma", 2.0), entry("beta", 3.0)]);
    let vb = VarBuilder::from_tensors(tensors, DType::F32, &Device::Cpu);
    let layer = candle_fused::layer_norm(1, 0.5, vb.clone())?;
    assert_eq!(
        (values(layer.weight()), values(layer.bias().unwrap())),
        (vec![2.0], vec![3.0])
    );
    assert_eq!((layer.eps(), layer.remove_mean()), (0.5, true));

    let layer = candle_fused::layer_norm::rms_norm(1, 0.25, vb.clone())?;
    assert_eq!((values(layer.weight()), layer.eps()), (vec![2.0], 0.25));
    assert!(!layer.into_inner().remove_mean());
    assert_error(
        candle_fused::rms_norm(1, 0.25, vb.pp("absent")),
        &["absent.weight"],
    );
    Ok(())
}

#[test]
fn parameters_that_only_broadcast_keep_their_meaning() -> Result<()> {
    for device in devices() {
        let x = random(0, (2, 3, 6), DType::F32, device).transpose(0, 1)?;
        for shapes in [[&[1, 1, 6][..], &[6]], [&[6], &[2, 1]], [&[1], &[]]] {
            let [weight, bias] =
                shapes.map(|shape| variable(&random(1, shape, DType::F32, device)));
            let y = LayerNorm::new(weight.clone(), bias.clone(), 1e-5).forward(&x)?;
            let expected =
                candle_nn::LayerNorm::new(weight.clone(), bias.clone(), 1e-5).forward(&x)?;
            assert_close(&y, &values(&expected), 1e-5);
            let (got, expected) = (y.backward()?, expected.backward()?);
            for leaf in [&weight, &bias] {
                assert_close(
                    got.get(leaf).unwrap(),
                    &values(expected.get(leaf).unwrap()),
                    1e-5,
                );
            }
        }
        let wrong = RmsNorm::new(random(1, 5, DType::F32, device), 1e-5);
        assert_error(
            wrong.forward(&x),
            &["rms_norm: weight must have shape [6], got [5]"],
        );
    }
    Ok(())
}

#[test]
fn a_unit_offset_starts_as_the_plain_norm() -> Result<()> {
    for device in devices() {
        let variables = VarMap::new();
        let vb = VarBuilder::from_varmap(&variables, DType::F32, device);
        let options = RmsNormOptions::new(0.0).with_unit_offset(true);
        let layer = candle_fused::rms_norm_with(2, options, vb)?;
        assert_eq!(contents(&variables)["weight"], [0.0, 0.0]);

        let (x, half) = (
            Tensor::new(&[3f32, 4.0], device)?,
            Tensor::new(&[1.5f32, 2.0], device)?,
        );
        let (normed, sum) = layer.forward_add(&half, &half)?;
        assert_close(&sum, &[3.0, 4.0], 0.0);
        for y in [
            layer.forward(&x)?,
            layer.forward_diff(&x)?,
            normed,
            layer.into_inner().forward(&x)?,
        ] {
            assert_close(&y, &[0.848528, 1.131371], 1e-6);
        }
    }
    Ok(())
}

#[test]
fn layer_norm_over_several_axes_and_without_parameters() -> Result<()> {
    for device in devices() {
        let variables = VarMap::new();
        let vb = VarBuilder::from_varmap(&variables, DType::F32, device);
        let x = random(0, (2, 3, 4), DType::F32, device);
        let expected =
            ops::layer_norm_with(&x.flatten_from(1)?, None, None, LayerNormOptions::new(1e-5))?;

        let bare = candle_fused::layer_norm_no_affine((3, 4), 1e-5, vb.clone())?;
        assert!(contents(&variables).is_empty());
        assert_close(&bare.forward(&x)?, &values(&expected), 0.0);

        let full = candle_fused::layer_norm_over((3, 4), 1e-5, vb)?;
        assert_eq!(full.bias().unwrap().dims(), [3, 4]);
        assert_close(&full.forward(&x)?, &values(&expected), 0.0);
    }
    Ok(())
}

#[test]
fn poly_norm_has_motifs_parameters() -> Result<()> {
    for device in devices() {
        let variables = VarMap::new();
        let layer =
            candle_fused::poly_norm(VarBuilder::from_varmap(&variables, DType::F32, device))?;
        let stored = contents(&variables);
        assert_eq!(stored["weight"], [f64::from(1f32 / 3.0); 3]);
        assert_eq!(
            (&stored["bias"][..], stored.len(), layer.eps()),
            (&[0.0][..], 2, 1e-6)
        );

        // The mean of [1, 8] / sqrt(32.5), [1, 4] / sqrt(8.5) and [1, 2] / sqrt(2.5).
        let x = Tensor::new(&[1f32, 2.0], device)?;
        assert_close(&layer.forward(&x)?, &[0.383621, 1.346731], 2e-6);
        let gated = layer.forward_mul(&x, &x)?;
        assert_close(&gated, &[0.383621, 2.693462], 2e-6);
        assert_close(gated.backward()?.get(layer.bias()).unwrap(), &[3.0], 0.0);
    }
    Ok(())
}
