//! The training text, as bytes, so that any encoding and line ending works.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::model::CONTEXT;
use crate::options::Options;
use crate::weights::fingerprint;

macro_rules! crate_files {
    ($($path:literal),+ $(,)?) => {
        concat!($(include_str!(concat!("../../", $path))),+)
    };
}

const BUILT_IN: &str = crate_files!(
    "README.md",
    "docs/drop-in.md",
    "docs/operators.md",
    "docs/architecture.md",
    "src/kernels/norm/mod.rs",
    "src/nn/layer_norm.rs",
    "src/kernels/norm/op.rs",
    "src/kernels/norm/cpu.rs",
    "src/kernels/norm/cuda.rs",
    "src/autograd/node.rs",
    "src/backend/cpu/buffers.rs",
    "src/backend/cpu/row.rs",
    "src/kernels/channel_norm/mod.rs",
    "src/kernels/poly_norm/op.rs",
    "src/kernels/poly_norm/cpu.rs",
);

/// A sequence's inputs, and one more byte for its last target.
const WINDOW: usize = CONTEXT + 1;
/// One part in this many, at the end, is kept for validation.
const PARTS: usize = 10;

pub struct Text {
    training: Vec<u8>,
    validation: Vec<u8>,
}

/// `[sequences, CONTEXT]` bytes, and the flat bytes that follow each of them.
pub struct Batch {
    pub inputs: Tensor,
    pub targets: Tensor,
}

impl Text {
    pub fn load(path: Option<&Path>) -> Result<Self> {
        let mut training = match path {
            None => BUILT_IN.into(),
            Some(path) => {
                let name = path.display();
                let bytes = std::fs::read(path).with_context(|| format!("cannot read {name}"))?;
                let (len, least) = (bytes.len(), PARTS * WINDOW);
                ensure!(len > 0, "{name} is empty");
                ensure!(
                    len >= least,
                    "{name} is too short: it has {len} bytes, and training needs {least}"
                );
                bytes
            }
        };
        let validation = training.split_off(training.len() - training.len() / PARTS);
        Ok(Self {
            training,
            validation,
        })
    }

    /// They follow from the seed and the step alone, so that a resumed run gets the same batches.
    pub fn training_batches(
        &self,
        options: &Options,
        step: u32,
        device: &Device,
    ) -> Result<Vec<Batch>> {
        let mut rng = StdRng::seed_from_u64(options.seed ^ (u64::from(step) << 32));
        let draw = |_| {
            let start = |_| rng.random_range(0..=self.training.len() - WINDOW);
            batch(&self.training, (0..options.batch).map(start), device)
        };
        (0..options.accumulate).map(draw).collect()
    }

    /// At `most` that many sequences, spread evenly over the held-out text.
    pub fn validation_batch(&self, most: usize, device: &Device) -> Result<Batch> {
        let windows = self.validation.len() / WINDOW;
        let sequences = windows.min(most);
        let starts = (0..sequences).map(|i| i * windows / sequences * WINDOW);
        batch(&self.validation, starts, device)
    }

    /// Tells one text from another.
    pub fn fingerprint(&self) -> u64 {
        fingerprint(self.training.iter().chain(&self.validation))
    }

    pub fn prompt(&self) -> &[u8] {
        &self.validation[..16]
    }
}

fn batch(bytes: &[u8], starts: impl Iterator<Item = usize>, device: &Device) -> Result<Batch> {
    let starts: Vec<usize> = starts.collect();
    // As u32, because candle takes an index of 255 in a u8 tensor for padding.
    let shifted = |by: usize| {
        let windows = starts
            .iter()
            .flat_map(|start| &bytes[start + by..][..CONTEXT]);
        Tensor::from_iter(windows.map(|&byte| u32::from(byte)), device)
    };
    Ok(Batch {
        inputs: shifted(0)?.reshape(((), CONTEXT))?,
        targets: shifted(1)?,
    })
}
