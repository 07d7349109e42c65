//! Activation checkpointing: part of a model forgets its activations, and computes them again in the
//! backward pass.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::sync::Arc;

use candle_core::{DType, Module, ModuleT, Result, Tensor};

use crate::plumbing::check::fail;
use crate::plumbing::graph::{attach_many, attach_outputs, carries_gradient, nested_backward};
use crate::plumbing::output::Output;
use crate::plumbing::route::keeps_graph_of_gradients;
use crate::replay::Tape;

const NAME: &str = "checkpoint";

/// `function(x)`, whose activations are not kept: `backward()` calls `function` again.
///
/// The variables that it uses are found, and get the gradients that they would have got. Dropout
/// draws the same masks again, and BatchNorm's running statistics move once. Otherwise `function`
/// must do the same both times, on the calling thread. So it must not touch a KV cache, or call
/// `Tensor::rand`.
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
/// Pass every activation as an input. One that `function` captures gets the right gradient too, but
/// all that led to it is differentiated once more.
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
    if keeps_graph_of_gradients() {
        return function(&inputs);
    }
    let is_tracked: Vec<bool> = inputs.iter().map(carries_gradient).collect();
    let leaves = leaves_for(&inputs, &is_tracked)?;
    let (outputs, tape) = Tape::record(|| function(&leaves));
    let mut outputs = outputs?;
    let found: Vec<_> = outputs.iter().map(variables_of).collect();
    let reaching: Vec<usize> = (0..found.len()).filter(|&i| !found[i].is_empty()).collect();
    let (mut sources, mut seen) = (found.concat(), HashSet::new());
    sources.retain(|variable| seen.insert(variable.id()));

    let place_of: HashMap<_, _> = leaves
        .iter()
        .enumerate()
        .filter(|(i, _)| is_tracked[*i])
        .map(|(i, leaf)| (leaf.id(), i))
        .collect();
    let source = |variable: Tensor| {
        place_of
            .get(&variable.id())
            .map_or(Source::Variable(variable), |&i| Source::Input(i))
    };
    let replay = Replay {
        function: Box::new(function),
        inputs: inputs.iter().map(Tensor::detach).collect(),
        is_tracked,
        sources: sources.into_iter().map(source).collect(),
        reaching: reaching.clone(),
        tape,
    };
    let edges: Vec<Tensor> = replay.edges(&inputs).cloned().collect();
    let copies = reaching
        .iter()
        .map(|&i| Output::copy_of(&outputs[i]))
        .collect::<Result<_>>()?;
    let attached = attach_outputs(NAME, copies, &edges, move |dys| replay.backward(dys))?;
    outputs
        .iter_mut()
        .for_each(|output| *output = output.detach());
    reaching
        .into_iter()
        .zip(attached)
        .for_each(|(i, output)| outputs[i] = output);
    Ok(outputs)
}

fn variables_of(output: &Tensor) -> Vec<Tensor> {
    let nodes = output.sorted_nodes().into_iter();
    nodes
        .filter(|node| node.is_variable() && node.dtype().is_float())
        .cloned()
        .collect()
}

/// Variables in place of the tracked inputs, so that a graph ends there.
fn leaves_for(inputs: &[Tensor], is_tracked: &[bool]) -> Result<Vec<Tensor>> {
    let leaf = |(input, &is_tracked): (&Tensor, _)| match is_tracked {
        true => Output::copy_of(input).map(Output::into_variable),
        false => Ok(input.detach()),
    };
    inputs.iter().zip(is_tracked).map(leaf).collect()
}

/// What the outputs depend on.
enum Source {
    Input(usize),
    Variable(Tensor),
}

type Function = Box<dyn Fn(&[Tensor]) -> Result<Vec<Tensor>> + Send + Sync>;

struct Replay {
    function: Function,
    inputs: Vec<Tensor>,
    is_tracked: Vec<bool>,
    sources: Vec<Source>,
    /// The outputs that depend on any source.
    reaching: Vec<usize>,
    tape: Tape,
}

