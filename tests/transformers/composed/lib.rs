//! candle-transformers' models on what candle-nn can differentiate: whatever would cut a gradient
//! is replaced by plain candle ops. It is the reference for gradients, and for the time to train.

extern crate self as candle_nn;

use candle::{Result, Tensor};
pub use stock::*;

include!(concat!(env!("OUT_DIR"), "/root.rs"));

#[derive(Clone, Debug)]
pub struct RmsNorm(stock::RmsNorm);

pub fn rms_norm(size: usize, eps: f64, vb: VarBuilder) -> Result<RmsNorm> {
    stock::rms_norm(size, eps, vb).map(RmsNorm)
}

impl RmsNorm {
    pub fn forward_diff(&self, x: &Tensor) -> Result<Tensor> {
        self.0.forward_diff(x)
    }
}

impl Module for RmsNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.forward_diff(x)
    }
}

#[derive(Clone, Debug)]
pub struct LayerNorm(stock::LayerNorm);

pub fn layer_norm(
    size: usize,
    config: impl Into<LayerNormConfig>,
    vb: VarBuilder,
) -> Result<LayerNorm> {
    stock::layer_norm(size, config, vb).map(LayerNorm)
}

impl LayerNorm {
    pub fn new(weight: Tensor, bias: Tensor, eps: f64) -> Self {
        Self(stock::LayerNorm::new(weight, bias, eps))
    }
}

impl Module for LayerNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        match self.0.bias() {
            Some(bias) => ops::layer_norm_slow(x, self.0.weight(), bias, self.0.eps() as f32),
            None => self.0.forward(x),
        }
    }
}

pub mod ops {
    pub use stock::ops::*;

    pub fn softmax_last_dim(x: &candle::Tensor) -> candle::Result<candle::Tensor> {
        softmax(x, candle::D::Minus1)
    }
}

pub mod rotary_emb {
    pub use stock::rotary_emb::rope_slow as rope;
}

/// Caches that hold nothing, as a training step starts with an empty one.
pub mod kv_cache {
    use candle::{Result, Tensor};

    macro_rules! empty_cache {
        ($name:ident, $($argument:ident),*) => {
            #[derive(Clone, Debug)]
            pub struct $name;

            impl $name {
                pub fn new($($argument: usize),*) -> Self {
                    Self
                }

                pub fn append(&mut self, k: &Tensor, v: &Tensor) -> Result<(Tensor, Tensor)> {
                    Ok((k.clone(), v.clone()))
                }

                pub fn reset(&mut self) {}
            }
        };
    }
    empty_cache!(ConcatKvCache, _dim);
    empty_cache!(KvCache, _dim, _len);
    empty_cache!(RotatingKvCache, _dim, _len);
}

pub mod attention {
    use candle::{D, Result, Tensor};
    pub use stock::attention::AttnMask;

    /// Causal attention from position 0, which is all that Qwen3 asks for in training.
    #[allow(clippy::extra_unused_type_parameters)]
    pub fn flash_attn<T>(
        q: &Tensor,
        k: &Tensor,
        v: &Tensor,
        scale: f32,
        _mask: AttnMask,
        _max_bias: Option<f32>,
        _softcap: Option<f32>,
    ) -> Result<Tensor> {
        let (_, tokens, heads, _) = q.dims4()?;
        let by_head = |x: &Tensor| {
            crate::utils::repeat_kv(x.transpose(1, 2)?, heads / x.dim(2)?)?.contiguous()
        };
        let mask =
            crate::utils::build_additive_causal_mask(tokens, 0, None, q.device(), q.dtype())?;
        let scores = (by_head(q)?.matmul(&by_head(k)?.t()?)? * f64::from(scale))?;
        stock::ops::softmax(&scores.broadcast_add(&mask)?, D::Minus1)?.matmul(&by_head(v)?)
    }
}
