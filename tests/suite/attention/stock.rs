//! candle-nn's attention functions keep their values, and get gradients.

use candle_core::{DType, Device, Result, Tensor};

use crate::sampling::is_left_out;
use crate::support::{assert_close, assert_error, own_devices, random, values, variable};

type Attention = Box<dyn Fn(&[Tensor; 3]) -> Result<Tensor>>;

/// Each attention function of a crate, with each kind of argument, and the batch that it takes.
macro_rules! functions_of {
    ($nn:ident) => {{
        use $nn::attention::{self, AttnMask, cpu_flash};
        let mut functions: Vec<(usize, Attention)> = Vec::new();
        let explicit = |q: &Tensor| random(7, (q.dims()[1], 6), DType::F32, q.device());
        for (max_bias, cap) in [(None, None), (Some(8.0), None), (Some(4.0), Some(0.7))] {
            for (batch, kind) in [(1, 0), (1, 1), (1, 2), (1, 3), (2, 0), (2, 1)] {
                let cap = cap.filter(|_| batch == 1);
                functions.push((
                    batch,
                    Box::new(move |[q, k, v]| {
                        let masks = [
                            AttnMask::None,
                            AttnMask::causal(),
                            AttnMask::causal_with_offset(3),
                            AttnMask::Mask(explicit(q)),
                        ];
                        attention::flash_attn::<f32>(
                            q,
                            k,
                            v,
                            0.5,
                            masks[kind].clone(),
                            max_bias,
                            cap,
                        )
                    }),
                ));
            }
        }
        functions.push((
            1,
            Box::new(|[q, k, v]| {
                cpu_flash::causal::run_causal_attn_cpu::<f32>(q, k, v, 0.5, 1, None, None)
            }),
        ));
        functions.push((
            1,
            Box::new(move |[q, k, v]| {
                cpu_flash::standard::run_flash_attn_cpu::<f32>(
                    q,
                    k,
                    v,
                    Some(&explicit(q)),
                    0.5,
                    None,
                    Some(2.0),
                )
            }),
        ));
        #[expect(deprecated)]
        functions.push((
            1,
            Box::new(|[q, k, v]| {
                $nn::cpu_flash_attention::run_flash_attn_cpu::<f32>(q, k, v, None, 0.5, None, None)
            }),
        ));
        for function in [
            attention::flash_attn_varlen_cpu,
            $nn::varlen_attention::flash_attn_varlen_unfused,
        ] {
            for (causal, has_slopes, left, right) in [
                (true, false, None, None),
                (true, true, Some(1), None),
                (false, true, Some(1), Some(1)),
                (false, false, Some(2), None),
            ] {
                functions.push((
                    1,
                    Box::new(move |inputs| {
                        let [q, k, v] = inputs.each_ref().map(|input| input.squeeze(0).unwrap());
                        let lengths = [[1, q.dims()[0] as u32 - 1], [2, 4]]
                            .map(|of| Tensor::new(&of, q.device()).unwrap());
                        let slopes = Tensor::new(&[0.5f32, 0.25, 0.1, 0.0, 1.0, 2.0], q.device())?;
                        function(
                            &q,
                            &k,
                            &v,
                            has_slopes.then_some(&slopes),
                            &lengths[0],
                            &lengths[1],
                            4,
                            4,
                            0.5,
                            causal,
                            left,
                            right,
                        )
                    }),
                ));
            }
        }
        functions
    }};
}

fn inputs(batch: usize, queries: usize, device: &Device) -> [Tensor; 3] {
    [(0, queries, 6), (1, 6, 2), (2, 6, 2)]
        .map(|(seed, tokens, heads)| random(seed, (batch, tokens, heads, 8), DType::F32, device))
}

