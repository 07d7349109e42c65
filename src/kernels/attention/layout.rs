//! How q, k, v, the output and the gradients lie in the caller's tensors. Kernels see them all as
//! `[batch, tokens, heads, head size]`, so no view becomes an edge of the graph.

use candle_core::{Layout, Result, Tensor};

use crate::backend::check::Check;

#[derive(Clone, Copy)]
pub(crate) enum QkvLayout {
    TokensFirst,
    /// `[batch, heads, tokens, head size]`.
    HeadsFirst,
    /// One input has each token's heads of q, then of k, then of v, on one or two axes.
    Packed {
        heads: usize,
        kv_heads: usize,
    },
}

/// Where a kernel writes a result.
pub(crate) struct OutputView {
    /// The shape of the whole tensor that holds the view.
    pub dims: Vec<usize>,
    pub view: Layout,
}

impl QkvLayout {
    /// Checks what `views` relies on.
    pub(crate) fn check(self, name: &'static str, inputs: &[Tensor]) -> Result<()> {
        let Self::Packed { heads, kv_heads } = self else {
            let check = Check::float(name, "q", &inputs[0])?;
            let unfit = inputs
                .iter()
                .zip(["q", "k", "v"])
                .find(|(t, _)| t.rank() != 4);
            return unfit.map_or(Ok(()), |(tensor, argument)| {
                check.fail(
                    argument,
                    "have rank 4",
                    format!("shape {:?}", tensor.dims()),
                )
            });
        };
        let check = Check::float(name, "qkv", &inputs[0])?;
        if kv_heads == 0 || heads == 0 || !heads.is_multiple_of(kv_heads) {
            let expected = format!("be a positive multiple of kv_heads, {kv_heads}");
            return check.fail("heads", expected, heads);
        }
        let all = heads.saturating_add(kv_heads.saturating_mul(2));
        match *inputs[0].dims() {
            [_, _, width] if width.is_multiple_of(all) => Ok(()),
            [_, _, count, _] if count == all => Ok(()),
            ref dims => {
                let expected = format!(
                    "have shape [batch, tokens, {all}, head size] or [batch, tokens, {all} * head size]"
                );
                check.fail("qkv", expected, format!("{dims:?}"))
            }
        }
    }

    /// q, k and v.
    pub(crate) fn views(self, inputs: &[Tensor]) -> Result<[Tensor; 3]> {
        let Self::Packed { heads, kv_heads } = self else {
            let view = |i: usize| self.view_of_output(&inputs[i]);
            return Ok([view(0)?, view(1)?, view(2)?]);
        };
        let all = split_heads(&inputs[0], heads + 2 * kv_heads)?;
        let view = |i: usize| {
            let (first, count) = packed_heads(heads, kv_heads)[i];
            all.narrow(2, first, count)
        };
        Ok([view(0)?, view(1)?, view(2)?])
    }

    pub(crate) fn view_of_output(self, y: &Tensor) -> Result<Tensor> {
        match self {
            Self::TokensFirst => Ok(y.clone()),
            Self::HeadsFirst => y.transpose(1, 2),
            Self::Packed { heads, .. } => split_heads(y, heads),
        }
    }

    /// The dims of a tensor of `rank` whose view has `dims`.
    pub(crate) fn dims(self, rank: usize, [batch, tokens, heads, size]: [usize; 4]) -> Vec<usize> {
        match self {
            Self::HeadsFirst => vec![batch, heads, tokens, size],
            _ if rank == 3 => vec![batch, tokens, heads * size],
            _ => vec![batch, tokens, heads, size],
        }
    }

    /// The view of a result that fills its tensor.
    pub(crate) fn place(self, rank: usize, view: [usize; 4]) -> Result<OutputView> {
        let dims = self.dims(rank, view);
        let view = match self {
            Self::HeadsFirst => Layout::contiguous(dims.as_slice()).transpose(1, 2)?,
            _ => Layout::contiguous(&view),
        };
        Ok(OutputView { dims, view })
    }

    /// Where the gradient of view `i` goes, which has shape `dims`.
    pub(crate) fn gradient_place(
        self,
        rank: usize,
        i: usize,
        mut dims: [usize; 4],
    ) -> Result<OutputView> {
        let Self::Packed { heads, kv_heads } = self else {
            return self.place(rank, dims);
        };
        dims[2] = heads + 2 * kv_heads;
        let (whole, (first, count)) = (self.place(rank, dims)?, packed_heads(heads, kv_heads)[i]);
        Ok(OutputView {
            view: whole.view.narrow(2, first, count)?,
            ..whole
        })
    }

    /// The input that holds view `i`.
    pub(crate) fn input_of(self, i: usize) -> usize {
        if matches!(self, Self::Packed { .. }) {
            0
        } else {
            i
        }
    }
}

/// The first head of q, k and v, and how many each has.
fn packed_heads(heads: usize, kv_heads: usize) -> [(usize, usize); 3] {
    [(0, heads), (heads, kv_heads), (heads + kv_heads, kv_heads)]
}

fn split_heads(tensor: &Tensor, heads: usize) -> Result<Tensor> {
    match *tensor.dims() {
        [batch, tokens, width] => tensor.reshape((batch, tokens, heads, width / heads)),
        _ => Ok(tensor.clone()),
    }
}
