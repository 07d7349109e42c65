//! candle-transformers' own models, built unchanged on this crate and on candle-nn.

use std::collections::{BTreeMap, HashMap};

use candle_core::{DType, Device, Result, Tensor};
use candle_fused::{VarBuilder, VarMap};
use testkit::models::{self, Build, MODELS, Size};

use crate::sampling::{by_size, is_small};
use crate::sublayer::case::distance;
use crate::support::{assert_error, own_devices, random, values, variable};

pub const SMALL: Size = Size {
    layers: 2,
    hidden: 64,
    inner: 96,
    heads: [4, 2, 16],
    vocab_size: 50,
};
/// Relative, in norm. Two orders of summation differ by about 1e-6 in f32.
const TOLERANCE: f64 = 2e-5;

/// A small run leaves out ConvNeXt, for which candle-nn launches a convolution for each channel.
fn everywhere() -> impl Iterator<Item = (Device, &'static str)> {
    let names = &MODELS[..MODELS.len() - usize::from(is_small())];
    let on = |device: Device| names.iter().map(move |name| (device.clone(), *name));
    own_devices().into_iter().flat_map(on)
}

/// Where candle-nn is run for an f32 result to compare with. Under `cudnn`, its convolutions round
/// their inputs to TF32.
fn oracle<'a>(name: &str, device: &'a Device) -> &'a Device {
    match cfg!(feature = "cudnn") && name == "convnext" {
        true => &Device::Cpu,
        false => device,
    }
}

/// Every tensor that the model asks for, at random.
pub fn weights(name: &str, size: Size, device: &Device) -> Result<HashMap<String, Tensor>> {
    let asked = VarMap::new();
    let vb = VarBuilder::from_varmap(&asked, DType::F32, &Device::Cpu);
    drop(models::stock(name, size, vb)?);
    let asked: BTreeMap<_, _> = asked.data().lock().unwrap().clone().into_iter().collect();
    let draw = |(seed, (name, like)): (u64, (String, candle_core::Var))| {
        let normal = (random(seed, like.shape(), DType::F32, &Device::Cpu) - 0.25)?;
        let weight = match like.rank() {
            1 => normal.affine(0.2, f64::from(name.ends_with("weight")) * 0.8)?,
            _ => (normal / ((like.elem_count() / like.dim(0)?) as f64).sqrt())?,
        };
        Ok((name, weight.to_device(device)?))
    };
    (0..).zip(asked).map(draw).collect()
}

pub fn input(name: &str, device: &Device) -> Result<Tensor> {
    match name {
        "convnext" => Ok(random(0, (2, 3, 64, 64), DType::F32, device)),
        _ => Tensor::from_iter((0..18u32).map(|i| i * i % 47), device)?.reshape((2, 9)),
    }
}

/// The output of the whole input; for a decoder, then those of three more tokens.
fn outputs(
    build: Build,
    name: &str,
    weights: &HashMap<String, Tensor>,
    dtype: DType,
    device: &Device,
) -> Result<Vec<f64>> {
    let vb = VarBuilder::from_tensors(weights.clone(), dtype, device);
    let (mut model, mut x) = (build(name, SMALL, vb)?, input(name, device)?);
    if x.dtype().is_float() {
        x = x.to_dtype(dtype)?;
    }
    let mut outputs = values(&model(&x, 0)?);
    for step in (0..by_size([3, 3, 1])).filter(|_| models::is_decoder(name)) {
        let token = x.narrow(1, step, 1)?.contiguous()?;
        outputs.extend(values(&model(&token, x.dim(1)? + step)?));
    }
    Ok(outputs)
}

#[test]
fn outputs_are_those_on_candle_nn() -> Result<()> {
    for (device, name) in everywhere() {
        let device = &device;
        let weights = weights(name, SMALL, device)?;
        let run = |build, dtype| outputs(build, name, &weights, dtype, device);
        let expected = outputs(
            models::stock,
            name,
            &weights,
            DType::F32,
            oracle(name, device),
        )?;
        let error = distance(&run(models::fused, DType::F32)?, &expected);
        assert!(error < TOLERANCE, "{name} on {device:?}: {error:e}");

        // BERT's own mask is NaN in half precision.
        if name != "bert" {
            let [fused, stock] = [models::fused, models::stock]
                .map(|build| distance(&run(build, DType::F16).unwrap(), &expected));
            assert!(fused < 1.5 * stock, "{name}: {fused:e} and {stock:e}");
        }
    }
    Ok(())
}

/// By name, of a second step, so that a cache has been cleared.
pub fn gradients(
    build: Build,
    name: &str,
    size: Size,
    device: &Device,
) -> Result<BTreeMap<String, Option<Vec<f64>>>> {
    let mut weights = weights(name, size, device)?;
    weights.values_mut().for_each(|w| *w = variable(w));
    let vb = VarBuilder::from_tensors(weights.clone(), DType::F32, device);
    let (mut model, x) = (build(name, size, vb)?, input(name, device)?);
    model(&x, 0)?;
    let y = model(&x, 0)?;
    let store = (&y * random(1, y.shape(), DType::F32, device))?.backward()?;
    let gradient = |(name, weight)| (name, store.get(&weight).map(values));
    Ok(weights.into_iter().map(gradient).collect())
}

#[test]
fn every_parameter_gets_the_gradient_of_the_composed_path() -> Result<()> {
    for (device, name) in everywhere() {
        let run = |build| gradients(build, name, SMALL, &device);
        let expected = gradients(models::composed, name, SMALL, oracle(name, &device))?;
        let got = run(models::fused)?;
        for (parameter, expected) in &expected {
            let got = got[parameter].as_ref().expect(parameter);
            // Softmax ignores what every key gets, so this one is rounding alone.
            if parameter.ends_with("self.key.bias") {
                assert!(got.iter().all(|slope| slope.abs() < 1e-5));
                continue;
            }
            let error = distance(got, expected.as_ref().unwrap());
            assert!(
                error < TOLERANCE,
                "{name} on {device:?}, {parameter}: {error:e}"
            );
        }
        // candle-nn itself loses gradients, which only this crate's engine notices.
        match cfg!(patched) {
            true => assert_error(run(models::stock), &["no backward pass"]),
            false => assert!(run(models::stock)?.values().any(Option::is_none), "{name}"),
        }
    }
    Ok(())
}
