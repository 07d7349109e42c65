//! One step on the host: whether it is taken, and each variable's part in it. cuda/optim/guards.cu
//! decides the same on the GPU.

use candle_core::{DType, Device, Result, Tensor};

use super::algorithm::Method;
use super::cpu::Formula;
use super::rounding::Noise;
use super::state::State;
use super::{AdamWOptions, adamw, cpu, reference, small_state};
use crate::autograd::dispatch::has_kernel;
use crate::train::world::World;

/// One variable's part in a step.
pub(super) struct Update<'a> {
    /// The variable, or this rank's shard of it, which begins with element `first`.
    pub variable: &'a Tensor,
    pub first: usize,
    /// The gradient has the dtype of the variable or of its moments.
    pub gradient: Tensor,
    pub state: &'a mut State,
    pub method: Method,
}

/// A gradient, and the sum that it is added to.
pub(super) struct Term<'a> {
    pub gradient: Tensor,
    pub sum: &'a mut Option<Tensor>,
    pub sum_dtype: DType,
}

/// The outcome of a step. It is kept as an f32 tensor, which cuda/optim/guards.cu reads and writes.
#[derive(Clone, Copy)]
pub(super) struct Status {
    /// The loss scale of the next step.
    pub loss_scale: f32,
    /// The steps without overflow since the scale last changed.
    pub good_steps: f32,
    pub norm: f32,
    pub skipped: bool,
}

impl Status {
    /// The elements of the tensor. Only the kernels use the last.
    pub const LEN: usize = 5;

    pub fn initial(options: AdamWOptions) -> Self {
        let loss_scale = options.loss_scale.map_or(1.0, |scale| scale.initial as f32);
        Self {
            loss_scale,
            good_steps: 0.0,
            norm: 0.0,
            skipped: false,
        }
    }

    pub fn to_tensor(self, device: &Device) -> Result<Tensor> {
        let values: [f32; Self::LEN] = [
            self.loss_scale,
            self.good_steps,
            self.norm,
            self.skipped.into(),
            0.0,
        ];
        Tensor::new(&values, device)
    }

    pub fn of(tensor: &Tensor) -> Result<Self> {
        let values = tensor.to_vec1::<f32>()?;
        Ok(Self {
            loss_scale: values[0],
            good_steps: values[1],
            norm: values[2],
            skipped: values[3] != 0.0,
        })
    }

    fn after(mut self, norm: f64, options: AdamWOptions) -> Self {
        (self.norm, self.skipped) = (norm as f32, !norm.is_finite());
        let Some(interval) = options.growth_interval() else {
            return self;
        };
        if self.skipped {
            (self.good_steps, self.loss_scale) = (0.0, (self.loss_scale / 2.0).max(1.0));
        } else if self.good_steps + 1.0 >= interval as f32 {
            (self.good_steps, self.loss_scale) = (0.0, (self.loss_scale * 2.0).min(2f32.powi(64)));
        } else {
            self.good_steps += 1.0;
        }
        self
    }
}

fn has_cpu_kernel(tensor: &Tensor) -> bool {
    tensor.device().is_cpu() && has_kernel(tensor)
}

/// Updates variables of one device, and its status. The norm is that of all ranks of the `world`.
pub(super) fn step(
    updates: &mut [Update],
    status: &mut Tensor,
    options: AdamWOptions,
    world: Option<&World>,
) -> Result<()> {
    #[cfg(feature = "cuda")]
    if status.device().is_cuda() && updates.iter().all(|update| has_kernel(update.variable)) {
        return super::cuda::step(updates, status, options, world);
    }
    let before = Status::of(status)?;
    let unscale = f64::from(before.loss_scale).recip();
    let squares = |Update { gradient, .. }: &Update| match has_cpu_kernel(gradient) {
        true => cpu::sum_of_squares(gradient, unscale),
        false => reference::sum_of_squares(gradient, unscale),
    };
    let mut squares = updates
        .iter()
        .filter(|_| options.needs_norm())
        .map(squares)
        .collect::<Result<Vec<_>>>()?;
    // The order of the variables must change no bit.
    squares.sort_by(f64::total_cmp);
    let own = squares.iter().fold(0.0, |sum, square| sum + square);
    let norm = world.map_or(Ok(vec![own]), |world| world.sum(&[own]))?[0].sqrt();
    let after = before.after(norm, options);
    let clip = options
        .max_grad_norm
        .filter(|most| most.is_finite())
        .map(|most| most / (norm + 1e-6));
    let factor = clip.map_or(1.0, |clip| clip.clamp(0.0, 1.0)) * unscale;

    for update in updates.iter_mut().filter(|_| !after.skipped) {
        let steps = update.state.steps.to_scalar::<u32>()?.saturating_add(1);
        let noise = Noise::of_step(steps).for_shard(update.first);
        match update.method.clone() {
            Method::AdamW(params) => {
                apply(update, (factor, noise), adamw::Step::new(&params, steps))?
            }
            Method::Sgd(step) => apply(update, (factor, noise), step)?,
            Method::Muon(step) => {
                update.gradient = step.direction(update, factor, noise)?;
                apply(update, (1.0, noise), step.descent)?;
            }
        }
        update.state.steps = Tensor::new(steps, status.device())?;
    }
    *status = after.to_tensor(status.device())?;
    Ok(())
}

/// Runs `formula` on `factor` times the gradient.
fn apply<const MOMENTS: usize>(
    update: &mut Update,
    (factor, noise): (f64, Noise),
    formula: impl Formula<MOMENTS>,
) -> Result<()> {
    match has_cpu_kernel(update.variable) {
        true if update.state.precision.is_small() => {
            small_state::update(update, (factor, noise), formula)
        }
        true => cpu::update(update, factor, formula),
        false => reference::update(update, factor, formula),
    }
}

/// Adds gradients of one device to their sums.
pub(super) fn accumulate(terms: &mut [Term], weight: f64, noise: Noise) -> Result<()> {
    #[cfg(feature = "cuda")]
    if !terms.is_empty()
        && terms
            .iter()
            .all(|term| term.gradient.device().is_cuda() && has_kernel(&term.gradient))
    {
        return super::cuda::accumulate(terms, weight, noise);
    }
    for Term {
        gradient,
        sum,
        sum_dtype,
    } in terms
    {
        let total = match sum {
            Some(total) => total,
            None => sum.insert(Tensor::zeros(
                gradient.shape(),
                *sum_dtype,
                gradient.device(),
            )?),
        };
        match has_cpu_kernel(gradient) {
            true if *sum_dtype != DType::F32 => {
                small_state::accumulate(gradient, total, weight, noise)?
            }
            true => cpu::accumulate(gradient, total, weight)?,
            false => *total = (gradient.to_dtype(total.dtype())? * weight)?.add(total)?,
        }
    }
    Ok(())
}
