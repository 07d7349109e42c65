//! Both passes of a batch as one CUDA graph. With small batches the host otherwise takes longer to
//! launch the kernels than the GPU to run them.

#[cfg(feature = "cuda")]
mod recording;

use std::fmt;
use std::sync::Arc;

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor};

use super::optim::scaling::Scaler;
use super::optim::{Algorithm, FusedOptimizer};
use crate::autograd::leaf_grads::gradients;
use crate::backend::rng::tape::Tape;
use crate::nn::decoder::DecoderInputs;

/// What changes from batch to batch. A replay sees nothing of it but the values of these tensors.
pub trait GraphInputs: Clone {
    /// All its tensors, always in the same order.
    fn tensors_mut(&mut self) -> Vec<&mut Tensor>;
}

impl GraphInputs for Tensor {
    fn tensors_mut(&mut self) -> Vec<&mut Tensor> {
        vec![self]
    }
}

impl GraphInputs for DecoderInputs {
    fn tensors_mut(&mut self) -> Vec<&mut Tensor> {
        DecoderInputs::tensors_mut(self).collect()
    }
}

impl<T: GraphInputs> GraphInputs for Vec<T> {
    fn tensors_mut(&mut self) -> Vec<&mut Tensor> {
        self.iter_mut().flat_map(T::tensors_mut).collect()
    }
}

impl<A: GraphInputs, B: GraphInputs> GraphInputs for (A, B) {
    fn tensors_mut(&mut self) -> Vec<&mut Tensor> {
        self.0
            .tensors_mut()
            .into_iter()
            .chain(self.1.tensors_mut())
            .collect()
    }
}

/// What the forward and backward passes make of a batch.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Passes {
    /// Detached, and without any loss scale.
    pub loss: Tensor,
    /// A replay writes the same tensors again, so use them before the next [`PassGraph::run`].
    pub gradients: Arc<GradStore>,
}

/// Computes a loss and its gradients, and on a GPU replays both passes as one CUDA graph.
///
/// After a warm-up it records the next batch that has the shapes of the one before. Batches of other
/// shapes run as usual. So do all on the CPU, and those of a loss that draws dropout masks or uploads
/// values, as experts and many of candle's own kernels do.
///
/// The loss must launch the same kernels for all batches of one shape, and must not read a value on the
/// host. Beside its inputs it may read only tensors that it keeps alive, such as a model's weights, which
/// an optimizer may update in place. The graph holds the memory of both passes until it is dropped.
///
/// ```
/// use candle_core::{Device, Tensor, Var};
/// use candle_fused::{AdamW, Optimizer, PassGraph, loss, ops};
///
/// let weight = Var::new(&[[0f32, 0.]], &Device::Cpu)?;
/// let mut optimizer = AdamW::new_lr(vec![weight.clone()], 0.1)?;
/// let mut graph = PassGraph::new(|(x, y): &(Tensor, Tensor)| loss::mse(&ops::linear(x, &weight, None)?, y));
/// let batch = (Tensor::new(&[[1f32, 2.]], &Device::Cpu)?, Tensor::new(&[[3f32]], &Device::Cpu)?);
/// for _ in 0..10 {
///     optimizer.step(&graph.run(&batch)?.gradients)?;
/// }
/// assert!(graph.run(&batch)?.loss.to_scalar::<f32>()? < 1.);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub struct PassGraph<'a, I> {
    /// It goes first, since it reads what the loss keeps alive.
    #[cfg(feature = "cuda")]
    recorder: recording::Recorder,
    loss: Loss<'a, I>,
    /// How many more runs go before a recording.
    warm_up: usize,
}

type Loss<'a, I> = Box<dyn Fn(&I) -> Result<Tensor> + 'a>;

impl<I> fmt::Debug for PassGraph<'_, I> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_struct("PassGraph").finish_non_exhaustive()
    }
}

impl<'a, I: GraphInputs> PassGraph<'a, I> {
    /// With a warm-up of two runs.
    pub fn new(loss: impl Fn(&I) -> Result<Tensor> + 'a) -> Self {
        Self {
            #[cfg(feature = "cuda")]
            recorder: recording::Recorder::default(),
            loss: Box::new(loss),
            warm_up: 2,
        }
    }

    /// Records only after so many runs, and at least one. [`peak_memory`](crate::peak_memory) does not
    /// see a graph's memory, so it is that of those runs.
    #[must_use]
    pub fn with_warm_up(mut self, runs: usize) -> Self {
        self.warm_up = runs;
        self
    }

    /// The loss of `inputs`, and its [`gradients`](crate::gradients).
    pub fn run(&mut self, inputs: &I) -> Result<Passes> {
        self.run_with(inputs, None)
    }

    /// The same, with the gradients of the optimizer's [`scale_loss`](FusedOptimizer::scale_loss).
    pub fn run_scaled(
        &mut self,
        inputs: &I,
        optimizer: &FusedOptimizer<impl Algorithm>,
    ) -> Result<Passes> {
        self.run_with(inputs, optimizer.scaler_and_scale()?)
    }

    /// Whether there is a graph to replay.
    pub fn is_recorded(&self) -> bool {
        #[cfg(feature = "cuda")]
        return self.recorder.is_recorded();
        #[cfg(not(feature = "cuda"))]
        false
    }

    fn run_with(&mut self, inputs: &I, scaling: Option<(&Scaler, Tensor)>) -> Result<Passes> {
        // The loss scale changes between steps, so it is an input.
        let (scaler, scale) = scaling.unzip();
        let inputs = (inputs.clone(), Vec::from_iter(scale));
        let passes = |(inputs, scale): &(I, Vec<Tensor>)| {
            let (loss, keys) = Tape::record(|| (self.loss)(inputs));
            let loss = loss?;
            let scaled =
                scaler.map_or(Ok(loss.clone()), |scaler| scaler.scale(&loss, &scale[0]))?;
            let passes = Passes {
                loss: loss.detach(),
                gradients: Arc::new(gradients(&scaled)?),
            };
            Ok((passes, keys))
        };
        let is_warm = self.warm_up == 0;
        self.warm_up -= usize::from(!is_warm);
        #[cfg(feature = "cuda")]
        return self.recorder.run(inputs, is_warm, passes);
        #[cfg(not(feature = "cuda"))]
        passes(&inputs).map(|(passes, _)| passes)
    }
}
