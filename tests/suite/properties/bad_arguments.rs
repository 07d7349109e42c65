//! Whatever the arguments, a call returns, and the device still works.

use candle_core::{DType, Device, Module, Result, Tensor};
use candle_fused::gemm::{GemmLayout, GroupedGemmOptions, grouped_gemm};
use candle_fused::loss::{self, CrossEntropyOptions};
use candle_fused::optim::{AdamWOptions, LossScale, ParamGroup};
use candle_fused::sublayer::{self, SelfAttentionConfig, Sequences};
use candle_fused::{
    AdamW, AttentionOptions, BatchNormOptions, ConvOptions, EmbeddingOptions, GroupNormOptions,
    LayerNormOptions, Linear, Lora, MoeConfig, Optimizer, ParamsAdamW, PoolOptions, ResizeOptions,
    VarBuilder, backward, moe, ops,
};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::holds;
use crate::calls;
use crate::optim::var;
use crate::support::{assert_close, own_devices, random, values, variable};

#[derive(Clone, Debug)]
enum Change {
    Shape(Vec<usize>),
    Resize(Index, usize),
    DType(DType),
    /// As an index, out of any range.
    Fill(f64),
    ToHost,
}

impl Change {
    fn of(&self, tensor: &Tensor) -> Result<Tensor> {
        let (mut dims, mut dtype, mut device) =
            (tensor.dims().to_vec(), tensor.dtype(), tensor.device());
        let mut value = 1.0;
        match self {
            Self::Shape(other) => dims.clone_from(other),
            Self::Resize(_, size) if dims.is_empty() => dims.push(*size),
            Self::Resize(axis, size) => *axis.get_mut(&mut dims) = *size,
            Self::DType(other) => dtype = *other,
            Self::Fill(other) => value = *other,
            Self::ToHost => device = &Device::Cpu,
        }
        if dims.contains(&0) {
            return Tensor::zeros(dims, dtype, device);
        }
        let filled = Tensor::full(value, dims, &Device::Cpu)?.to_dtype(dtype)?;
        filled.contiguous()?.to_device(device)
    }
}

fn changes() -> impl Strategy<Value = Change> {
    use DType::{BF16, F8E4M3, F16, F32, F64, I16, I32, I64, U8, U32};
    prop_oneof![
        3 => vec(0..5usize, 0..6).prop_map(Change::Shape),
        4 => (any::<Index>(), select(&[0, 1, 2, 3, 7, 16])).prop_map(|(axis, size)| Change::Resize(axis, size)),
        3 => select(&[U8, U32, I16, I32, I64, BF16, F16, F32, F64, F8E4M3]).prop_map(Change::DType),
        2 => select(&[-1.0, 0.0, 100.0, 3e9, f64::NAN, f64::INFINITY]).prop_map(Change::Fill),
        1 => Just(Change::ToHost),
    ]
}

fn still_works(device: &Device) {
    drop(candle_fused::check_indices(device));
    let x = Tensor::new(&[-1f32, 2.0], device).unwrap();
    assert_close(&ops::relu(&x).unwrap(), &[0.0, 2.0], 0.0);
}

#[test]
fn any_tensors() {
    for (device, dtype) in own_devices()
        .iter()
        .flat_map(|d| [(d, DType::F32), (d, DType::F16)])
    {
        let calls = calls::all(dtype, device);
        for call in &calls {
            (call.run)(&call.arguments).expect(&call.name);
        }
        let names: Vec<_> = calls.iter().map(|call| call.name.clone()).collect();
        // One change to several arguments gets past the checks that compare them.
        let spoiled = vec(
            (changes(), any::<u16>(), any::<Index>(), any::<bool>()),
            1..3,
        );
        holds(
            8000,
            (select(names), spoiled, any::<bool>()),
            |(name, spoiled, tracked)| {
                let call = calls.iter().find(|call| call.name == name).unwrap();
                let mut arguments = call.arguments.clone();
                for (change, mask, one, is_single) in spoiled {
                    let mask = if is_single {
                        1 << one.index(arguments.len())
                    } else {
                        mask
                    };
                    for (_, tensor) in arguments
                        .iter_mut()
                        .enumerate()
                        .filter(|(i, _)| mask >> i & 1 == 1)
                    {
                        *tensor = change.of(tensor).unwrap();
                    }
                }
                for tensor in arguments
                    .iter_mut()
                    .filter(|t| tracked && t.dtype().is_float())
                {
                    *tensor = variable(tensor);
                }
                drop((call.run)(&arguments));
                Ok(())
            },
        );
        still_works(device);
    }
}

