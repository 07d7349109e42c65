//! A batch on the device.

use anyhow::Result;
use candle_core::Tensor;
use candle_fused::sublayer::Sequences;

use crate::data::Batch;

pub struct Inputs {
    pub tokens: Tensor,
    pub targets: Tensor,
    /// For packed records: the cosines and sines of each token's position, and the records' offsets.
    packing: Option<[Tensor; 3]>,
}

impl Inputs {
    /// `tables` are the rotary embedding's, with a row for each position.
    pub fn new(batch: &Batch, [cos, sin]: &[Tensor; 2]) -> Result<Self> {
        let device = cos.device();
        // candle's lookup uploads its layout, so it must stay outside a CUDA graph.
        let packing = batch.packing.as_ref().map(|packing| {
            let positions = Tensor::new(&*packing.positions, device)?;
            let offsets = Tensor::new(&*packing.offsets, device)?;
            anyhow::Ok([
                cos.index_select(&positions, 0)?,
                sin.index_select(&positions, 0)?,
                offsets,
            ])
        });
        Ok(Self {
            tokens: Tensor::from_slice(
                &batch.inputs,
                (batch.rows, batch.inputs.len() / batch.rows),
                device,
            )?,
            targets: Tensor::new(&*batch.targets, device)?,
            packing: packing.transpose()?,
        })
    }

    /// `None` if each row is one sequence.
    pub fn packed_sequences(&self) -> Option<Sequences> {
        let [cos, sin, offsets] = self.packing.clone()?;
        Some(Sequences::new(cos, sin).with_offsets(offsets))
    }
}

/// For a CUDA graph, which reads the same memory at each launch.
#[cfg(feature = "cuda")]
impl Inputs {
    fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        [&self.tokens, &self.targets]
            .into_iter()
            .chain(self.packing.iter().flatten())
    }

    pub fn has_shapes_of(&self, other: &Self) -> bool {
        self.tensors()
            .map(Tensor::shape)
            .eq(other.tensors().map(Tensor::shape))
    }

    pub fn overwrite(&self, new: &Self) -> Result<()> {
        Ok((self.tensors().zip(new.tensors()))
            .try_for_each(|(old, new)| old.slice_set(new, 0, 0))?)
    }
}