#[test]
fn tracked_input_gives_candle_nns_values_and_their_slopes() -> Result<()> {
    const STEP: f64 = 1.0 / 128.0;
    let devices = own_devices();
    let both = functions_of!(candle_fused)
        .into_iter()
        .zip(functions_of!(candle_nn));
    for (function, ((batch, ours), (_, stock))) in both.enumerate() {
        for queries in [1, 4] {
            if is_left_out((function, queries)) {
                continue;
            }
            let plain = inputs(batch, queries, &Device::Cpu);
            let (expected, untracked) = (stock(&plain)?, ours(&plain)?);
            assert!(!untracked.track_op() && values(&untracked) == values(&expected));
            let dy = random(3, expected.shape(), DType::F32, &Device::Cpu);
            for i in 0..3 {
                let direction = random(4, plain[i].shape(), DType::F32, &Device::Cpu);
                let loss = |step: f64| -> Result<f64> {
                    let mut moved = plain.clone();
                    moved[i] = (&plain[i] + (&direction * step)?)?;
                    Ok(values(&(stock(&moved)? * &dy)?).iter().sum())
                };
                let slope = (loss(STEP)? - loss(-STEP)?) / (2.0 * STEP);
                for device in &devices {
                    let mut leaves = inputs(batch, queries, device);
                    leaves[i] = variable(&leaves[i]);
                    let y = ours(&leaves)?;
                    assert_eq!(y.dims(), expected.dims());
                    assert_close(&y, &values(&expected), 3e-6);
                    let store = (y * dy.to_device(device)?)?.backward()?;
                    let gradient = store.get(&leaves[i]).unwrap().to_device(&Device::Cpu)?;
                    assert_close(&(gradient * &direction)?.sum_all()?, &[slope], 5e-3);
                }
            }
        }
    }
    Ok(())
}

#[test]
fn dtypes_and_unequal_heads_of_k_and_v() -> Result<()> {
    use candle_fused::attention::{AttnMask, flash_attn};
    use half::f16;

    for (batch, value_heads) in [(1, 3), (2, 2)] {
        let draw = |seed, heads| random(seed, (batch, 5, heads, 8), DType::F16, &Device::Cpu);
        let (q, k, v) = (draw(0, 6), draw(1, 2), draw(2, value_heads));
        let expected = candle_nn::attention::flash_attn::<f16>(
            &q,
            &k,
            &v,
            0.5,
            AttnMask::causal(),
            None,
            None,
        )?;
        let got = flash_attn::<f16>(&q, &variable(&k), &v, 0.5, AttnMask::causal(), None, None)?;
        assert_eq!(got.dtype(), expected.dtype());
        assert_close(&got, &values(&expected), 2e-3);
    }
    Ok(())
}

#[test]
fn arguments_that_do_not_fit() -> Result<()> {
    use candle_fused::attention::{AttnMask, flash_attn, flash_attn_varlen_cpu};

    let [q, k, v] = inputs(1, 6, &Device::Cpu).map(|input| variable(&input));
    let mask = AttnMask::Mask(Tensor::zeros((6, 5), DType::F32, &Device::Cpu)?);
    assert_error(
        flash_attn::<f32>(&q, &k, &v, 1.0, mask, None, None),
        &["flash_attn: the mask must have shape [6, 6], got [6, 5]"],
    );
    let [q, k, v] = [q, k, v].map(|input| input.squeeze(0).unwrap());
    let varlen = |lengths: &[u32], right| {
        let lengths = Tensor::new(lengths, &Device::Cpu)?;
        flash_attn_varlen_cpu(
            &q, &k, &v, None, &lengths, &lengths, 6, 6, 1.0, false, None, right,
        )
    };
    assert_error(
        varlen(&[2, 3], None),
        &["seqlens_q must add up to 6, got 5"],
    );
    assert_error(
        varlen(&[2, 4], Some(1)),
        &["window_right must come with window_left"],
    );
    Ok(())
}

/// candle-nn adds an ALiBi bias there.
#[test]
fn one_untracked_query_with_a_soft_cap_gets_no_bias() -> Result<()> {
    use candle_fused::attention::{AttnMask, cpu_flash, flash_attn};
    let draw = |seed, tokens| random(seed, (1, tokens, 2, 8), DType::F32, &Device::Cpu);
    let (q, k, v, cap) = (draw(0, 1), draw(1, 5), draw(2, 5), Some(3.0));
    let expected = values(&flash_attn::<f32>(
        &q,
        &k,
        &v,
        0.5,
        AttnMask::None,
        None,
        cap,
    )?);
    let causal = AttnMask::causal_with_offset(4);
    assert_close(
        &flash_attn::<f32>(&q, &k, &v, 0.5, causal, None, cap)?,
        &expected,
        1e-5,
    );
    let direct = cpu_flash::causal::run_causal_attn_cpu::<f32>(&q, &k, &v, 0.5, 4, None, cap)?;
    assert_close(&direct, &expected, 1e-5);
    Ok(())
}
