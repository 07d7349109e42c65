//! One step of the optimizer, and the validation loss.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Tensor};
use candle_fused::decoder::{Decoder, DecoderInputs};
use candle_fused::optim::{Algorithm, DeferredReport, FusedOptimizer};
use candle_fused::{
    Optimizer, PassGraph, World, fp8_autocast, no_grad, reuse_fp8_weights, without_gradient,
};

use crate::data::{Batch, Batches};
use crate::options::Options;
use crate::schedule::Schedule;
use crate::weights::Weights;
use crate::{optimizer, output, stop};

/// The first loads the kernels. The second has the optimizer's state, and so shows the peak memory.
const STEPS_BEFORE_RECORDING: usize = 2;

pub struct Trainer<'a, P> {
    pub optimizer: FusedOptimizer<P>,
    pub schedule: Schedule,
    /// The most memory in use on the GPU so far, as the driver sees it.
    pub driver_bytes: Option<usize>,
    options: &'a Options,
    world: &'a World,
    model: &'a Decoder,
    weights: &'a Weights,
    batches: Batches,
    has_seen_gradients: bool,
    graph: PassGraph<'a, (DecoderInputs, Tensor)>,
}

/// Each batch's loss, and its share of all ranks' targets.
type Terms = Vec<(Tensor, f64)>;

/// What became of a step on this rank. Its numbers are read later, so that the host need not wait for the GPU.
pub struct Step {
    terms: Terms,
    report: Option<DeferredReport>,
    pub learning_rate: f64,
    pub tokens: usize,
    pub padding: usize,
}

impl Step {
    pub fn loss(&self) -> Result<f64> {
        let term = |(loss, share): &(Tensor, f64)| Ok(f64::from(loss.to_scalar::<f32>()?) * share);
        self.terms.iter().map(term).sum()
    }

    /// Before clipping. Only a run with a metrics file has it.
    pub fn grad_norm(&self) -> Result<Option<f64>> {
        let report = self.report.as_ref().map(DeferredReport::read).transpose()?;
        Ok(report.and_then(|report| report.grad_norm))
    }
}

impl<'a, P: Algorithm> Trainer<'a, P> {
    pub fn new(
        params: P,
        options: &'a Options,
        model: &'a Decoder,
        weights: &'a Weights,
        batches: Batches,
        schedule: Schedule,
        world: &'a World,
    ) -> Result<Self> {
        let mut optimizer = optimizer::new(params, options, weights)?;
        optimizer.distribute(world, &weights.variables)?;
        Ok(Self {
            optimizer,
            world,
            schedule,
            driver_bytes: None,
            options,
            model,
            weights,
            batches,
            has_seen_gradients: false,
            graph: PassGraph::new(|(inputs, targets)| model.loss(inputs, targets))
                .with_warm_up(STEPS_BEFORE_RECORDING * options.step_batches.div_ceil(world.size())),
        })
    }

    /// Those of a run that was resumed count too.
    pub fn steps(&self) -> usize {
        self.optimizer.steps() as usize
    }

    /// Call it once the optimizer has been loaded.
    pub fn skip_used_batches(&mut self) {
        self.batches.skip(self.steps() * self.options.step_batches);
    }

    pub fn step(&mut self) -> Result<Step> {
        let (batches, total) = self.batches.take(self.options.step_batches, self.world);
        // The copies would undo much of what checkpointing saves.
        let (terms, unsummed) =
            match batches.len() > 1 && !(self.options.checkpointing || self.options.offload) {
                true => reuse_fp8_weights(|| self.all_passes(&batches, total))?,
                false => self.all_passes(&batches, total)?,
            };
        let learning_rate = self.schedule.rates.after(self.optimizer.steps());
        self.optimizer.set_learning_rate(learning_rate);
        self.optimizer.step(&unsummed)?;
        Ok(Step {
            terms,
            report: match self.options.output {
                Some(_) => self.optimizer.last_step_deferred()?,
                None => None,
            },
            learning_rate,
            tokens: batches.iter().map(|batch| batch.tokens).sum(),
            padding: batches
                .iter()
                .map(|batch| batch.inputs.len() - batch.tokens)
                .sum(),
        })
    }

    /// The gradients are those of a lone batch. The optimizer sums any others, by their share of the `total` targets.
    fn all_passes(&mut self, batches: &[Batch], total: f64) -> Result<(Terms, Arc<GradStore>)> {
        let (mut terms, mut unsummed) = (Vec::new(), Arc::default());
        let is_distributed = self.optimizer.is_distributed();
        for (batch, left) in batches.iter().zip((0..batches.len()).rev()) {
            // Each target counts the same, whichever batch it is in. The optimizer takes the ranks' mean.
            let share = batch.weight() / total;
            let weight = share * self.world.size() as f64;
            let overlaps = is_distributed
                && left == 0
                && !self.options.plain_backward
                && !self.is_worth_replaying(batch);
            let (loss, gradients) = fp8_autocast(self.options.fp8(), || match overlaps {
                true => self.last_passes(batch, weight),
                false => self.passes(batch),
            })?;
            self.inspect_first(&gradients)?;
            terms.push((loss, share));
            if batches.len() == 1 && !is_distributed {
                unsummed = gradients;
            } else if !overlaps {
                self.optimizer.accumulate(&gradients, weight)?;
            }
        }
        Ok((terms, unsummed))
    }

