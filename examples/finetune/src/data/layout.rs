//! Lays out a batch's tokens: a row for each sequence of a text, or all records packed into one row.

use std::iter::{repeat_n, successors};
use std::ops::Range;

use candle_core::Tensor;
use candle_fused::decoder::{Decoder, DecoderInputs};

use super::IGNORED;
use super::corpus::Corpus;
use super::packing::Packer;

/// The corpus's places of a record's inputs, or of a cut record's part. Each one's target follows it.
pub type Piece = Range<usize>;

pub struct Batch {
    pub inputs: Vec<u32>,
    pub targets: Vec<u32>,
    /// How many of the inputs are not padding.
    pub tokens: usize,
    pub rows: usize,
    layout: Layout,
}

enum Layout {
    /// Each row is one sequence, of this length before its padding.
    Rows(Vec<usize>),
    /// One row of records, with FlashAttention's `cu_seqlens`. Repeats of the last one fill those up,
    /// since a CUDA graph has fixed shapes.
    Packed(Vec<u32>),
}

impl Batch {
    /// How many targets the loss is the mean of.
    pub fn weight(&self) -> f64 {
        self.targets.iter().filter(|&&id| id != IGNORED).count() as f64
    }

    pub fn is_packed(&self) -> bool {
        matches!(self.layout, Layout::Packed(_))
    }

    /// The inputs and the targets, on the model's device.
    pub fn upload(&self, model: &Decoder) -> candle_core::Result<(DecoderInputs, Tensor)> {
        let (device, width) = (model.head().device(), self.inputs.len() / self.rows);
        let tokens = Tensor::from_slice(&self.inputs, (self.rows, width), device)?;
        let inputs = match &self.layout {
            Layout::Packed(offsets) => model.packed_inputs(&tokens, offsets)?,
            // Only a balance loss would notice padding at the end of a row.
            Layout::Rows(lengths)
                if self.tokens < self.inputs.len() && model.config().balance_loss_weight != 0.0 =>
            {
                let kept = lengths
                    .iter()
                    .flat_map(|&length| (0..width).map(move |at| u8::from(at < length)));
                model.inputs(&tokens)?.with_padding_mask(&Tensor::from_vec(
                    kept.collect(),
                    tokens.shape(),
                    device,
                )?)?
            }
            Layout::Rows(_) => model.inputs(&tokens)?,
        };
        Ok((
            inputs,
            Tensor::from_slice(&self.targets, tokens.shape(), device)?,
        ))
    }
}

/// The training or the validation data.
pub struct Split {
    pub pieces: Vec<Piece>,
    sequence: usize,
    /// The most tokens in a batch. No batch needs more than all pieces have.
    capacity: usize,
    /// Room for this many records in the offsets. `None` if each piece is a row, which needs none.
    slots: Option<usize>,
}

impl Split {
    pub fn new(pieces: Vec<Piece>, size: usize, sequence: usize) -> Self {
        let short = pieces.iter().filter(|piece| piece.len() < sequence).count();
        // A text's pieces are all full but its last.
        if short <= 1 && short < pieces.len() {
            return Self {
                capacity: size.min(pieces.len()) * sequence,
                slots: None,
                pieces,
                sequence,
            };
        }
        let mut lengths: Vec<usize> = pieces.iter().map(Piece::len).collect();
        let total: usize = lengths.iter().sum();
        let capacity = total.min(size * sequence);
        lengths.sort_unstable();
        let sums = successors(Some((0, 0)), |&(count, sum)| {
            Some((count + 1, sum + lengths.get(count)?))
        });
        let most = sums.take_while(|&(_, sum)| sum <= capacity).count() - 1;
        // Empty slots cost attention a little time, and a batch that needs more is only not replayed.
        let ample = 2 * capacity * lengths.len() / total.max(1) + 16;
        Self {
            pieces,
            sequence,
            capacity,
            slots: Some(most.min(ample)),
        }
    }

    pub fn packer(&self, seed: Option<u64>, epochs: Option<f64>) -> Packer {
        let length = |piece: &Piece| self.slots.map_or(self.sequence, |_| piece.len());
        Packer::new(
            self.pieces.iter().map(length).collect(),
            self.capacity,
            seed,
            epochs,
        )
    }

    /// How many targets these pieces have to learn.
    pub fn weight(&self, corpus: &Corpus, indices: &[usize]) -> usize {
        let places = indices.iter().flat_map(|&index| self.pieces[index].clone());
        places.filter(|at| corpus.label(at + 1) != IGNORED).count()
    }

    /// A part of a batch is not padded to the whole's size.
    pub fn batch(&self, corpus: &Corpus, indices: &[usize], is_part: bool) -> Batch {
        let pieces = || indices.iter().map(|&index| self.pieces[index].clone());
        let (mut inputs, mut targets) = (Vec::new(), Vec::new());
        let tokens = pieces().map(|piece| piece.len()).sum();
        let capacity = if is_part { tokens } else { self.capacity };
        let width = self
            .slots
            .map_or(self.sequence, |_| capacity.next_multiple_of(8));
        let pad = |inputs: &mut Vec<u32>, targets: &mut Vec<u32>| {
            inputs.resize(inputs.len().next_multiple_of(width), 0);
            targets.resize(inputs.len(), IGNORED);
        };
        for piece in pieces() {
            inputs.extend(piece.clone().map(|at| corpus.token(at)));
            targets.extend(piece.map(|at| corpus.label(at + 1)));
            if self.slots.is_none() {
                pad(&mut inputs, &mut targets);
            }
        }
        pad(&mut inputs, &mut targets);
        let layout = match self.slots {
            None => Layout::Rows(pieces().map(|piece| piece.len()).collect()),
            Some(slots) => {
                let mut offsets = vec![0];
                pieces().for_each(|piece| {
                    offsets.push(offsets[offsets.len() - 1] + piece.len() as u32)
                });
                offsets.extend(repeat_n(tokens as u32, slots.saturating_sub(indices.len())));
                Layout::Packed(offsets)
            }
        };
        Batch {
            rows: inputs.len() / width,
            inputs,
            targets,
            tokens,
            layout,
        }
    }
}
