//! Runs `check_gradients` and two training steps on each model, and prints what it finds.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use candle_core::{DType, Device, Result, Shape, Tensor, Var};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{AdamW, GradientCheck, Init, Optimizer, VarBuilder, VarMap, check_gradients};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rand_distr::StandardNormal;

use crate::zoo::{AUDIO, Build, TEXT, VISION};

/// The same values for the same `name`.
pub fn normal(name: &str, dims: &[usize]) -> Result<Tensor> {
    let rng = SmallRng::seed_from_u64(BuildHasherDefault::<DefaultHasher>::new().hash_one(name));
    let values = rng.sample_iter::<f32, _>(StandardNormal);
    Tensor::from_iter(values.take(dims.iter().product()), &Device::Cpu)?.reshape(dims)
}

/// Makes each variable as the model asks for it, since some models compute with them while they are
/// built. None is zero, so that none hides another's gradient.
struct Seeded(VarMap);

impl SimpleBackend for Seeded {
    fn get(&self, shape: Shape, name: &str, _: Init, _: DType, _: &Device) -> Result<Tensor> {
        // Some models ask for a layer that they lack, and expect this.
        if shape.elem_count() == 0 {
            candle_core::bail!("{name} is not there");
        }
        let values = normal(name, shape.dims())?;
        // He's gain keeps a deep convolutional network's signal from dying out.
        let gain = if shape.rank() == 4 { 2.0 } else { 1.0 };
        let is_factor = ["weight", "weight_g", "alpha", "running_var"]
            .iter()
            .any(|end| name.ends_with(end));
        let values = match shape.dims().iter().filter(|&&size| size > 1).count() {
            0 | 1 => values.affine(0.1, f64::from(is_factor && !name.contains("grn")))?,
            _ => (values / ((shape.elem_count() / shape.dims()[0]) as f64 / gain).sqrt())?,
        };
        let mut variables = self.0.data().lock().unwrap();
        Ok(variables
            .entry(name.into())
            .or_insert(Var::from_tensor(&values)?)
            .as_tensor()
            .clone())
    }

    fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> Result<Tensor> {
        candle_core::bail!("{name} needs a shape")
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.0.data().lock().unwrap().contains_key(name)
    }
}

/// A model's forward pass as a loss, and its variables.
fn instance(build: Build) -> Result<(impl FnMut() -> Result<Tensor>, VarMap)> {
    let variables = VarMap::new();
    let backend = Box::new(Seeded(variables.clone()));
    let mut forward = build(VarBuilder::from_backend(backend, DType::F32, Device::Cpu))?;
    let weights = normal("output", forward()?.dims())?;
    Ok((move || forward()? * &weights, variables))
}

fn train(build: Build) -> Result<()> {
    let (mut loss, variables) = instance(build)?;
    let mut optimizer = AdamW::new_lr(variables.all_vars(), 1e-4)?;
    (0..2).try_for_each(|_| optimizer.backward_step(&loss()?.sum_all()?))
}

/// What stops the model, if anything does.
fn verdict(check: &Result<GradientCheck>, training: Result<()>) -> String {
    let message = |error: &candle_core::Error| {
        error
            .to_string()
            .replace('\n', ". ")
            .split(". ")
            .next()
            .unwrap_or_default()
            .to_string()
    };
    match (check, training) {
        (Err(error), _) => format!("An error: {}", message(error)),
        (Ok(_), Err(error)) => format!("An error in the second step: {}", message(&error)),
        (Ok(check), _) if check.passed() => "Trains".into(),
        (Ok(check), _) => {
            let kind = |name: &String| {
                Vec::from_iter(name.split('.').filter(|part| part.parse::<u32>().is_err()))
                    .join(".")
            };
            let kinds = BTreeSet::from_iter(check.disagreeing.iter().map(kind));
            let has = |part: &str| kinds.iter().find(|kind| kind.ends_with(part)).cloned();
            let example = has(".gate.weight")
                .or(kinds.first().cloned())
                .unwrap_or_default();
            format!("Wrong gradients, as for `{example}`")
        }
    }
}

pub fn print(filter: &str) -> anyhow::Result<()> {
    println!("| Model | Input | Agree | Unused | Undecided | Disagree | Result |");
    println!("| --- | --- | ---: | ---: | ---: | ---: | --- |");
    for (input, models) in [("text", TEXT), ("images", VISION), ("audio", AUDIO)] {
        for &(name, build) in models.iter().filter(|(name, _)| name.contains(filter)) {
            let (loss, variables) = instance(build)?;
            let check = check_gradients(&variables, loss);
            if !filter.is_empty() {
                eprintln!("{check:#?}");
            }
            let counts = check.as_ref().map(|c| {
                [&c.agreeing, &c.unused, &c.undecided, &c.disagreeing]
                    .map(|list| list.len().to_string())
            });
            let counts = counts.unwrap_or_default().join(" | ");
            println!(
                "| {name} | {input} | {counts} | {} |",
                verdict(&check, train(build))
            );
        }
    }
    Ok(())
}
