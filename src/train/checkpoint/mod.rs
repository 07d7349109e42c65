//! Activation checkpointing: part of a model drops its activations, and recomputes them in the
//! backward pass.

mod boundary;
mod modules;

use std::sync::{Arc, OnceLock};

use candle_core::{Context, DType, Result, Tensor, bail};

use crate::autograd::captures::{self, Capture, MakeStandIn};
use crate::autograd::custom_op::{Gradients, link};
use crate::autograd::dispatch::keeps_graph_of_gradients;
use crate::autograd::graph::has_values;
#[cfg(not(patched))]
use crate::autograd::leaf_grads::nested_gradients;
use crate::autograd::mode::Mode;
use crate::autograd::node::{attach_many, attach_outputs, carries_gradient};
use crate::backend::clock::{Time, now};
use crate::backend::index_error::not_repeatable;
use crate::backend::output::Output;
use crate::backend::rng::tape::Tape;
use crate::kernels::compare;
use boundary::Boundary;
pub use modules::{Checkpointed, CheckpointedT};

const NAME: &str = "checkpoint";

/// `function(x)`, whose activations are not kept: `backward()` calls `function` again.
///
/// The variables that it uses are found, and get the gradients that they would have got. Dropout
/// draws the same masks again, and BatchNorm's running statistics move once. If `function` gives
/// another output the second time, as with `Tensor::rand`, `backward()` fails. On CUDA the gradient is
/// NaN instead, and [`check_indices`](crate::check_indices) returns the error.
///
/// ```
/// use candle_core::{Device, Module, Tensor, Var};
/// use candle_fused::{Linear, checkpoint, ops};
///
/// let weight = Var::new(&[[2f32, 3.]], &Device::Cpu)?;
/// let layer = Linear::new(weight.as_tensor().clone(), None);
/// let x = Tensor::new(&[[5f32, 7.]], &Device::Cpu)?;
/// let y = checkpoint(&x, move |x| ops::relu(&layer.forward(x)?))?;
/// assert_eq!(y.backward()?.get(&weight).unwrap().to_vec2::<f32>()?, [[5., 7.]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn checkpoint(
    x: &Tensor,
    function: impl Fn(&Tensor) -> Result<Tensor> + Send + Sync + 'static,
) -> Result<Tensor> {
    Ok(checkpoint_many(&[x], move |inputs| Ok(vec![function(&inputs[0])?]))?.remove(0))
}

/// [`checkpoint`] with any number of inputs and outputs.
///
/// ```
/// # use candle_core::{Device, Tensor, Var};
/// let x = Var::new(&[-1f32, 2.], &Device::Cpu)?;
/// let up = Tensor::new(&[2f32, 3.], &Device::Cpu)?;
/// let y = candle_fused::checkpoint_many(&[&x, &up], |a| Ok(vec![(&a[0] * &a[1])?]))?;
/// assert_eq!(y[0].backward()?.get(&x).unwrap().to_vec1::<f32>()?, [2., 3.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn checkpoint_many(
    inputs: &[&Tensor],
    function: impl Fn(&[Tensor]) -> Result<Vec<Tensor>> + Send + Sync + 'static,
) -> Result<Vec<Tensor>> {
    let inputs: Vec<Tensor> = inputs.iter().copied().cloned().collect();
    let mode = Mode::current();
    if keeps_graph_of_gradients() || !mode.grad_enabled {
        return function(&inputs);
    }
    let function = Function {
        call: Box::new(function),
        is_tracked: inputs.iter().map(carries_gradient).collect(),
        inputs: inputs.iter().map(Tensor::detach).collect(),
        start: now(),
        mode,
    };
    let (first, tape) = Tape::record(|| function.run(dead_end));
    let (outputs, stand_ins, captures) = first?;
    let given = inputs.into_iter().zip(stand_ins);
    let given = given.filter_map(|(activation, stand_in)| {
        Some(Capture {
            activation,
            stand_in: stand_in?,
        })
    });
    let has_gradient = |i: &usize| !outputs[*i].sorted_nodes().is_empty();
    let reaching: Vec<usize> = (0..outputs.len()).filter(has_gradient).collect();
    let ends: Vec<&Tensor> = reaching.iter().map(|&i| &outputs[i]).collect();
    let boundary = Boundary::find(&ends, given.collect(), captures, function.start)?;
    let copies = ends
        .into_iter()
        .map(Output::copy_of)
        .collect::<Result<_>>()?;
    let mut outputs: Vec<Tensor> = outputs.iter().map(Tensor::detach).collect();

    let (edges, first_outputs) = (boundary.edges(), Arc::default());
    let recompute = Recompute {
        function,
        boundary,
        reaching: reaching.clone(),
        first_outputs: Arc::clone(&first_outputs),
        tape,
    };
    let attached = attach_outputs(NAME, copies, &edges, move |dys| recompute.backward(dys))?;
    first_outputs.get_or_init(|| attached.iter().map(Tensor::detach).collect());
    for (i, output) in reaching.into_iter().zip(attached) {
        outputs[i] = output;
    }
    Ok(outputs)
}

