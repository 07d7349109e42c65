//! The two cross entropies.

use crate::{Bench, bytes, passes, variables};
use candle_core::{DType, Device, Result, Tensor};
use candle_fused::loss::{self, CrossEntropyOptions};
use candle_fused::{backward, forward, ops};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use serde_json::json;
use testkit::memory::peak_bytes;
use testkit::records::training::CROSS_ENTROPIES;
use testkit::timer::Contender;

/// No target is ignored.
fn targets(rows: usize, classes: usize, device: &Device) -> Result<Tensor> {
    let mut rng = SmallRng::seed_from_u64(0);
    Tensor::from_iter(
        (0..rows).map(|_| rng.random_range(0..classes as u32)),
        device,
    )
}

pub fn cross_entropy(bench: &mut Bench) -> Result<()> {
    let on_gpu = [
        (0, [8192, 49152]),
        (1, [8192, 49152]),
        (0, [8192, 50257]),
        (0, [3072, 128_256]),
        (0, [400_000, 1000]),
    ];
    for &(kind, dims) in bench.pick(&on_gpu[..], &[(0, [256, 49152])]) {
        let operator = &CROSS_ENTROPIES[kind];
        let Some(name) = bench.name(operator.name, &dims) else {
            continue;
        };
        let mut inputs = [
            vec![bench.random(&dims, 1.0)?],
            (operator.constants)(&dims, &bench.device)?,
        ]
        .concat();
        inputs[1] = targets(dims[0], dims[1], &bench.device)?;
        let dy = Tensor::ones((), operator.output_dtype(bench.dtype), &bench.device)?;
        let tracked = [&variables(&inputs[..1])?, &inputs[1..]].concat();
        let mut contenders = passes(operator, &inputs, &dy);
        contenders.push(Contender::new("fused", "graph", || {
            (operator.apply)(&tracked)?[0].backward()
        }));
        if kind == 0 {
            contenders.push(Contender::new("stock", "graph", || {
                candle_nn::loss::cross_entropy(&tracked[0], &tracked[1])?.backward()
            }));
        }
        bench
            .timer
            .measure(&name, json!({"bytes": 3 * bytes(&inputs[0])}), &contenders)?;
    }
    Ok(())
}

/// A shape is the tokens, the width and the vocabulary size.
pub fn linear_cross_entropy(bench: &mut Bench) -> Result<()> {
    for &dims @ [rows, width, vocab_size] in bench.pick(
        &[[16384, 2048, 128_256], [32768, 576, 49152]][..],
        &[[512, 256, 16384]],
    ) {
        let Some(name) = bench.name("linear_cross_entropy", &dims) else {
            continue;
        };
        let inputs = [
            bench.random(&[rows, width], 1.0)?,
            bench.random(&[vocab_size, width], 0.02)?,
        ];
        let ([hidden, weight], tracked) = (&inputs, variables(&inputs)?);
        let (targets, options) = (
            targets(rows, vocab_size, &bench.device)?,
            CrossEntropyOptions::new(),
        );

        let dy = Tensor::ones((), DType::F32, &bench.device)?;
        let in_turn = || {
            let (_, saved) =
                forward::linear_cross_entropy(hidden, weight, &targets, &options, [true; 2])?;
            backward::linear_cross_entropy(
                &dy, hidden, weight, &targets, &saved, &options, [true; 2],
            )
        };
        let in_graph =
            || loss::linear_cross_entropy(&tracked[0], &tracked[1], &targets)?.backward();
        let gradients = bytes(hidden) + bytes(weight);
        let beyond = |peak: Option<usize>| peak.map(|peak| peak - gradients);
        let facts = json!({
            "extra_bytes": beyond(peak_bytes(&bench.device, in_turn)?),
            "graph_extra_bytes": beyond(peak_bytes(&bench.device, in_graph)?),
        });
        println!("{name:<36} {facts}");

        // The bare products get the values that the real ones do, because those set the power drawn.
        let logits = ops::linear(hidden, weight, None)?;
        let summed = CrossEntropyOptions::new()
            .with_reduction(loss::Reduction::Sum)
            .with_f32_output(true);
        let stats = forward::cross_entropy(&logits, &targets, &summed)?.1;
        let dlogits = backward::cross_entropy(&dy, &logits, &targets, &stats, &summed)?;
        drop(logits);
        let contenders = [
            Contender::new("fused", "both", in_turn).also_sustained("sustained"),
            Contender::new("bare", "both", || {
                ops::linear(hidden, weight, None)?;
                backward::linear(&dlogits, hidden, weight, None, [true, true, false])
            })
            .also_sustained("sustained"),
            Contender::new("fused", "graph", in_graph),
        ];
        bench.timer.measure(&name, facts, &contenders)?;
    }
    Ok(())
}
