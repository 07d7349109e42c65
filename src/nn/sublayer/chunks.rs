//! A checkpointed sublayer that treats each token alone, a chunk of tokens at a time. Its activations then
//! take the same memory however long the sequence is.

use candle_core::{Context, D, Result, Tensor};

use super::kind::Call;
use super::passes::{Gradients, Incoming, Sublayer};
use crate::autograd::deferred::add_wide;
use crate::backend::fp8::FusedAmax;
use crate::backend::output::Output;
use crate::backend::rows::RowShape;

pub(super) struct Chunks {
    /// One for each chunk, since each has dropout masks of its own.
    calls: Vec<Sublayer>,
    tokens: usize,
}

impl Chunks {
    /// `None` if `sublayer` takes `x` whole.
    pub fn new(sublayer: &Sublayer, x: &Tensor) -> Result<Option<Self>> {
        let rows = RowShape::of(x, 1).rows;
        let Some(tokens) = sublayer
            .kind
            .chunk_tokens(x.dtype())
            .filter(|&tokens| tokens < rows)
        else {
            return Ok(None);
        };
        let calls = (0..rows.div_ceil(tokens)).map(|_| sublayer.for_call());
        Ok(Some(Self {
            calls: calls.collect::<Result<_>>()?,
            tokens,
        }))
    }

    /// Calls `visit` for each chunk, with its part of each of `tensors`, and where that starts.
    fn for_each<const N: usize>(
        &self,
        tensors: [&Tensor; N],
        mut visit: impl FnMut(&Sublayer, &[Tensor], usize) -> Result<()>,
    ) -> Result<()> {
        let width = tensors[0].dim(D::Minus1)?;
        let matrices = tensors.iter().map(|tensor| tensor.reshape(((), width)));
        let matrices = matrices.collect::<Result<Vec<_>>>()?;
        for (call, first) in self.calls.iter().zip((0..).step_by(self.tokens)) {
            let part =
                |matrix: &Tensor| matrix.narrow(0, first, self.tokens.min(matrix.dim(0)? - first));
            visit(
                call,
                &matrices.iter().map(part).collect::<Result<Vec<_>>>()?,
                first * width,
            )?;
        }
        Ok(())
    }

    pub fn forward(&self, x: &Tensor) -> Result<Output> {
        let mut y = Output::zeros_like(x)?;
        self.for_each([x], |sublayer, parts, start| {
            y.write(
                start,
                &sublayer
                    .forward(&parts[0], &mut Call::default())?
                    .0
                    .into_tensor(),
            )
        })?;
        Ok(y)
    }

    /// As [`Sublayer::backward`]. The chunks' gradients of a parameter are summed in f32.
    pub fn backward(
        &self,
        x: &Tensor,
        incoming: Incoming,
        needs_dx: bool,
    ) -> Result<(Option<Tensor>, Gradients)> {
        let (mut dx, mut sums) = (
            needs_dx.then(|| Output::zeros_like(x)).transpose()?,
            None::<Gradients>,
        );
        self.for_each([x, incoming.dy], |sublayer, parts, start| {
            let saved = sublayer.recompute(
                &parts[0],
                &mut Call {
                    saves: true,
                    ..Call::default()
                },
            )?;
            let own = Incoming {
                dy: &parts[1],
                ..incoming
            };
            let (part, terms) =
                sublayer.backward(&parts[0], saved, own, (needs_dx, FusedAmax::default()))?;
            if let Some((dx, part)) = dx.as_mut().zip(part) {
                dx.write(start, &part)?;
            }
            match &mut sums {
                None => sums = Some(terms),
                Some(sums) => {
                    for ((_, sum), (_, term)) in sums.0.iter_mut().zip(terms.0) {
                        *sum = add_wide(sum, &term)?;
                    }
                }
            }
            Ok(())
        })?;
        let mut sums = sums.context("there is no chunk")?;
        for (parameter, sum) in &mut sums.0 {
            *sum = sum.to_dtype(parameter.dtype())?;
        }
        Ok((dx.map(Output::into_tensor), sums))
    }
}
