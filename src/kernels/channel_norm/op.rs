//! GroupNorm, BatchNorm and weight_norm: `y = (x - mean) * inv_std * weight + bias`, with
//! statistics for each set of elements and parameters for each channel.

use candle_core::shape::Dim;
use candle_core::{Context, Result, Tensor};

#[cfg(feature = "cuda")]
use super::cuda;
use super::options::{BatchNormOptions, GroupNormOptions};
use super::{cpu, reference};
use crate::autograd::dispatch::{
    any_tracked, composed_gradients, lacks_kernel, run_kernel, wants_second_order, zero_gradients,
};
use crate::autograd::mode::detach_under_no_grad;
use crate::autograd::node::attach;
use crate::backend::check::Check;
use crate::backend::output::Output;
use crate::backend::reduction::{Grouping, SetShape};
use crate::backend::rng::tape::is_replaying;

/// One member of the family.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ChannelNorm {
    pub name: &'static str,
    pub grouping: Grouping,
    pub eps: f64,
    /// Whether the mean is each set's own.
    pub centered: bool,
    /// Whether mean and variance are the running ones, and so constants.
    pub given_stats: bool,
    /// Whether `inv_std` is one over the set's norm, and is saved without a mean.
    pub by_norm: bool,
    pub momentum: f64,
}

/// `x`, weight and bias.
type Inputs<'a> = [Option<&'a Tensor>; 3];
/// The running mean and variance.
type Running<'a> = Option<(&'a Tensor, &'a Tensor)>;

/// Checked arguments.
#[derive(Clone, Copy)]
pub(super) struct Call<'a> {
    pub norm: ChannelNorm,
    pub x: &'a Tensor,
    pub weight: Option<&'a Tensor>,
    pub bias: Option<&'a Tensor>,
    pub running: Running<'a>,
    pub shape: SetShape,
}

/// A running statistic becomes `old * kept + moment * taken`.
#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct Blend<F> {
    pub kept: F,
    /// For the mean, and for the biased variance.
    pub taken: [F; 2],
}

