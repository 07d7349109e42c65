//! From losses to updates, and the saved run.

use anyhow::{Result, ensure};
use candle_core::backprop::GradStore;
use candle_core::{DType, Tensor, Var};
use candle_fused::optim::{AdamWOptions, LossScale, ParamGroup, SaveOptions};
use candle_fused::{AdamW, Optimizer, ParamsAdamW, VarMap, without_gradient};

use crate::options::{Options, Precision};
use crate::text::Text;

const MAX_GRAD_NORM: f64 = 1.0;
/// Keeps f16 gradients from underflowing.
const LOSS_SCALE: f64 = 1024.0;

enum Updater {
    Fused(AdamW),
    /// For the matrices, and for the rest.
    Stock([candle_nn::AdamW; 2]),
}

pub struct Trainer<'a> {
    options: &'a Options,
    variables: VarMap,
    updater: Updater,
    /// Of a step's only batch.
    gradients: GradStore,
    /// Its notes have the flags that a resumed run must repeat, beyond those that shape the model.
    saving: SaveOptions,
}

impl<'a> Trainer<'a> {
    pub fn new(options: &'a Options, variables: VarMap, text: &Text) -> Result<Self> {
        let params = ParamsAdamW {
            beta2: 0.99,
            ..Default::default()
        };
        let (matrices, rest): (Vec<Var>, _) = variables
            .all_vars()
            .into_iter()
            .partition(|v| v.rank() == 2);
        let saving = SaveOptions::new()
            .with_variables(true)
            .with_note("--batch", options.batch)
            .with_note("--accumulate", options.accumulate)
            .with_note("--dtype", DType::from(options.dtype).as_str())
            .with_note("--dropout", options.dropout)
            .with_note("--seed", options.seed)
            .with_note("a text whose hash is", text.fingerprint());
        let updater = if options.stock {
            let undecayed = ParamsAdamW {
                weight_decay: 0.0,
                ..params
            };
            Updater::Stock([
                candle_nn::AdamW::new(matrices, params)?,
                candle_nn::AdamW::new(rest, undecayed)?,
            ])
        } else {
            let mut guards = AdamWOptions::new()
                .with_max_grad_norm(MAX_GRAD_NORM)
                .with_skip_non_finite(true);
            if options.dtype == Precision::F16 {
                guards =
                    guards.with_loss_scale(LossScale::fixed(LOSS_SCALE).with_growth_interval(200));
            }
            let mut optimizer = AdamW::new_with(matrices, params, guards)?;
            optimizer.add_group(rest, ParamGroup::new().with_weight_decay(0.0))?;
            if let Some(path) = &options.resume {
                let notes = optimizer.load(&variables, path)?;
                for (key, given) in &saving.notes {
                    let saved = notes.get(key).map_or("unknown", String::as_str);
                    ensure!(
                        saved == given,
                        "{} was saved with {key} {saved}, not {given}",
                        path.display()
                    );
                }
            }
            Updater::Fused(optimizer)
        };
        Ok(Self {
            options,
            variables,
            updater,
            gradients: GradStore::default(),
            saving,
        })
    }

    /// Those of the run that was resumed count too.
    pub fn steps(&self) -> u32 {
        match &self.updater {
            Updater::Fused(optimizer) => optimizer.steps() as u32,
            Updater::Stock(_) => 0,
        }
    }

    /// Takes the gradients of one of a step's batches.
    pub fn add(&mut self, loss: &Tensor) -> Result<()> {
        let Updater::Fused(optimizer) = &mut self.updater else {
            self.gradients = (loss * LOSS_SCALE)?.backward()?;
            return Ok(());
        };
        let gradients = optimizer.scale_loss(loss)?.backward()?;
        if optimizer.steps() == 0 {
            let missing = without_gradient(&self.variables, &gradients);
            ensure!(
                missing.is_empty(),
                "no gradient reached {}",
                missing.join(", ")
            );
        }
        match self.options.accumulate {
            1 => self.gradients = gradients,
            batches => optimizer.accumulate(&gradients, f64::from(batches).recip())?,
        }
        Ok(())
    }

    pub fn step(&mut self, learning_rate: f64) -> Result<()> {
        let mut gradients = std::mem::take(&mut self.gradients);
        match &mut self.updater {
            Updater::Fused(optimizer) => {
                optimizer.set_learning_rate(learning_rate);
                optimizer.step(&gradients)?;
            }
            Updater::Stock(optimizers) => {
                unscale_and_clip(&self.variables.all_vars(), &mut gradients)?;
                for optimizer in optimizers {
                    optimizer.set_learning_rate(learning_rate);
                    optimizer.step(&gradients)?;
                }
            }
        }
        Ok(())
    }

    /// If that was asked for.
    pub fn save(&self) -> Result<()> {
        if let (Some(path), Updater::Fused(optimizer)) = (&self.options.save, &self.updater) {
            optimizer.save_with(&self.variables, path, &self.saving)?;
        }
        Ok(())
    }
}

/// What the fused optimizer does by itself.
fn unscale_and_clip(variables: &[Var], gradients: &mut GradStore) -> candle_core::Result<()> {
    let found: Vec<_> = variables
        .iter()
        .filter_map(|v| Some((v, gradients.get(v)?.detach())))
        .collect();
    let squares = found.iter().map(|(_, gradient)| gradient.sqr()?.sum_all());
    let squares = Tensor::stack(&squares.collect::<candle_core::Result<Vec<_>>>()?, 0)?;
    let norm = squares
        .to_vec1::<f32>()?
        .into_iter()
        .map(f64::from)
        .sum::<f64>()
        .sqrt()
        / LOSS_SCALE;
    let factor = (MAX_GRAD_NORM / (norm + 1e-6)).min(1.0) / LOSS_SCALE;
    for (variable, gradient) in found {
        gradients.insert(variable, (gradient * factor)?);
    }
    Ok(())
}
