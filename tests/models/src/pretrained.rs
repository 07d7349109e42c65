//! Holds pretrained models' gradients to PyTorch's, for every parameter.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use candle_core::safetensors::load;
use candle_core::{DType, Device, Module, Tensor, Var};
use candle_nn::VarBuilder;
use candle_nn::loss::cross_entropy;
use candle_transformers::models::{bert, resnet, vit, whisper};

/// On Whisper, PyTorch's own f32 is 6e-5 from its f64.
const TOLERANCE: f32 = 1e-4;

type Tensors = HashMap<String, Tensor>;

fn logits(model: &str, config: &[u8], vb: VarBuilder, batch: &Tensors) -> Result<Tensor> {
    let inputs = &batch["inputs"];
    Ok(match model {
        "resnet18" => resnet::resnet18(1000, vb)?.forward(inputs)?,
        "vit" => vit::Model::new(&serde_json::from_slice(config)?, 1000, vb)?.forward(inputs)?,
        "minilm" => {
            // The contrastive loss of sentence embeddings, between the batch's halves.
            let (model, mask) = (
                bert::BertModel::load(vb, &serde_json::from_slice(config)?)?,
                &batch["mask"],
            );
            let hidden = model.forward(inputs, &inputs.zeros_like()?, Some(mask))?;
            let sums = hidden
                .broadcast_mul(&mask.to_dtype(DType::F32)?.unsqueeze(2)?)?
                .sum(1)?;
            let halves = sums
                .broadcast_div(&sums.sqr()?.sum_keepdim(1)?.sqrt()?)?
                .chunk(2, 0)?;
            (halves[0].matmul(&halves[1].t()?)? * 20.0)?
        }
        _ => {
            let mut model = whisper::model::Whisper::load(&vb, serde_json::from_slice(config)?)?;
            let audio = model.encoder.forward(&batch["mel"], true)?;
            let hidden = model.decoder.forward(inputs, &audio, true)?;
            model.decoder.final_linear(&hidden)?.flatten_to(1)?
        }
    })
}

fn norm(tensor: &Tensor) -> Result<f32> {
    Ok(tensor.norm()?.to_scalar()?)
}

pub fn compare(root: &Path) -> Result<()> {
    let device = Device::cuda_if_available(0)?;
    for model in ["resnet18", "vit", "whisper", "minilm"] {
        let folder = root.join(model);
        let read = |name: &str| load(folder.join(name).with_extension("safetensors"), &device);
        let (mut weights, batch, expected) = (read("model")?, read("batch")?, read("gradients")?);
        for weight in weights.values_mut() {
            *weight = Var::from_tensor(weight)?.into_inner();
        }
        let vb = VarBuilder::from_tensors(weights.clone(), DType::F32, &device);
        let logits = logits(
            model,
            &std::fs::read(folder.join("config.json"))?,
            vb,
            &batch,
        )?;
        let store = cross_entropy(&logits, &batch["targets"].flatten_all()?)?.backward()?;

        let mut errors = Vec::new();
        for (name, expected) in &expected {
            let got = store
                .get(&weights[name])
                .with_context(|| format!("{name} has no gradient"))?;
            // Softmax ignores a key's bias, so that gradient is rounding alone. The query's gives its scale.
            let scale = store
                .get(&weights[&name.replace("key.bias", "query.bias")])
                .filter(|_| name.ends_with("key.bias"));
            errors.push((
                norm(&(got - expected)?)? / norm(scale.unwrap_or(expected))?,
                name,
            ));
        }
        errors.sort_by(|a, b| b.0.abs().total_cmp(&a.0.abs()));
        let (worst, name) = errors[0];
        println!(
            "{model}: {} parameters; the worst is {name}, {worst:.1e}",
            errors.len()
        );
        ensure!(worst < TOLERANCE, "{model}'s gradients are not PyTorch's");
    }
    Ok(())
}
