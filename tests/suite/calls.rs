//! Every function that takes tensors, with arguments that it accepts, for tests that spoil them.

use std::collections::HashMap;

use candle_core::{DType, Device, Module, Result, Tensor};
use candle_fused::gemm::{GemmLayout, GroupedGemmOptions, grouped_gemm};
use candle_fused::sublayer::{GatedMlp, SelfAttention, Sequences};
use candle_fused::{
    AdamW, AttentionOptions, BatchNormOptions, GeluOptions, GroupedLinearOptions, Linear,
    MoeConfig, Optimizer, RmsNorm, VarBuilder, backward, loss, moe, ops,
};
use testkit::records::{self, Operator, Saved};

use crate::harness::Case;
use crate::optim::{store, var};
use crate::support::random;

type Run = Box<dyn Fn(&[Tensor]) -> Result<()>>;

pub struct Call {
    pub name: String,
    pub arguments: Vec<Tensor>,
    pub run: Run,
}

fn differentiate(y: Tensor) -> Result<()> {
    y.sum_all()?.backward().map(drop)
}

/// The operator in the graph, and its `backward::*`.
fn of_record(operator: &'static Operator, dtype: DType, device: &Device) -> [Call; 2] {
    let case = Case::new(operator, &[2, 4, 8], dtype, device);
    let (arguments, needs_grad) = (case.with_constants(&case.arguments), case.everything());
    let (outputs, stats, _) = case.run(&needs_grad);
    let (given, count) = (arguments.len(), outputs.len());
    let backward = Call {
        name: format!("backward of {}", operator.name),
        arguments: [&arguments[..], &outputs, &case.dys, stats.as_slice()].concat(),
        run: Box::new(move |all| {
            let saved = Saved {
                arguments: &all[..given],
                outputs: &all[given..][..count],
                dys: &all[given + count..][..count],
                stats: all.get(given + 2 * count),
            };
            (operator.backward)(saved, &needs_grad).map(drop)
        }),
    };
    let forward = Call {
        name: operator.name.into(),
        arguments,
        run: Box::new(|all| differentiate((operator.apply)(all)?.remove(0))),
    };
    [forward, backward]
}

fn masks(a: &[Tensor]) -> AttentionOptions {
    let options = AttentionOptions::new(0.5).with_causal(true);
    (options.with_key_mask(a[0].clone())).with_offsets(a[1].clone(), a[2].clone())
}

fn sublayer_parts<const N: usize>(a: &[Tensor]) -> (RmsNorm, [Linear; N]) {
    let linear = |i: usize| Linear::new(a[2 + i].clone(), None);
    (
        RmsNorm::new(a[1].clone(), 1e-5),
        std::array::from_fn(linear),
    )
}

fn experts(a: &[Tensor]) -> Result<()> {
    let names = ["gate", "experts.0.w1", "experts.0.w2", "experts.0.w3"];
    let names = names.map(|name| format!("{name}.weight"));
    let weights: HashMap<_, _> = names.into_iter().zip(a[1..].to_vec()).collect();
    // The builder moves them all to one device, so it takes the first weight's.
    let vb = VarBuilder::from_tensors(weights, a[1].dtype(), a[1].device());
    differentiate(moe(MoeConfig::mixtral(8, 8, 1, 1), vb)?.forward(&a[0])?)
}

