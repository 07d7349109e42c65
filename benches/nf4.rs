//! Times a frozen layer in NF4 beside bf16: one row as in generation, and both passes of a batch.

use candle_core::{DType, Device, Module, Tensor, Var};
use candle_fused::{Nf4Options, Pretrained, VarMap, gradients, linear_no_bias};
use serde_json::json;
use testkit::seed::seeded;
use testkit::timer::{Contender, Pace};

const INPUTS: usize = 4096;
const OUTPUTS: usize = 14336;
/// They take turns, so that no weight stays in the cache.
const LAYERS: usize = 8;

fn main() -> anyhow::Result<()> {
    let mut timer = testkit::timer!(Pace::Bursts);
    let (device, file) = (&timer.device.clone(), tempfile::NamedTempFile::new()?);
    let random = |dims: [usize; 2]| Tensor::randn(0f32, 1.0, &dims, device)?.to_dtype(DType::BF16);
    random([OUTPUTS, INPUTS])?
        .to_device(&Device::Cpu)?
        .save_safetensors("weight", &file)?;
    let plain = Pretrained::open(&file)?;
    let layers_of = |weights: &Pretrained| {
        let load = |_| {
            linear_no_bias(
                INPUTS,
                OUTPUTS,
                weights.var_builder(&VarMap::new(), DType::BF16, device)?,
            )
        };
        (0..LAYERS)
            .map(load)
            .collect::<candle_core::Result<Vec<_>>>()
    };
    let both = [
        ("bf16", layers_of(&plain)?),
        (
            "nf4",
            layers_of(&plain.clone().with_nf4(Nf4Options::new()))?,
        ),
    ];
    for rows in [1, if device.is_cuda() { 4096 } else { 64 }] {
        let (x, dy) = (
            &Var::from_tensor(&random([rows, INPUTS])?)?,
            &random([rows, OUTPUTS])?,
        );
        let contenders = both.each_ref().map(|(by, layers)| {
            Contender::new(by, if rows == 1 { "forward" } else { "graph" }, move || {
                layers.iter().try_for_each(|layer| match rows {
                    1 => layer.forward(&x.as_detached_tensor()).map(drop),
                    _ => gradients(&seeded(&layer.forward(x)?, dy)?).map(drop),
                })
            })
        });
        let name = format!("Linear {rows}x{INPUTS}x{OUTPUTS}");
        timer.measure(&name, json!({ "layers": LAYERS }), &contenders)?;
    }
    Ok(timer.finish()?)
}
