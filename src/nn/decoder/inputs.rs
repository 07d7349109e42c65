//! A batch of tokens, with their positions and masks.

use candle_core::{DType, Result, Tensor};

use super::tables::Tables;
use super::{Decoder, NAME};
use crate::backend::check::{Check, fail};
use crate::nn::sublayer::Sequences;

/// A batch as a [`Decoder`] takes it, from its [`inputs`](Decoder::inputs) or
/// [`packed_inputs`](Decoder::packed_inputs). Making it may upload values, and a pass on it then need
/// not, so that a [`PassGraph`](crate::PassGraph) can record that.
#[derive(Clone, Debug)]
pub struct DecoderInputs {
    pub(super) tokens: Tensor,
    pub(super) sequences: Sequences,
}

impl DecoderInputs {
    /// Hides padding from attention and from the balance loss. `mask` is u8, has the shape of the
    /// tokens, and is 0 for padding. Padding at the end of a row is hidden from attention anyway.
    pub fn with_padding_mask(self, mask: &Tensor) -> Result<Self> {
        Check::any(NAME, "tokens", &self.tokens).tensor(
            "mask",
            Some(mask),
            self.tokens.dims(),
            [DType::U8; 2],
        )?;
        Ok(Self {
            sequences: self.sequences.with_key_mask(mask.detach()),
            ..self
        })
    }

    pub(crate) fn tensors_mut(&mut self) -> impl Iterator<Item = &mut Tensor> {
        [&mut self.tokens]
            .into_iter()
            .chain(self.sequences.tensors_mut())
    }
}

impl Decoder {
    /// `tokens` is `[batch, tokens]`, and each row is one sequence.
    pub fn inputs(&self, tokens: &Tensor) -> Result<DecoderInputs> {
        let [_, count] = self.check_tokens(tokens)?;
        let sequences = self.sequences(|tables| tables.of_sequence(count))?;
        Ok(DecoderInputs {
            tokens: tokens.detach(),
            sequences,
        })
    }

    /// `tokens` is `[1, tokens]`, and holds a sequence between each two of the `offsets`, which are
    /// FlashAttention's `cu_seqlens` and start with 0. What follows the last is padding.
    pub fn packed_inputs(&self, tokens: &Tensor, offsets: &[u32]) -> Result<DecoderInputs> {
        let [1, count] = self.check_tokens(tokens)? else {
            return fail(
                NAME,
                "packed tokens",
                "be one row",
                format!("shape {:?}", tokens.dims()),
            );
        };
        if !(matches!(*offsets, [0, .., last] if last as usize <= count) && offsets.is_sorted()) {
            return fail(
                NAME,
                "offsets",
                format!("rise from 0 to at most {count}"),
                format!("{offsets:?}"),
            );
        }
        let sequences = self.sequences(|tables| tables.of_packed(count, offsets))?;
        Ok(DecoderInputs {
            tokens: tokens.detach(),
            sequences: sequences.with_offsets(Tensor::new(offsets, tokens.device())?),
        })
    }

    pub(super) fn check_tokens(&self, tokens: &Tensor) -> Result<[usize; 2]> {
        let check = Check::any(NAME, "the model", self.head());
        check.integers("tokens", tokens)?;
        check.device("tokens", tokens)?;
        match *tokens.dims() {
            [batch @ (1..), count @ (1..)] => Ok([batch, count]),
            ref dims => check.fail(
                "tokens",
                "have shape [batch, tokens], and not be empty",
                format!("{dims:?}"),
            ),
        }
    }

    pub(super) fn sequences(
        &self,
        rows: impl Fn(&Tables) -> Result<[Tensor; 2]>,
    ) -> Result<Sequences> {
        let [cos, sin] = rows(&self.tables[0])?;
        self.tables[1..]
            .iter()
            .try_fold(Sequences::new(cos, sin), |sequences, tables| {
                rows(tables).map(|[cos, sin]| sequences.with_tables(cos, sin))
            })
    }
}
