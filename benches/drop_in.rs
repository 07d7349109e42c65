//! Times candle-transformers' unchanged models on this crate and on candle-nn. An argument picks the
//! models whose names have it.

use std::cell::RefCell;

use candle_core::{DType, Device, Result, Tensor};
use candle_nn::{Optimizer, VarBuilder, VarMap};
use serde_json::json;
use testkit::models::{self, Build, MODELS, Size};
use testkit::timer::{Contender, Pace, Timer};

/// Qwen2.5-0.5B's layers.
const DECODER: Size = Size {
    layers: 24,
    hidden: 896,
    inner: 4864,
    heads: [14, 2, 64],
    vocab_size: 151_936,
};
/// BERT-base's, and ImageNet's classes.
const ENCODER: Size = Size {
    layers: 12,
    hidden: 768,
    inner: 3072,
    heads: [12, 12, 64],
    vocab_size: 1000,
};
/// The most tokens in a decoder's cache, and the length of the other models' single input.
const CONTEXT: usize = 64;

struct Workload<'a> {
    name: &'static str,
    size: Size,
    dtype: DType,
    device: &'a Device,
    variables: VarMap,
}

impl<'a> Workload<'a> {
    fn new(name: &'static str, device: &'a Device) -> Self {
        let is_decoder = models::is_decoder(name);
        let mut size = if is_decoder { DECODER } else { ENCODER };
        if device.is_cpu() {
            (size.layers, size.vocab_size) = (4, size.vocab_size.min(32_000));
        }
        // candle-nn has no bf16 on the CPU, and BERT's mask needs f32.
        let is_half = is_decoder && device.is_cuda();
        Self {
            name,
            size,
            dtype: if is_half { DType::BF16 } else { DType::F32 },
            device,
            variables: VarMap::new(),
        }
    }

    /// Tokens, or images with sides of that many pixels.
    fn input(&self, batch: usize, length: usize) -> Result<Tensor> {
        if self.name == "convnext" {
            return Tensor::randn(0f32, 1.0, (batch, 3, length, length), self.device);
        }
        let ids = (0..batch * length).map(|i| (i * 7919 % self.size.vocab_size) as u32);
        Tensor::from_iter(ids, self.device)?.reshape((batch, length))
    }

    fn batch(&self) -> Result<Tensor> {
        match (self.device.is_cuda(), self.name) {
            (true, "convnext") => self.input(8, 128),
            (true, _) => self.input(4, 512),
            (false, _) => self.input(1, 128),
        }
    }

    fn training<O: Optimizer + 'a>(&self, by: &'static str, build: Build) -> Result<Contender<'a>>
    where
        O::Config: Default,
    {
        let vb = VarBuilder::from_varmap(&self.variables, self.dtype, self.device);
        let (model, x) = (build(self.name, self.size, vb)?, self.batch()?);
        let mut optimizer = O::new(self.variables.all_vars(), Default::default())?;
        optimizer.set_learning_rate(1e-6);
        let state = RefCell::new((model, optimizer));
        Ok(Contender::new(by, "step", move || {
            let (model, optimizer) = &mut *state.borrow_mut();
            optimizer.backward_step(&model(&x, 0)?.sqr()?.mean_all()?)
        }))
    }

    fn inference(&self, by: &'static str, build: Build) -> Result<Vec<Contender<'a>>> {
        let variables = self.variables.data().lock().unwrap().clone();
        let frozen = variables.into_iter().map(|(name, v)| (name, v.detach()));
        let vb = VarBuilder::from_tensors(frozen.collect(), self.dtype, self.device);
        let model = || build(self.name, self.size, vb.clone()).map(RefCell::new);
        let (whole, single, x) = (model()?, model()?, self.batch()?);
        let batch = Contender::new(by, "batch", move || whole.borrow_mut()(&x, 0));

        let (prompt, token) = (self.input(1, CONTEXT)?, self.input(1, 1)?);
        if !models::is_decoder(self.name) {
            let one = Contender::new(by, "one", move || single.borrow_mut()(&prompt, 0));
            return Ok(vec![batch, one]);
        }
        // The cache grows by a token with each call, and starts again from a single one.
        let position = std::cell::Cell::new(0);
        let one = Contender::new(by, "one", move || {
            let at = position.replace((position.get() + 1) % CONTEXT);
            single.borrow_mut()(&token, at)
        });
        Ok(vec![batch, one])
    }

    fn measure(&self, timer: &mut Timer) -> Result<()> {
        // Inference comes first, on weights that no step has changed.
        let vb = VarBuilder::from_varmap(&self.variables, self.dtype, self.device);
        drop(models::stock(self.name, self.size, vb)?);
        let mut contenders = self.inference("fused", models::fused)?;
        contenders.extend(self.inference("stock", models::stock)?);
        timer.measure(self.name, json!({}), &contenders)?;
        let contenders = [
            self.training::<candle_fused::AdamW>("fused", models::fused)?,
            self.training::<candle_nn::AdamW>("composed", models::composed)?,
        ];
        timer.measure(self.name, json!({}), &contenders)
    }
}

fn main() -> anyhow::Result<()> {
    let mut timer = testkit::timer!(Pace::Bursts);
    let device = timer.device.clone();
    for name in MODELS {
        if timer.wants(name) {
            Workload::new(name, &device).measure(&mut timer)?;
        }
    }
    Ok(timer.finish()?)
}
