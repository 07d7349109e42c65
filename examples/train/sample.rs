//! Generates text from the trained model.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use rand::SeedableRng;
use rand::distr::{Distribution, weighted::WeightedIndex};
use rand::rngs::StdRng;

use crate::model::CONTEXT;
use crate::options::Options;

const TEMPERATURE: f64 = 0.7;

/// `logits` takes `[1, len]` bytes, and gives a row for each.
pub fn sample(
    logits: impl Fn(&Tensor) -> candle_core::Result<Tensor>,
    prompt: &[u8],
    options: &Options,
    device: &Device,
) -> Result<Vec<u8>> {
    let (mut bytes, rng) = (prompt.to_vec(), &mut StdRng::seed_from_u64(options.seed));
    for _ in 0..options.sample {
        let recent = &bytes[bytes.len().saturating_sub(CONTEXT)..];
        let inputs = Tensor::from_iter(recent.iter().map(|&byte| u32::from(byte)), device)?;
        let last = logits(&inputs.unsqueeze(0)?)?
            .detach()
            .get(recent.len() - 1)?;
        let scaled = (last.to_dtype(DType::F32)? / TEMPERATURE)?;
        let probabilities = candle_fused::ops::softmax_last_dim(&scaled)?.to_vec1::<f32>()?;
        bytes.push(WeightedIndex::new(probabilities)?.sample(rng) as u8);
    }
    Ok(bytes)
}

/// Control characters from the model must not reach the terminal.
pub fn printable(bytes: &[u8]) -> String {
    let text = String::from_utf8_lossy(bytes);
    text.chars()
        .filter(|c| !c.is_control() || matches!(c, '\n' | '\t'))
        .collect()
}