impl ChannelNorm {
    pub(super) fn new(name: &'static str, grouping: Grouping, eps: f64) -> Self {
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

    /// The forward pass, in the graph.
    pub fn apply(self, inputs: Inputs, running: Running) -> Result<Tensor> {
        let call = self.check_forward(inputs, running)?;
        if lacks_kernel(call.x) || wants_second_order(&inputs) {
            return Ok(detach_under_no_grad(reference::forward(call)?.0));
        }
        let (y, stats) = call.launch(any_tracked(&inputs))?;
        let Some(stats) = stats else {
            return Ok(y.into_tensor());
        };
        let (saved, stats) = (
            inputs.map(|input| input.map(Tensor::detach)),
            stats.into_tensor(),
        );
        attach(self.name, y, inputs, move |dy, wanted| {
            self.backward(dy, saved.each_ref().map(Option::as_ref), &stats, wanted)
        })
    }

    /// The forward pass with its statistics, outside the graph.
    pub fn forward(self, inputs: Inputs, running: Running) -> Result<(Tensor, Tensor)> {
        let call = self.check_forward(inputs, running)?;
        if lacks_kernel(call.x) {
            return reference::forward(call).map(|(y, stats)| (y.detach(), stats));
        }
        let (y, stats) = call.launch(true)?;
        Ok((
            y.into_tensor(),
            stats.context("no statistics were kept")?.into_tensor(),
        ))
    }

    /// The gradients of `x`, weight and bias.
    pub fn backward(
        self,
        dy: &Tensor,
        inputs: Inputs,
        stats: &Tensor,
        wanted: [bool; 3],
    ) -> Result<[Option<Tensor>; 3]> {
        let (check, call) = self.check(inputs)?;
        check.like_x("dy", Some(dy))?;
        check.stats(stats, &call.stats_dims())?;
        let wanted = std::array::from_fn(|i| wanted[i] && inputs[i].is_some());
        if call.x.elem_count() == 0 || wanted == [false; 3] {
            return zero_gradients(inputs, wanted);
        }
        if lacks_kernel(call.x) {
            return composed_gradients(dy, inputs, wanted, |[x, weight, bias]| {
                let x = x.unwrap_or(call.x);
                reference::forward_again(
                    Call {
                        x,
                        weight,
                        bias,
                        ..call
                    },
                    stats,
                )
            });
        }
        let gradients = run_kernel!(call.x, backward(call, dy, stats, wanted))?;
        Ok(gradients.map(|gradient| gradient.map(Output::into_tensor)))
    }

    pub(super) fn check(self, [x, weight, bias]: Inputs<'_>) -> Result<(Check<'_>, Call<'_>)> {
        let x = x.context("no input was given")?;
        let (x_name, weight_name, rank) = if self.by_norm {
            ("v", "g", 1)
        } else {
            ("x", "weight", 2)
        };
        let check = Check::new(self.name, x_name, x, rank)?;
        if let Grouping::Groups(groups) = self.grouping {
            GroupNormOptions::new(groups, self.eps).check(x.dims()[1])?;
        }
        let parameter_dims = match self.grouping {
            Grouping::Channel(axis) if self.by_norm => broadcast_dims(x, axis),
            _ => vec![x.dims()[1]],
        };
        check.parameter(weight_name, weight, &parameter_dims)?;
        check.parameter("bias", bias, &parameter_dims)?;
        let (norm, shape) = (self, SetShape::of(x.dims(), self.grouping));
        Ok((
            check,
            Call {
                norm,
                x,
                weight,
                bias,
                running: None,
                shape,
            },
        ))
    }

    pub(super) fn check_forward<'a>(
        self,
        inputs: Inputs<'a>,
        running: Running<'a>,
    ) -> Result<Call<'a>> {
        let (check, call) = self.check(inputs)?;
        let is_batch_norm = matches!(self.grouping, Grouping::Channel(_)) && !self.by_norm;
        if is_batch_norm && !self.given_stats && call.shape.set_len() == 1 {
            let got = format!("shape {:?}", call.x.dims());
            return check.fail("x", "have more than one value per channel in training", got);
        }
        let Some((mean, variance)) = running else {
            return match self.given_stats {
                true => check.fail("running", "be given in evaluation", "none"),
                false => Ok(call),
            };
        };
        for (name, stat) in [("running_mean", mean), ("running_var", variance)] {
            check.parameter(name, Some(stat), &[call.shape.sets()])?;
            if !self.given_stats && !stat.is_contiguous() {
                return check.fail(
                    name,
                    "be contiguous in training",
                    format!("strides {:?}", stat.stride()),
                );
            }
        }
        // A checkpoint's second run must not move the statistics again.
        let running = running.filter(|_| self.given_stats || !is_replaying());
        Ok(Call { running, ..call })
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

impl<'a> Call<'a> {
    pub(super) fn stats_dims(self) -> Vec<usize> {
        match self.norm.grouping {
            Grouping::Groups(groups) => vec![self.x.dims()[0], groups, 2],
            _ => vec![self.shape.sets(), self.stats_per_set()],
        }
    }

    pub(super) fn stats_per_set(self) -> usize {
        2 - usize::from(self.norm.by_norm)
    }

    /// The groups, if a set's lines are its channels. Otherwise a set is one channel.
    pub(super) fn groups(self) -> Option<usize> {
        match self.norm.grouping {
            Grouping::Groups(groups) => Some(groups),
            _ => None,
        }
    }

    /// What turns a sum over a set into its mean.
    pub(super) fn per_count(self) -> f64 {
        if self.norm.by_norm {
            1.0
        } else {
            (self.shape.set_len() as f64).recip()
        }
    }

    pub(super) fn given_stats(self) -> Running<'a> {
        self.running.filter(|_| self.norm.given_stats)
    }

    /// The running statistics that this call updates, mean first, and how.
    pub(super) fn update(self) -> Option<(Vec<&'a Tensor>, Blend<f64>)> {
        let (mean, variance) = self.running.filter(|_| !self.norm.given_stats)?;
        let (momentum, count) = (self.norm.momentum, self.shape.set_len() as f64);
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

    pub(super) fn launch(self, keep_stats: bool) -> Result<(Output, Option<Output>)> {
        let x = self.x;
        if x.elem_count() > 0 {
            return run_kernel!(x, forward(self, keep_stats));
        }
        let stats = Output::zero_stats(keep_stats, x, &self.stats_dims())?;
        Ok((Output::zeros_like(x)?, stats))
    }
}