/// Stands in for an activation in the first run, whose graph is only looked at. A tensor that the
/// function has stored elsewhere could lose its gradient here.
fn dead_end(activation: &Tensor) -> Result<Tensor> {
    let leaf = Output::zeros(&[0], DType::F32, activation.device())?.into_variable();
    let refuse = |_: &Tensor, _: &Tensor| {
        bail!(
            "{NAME}: a tensor has left the function in another way than as an output, such as \
             through a KV cache, and has no gradient"
        )
    };
    link(NAME, copy_if_kept(activation)?, &[&leaf], Box::new(refuse))
}

/// Stands in for an activation in the second run, and gets its gradient.
fn leaf(activation: &Tensor) -> Result<Tensor> {
    copy_if_kept(activation).map(Output::into_variable)
}

/// A node that has dropped an activation's values needs its stand-in as an edge alone.
fn copy_if_kept(activation: &Tensor) -> Result<Output> {
    match has_values(activation) {
        true => Output::copy_of(activation),
        false => Output::zeros_like(activation),
    }
}

type BoxedFunction = Box<dyn Fn(&[Tensor]) -> Result<Vec<Tensor>> + Send + Sync>;

/// The outputs, a stand-in for each tracked input, and what was captured.
type Run = (Vec<Tensor>, Vec<Option<Tensor>>, Vec<Capture>);

/// A checkpointed function, with all that its recomputation needs to be like the first run.
struct Function {
    call: BoxedFunction,
    inputs: Vec<Tensor>,
    is_tracked: Vec<bool>,
    start: Time,
    mode: Mode,
}

impl Function {
    fn run(&self, make_stand_in: MakeStandIn) -> Result<Run> {
        let (mut arguments, mut stand_ins) = (Vec::new(), Vec::new());
        for (input, is_tracked) in self.inputs.iter().zip(&self.is_tracked) {
            let stand_in = is_tracked.then(|| make_stand_in(input)).transpose()?;
            arguments.push(stand_in.as_ref().unwrap_or(input).clone());
            stand_ins.push(stand_in);
        }
        let call = || self.mode.run(|| (self.call)(&arguments));
        let (outputs, captures) = captures::within(self.start, make_stand_in, call);
        Ok((outputs?, stand_ins, captures))
    }
}

struct Recompute {
    function: Function,
    boundary: Boundary,
    /// The outputs that have a gradient.
    reaching: Vec<usize>,
    /// The values that those outputs had in the first run.
    first_outputs: Arc<OnceLock<Vec<Tensor>>>,
    tape: Tape,
}

impl Recompute {
    /// From the gradients of the reaching outputs that were used, to those of the boundary's edges.
    fn backward(&self, dys: Gradients) -> Result<Gradients> {
        let (second, is_faithful) = self.tape.recompute(|| self.function.run(leaf));
        let (outputs, stand_ins, captures) = second?;
        if !is_faithful {
            return not_repeatable("another number of dropout masks");
        }
        let first_outputs = self.first_outputs.get().context("no output was kept")?;
        let (mut used, mut compared) = (Vec::new(), Vec::new());
        for ((&i, first), dy) in self.reaching.iter().zip(first_outputs).zip(dys) {
            let Some(dy) = dy else { continue };
            let is_alike = |y: &&Tensor| (y.dims(), y.dtype()) == (dy.dims(), dy.dtype());
            let Some(y) = outputs.get(i).filter(is_alike).filter(|y| y.track_op()) else {
                return not_repeatable("other outputs");
            };
            used.push(y);
            compared.push((first, dy));
        }
        let stand_ins: Vec<Tensor> = stand_ins.into_iter().flatten().collect();
        self.boundary.check(&used, &stand_ins, &captures)?;
        let seed =
            |(y, (first, dy)): (&&Tensor, _)| compare::unless_changed(first, y, dy).map(Some);
        let seeds = used.iter().zip(compared).map(seed);
        let seeds = seeds.collect::<Result<Gradients>>()?;
        // candle starts a backward pass from ones, so a scalar in front hands the outputs theirs.
        let start = Output::zeros(&[], DType::F32, used[0].device())?;
        let start = attach_many(NAME, start, &used, move |_, _| Ok(seeds.clone()))?;
        #[cfg(patched)]
        let gradients = crate::engine::gradients_since(&start, self.function.start)?;
        #[cfg(not(patched))]
        let (gradients, _held) = nested_gradients(&start, self.function.start)?;
        self.boundary.gradients(&gradients, &stand_ins, &captures)
    }
}