    /// [`Self::passes`], while which the gradients go to the other ranks.
    fn last_passes(&mut self, batch: &Batch, weight: f64) -> Result<(Tensor, Arc<GradStore>)> {
        let (inputs, targets) = batch.upload(self.model)?;
        let loss = self.model.loss(&inputs, &targets)?;
        Ok((
            loss.detach(),
            self.optimizer.accumulate_last(&loss, weight)?.into(),
        ))
    }

    pub fn note_memory(&mut self) -> Result<()> {
        let now = candle_fused::driver_memory(self.model.head().device())?;
        self.driver_bytes = self.driver_bytes.max(now.map(|memory| memory.used));
        Ok(())
    }

    /// The detached loss, and the gradients.
    fn passes(&mut self, batch: &Batch) -> Result<(Tensor, Arc<GradStore>)> {
        let uploaded = batch.upload(self.model)?;
        if self.is_worth_replaying(batch) {
            // Recording a graph is the one thing that gives memory back.
            if !self.graph.is_recorded() && self.has_seen_gradients {
                self.note_memory()?;
            }
            let passes = self.graph.run_scaled(&uploaded, &self.optimizer)?;
            return Ok((passes.loss, passes.gradients));
        }
        let loss = self.model.loss(&uploaded.0, &uploaded.1)?;
        let scaled = self.optimizer.scale_loss(&loss)?;
        let gradients = match self.options.plain_backward {
            true => scaled.backward()?,
            false => candle_fused::gradients(&scaled)?,
        };
        Ok((loss.detach(), Arc::new(gradients)))
    }

    /// A graph keeps its memory during validation too, so large batches do without.
    fn is_worth_replaying(&self, batch: &Batch) -> bool {
        /// With this many tokens times elements of a gate's weight, a layer takes an H100 over 1 ms.
        const MOST_WORK: usize = 12_000_000_000;
        let (mlp, head_size) = (
            self.model.config().mlp,
            self.model.config().attention.head_size,
        );
        let is_small = batch
            .inputs
            .len()
            .saturating_mul(mlp.hidden_size * mlp.intermediate_size)
            < MOST_WORK;
        // With other head sizes, attention reads the offsets on the host.
        let is_fused = !batch.is_packed() || (head_size <= 256 && head_size.is_multiple_of(8));
        let Options {
            no_replay,
            plain_backward,
            offload,
            ..
        } = *self.options;
        is_small && is_fused && !(no_replay || plain_backward || offload)
    }

    pub fn is_replaying(&self) -> bool {
        self.graph.is_recorded()
    }

    fn inspect_first(&mut self, gradients: &GradStore) -> Result<()> {
        if std::mem::replace(&mut self.has_seen_gradients, true) {
            return Ok(());
        }
        let missing = without_gradient(&self.weights.variables, gradients).join(", ");
        ensure!(
            missing.is_empty(),
            "no gradient reached {missing}: only the decoder layers' projections take adapters"
        );
        let Some(path) = self
            .options
            .gradients
            .as_ref()
            .filter(|_| self.world.rank() == 0)
        else {
            return Ok(());
        };
        let one = Tensor::ones((), DType::F32, self.model.head().device())?;
        let scale = self.optimizer.scale_loss(&one)?.to_scalar::<f32>()?;
        let mut named = Vec::new();
        for (name, variable) in self
            .weights
            .variables
            .data()
            .lock()
            .expect("no thread has panicked")
            .iter()
        {
            let gradient = gradients.get(variable).context("a gradient is missing")?;
            // Without the loss scale, f16 would lose the small ones.
            named.push((
                name.clone(),
                match self.weights.dtype {
                    DType::F16 => (gradient.to_dtype(DType::F32)? / f64::from(scale))?,
                    _ => gradient.clone(),
                },
            ));
        }
        output::write(path, safetensors::serialize(named, None)?)
    }

    /// It never uses FP8, since the saved model does not.
    ///
    /// `None` if nothing was held out, or if the run is asked to stop meanwhile.
    pub fn validation_loss(&self) -> Result<Option<f64>> {
        let (mut sum, mut total) = (0.0, 0.0);
        for batch in self
            .batches
            .validation(self.world)
            .take_while(|_| !stop::is_requested())
        {
            let (inputs, targets) = batch.upload(self.model)?;
            let loss: f32 = no_grad(|| self.model.loss(&inputs, &targets))?.to_scalar()?;
            (sum, total) = (
                sum + f64::from(loss) * batch.weight(),
                total + batch.weight(),
            );
        }
        let sums = self.world.sum(&[sum, total])?;
        stop::share(self.world)?;
        Ok((sums[1] > 0.0 && !stop::is_agreed(self.world)).then(|| sums[0] / sums[1]))
    }

    /// A step's loss comes before its update, so it cannot tell.
    pub fn check_finite(&self) -> Result<()> {
        for variable in self.weights.variables.all_vars() {
            // The difference of a value from itself is NaN unless it is finite.
            let values = variable.as_detached_tensor();
            let error = candle_fused::loss::mse(&values, &values)?.to_device(&Device::Cpu)?;
            let is_finite = error.to_dtype(DType::F32)?.to_scalar::<f32>()?.is_finite();
            ensure!(
                is_finite,
                "the weights are no longer finite; try a lower --lr"
            );
        }
        Ok(())
    }
}
