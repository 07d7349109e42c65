//! The older path of [`attention::flash_attn`](crate::attention::flash_attn).

use candle_core::{Result, Tensor, WithDType};

use crate::api::attention::{AttnMask, flash_attn};

/// [`flash_attn`] with the mask as an optional tensor.
#[deprecated(note = "use `attention::flash_attn`, as candle-nn advises")]
pub fn run_flash_attn_cpu<T: WithDType + num_traits::Float>(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    mask: Option<&Tensor>,
    softmax_scale: f32,
    max_bias: Option<f32>,
    softcap: Option<f32>,
) -> Result<Tensor> {
    let mask = mask.cloned().map_or(AttnMask::None, AttnMask::Mask);
    flash_attn::<T>(q, k, v, softmax_scale, mask, max_bias, softcap)
}
