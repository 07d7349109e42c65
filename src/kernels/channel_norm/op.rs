//! GroupNorm, BatchNorm and weight_norm: `y = (x - mean) * inv_std * weight + bias`, with
//! statistics for each group of elements and parameters for each channel.

use candle_core::shape::Dim;
use candle_core::{Result, Tensor};

#[cfg(feature = "cuda")]
use super::cuda;
use super::options::{BatchNormOptions, GroupNormOptions};
use super::{cpu, reference};
use crate::autograd::dispatch::{lacks_kernel, run_kernel};
use crate::autograd::operator::{AffineInputs, Operator, saved_tensor};
use crate::backend::check::Check;
use crate::backend::output::Output;
use crate::backend::reduction::{Grouping, ReductionShape};
use crate::backend::rng::tape::is_recomputing;

/// One member of the family.
#[derive(Clone, Copy, Debug)]
pub(super) struct ChannelNorm {
    pub name: &'static str,
    pub grouping: Grouping,
    pub eps: f64,
    /// Whether the mean is each group's own.
    pub centered: bool,
    /// Whether mean and variance are the running ones, and so constants.
    pub given_stats: bool,
    /// Whether `inv_std` is one over the group's norm, and is saved without a mean.
    pub by_norm: bool,
    pub momentum: f64,
}

#[derive(Clone)]
pub(super) struct ChannelNormOp {
    pub norm: ChannelNorm,
    pub x: Tensor,
    pub weight: Option<Tensor>,
    pub bias: Option<Tensor>,
    /// The running mean and variance.
    running: Option<(Tensor, Tensor)>,
    /// What the forward pass saved, where the reference's backward pass has no running statistics.
    saved_stats: Option<Tensor>,
    pub shape: ReductionShape,
}

/// A running statistic becomes `old * kept + moment * taken`.
#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct Blend<F> {
    pub kept: F,
    /// The shares of the batch's mean and of its biased variance.
    pub taken: [F; 2],
}

impl ChannelNorm {
    fn new(name: &'static str, grouping: Grouping, eps: f64) -> Self {
        Self {
            name,
            grouping,
            eps,
            centered: true,
            given_stats: false,
            by_norm: false,
            momentum: 0.0,
        }
    }

    pub fn group(options: GroupNormOptions) -> Self {
        Self::new("group_norm", Grouping::Groups(options.groups), options.eps)
    }

    pub fn batch(options: BatchNormOptions) -> Result<Self> {
        options.check()?;
        Ok(Self {
            centered: options.remove_mean,
            given_stats: !options.train,
            momentum: options.momentum,
            ..Self::new("batch_norm", Grouping::Channel(1), options.eps)
        })
    }

    pub fn weight(v: &Tensor, dim: impl Dim) -> Result<Self> {
        const NAME: &str = "weight_norm";
        Check::new(NAME, "v", v, 1)?;
        let grouping = Grouping::Channel(dim.to_index(v.shape(), NAME)?);
        Ok(Self {
            centered: false,
            by_norm: true,
            ..Self::new(NAME, grouping, 0.0)
        })
    }

    /// Checks the arguments of one call.
    pub fn of(
        self,
        x: &Tensor,
        weight: Option<&Tensor>,
        bias: Option<&Tensor>,
    ) -> Result<ChannelNormOp> {
        let check = self.check(x)?;
        if let Grouping::Groups(num_groups) = self.grouping {
            GroupNormOptions::new(num_groups, self.eps).check(x.dims()[1])?;
        }
        let parameter_dims = match self.grouping {
            Grouping::Channel(axis) if self.by_norm => broadcast_dims(x, axis),
            _ => vec![x.dims()[1]],
        };
        check.parameter(
            if self.by_norm { "g" } else { "weight" },
            weight,
            &parameter_dims,
        )?;
        check.parameter("bias", bias, &parameter_dims)?;
        Ok(ChannelNormOp {
            norm: self,
            x: x.clone(),
            weight: weight.cloned(),
            bias: bias.cloned(),
            running: None,
            saved_stats: None,
            shape: ReductionShape::of(x.dims(), self.grouping),
        })
    }

    fn check(self, x: &Tensor) -> Result<Check<'_>> {
        let (x_name, rank) = if self.by_norm { ("v", 1) } else { ("x", 2) };
        Check::new(self.name, x_name, x, rank)
    }
}

/// The shape of `x`, with 1 for every axis but one.
pub(super) fn broadcast_dims(x: &Tensor, axis: usize) -> Vec<usize> {
    let mut dims = vec![1; x.rank()];
    dims[axis] = x.dims()[axis];
    dims
}

/// For a layer, which knows its channels even without parameters.
pub(crate) fn check_channels(operator: &'static str, x: &Tensor, channels: usize) -> Result<()> {
    let check = Check::new(operator, "x", x, 2)?;
    if x.dims()[1] == channels {
        return Ok(());
    }
    check.fail(
        "x",
        format!("have {channels} channels on axis 1"),
        format!("shape {:?}", x.dims()),
    )
}

