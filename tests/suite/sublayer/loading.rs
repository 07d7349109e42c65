//! Sublayers from checkpoints, under transformers' names.

use std::collections::HashMap;

use candle_core::{DType, Device, Module, Result, Tensor};
use candle_fused::sublayer::{GatedMlpConfig, SelfAttentionConfig, gated_mlp, self_attention};
use candle_fused::{LoraConfig, Pretrained, VarBuilder, VarMap, gradients, without_gradient};

use super::case::{Case, LLAMA, Spec};
use crate::support::{assert_error, devices, values};

const QWEN2: Spec = Spec {
    layers: 1,
    biases: &["q", "k", "v"],
    trained: &[],
    ..LLAMA
};

fn checkpoint(case: &Case) -> HashMap<String, Tensor> {
    let renamed = |(name, tensor): (&String, &Tensor)| {
        let name = match name.split('.').collect::<Vec<_>>()[..] {
            [_, "first_norm"] => "input_layernorm.weight".to_string(),
            [_, "second_norm"] => "post_attention_layernorm.weight".to_string(),
            [_, layer @ ("gate" | "up" | "down"), part] => format!("mlp.{layer}_proj.{part}"),
            [_, layer, part] => format!("self_attn.{layer}_proj.{part}"),
            _ => return None,
        };
        Some((format!("model.layers.0.{name}"), tensor.clone()))
    };
    case.tensors.iter().filter_map(renamed).collect()
}

fn attention_config() -> SelfAttentionConfig {
    SelfAttentionConfig::new(48, 4, 2, 1e-5).with_head_size(16)
}

#[test]
fn a_checkpoint_loads_with_adapters() -> Result<()> {
    let folder = tempfile::tempdir()?;
    for device in devices() {
        let case = Case::new(QWEN2, DType::F32, DType::F32, device);
        candle_core::safetensors::save(
            &checkpoint(&case),
            folder.path().join("model.safetensors"),
        )?;
        let lora = LoraConfig::new(4, ["q_proj", "v_proj", "down_proj"]);
        let (weights, variables) = (Pretrained::open(&folder)?.with_lora(lora)?, VarMap::new());
        let vb = weights.var_builder(&variables, DType::F32, device)?;
        let vb = vb.pp("model.layers.0");
        let attention = self_attention(attention_config().with_qkv_bias(true), vb.clone())?;
        let mlp = gated_mlp(GatedMlpConfig::new(48, 72, 1e-5), vb)?;

        let y = mlp.forward(&attention.forward(case.x(), &case.sequences())?)?;
        let error = super::case::distance(&values(&y), &values(&case.in_single_operators()?));
        assert!(error < 1e-6, "{error}");
        assert_eq!(variables.all_vars().len(), 6);
        assert!(without_gradient(&variables, &gradients(&y)?).is_empty());
    }
    Ok(())
}

#[test]
fn no_tensor_of_a_checkpoint_is_left_behind() {
    let case = Case::new(QWEN2, DType::F32, DType::F32, &Device::Cpu);
    let load = |config, tensors| {
        let vb = VarBuilder::from_tensors(tensors, DType::F32, &Device::Cpu);
        self_attention(config, vb.pp("model.layers.0"))
    };
    let mut tensors = checkpoint(&case);
    let as_llama = load(attention_config(), tensors.clone());
    assert_error(as_llama, &["model.layers.0.self_attn.q_proj.bias"]);
    let config = attention_config().with_qkv_bias(true);
    let lacking = load(config.with_output_bias(true), tensors.clone());
    assert_error(lacking, &["o_proj.bias"]);
    let of_qwen3 = "model.layers.0.self_attn.q_norm.weight";
    tensors.insert(of_qwen3.into(), case.x().clone());
    assert_error(load(config, tensors), &[of_qwen3]);
}
