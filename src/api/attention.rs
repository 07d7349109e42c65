//! candle-nn's attention functions, with gradients.
//!
//! Untracked input goes to candle-nn's code where that runs on its device, and other input to the
//! kernels of [`ops::attention`](crate::ops::attention). Explicit masks and ALiBi store every score.

pub use self::cpu_flash::flash_attn;
pub use self::cpu_flash::varlen::flash_attn_varlen_cpu;
pub use self::varlen::flash_attn_varlen_unfused;
#[doc(no_inline)]
pub use candle_nn::attention::*;

/// Defines a function with the signature that both of candle-nn's variable-length ones have.
macro_rules! shadow_varlen {
    ($name:ident, $stock:path, $runs_anywhere:literal) => {
        /// candle-nn's function of this name, with gradients.
        #[expect(clippy::too_many_arguments, reason = "candle-nn's signature")]
        pub fn $name(
            q: &Tensor,
            k: &Tensor,
            v: &Tensor,
            alibi_slopes: Option<&Tensor>,
            seqlens_q: &Tensor,
            seqlens_k: &Tensor,
            max_seqlen_q: usize,
            max_seqlen_k: usize,
            softmax_scale: f32,
            causal: bool,
            window_left: Option<usize>,
            window_right: Option<usize>,
        ) -> Result<Tensor> {
            let is_tracked = any_tracked(&[Some(q), Some(k), Some(v), alibi_slopes]);
            if is_tracked || !($runs_anywhere || q.device().is_cpu()) {
                return ours::varlen(
                    stringify!($name),
                    [q, k, v],
                    alibi_slopes,
                    [seqlens_q, seqlens_k],
                    AttentionOptions::new(softmax_scale).with_causal(causal),
                    [window_left, window_right],
                );
            }
            $stock(
                q,
                k,
                v,
                alibi_slopes,
                seqlens_q,
                seqlens_k,
                max_seqlen_q,
                max_seqlen_k,
                softmax_scale,
                causal,
                window_left,
                window_right,
            )
        }
    };
}

/// Attention over packed sequences of different lengths, on any device.
pub mod varlen {
    use candle_core::{Result, Tensor};
    use candle_nn::attention::varlen as stock;

    use crate::api::compat::attention as ours;
    use crate::autograd::dispatch::any_tracked;
    use crate::kernels::attention::options::AttentionOptions;

    shadow_varlen!(
        flash_attn_varlen_unfused,
        stock::flash_attn_varlen_unfused,
        true
    );
}

/// Flash attention on the CPU.
pub mod cpu_flash {
    use candle_core::{Result, Tensor, WithDType};
    use candle_nn::attention::{AttnMask, cpu_flash as stock};
    use num_traits::Float;

    use crate::api::compat::attention as ours;
    use crate::autograd::dispatch::any_tracked;
    use crate::kernels::attention::options::AttentionOptions;

    /// [`candle_nn::attention::flash_attn`], with gradients.
    ///
    /// ```
    /// # use candle_core::{DType, Device, Tensor, Var, test_utils::to_vec1_round};
    /// # use candle_fused::{attention::AttnMask, attention::flash_attn};
    /// let q = Tensor::zeros((1, 2, 1, 1), DType::F32, &Device::Cpu)?;
    /// let v = Var::ones(q.shape(), DType::F32, &Device::Cpu)?;
    /// let y = flash_attn::<f32>(&q, &q, &v, 1., AttnMask::causal_with_offset(0), None, None)?;
    /// assert_eq!(to_vec1_round(&y.backward()?.get(&v).unwrap().flatten_all()?, 3)?, [1.5, 0.5]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn flash_attn<T: WithDType + Float>(
        q: &Tensor,
        k: &Tensor,
        v: &Tensor,
        softmax_scale: f32,
        attn_mask: AttnMask,
        max_bias: Option<f32>,
        softcap: Option<f32>,
    ) -> Result<Tensor> {
        let mask = match &attn_mask {
            AttnMask::Mask(mask) => Some(mask),
            _ => None,
        };
        let is_wrong = ours::is_wrong_in_candle_nn(q, attn_mask.is_causal(), max_bias, softcap);
        if is_wrong || ours::needs_ours([q, k, v], mask) {
            return ours::flash_attn(
                "flash_attn",
                [q, k, v],
                softmax_scale,
                &attn_mask,
                max_bias,
                softcap,
            );
        }
        stock::flash_attn::<T>(q, k, v, softmax_scale, attn_mask, max_bias, softcap)
    }

    /// With a causal mask.
    pub mod causal {
        #[doc(no_inline)]
        pub use candle_nn::attention::cpu_flash::causal::*;

        use super::{AttnMask, Float, Result, Tensor, WithDType, ours, stock};

        /// candle-nn's function of this name, with gradients.
        pub fn run_causal_attn_cpu<T: WithDType + Float>(
            q: &Tensor,
            k: &Tensor,
            v: &Tensor,
            softmax_scale: f32,
            kv_offset: usize,
            max_bias: Option<f32>,
            softcap: Option<f32>,
        ) -> Result<Tensor> {
            if ours::is_wrong_in_candle_nn(q, true, max_bias, softcap)
                || ours::needs_ours([q, k, v], None)
            {
                let (name, mask) = ("run_causal_attn_cpu", AttnMask::Causal { kv_offset });
                return ours::flash_attn(name, [q, k, v], softmax_scale, &mask, max_bias, softcap);
            }
            stock::causal::run_causal_attn_cpu::<T>(
                q,
                k,
                v,
                softmax_scale,
                kv_offset,
                max_bias,
                softcap,
            )
        }
    }

    /// With any mask, or none.
    pub mod standard {
        use super::{AttnMask, Result, Tensor, WithDType, ours, stock};

        /// candle-nn's function of this name, with gradients.
        pub fn run_flash_attn_cpu<T: WithDType>(
            q: &Tensor,
            k: &Tensor,
            v: &Tensor,
            mask: Option<&Tensor>,
            softmax_scale: f32,
            max_bias: Option<f32>,
            softcap: Option<f32>,
        ) -> Result<Tensor> {
            if ours::needs_ours([q, k, v], mask) {
                let (name, mask) = (
                    "run_flash_attn_cpu",
                    mask.cloned().map_or(AttnMask::None, AttnMask::Mask),
                );
                return ours::flash_attn(name, [q, k, v], softmax_scale, &mask, max_bias, softcap);
            }
            stock::standard::run_flash_attn_cpu::<T>(
                q,
                k,
                v,
                mask,
                softmax_scale,
                max_bias,
                softcap,
            )
        }
    }

    /// Over packed sequences of different lengths.
    pub mod varlen {
        use super::{AttentionOptions, Result, Tensor, any_tracked, ours, stock};

        shadow_varlen!(
            flash_attn_varlen_cpu,
            stock::varlen::flash_attn_varlen_cpu,
            false
        );
    }
}
