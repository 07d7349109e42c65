//! Times both passes of a layer in FP8, with all conversions, beside bf16. An argument picks the workloads
//! whose names have it.

use candle_core::{DType, Module, Result, Tensor, Var};
use candle_fused::{Fp8Options, Linear, fp8_autocast, gradients, ops};
use serde_json::json;
use testkit::seed::seeded;
use testkit::timer::{Contender, Pace};

/// The groups, or 0 for a linear layer; the rows, the inputs and the outputs.
const SHAPES: [[usize; 4]; 6] = [
    [0, 16384, 1024, 1024],
    [0, 16384, 1024, 4096],
    [0, 16384, 2048, 2048],
    [0, 2048, 4096, 4096],
    [0, 16384, 4096, 14336],
    [8, 16384, 4096, 14336],
];

fn main() -> anyhow::Result<()> {
    let mut timer = testkit::timer!(Pace::Bursts);
    let device = &timer.device.clone();
    anyhow::ensure!(
        device.is_cuda(),
        "FP8 gains speed only on a GPU: build with --features cuda"
    );
    for [groups, rows, inputs, outputs] in SHAPES {
        let kind = if groups > 0 {
            &format!("grouped_linear/{groups}")
        } else {
            "Linear"
        };
        let name = format!("{kind} {rows}x{inputs}x{outputs}");
        if !timer.wants(&name) {
            continue;
        }
        let random = |dims: &[usize]| Tensor::randn(0f32, 1.0, dims, device)?.to_dtype(DType::BF16);
        let tracked = |dims: &[usize]| Var::from_tensor(&random(dims)?).map(Var::into_inner);
        let (x, dy) = (tracked(&[rows, inputs])?, random(&[rows, outputs])?);
        let weight = tracked(&[groups, outputs, inputs][usize::from(groups == 0)..])?;
        let ends = Tensor::from_iter(
            (1..=groups.max(1)).map(|g| (g * rows / groups.max(1)) as u32),
            device,
        )?;
        let forward = || -> Result<Tensor> {
            match groups {
                0 => Linear::new(weight.clone(), None).forward(&x),
                _ => ops::grouped_linear(&x, &weight, None, &ends),
            }
        };
        let contenders = [
            ("bf16", None),
            ("fp8", Some(Fp8Options::new().with_min_size(0, 0))),
        ]
        .map(|(by, options)| {
            let dy = &dy;
            Contender::new(by, "graph", move || {
                gradients(&seeded(&fp8_autocast(options, forward)?, dy)?)
            })
        });
        timer.measure(&name, json!({ "groups": groups }), &contenders)?;
    }
    Ok(timer.finish()?)
}
