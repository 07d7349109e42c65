//! candle-nn's attention functions. They have no gradient, so `backward()` through them is an
//! error instead of a silent cut.

#[doc(no_inline)]
pub use candle_nn::attention::*;
pub use cpu_flash::flash_attn;
pub use cpu_flash::varlen::flash_attn_varlen_cpu;
pub use varlen::flash_attn_varlen_unfused;

/// Defines a function with the signature that both of candle-nn's variable-length ones have.
macro_rules! shadow_varlen {
    ($name:ident, $stock:path) => {
        /// candle-nn's function of this name; `backward()` through it is an error.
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
            let result = $stock(
                &q.detach(),
                &k.detach(),
                &v.detach(),
                alibi_slopes,
                seqlens_q,
                seqlens_k,
                max_seqlen_q,
                max_seqlen_k,
                softmax_scale,
                causal,
                window_left,
                window_right,
            )?;
            refuse_backward(
                stringify!($name),
                result,
                &[Some(q), Some(k), Some(v), alibi_slopes],
            )
        }
    };
}

/// Attention over packed sequences of different lengths, on any device.
pub mod varlen {
    use candle_core::{Result, Tensor};
    use candle_nn::attention::varlen as stock;

    use crate::plumbing::graph::refuse_backward;

    shadow_varlen!(flash_attn_varlen_unfused, stock::flash_attn_varlen_unfused);
}

/// Flash attention on the CPU.
pub mod cpu_flash {
    use candle_core::{Result, Tensor, WithDType};
    use candle_nn::attention::{AttnMask, cpu_flash as stock};
    use num_traits::Float;

    use crate::plumbing::graph::refuse_backward;

    /// [`candle_nn::attention::flash_attn`]; `backward()` through it is an error.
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
            AttnMask::Mask(mask) => Some(mask.clone()),
            _ => None,
        };
        let result = stock::flash_attn::<T>(q, k, v, softmax_scale, attn_mask, max_bias, softcap)?;
        refuse_backward(
            "flash_attn",
            result,
            &[Some(q), Some(k), Some(v), mask.as_ref()],
        )
    }

    /// With a causal mask.
    pub mod causal {
        #[doc(no_inline)]
        pub use candle_nn::attention::cpu_flash::causal::*;

        use super::{Float, Result, Tensor, WithDType, refuse_backward, stock};

        /// candle-nn's function of this name; `backward()` through it is an error.
        pub fn run_causal_attn_cpu<T: WithDType + Float>(
            q: &Tensor,
            k: &Tensor,
            v: &Tensor,
            softmax_scale: f32,
            kv_offset: usize,
            max_bias: Option<f32>,
            softcap: Option<f32>,
        ) -> Result<Tensor> {
            let run = stock::causal::run_causal_attn_cpu::<T>;
            let result = run(q, k, v, softmax_scale, kv_offset, max_bias, softcap)?;
            refuse_backward("run_causal_attn_cpu", result, &[Some(q), Some(k), Some(v)])
        }
    }

    /// With any mask, or none.
    pub mod standard {
        use super::{Result, Tensor, WithDType, refuse_backward, stock};

        /// candle-nn's function of this name; `backward()` through it is an error.
        pub fn run_flash_attn_cpu<T: WithDType>(
            q: &Tensor,
            k: &Tensor,
            v: &Tensor,
            mask: Option<&Tensor>,
            softmax_scale: f32,
            max_bias: Option<f32>,
            softcap: Option<f32>,
        ) -> Result<Tensor> {
            let run = stock::standard::run_flash_attn_cpu::<T>;
            let result = run(q, k, v, mask, softmax_scale, max_bias, softcap)?;
            refuse_backward(
                "run_flash_attn_cpu",
                result,
                &[Some(q), Some(k), Some(v), mask],
            )
        }
    }

    /// Over packed sequences of different lengths.
    pub mod varlen {
        use super::{Result, Tensor, refuse_backward, stock};

        shadow_varlen!(flash_attn_varlen_cpu, stock::varlen::flash_attn_varlen_cpu);
    }
}
