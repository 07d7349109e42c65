//! Functions without a gradient give candle-nn's values, and say so in `backward()`.

use candle_core::{DType, Device, Result, Tensor};

use crate::support::{assert_error, random, values, variable};

type Attention = fn(&Tensor, &Tensor, &Tensor) -> Result<Tensor>;

/// Each attention function of a crate, on `[1, 4, 2, 8]` inputs.
macro_rules! functions_of {
    ($nn:ident) => {{
        use $nn::attention::{self, AttnMask, cpu_flash};
        let functions: [Attention; 6] = [
            |q, k, v| attention::flash_attn::<f32>(q, k, v, 0.5, AttnMask::causal(), None, None),
            |q, k, v| cpu_flash::causal::run_causal_attn_cpu::<f32>(q, k, v, 0.5, 0, None, None),
            |q, k, v| {
                cpu_flash::standard::run_flash_attn_cpu::<f32>(q, k, v, None, 0.5, None, None)
            },
            #[expect(deprecated)]
            |q, k, v| {
                $nn::cpu_flash_attention::run_flash_attn_cpu::<f32>(q, k, v, None, 0.5, None, None)
            },
            varlen!(attention::flash_attn_varlen_cpu),
            varlen!($nn::varlen_attention::flash_attn_varlen_unfused),
        ];
        functions
    }};
}

macro_rules! varlen {
    ($function:path) => {
        |q, k, v| {
            let lengths = Tensor::new(&[1u32, 3], &Device::Cpu)?;
            let (q, k, v) = (q.squeeze(0)?, k.squeeze(0)?, v.squeeze(0)?);
            $function(
                &q, &k, &v, None, &lengths, &lengths, 3, 3, 0.5, true, None, None,
            )
        }
    };
}

#[test]
fn attention_never_loses_a_gradient_silently() -> Result<()> {
    let inputs = [0, 1, 2].map(|seed| random(seed, (1, 4, 2, 8), DType::F32, &Device::Cpu));
    for (ours, stock) in functions_of!(candle_fused)
        .into_iter()
        .zip(functions_of!(candle_nn))
    {
        let [q, k, v] = &inputs;
        let expected = values(&stock(q, k, v)?);
        let untracked = ours(q, k, v)?;
        assert!(!untracked.track_op());
        assert_eq!(values(&untracked), expected);
        for i in 0..3 {
            let mut leaves = inputs.clone();
            leaves[i] = variable(&leaves[i]);
            let y = ours(&leaves[0], &leaves[1], &leaves[2])?;
            assert_eq!(values(&y), expected);
            assert_error(y.sum_all()?.backward(), &["attn", "has no backward pass"]);
        }
    }
    Ok(())
}