fn with_numbers(
    which: usize,
    [m, n]: [usize; 2],
    [p, q]: [f64; 2],
    device: &Device,
) -> Result<Tensor> {
    let draw = |dims: &[usize]| variable(&random(0, dims, DType::F32, device));
    let (x, heads, ids) = (
        draw(&[4, 8]),
        draw(&[1, 4, 4, 8]),
        Tensor::new(&[0u32, 1, 2, 3], device)?,
    );
    let vb = VarBuilder::zeros(DType::F32, device);
    let losses = CrossEntropyOptions::new()
        .with_ignore_index(m as i64)
        .with_chunk_rows(n);
    match which {
        0 => ops::layer_norm_with(&x, None, None, LayerNormOptions::new(p).with_axes(m)),
        1 => ops::group_norm(&x, None, None, GroupNormOptions::new(m, p)),
        2 => ops::batch_norm(
            &x,
            None,
            None,
            None,
            BatchNormOptions::new(p, true).with_momentum(q),
        ),
        3 => ops::weight_norm(&x, &draw(&[4, 1]), m),
        4 => ops::softmax(&x, m),
        5 => backward::log_softmax(&x, &x, m, DType::U8),
        6 => ops::index_select(&x, &ids, m),
        7 => ops::embedding(&x, &ids, EmbeddingOptions::new().with_padding_idx(m)),
        8 => ops::dropout(&ops::threshold(&x, q, p)?, p as f32),
        9 => {
            let options = AttentionOptions::new(p as f32).with_window(m, n);
            ops::attention_with(&heads, &heads, &heads, &options.with_soft_cap(q))
        }
        10 => ops::attention_qkv(&heads, m, n, &AttentionOptions::new(1.0)),
        11 => ops::attention_qkv(&heads.flatten_from(2)?, m, n, &AttentionOptions::new(1.0)),
        12 => loss::cross_entropy_with(&x, &ids, &losses.with_label_smoothing(p).with_z_loss(q)),
        13 => loss::linear_cross_entropy_with(&x, &x, &ids, &losses.with_soft_cap(p)),
        14 => {
            let sizes = [m, n];
            let options = GroupedGemmOptions::new().with_sizes(&sizes);
            Ok(grouped_gemm(GemmLayout::WeightGradient, &x, &x, options)?
                .product
                .remove(0))
        }
        15 => moe(MoeConfig::qwen(8, 8, m, n), vb)?.forward(&x),
        16 => {
            let config = SelfAttentionConfig::new(8, m, n, p);
            let layer = sublayer::self_attention(config, vb)?.with_sliding_window(n)?;
            let table = random(0, (4, config.head_size / 2), DType::F32, device);
            layer.forward(&x.unsqueeze(0)?, &Sequences::new(table.clone(), table))
        }
        17 => Linear::new(x.clone(), None)
            .with_lora(Lora::initial(&x, m % 9, p)?)?
            .forward(&x),
        18 => {
            let options = ConvOptions::new()
                .with_stride([m, 1])
                .with_padding([1, n])
                .with_dilation([n, 1]);
            ops::conv2d(&heads, &draw(&[2, 4, 1, 2]), None, options)
        }
        19 => {
            let options = ConvOptions::new()
                .with_stride([m])
                .with_output_padding([n])
                .with_groups(n);
            ops::conv_transpose1d(&heads.get(0)?, &draw(&[4, 1, 2]), None, options)
        }
        20 => ops::max_pool2d(
            &heads,
            PoolOptions::new([m, 2])
                .with_stride([1, n])
                .with_padding([n, 0]),
        ),
        21 => ops::avg_pool2d(&heads, PoolOptions::new([m, n]).with_ceil_mode(true)),
        22 => ops::adaptive_avg_pool2d(&heads, [m, n % 9]),
        23 => ops::upsample_nearest2d(&heads, ResizeOptions::new([m % 9, n])),
        24 => ops::upsample_bilinear2d(&heads, ResizeOptions::from_scale_factor([p, q])),
        _ => {
            let scale = LossScale::fixed(q.abs() + 1.0).with_growth_interval(m as u32);
            let options = AdamWOptions::new()
                .with_max_grad_norm(p)
                .with_loss_scale(scale);
            let (variable, params) = (
                var(&x),
                ParamsAdamW {
                    lr: q,
                    ..Default::default()
                },
            );
            let mut optimizer = AdamW::new_with(Vec::new(), params, options)?;
            optimizer.add_group(vec![variable.clone()], ParamGroup::new().with_betas(p, q))?;
            optimizer.backward_step(&variable.sum_all()?)?;
            Ok(x)
        }
    }
}

#[test]
fn any_numbers() {
    const MOST: usize = usize::MAX;
    let count = || prop_oneof![3 => 0..6usize, 1 => select(&[1025, 1 << 31, 1 << 32, 1 << 63, MOST / 3 + 1, MOST - 1, MOST])];
    let real = || prop_oneof![3 => 0.0..1.0, 1 => select(&[0.0, 1.0, -1.0, 1e-300, 1e300, f64::NAN, f64::INFINITY])];
    for device in &own_devices() {
        let inputs = (0..26usize, [count(), count()], [real(), real()]);
        holds(4000, inputs, |(which, counts, reals)| {
            if let Ok(y) = with_numbers(which, counts, reals, device) {
                prop_assert_eq!(values(&y).len(), y.elem_count());
                y.backward()?;
            }
            Ok(())
        });
        still_works(device);
    }
}
