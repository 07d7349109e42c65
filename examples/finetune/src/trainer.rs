//! One step of the optimizer, and the validation loss.

use std::collections::HashMap;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use candle_core::backprop::GradStore;
use candle_core::{Device, Tensor, Var};
use candle_fused::optim::{AdamWOptions, ParamGroup};
use candle_fused::{AdamW, Optimizer, ParamsAdamW, VarMap, no_grad, without_gradient};

use crate::batches::{Batch, Batches};
use crate::model::Model;
use crate::options::Options;
#[cfg(feature = "cuda")]
use crate::replay::Recording;

/// The first loads the kernels. The second has the optimizer's state, and so shows the peak memory.
#[cfg(feature = "cuda")]
const STEPS_BEFORE_RECORDING: usize = 2;

pub struct Trainer<'a> {
    pub optimizer: AdamW,
    options: &'a Options,
    model: &'a Model,
    variables: &'a VarMap,
    batches: Batches,
    device: &'a Device,
    has_seen_gradients: bool,
    /// Without those of a run that was resumed.
    own_steps: usize,
    #[cfg(feature = "cuda")]
    recording: Option<Recording>,
}

/// What the forward and backward passes make of a batch.
pub struct Passes {
    /// Detached.
    pub loss: Tensor,
    pub gradients: Rc<GradStore>,
}

/// A step's loss, which is read later so that the host need not wait for the GPU.
pub struct Loss(Vec<(Tensor, f64)>);

impl Loss {
    pub fn read(&self) -> Result<f64> {
        let term = |(loss, share): &(Tensor, f64)| Ok(f64::from(loss.to_scalar::<f32>()?) * share);
        self.0.iter().map(term).sum()
    }
}

impl<'a> Trainer<'a> {
    pub fn new(
        options: &'a Options,
        model: &'a Model,
        variables: &'a VarMap,
        batches: Batches,
        device: &'a Device,
    ) -> Result<Self> {
        let params = ParamsAdamW {
            weight_decay: options.weight_decay,
            ..Default::default()
        };
        let mut guards = AdamWOptions::new();
        guards.max_grad_norm = Some(options.clip).filter(|&most| most > 0.0);
        let (matrices, rest): (Vec<Var>, _) =
            (variables.all_vars().into_iter()).partition(|variable| variable.rank() == 2);
        let mut optimizer = AdamW::new_with(matrices, params, guards)?;
        optimizer.add_group(rest, ParamGroup::new().with_weight_decay(0.0))?;
        Ok(Self {
            optimizer,
            options,
            model,
            variables,
            batches,
            device,
            has_seen_gradients: false,
            own_steps: 0,
            #[cfg(feature = "cuda")]
            recording: None,
        })
    }

    /// Those of a run that was resumed count too.
    pub fn steps(&self) -> usize {
        self.optimizer.steps() as usize
    }

    pub fn step(&mut self) -> Result<Loss> {
        let (done, count) = (self.steps(), self.options.accumulate.get());
        let batches: Vec<Batch> = (done * count..(done + 1) * count)
            .map(|index| self.batches.training(index))
            .collect();
        let total: f64 = batches.iter().map(Batch::weight).sum();
        #[cfg(feature = "cuda")]
        if self.own_steps == STEPS_BEFORE_RECORDING && self.is_worth_replaying() {
            let batch = batches[0].to_device(self.device)?;
            self.recording = Recording::new(&batch, |batch| self.passes(batch))
                .context("cannot record a CUDA graph; --no-replay trains without one")?;
        }
        let (mut terms, mut unsummed) = (Vec::new(), Rc::default());
        for batch in &batches {
            let Passes { loss, gradients } = self.passes(&batch.to_device(self.device)?)?;
            self.inspect_first(&gradients)?;
            // Each target counts the same, whichever batch it is in.
            let share = batch.weight() / total;
            terms.push((loss, share));
            match count {
                1 => unsummed = gradients,
                _ => self.optimizer.accumulate(&gradients, share)?,
            }
        }
        (self.optimizer).set_learning_rate(self.options.learning_rate(done + 1));
        self.optimizer.step(&unsummed)?;
        self.own_steps += 1;
        Ok(Loss(terms))
    }

    fn passes(&self, batch: &[Tensor; 2]) -> Result<Passes> {
        #[cfg(feature = "cuda")]
        if let Some(recording) = &self.recording {
            return recording.replay(batch);
        }
        let loss = self.model.loss(batch)?;
        let gradients = match self.options.plain_backward {
            true => loss.backward()?,
            false => candle_fused::gradients(&loss)?,
        };
        Ok(Passes {
            loss: loss.detach(),
            gradients: Rc::new(gradients),
        })
    }

    /// A graph keeps its memory during validation too, so large batches do without.
    #[cfg(feature = "cuda")]
    fn is_worth_replaying(&self) -> bool {
        /// With this many tokens times elements of a gate's weight, a layer takes an H100 over 1 ms.
        const MOST_WORK: usize = 12_000_000_000;
        let tokens = self.options.batch.get() * self.options.sequence.get();
        let is_small = tokens.saturating_mul(self.model.gate_elements) < MOST_WORK;
        // A graph would repeat its dropout masks.
        let is_repeatable = self.options.lora_dropout == 0.0;
        self.device.is_cuda() && is_small && is_repeatable && !self.options.no_replay
    }

    pub fn is_replaying(&self) -> bool {
        #[cfg(feature = "cuda")]
        return self.recording.is_some();
        #[cfg(not(feature = "cuda"))]
        false
    }

    fn inspect_first(&mut self, gradients: &GradStore) -> Result<()> {
        if std::mem::replace(&mut self.has_seen_gradients, true) {
            return Ok(());
        }
        let missing = without_gradient(self.variables, gradients).join(", ");
        ensure!(
            missing.is_empty(),
            "no gradient reached {missing}: only the decoder layers' projections take adapters"
        );
        let Some(path) = &self.options.gradients else {
            return Ok(());
        };
        let variables = self
            .variables
            .data()
            .lock()
            .expect("no thread has panicked");
        let named: HashMap<_, _> = (variables.iter())
            .filter_map(|(name, variable)| Some((name, gradients.get(variable)?.clone())))
            .collect();
        candle_core::safetensors::save(&named, path)
            .with_context(|| format!("cannot write {}", path.display()))
    }

    /// `None` if nothing was held out.
    pub fn validation_loss(&self) -> Result<Option<f64>> {
        let (mut sum, mut total) = (0.0, 0.0);
        for batch in self.batches.validation() {
            let loss: f32 =
                no_grad(|| self.model.loss(&batch.to_device(self.device)?))?.to_scalar()?;
            (sum, total) = (
                sum + f64::from(loss) * batch.weight(),
                total + batch.weight(),
            );
        }
        Ok((total > 0.0).then(|| sum / total))
    }

    /// A step's loss comes before its update, so it cannot tell.
    pub fn check_finite(&self) -> Result<()> {
        for variable in self.variables.all_vars() {
            let sum = variable
                .as_detached_tensor()
                .to_dtype(candle_core::DType::F32)?
                .sum_all()?;
            let is_finite = sum.to_scalar::<f32>()?.is_finite();
            ensure!(
                is_finite,
                "the weights are no longer finite; try a lower --lr"
            );
        }
        Ok(())
    }
}