impl ChannelNormOp {
    /// Prepares BatchNorm's forward pass, which reads or updates the `running` mean and variance.
    pub fn with_running(self, running: Option<(&Tensor, &Tensor)>) -> Result<Self> {
        let (check, is_training) = (self.norm.check(&self.x)?, !self.norm.given_stats);
        if is_training && self.shape.group_len() == 1 {
            let got = format!("shape {:?}", self.x.dims());
            return check.fail("x", "have more than one value per channel in training", got);
        }
        let Some((mean, variance)) = running else {
            return match is_training {
                true => Ok(self),
                false => check.fail("running", "be given in evaluation", "none"),
            };
        };
        for (name, stat) in [("running_mean", mean), ("running_var", variance)] {
            check.parameter(name, Some(stat), &[self.shape.groups()])?;
            if is_training && !stat.is_contiguous() {
                let got = format!("strides {:?}", stat.stride());
                return check.fail(name, "be contiguous in training", got);
            }
        }
        // A checkpoint's recomputation must not move the statistics again.
        let running =
            (!(is_training && is_recomputing())).then(|| (mean.clone(), variance.clone()));
        Ok(Self { running, ..self })
    }

    pub fn backward(
        mut self,
        dy: &Tensor,
        stats: &Tensor,
        needs_grad: AffineInputs<bool>,
    ) -> Result<AffineInputs<Option<Tensor>>> {
        let check = self.norm.check(&self.x)?;
        check.like_x("dy", Some(dy))?;
        check.stats(stats, &self.stats_dims())?;
        self.saved_stats = self.norm.given_stats.then(|| stats.detach());
        self.dispatch_backward(dy, needs_grad, |needs_grad| {
            run_kernel!(self.x, backward(&self, dy, stats, needs_grad))
        })
    }

    pub fn stats_dims(&self) -> Vec<usize> {
        match self.norm.grouping {
            Grouping::Groups(num_groups) => vec![self.x.dims()[0], num_groups, 2],
            _ => vec![self.shape.groups(), self.stats_per_group()],
        }
    }

    pub fn stats_per_group(&self) -> usize {
        2 - usize::from(self.norm.by_norm)
    }

    /// The groups, if a group's segments are its channels. Otherwise a group is one channel.
    pub fn num_groups(&self) -> Option<usize> {
        match self.norm.grouping {
            Grouping::Groups(num_groups) => Some(num_groups),
            _ => None,
        }
    }

    /// What turns a sum over a group into its mean.
    pub fn per_count(&self) -> f64 {
        if self.norm.by_norm {
            1.0
        } else {
            (self.shape.group_len() as f64).recip()
        }
    }

    pub fn given_stats(&self) -> Option<&(Tensor, Tensor)> {
        self.running.as_ref().filter(|_| self.norm.given_stats)
    }

    /// The running statistics that this call updates, mean first, and how.
    pub fn update(&self) -> Option<(Vec<&Tensor>, Blend<f64>)> {
        let (mean, variance) = self.running.as_ref().filter(|_| !self.norm.given_stats)?;
        let (momentum, count) = (self.norm.momentum, self.shape.group_len() as f64);
        let blend = Blend {
            kept: 1.0 - momentum,
            taken: [momentum, momentum * count / (count - 1.0)],
        };
        Some((
            if self.norm.centered {
                vec![mean, variance]
            } else {
                vec![variance]
            },
            blend,
        ))
    }
}

impl Operator<3> for ChannelNormOp {
    type PerInput<T> = AffineInputs<T>;
    type Saved = Option<Tensor>;

    fn name(&self) -> &'static str {
        self.norm.name
    }

    fn inputs(&mut self) -> AffineInputs<Option<&mut Tensor>> {
        AffineInputs {
            x: Some(&mut self.x),
            weight: self.weight.as_mut(),
            bias: self.bias.as_mut(),
        }
    }

    fn needs_reference(&self) -> bool {
        lacks_kernel(&self.x)
    }

    fn reference(&self) -> Result<(Tensor, Option<Tensor>)> {
        match &self.saved_stats {
            Some(stats) => Ok((reference::from_stats(self, stats)?, None)),
            None => reference::forward(self).map(|(y, stats)| (y, Some(stats))),
        }
    }

    fn launch(&self, saves: bool) -> Result<(Output, Option<Tensor>)> {
        let (y, stats) = match self.x.elem_count() {
            0 => Output::of_empty(&self.x, saves, &self.stats_dims())?,
            _ => run_kernel!(self.x, forward(self, saves))?,
        };
        Ok((y, stats.map(Output::into_tensor)))
    }

    fn gradients(
        &self,
        dy: &Tensor,
        _: &Tensor,
        stats: &Option<Tensor>,
        needs_grad: AffineInputs<bool>,
    ) -> Result<AffineInputs<Option<Tensor>>> {
        self.clone().backward(dy, saved_tensor(stats)?, needs_grad)
    }
}
