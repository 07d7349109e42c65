//! A language model with a little of everything.

use std::collections::BTreeMap;

use candle_core::{DType, Device, Module, Result, Tensor, Var};
use candle_fused::sublayer::{self, GatedMlpConfig, SelfAttentionConfig, Sequences, Stack};
use candle_fused::{
    AdamW, AdamWOptions, Embedding, GroupNormOptions, LayerNorm, Moe, MoeConfig, RandomKey,
    VarBuilder, VarMap, checkpoint, loss, ops,
};

use crate::support::{random, values};

const WORDS: usize = 64;

pub struct Model {
    pub variables: BTreeMap<String, Var>,
    embedding: Embedding,
    layers: Stack,
    experts: Moe,
    norm: LayerNorm,
}

impl Model {
    pub fn new(layers: usize, width: usize, dtype: DType, device: &Device) -> Result<Self> {
        let variables = VarMap::new();
        let vb = VarBuilder::from_varmap(&variables, dtype, device);
        let mut stack = Stack::new();
        for vb in (0..layers).map(|layer| vb.pp(layer)) {
            let config = SelfAttentionConfig::new(width, width / 16, 1, 1e-5);
            stack.push_attention(sublayer::self_attention(config, vb.clone())?);
            stack.push_mlp(sublayer::gated_mlp(
                GatedMlpConfig::new(width, width, 1e-5),
                vb,
            )?);
        }
        let model = Self {
            embedding: candle_fused::embedding(WORDS, width, vb.pp("embedding"))?,
            layers: stack,
            experts: candle_fused::moe(MoeConfig::mixtral(width, width, 3, 2), vb.pp("moe"))?,
            norm: candle_fused::layer_norm(width, 1e-5, vb.pp("norm"))?,
            variables: variables
                .data()
                .lock()
                .unwrap()
                .clone()
                .into_iter()
                .collect(),
        };
        for (seed, variable) in (0..).zip(model.variables.values()) {
            variable.set(&random(seed, variable.shape(), dtype, device).affine(0.1, -0.025)?)?;
        }
        // Other threads have streams of their own.
        device.synchronize()?;
        Ok(model)
    }

    pub fn optimizer(&self) -> Result<AdamW> {
        let options = AdamWOptions::new().with_max_grad_norm(1.0);
        AdamW::new_with(
            self.variables.values().cloned().collect(),
            Default::default(),
            options,
        )
    }

    pub fn loss(&self, seed: usize, [batch, tokens]: [usize; 2]) -> Result<Tensor> {
        let table = self.embedding.embeddings();
        let ids = (0..batch * tokens).map(|i| ((seed + i * i) % WORDS) as u32);
        let ids = Tensor::from_iter(ids, table.device())?;
        let angles = random(0, (tokens, 8), DType::F32, table.device());

        let x = self.embedding.forward(&ids.reshape((batch, tokens))?)?;
        let x = self
            .layers
            .forward(&x, &Sequences::new(angles.cos()?, angles.sin()?))?;
        let x = ops::dropout_with_key(&x.flatten_to(1)?, 0.1, RandomKey::new(0, seed as u64))?;
        let experts = self.experts.clone();
        let x = (checkpoint(&x, move |x| experts.forward(x))? + &x)?;
        let x = ops::group_norm(&ops::gelu(&x)?, None, None, GroupNormOptions::new(2, 1e-5))?;
        loss::linear_cross_entropy(&self.norm.forward(&x)?, table, &ids)
    }

    pub fn gradients(&self, loss: &Tensor) -> Result<Vec<Vec<f64>>> {
        let store = loss.backward()?;
        let gradient = |variable: &Var| values(store.get(variable).unwrap());
        Ok(self.variables.values().map(gradient).collect())
    }

    pub fn values(&self) -> Vec<Vec<f64>> {
        self.variables.values().map(|v| values(v)).collect()
    }
}