/// Those that have no record.
fn others(dtype: DType, device: &Device) -> Vec<Call> {
    let draw = |dims: &[usize]| random(0, dims, dtype, device);
    let wide = |dims: &[usize]| random(0, dims, DType::F32, device);
    let integers = |values: &[u32]| Tensor::new(values, device).unwrap();
    let (heads, square, offsets) = (draw(&[1, 3, 2, 8]), draw(&[8, 8]), integers(&[0, 1, 3]));
    let kept = integers(&[1, 0, 1]).unsqueeze(0).unwrap();
    let (qkv, lse, table) = (draw(&[1, 3, 6, 8]), wide(&[1, 2, 3]), draw(&[3, 4]));
    let (rows, weights, ends) = (draw(&[3, 8]), draw(&[2, 8, 8]), integers(&[1, 3]));
    let (tokens, row, biases) = (draw(&[1, 3, 8]), draw(&[8]), draw(&[2, 8]));
    let call = |name: &str, arguments: &[&Tensor], run: fn(&[Tensor]) -> Result<()>| Call {
        name: name.into(),
        arguments: arguments.iter().copied().cloned().collect(),
        run: Box::new(run),
    };
    let (h, s, o) = (&heads, &square, &offsets);
    vec![
        call("attention", &[h, h, h, &kept, o, o], |a| {
            differentiate(ops::attention_with(&a[0], &a[1], &a[2], &masks(&a[3..]))?)
        }),
        call(
            "backward of attention",
            &[h, h, h, h, h, &lse, &kept, o, o],
            |a| {
                let options = masks(&a[6..]);
                backward::attention(
                    &a[0], &a[1], &a[2], &a[3], &a[4], &a[5], &options, [true; 3],
                )
                .map(drop)
            },
        ),
        call("attention_qkv", &[&qkv, &kept, o, o], |a| {
            differentiate(ops::attention_qkv(&a[0], 2, 2, &masks(&a[1..]))?)
        }),
        call("backward of attention_qkv", &[h, &qkv, h, &lse], |a| {
            let options = AttentionOptions::new(0.5);
            backward::attention_qkv(&a[0], &a[1], &a[2], &a[3], 2, 2, &options).map(drop)
        }),
        call("sdpa", &[h, h, h, &draw(&[2, 2])], |a| {
            differentiate(ops::sdpa(
                &a[0],
                &a[1],
                &a[2],
                Some(&a[3]),
                false,
                0.5,
                1.0,
            )?)
        }),
        call("grouped_linear", &[&rows, &weights, &biases, &ends], |a| {
            differentiate(ops::grouped_linear(&a[0], &a[1], Some(&a[2]), &a[3])?)
        }),
        call(
            "backward of grouped_linear",
            &[&rows, &rows, &weights, &ends, &rows],
            |a| {
                let options = GroupedLinearOptions::new().with_gelu(GeluOptions::new());
                let saved = Some(&a[4]);
                backward::grouped_linear(
                    &a[0], &a[1], &a[2], None, &a[3], saved, options, [true; 3],
                )
                .map(drop)
            },
        ),
        call(
            "grouped_gemm",
            &[&rows, &rows, &ends, &wide(&[2, 8, 8])],
            |a| {
                let options = GroupedGemmOptions::new()
                    .with_ends(&a[2])
                    .with_output(&a[3]);
                grouped_gemm(GemmLayout::WeightGradient, &a[0], &a[1], options).map(drop)
            },
        ),
        call("listed grouped_gemm", &[&rows, &rows, s, s], |a| {
            grouped_gemm(
                GemmLayout::Forward,
                &a[..2],
                &a[2..],
                GroupedGemmOptions::new(),
            )
            .map(drop)
        }),
        call(
            "running statistics",
            &[&rows, &wide(&[8]), &wide(&[8])],
            |a| {
                let (running, options) = (Some((&a[1], &a[2])), BatchNormOptions::new(1e-5, true));
                differentiate(ops::batch_norm(&a[0], running, None, None, options)?)
            },
        ),
        call("nll", &[&rows, o], |a| {
            differentiate(loss::nll(&a[0], &a[1])?)
        }),
        call("moe", &[&rows, &draw(&[1, 8]), s, s, s], experts),
        call(
            "self_attention",
            &[&tokens, &row, s, s, s, s, &table, &table, &kept, o],
            |a| {
                let (norm, projections) = sublayer_parts(a);
                let sequences = Sequences::new(a[6].clone(), a[7].clone());
                let sequences = sequences
                    .with_key_mask(a[8].clone())
                    .with_offsets(a[9].clone());
                differentiate(
                    SelfAttention::new(norm, projections, 1, 1)?.forward(&a[0], &sequences)?,
                )
            },
        ),
        call("gated_mlp", &[&tokens, &row, s, s, s], |a| {
            let (norm, projections) = sublayer_parts(a);
            differentiate(GatedMlp::new(norm, projections)?.forward(&a[0])?)
        }),
        call("adamw", &[&rows, &rows], |a| {
            let variable = var(&a[0]);
            let gradients = store([(&variable, a[1].clone())]);
            let mut optimizer = AdamW::new_lr(vec![variable.clone()], 0.1)?;
            optimizer.accumulate(&gradients, 0.5)?;
            optimizer.step(&gradients)
        }),
    ]
}

pub fn all(dtype: DType, device: &Device) -> Vec<Call> {
    let of_records = records::all().flat_map(|operator| of_record(operator, dtype, device));
    of_records.chain(others(dtype, device)).collect()
}
