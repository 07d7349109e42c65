//! Decides when both passes are recorded, and replays them.

use std::mem::ManuallyDrop;

use candle_core::cuda::cudarc::driver::CudaGraph;
use candle_core::{DType, Result, Shape, Tensor};

use super::{GraphInputs, Passes};
use crate::autograd::autocast::Fp8Options;
use crate::autograd::mode::Mode;
use crate::backend::cuda::graph::{capture, launch};
use crate::backend::output::Output;
use crate::backend::rng::tape::Tape;
use crate::kernels::fp8::weights::without_reuse;

/// What a batch must share with the recorded one: its tensors' types, and any FP8 scope around the call.
type Signature = (Vec<(Shape, DType)>, Option<Fp8Options>);

#[derive(Default)]
pub(super) enum Recorder {
    #[default]
    Cold,
    /// Passes on inputs like these have just run, and could be repeated.
    Ready(Signature),
    Recorded(Recording),
    /// The passes upload values, or the GPU has no memory pools.
    Unable,
}

pub(super) struct Recording {
    /// Each launch writes the same tensors again.
    passes: Passes,
    inputs: Vec<Tensor>,
    signature: Signature,
    graph: CudaGraph,
}

fn tensors_of(inputs: &mut impl GraphInputs) -> Vec<Tensor> {
    inputs
        .tensors_mut()
        .into_iter()
        .map(|tensor| tensor.clone())
        .collect()
}

fn signature(tensors: &[Tensor]) -> Signature {
    let types = tensors
        .iter()
        .map(|tensor| (tensor.shape().clone(), tensor.dtype()));
    (types.collect(), Mode::current().fp8)
}

impl Recorder {
    pub fn is_recorded(&self) -> bool {
        matches!(self, Self::Recorded(_))
    }

    /// `passes` also returns the dropout keys that it has drawn.
    pub fn run<I: GraphInputs>(
        &mut self,
        mut inputs: I,
        is_warm: bool,
        passes: impl Fn(&I) -> Result<(Passes, Tape)>,
    ) -> Result<Passes> {
        let (tensors, mode) = (tensors_of(&mut inputs), Mode::current());
        // A copy of a tracked input would take its gradient.
        let is_plain = |tensor: &Tensor| {
            tensor.device().is_cuda() && !tensor.track_op() && tensor.elem_count() > 0
        };
        let suits = !tensors.is_empty()
            && tensors.iter().all(is_plain)
            && mode.grad_enabled
            && mode.adapters_enabled;
        let own = suits.then(|| signature(&tensors));
        match self {
            Self::Recorded(recording) if own.as_ref() == Some(&recording.signature) => {
                return recording.replay(&tensors);
            }
            Self::Ready(last) if is_warm && own.as_ref() == Some(last) => {
                *self = Self::Unable;
                if let Some(recording) =
                    Recording::new(inputs.clone(), |inputs| Ok(passes(inputs)?.0))?
                {
                    let first = recording.results();
                    *self = Self::Recorded(recording);
                    return first;
                }
            }
            _ => {}
        }
        let (results, keys) = passes(&inputs)?;
        if let Self::Cold | Self::Ready(_) = self {
            *self = own
                .filter(|_| keys.is_empty())
                .map_or(Self::Cold, Self::Ready);
        }
        Ok(results)
    }
}

impl Recording {
    /// It has been launched once. `None` if the passes cannot be recorded.
    fn new<I: GraphInputs>(
        mut inputs: I,
        run: impl Fn(&I) -> Result<Passes>,
    ) -> Result<Option<Self>> {
        // Later batches overwrite them, so they must be the graph's own.
        for tensor in inputs.tensors_mut() {
            *tensor = Output::copy_of(tensor)?.into_tensor();
        }
        let own = tensors_of(&mut inputs);
        // The results have no memory to free until the first launch.
        let Some((graph, passes)) = capture(own[0].device(), || {
            without_reuse(|| run(&inputs)).map(ManuallyDrop::new)
        })?
        else {
            return Ok(None);
        };
        launch(&graph)?;
        Ok(Some(Self {
            passes: ManuallyDrop::into_inner(passes),
            signature: signature(&own),
            inputs: own,
            graph,
        }))
    }

    fn replay(&self, inputs: &[Tensor]) -> Result<Passes> {
        for (own, new) in self.inputs.iter().zip(inputs) {
            own.flatten_all()?
                .slice_set(&new.contiguous()?.flatten_all()?, 0, 0)?;
        }
        launch(&self.graph)?;
        self.results()
    }

    fn results(&self) -> Result<Passes> {
        Ok(Passes {
            loss: self.passes.loss.copy()?,
            gradients: self.passes.gradients.clone(),
        })
    }
}