impl Replay {
    fn edges<'a>(&'a self, inputs: &'a [Tensor]) -> impl Iterator<Item = &'a Tensor> {
        self.sources.iter().map(|source| match source {
            Source::Input(i) => &inputs[*i],
            Source::Variable(variable) => variable,
        })
    }

    /// From the gradients of the reaching outputs that were used, to those of the sources.
    fn backward(&self, dys: Vec<Option<Tensor>>) -> Result<Vec<Option<Tensor>>> {
        let differs = |got: &str| {
            fail(
                NAME,
                "the function",
                "do the same when it is called again",
                got,
            )
        };
        let leaves = leaves_for(&self.inputs, &self.is_tracked)?;
        let (outputs, is_faithful) = self.tape.replay(|| (self.function)(&leaves));
        let outputs = outputs?;
        if !is_faithful {
            return differs("another number of dropout masks");
        }
        let (mut used, mut seeds) = (Vec::new(), Vec::new());
        for (&i, dy) in self.reaching.iter().zip(dys) {
            let Some(dy) = dy else { continue };
            match outputs.get(i) {
                Some(y) if (y.dims(), y.dtype()) == (dy.dims(), dy.dtype()) && y.track_op() => {
                    used.push(y)
                }
                _ => return differs("other outputs"),
            }
            seeds.push(Some(dy));
        }
        // candle starts a backward pass from ones, so a scalar in front hands the outputs theirs.
        let start = Output::zeros(&[], DType::F32, used[0].device())?;
        let start = attach_many(NAME, start, &used, move |_, _, _| Ok(seeds.clone()))?;
        let known: HashSet<_> = self.edges(&leaves).map(Tensor::id).collect();
        if variables_of(&start)
            .iter()
            .any(|variable| !known.contains(&variable.id()))
        {
            return differs("other variables");
        }
        let gradients = nested_backward(&start)?;
        Ok(self
            .edges(&leaves)
            .map(|edge| gradients.get(edge).map(Tensor::detach))
            .collect())
    }
}

macro_rules! wrapper {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        pub struct $name<M>(Arc<M>);

        impl<M> $name<M> {
            /// Wraps `module`.
            pub fn new(module: M) -> Self {
                Self(Arc::new(module))
            }

            /// The module itself, such as for inference.
            pub fn inner(&self) -> &M {
                &self.0
            }
        }

        impl<M> Clone for $name<M> {
            fn clone(&self) -> Self {
                Self(Arc::clone(&self.0))
            }
        }

        impl<M: fmt::Debug> fmt::Debug for $name<M> {
            fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                formatter.debug_tuple(stringify!($name)).field(&self.0).finish()
            }
        }
    };
}

wrapper! {
    /// A [`Module`] that runs under [`checkpoint`].
    ///
    /// ```
    /// # use candle_core::{Device, Var};
    /// # use candle_fused::{Activation, Checkpointed, Module};
    /// let x = Var::new(&[-1f32, 2.], &Device::Cpu)?;
    /// let y = Checkpointed::new(Activation::Relu).forward(&x)?;
    /// assert_eq!(y.backward()?.get(&x).unwrap().to_vec1::<f32>()?, [0., 1.]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    Checkpointed
}

wrapper! {
    /// A [`ModuleT`] that runs under [`checkpoint`].
    ///
    /// ```
    /// # use candle_core::{Device, Var};
    /// # use candle_fused::{CheckpointedT, Dropout, ModuleT};
    /// let x = Var::new(&[-1f32, 2.], &Device::Cpu)?;
    /// let y = CheckpointedT::new(Dropout::new(0.5)).forward_t(&x, false)?;
    /// assert_eq!(y.backward()?.get(&x).unwrap().to_vec1::<f32>()?, [1., 1.]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    CheckpointedT
}

impl<M: Module + Send + Sync + 'static> Module for Checkpointed<M> {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let module = Arc::clone(&self.0);
        checkpoint(x, move |x| module.forward(x))
    }
}

impl<M: ModuleT + Send + Sync + 'static> ModuleT for CheckpointedT<M> {
    fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        let module = Arc::clone(&self.0);
        checkpoint(x, move |x| module.forward_t(x, train))
    }
}
