//! Small instances of candle-transformers' models, each with an input.

use candle_core::{DType, Device, Module, Result, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::*;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::survey::normal;

pub type Forward = Box<dyn FnMut() -> Result<Tensor>>;
pub type Build = fn(VarBuilder<'static>) -> Result<Forward>;

/// Every model's fields; each reads its own.
fn config<C: DeserializeOwned>(further: Value) -> Result<C> {
    let sizes = json!({
        "vocab_size": 40, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2,
        "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 32,
        "sliding_window": 32, "max_window_layers": 2, "sliding_window_pattern": 2, "query_pre_attn_scalar": 8,
        "num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 2, "decoder_sparse_step": 1,
        "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16, "type_vocab_size": 2,
    });
    let settings = json!({
        "hidden_act": "silu", "hidden_activation": "gelu_pytorch_tanh", "rope_theta": 1e4,
        "rope_local_base_freq": 1e4, "rms_norm_eps": 1e-6, "layer_norm_eps": 1e-6, "pad_token_id": 0,
        "tie_word_embeddings": false, "attention_bias": false, "use_sliding_window": false,
        "norm_topk_prob": true, "use_flash_attn": false, "use_cache": false, "initializer_range": 0.02,
        "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0,
    });
    let fields =
        [sizes, settings, further].map(|part| part.as_object().cloned().unwrap_or_default());
    serde_json::from_value(Value::Object(fields.into_iter().flatten().collect()))
        .map_err(candle_core::Error::wrap)
}

fn usual<C: DeserializeOwned>() -> Result<C> {
    config(json!({}))
}

fn ids() -> Result<Tensor> {
    Tensor::from_iter((0..14u32).map(|i| (i * i + 3) % 37 + 1), &Device::Cpu)?.reshape((2, 7))
}

fn on_input(model: impl Module + 'static, dims: &[usize]) -> Result<Forward> {
    let x = normal("input", dims)?;
    Ok(Box::new(move || model.forward(&x)))
}

fn on_images(model: impl Module + 'static, side: usize) -> Result<Forward> {
    on_input(model, &[2, 3, side, side])
}

/// A clone shares the weights, and starts with an empty KV cache.
macro_rules! decoder {
    ($model:expr) => {{
        let model = $model?;
        Ok(Box::new(move || model.clone().forward(&ids()?, 0)))
    }};
}

pub const TEXT: &[(&str, Build)] = &[
    ("llama", |vb| {
        let config = usual::<llama::LlamaConfig>()?.into_config(false);
        let model = llama::Llama::load(vb, &config)?;
        let cache = llama::Cache::new(false, DType::F32, &config, &Device::Cpu)?;
        Ok(Box::new(move || {
            model.forward(&ids()?, 0, &mut cache.clone())
        }))
    }),
    ("mistral", |vb| decoder!(mistral::Model::new(&usual()?, vb))),
    ("qwen2", |vb| {
        decoder!(qwen2::ModelForCausalLM::new(&usual()?, vb))
    }),
    ("qwen3", |vb| {
        decoder!(qwen3::ModelForCausalLM::new(&usual()?, vb))
    }),
    ("gemma2", |vb| {
        let caps = json!({"final_logit_softcapping": 3.0, "attn_logit_softcapping": 5.0});
        decoder!(gemma2::Model::new(false, &config(caps)?, vb))
    }),
    ("gemma3", |vb| {
        decoder!(gemma3::Model::new(false, &usual()?, vb))
    }),
    ("phi3", |vb| decoder!(phi3::Model::new(&usual()?, vb))),
    ("olmo2", |vb| decoder!(olmo2::Model::new(&usual()?, vb))),
    ("starcoder2", |vb| {
        decoder!(starcoder2::Model::new(
            &config(json!({"norm_epsilon": 1e-6, "use_bias": true}))?,
            vb
        ))
    }),
    ("mamba", |vb| {
        let config = config(json!({"d_model": 16, "n_layer": 2, "pad_vocab_size_multiple": 8}))?;
        let model = mamba::Model::new(&config, vb)?;
        Ok(Box::new(move || {
            // The model takes one sequence, a token at a time.
            let mut state = mamba::State::new(1, &config, DType::F32, &Device::Cpu)?;
            let tokens = ids()?.get(0)?.chunk(7, 0)?.into_iter();
            let logits = tokens.map(|token| model.forward(&token, &mut state));
            Tensor::cat(&logits.collect::<Result<Vec<_>>>()?, 0)
        }))
    }),
    ("mixtral", |vb| decoder!(mixtral::Model::new(&usual()?, vb))),
    ("qwen2_moe", |vb| {
        decoder!(qwen2_moe::Model::new(&usual()?, vb))
    }),
    ("qwen3_moe", |vb| {
        decoder!(qwen3_moe::ModelForCausalLM::new(&usual()?, vb))
    }),
    ("bert", |vb| {
        let model = bert::BertModel::load(vb, &config(json!({"hidden_act": "gelu"}))?)?;
        Ok(Box::new(move || {
            model.forward(&ids()?, &ids()?.zeros_like()?, None)
        }))
    }),
    ("distilbert", |vb| {
        let sizes =
            json!({"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48, "activation": "gelu"});
        let model = distilbert::DistilBertModel::load(vb, &config(sizes)?)?;
        let mask = Tensor::zeros((7, 7), DType::U8, &Device::Cpu)?;
        Ok(Box::new(move || model.forward(&ids()?, &mask)))
    }),
    ("modernbert", |vb| {
        let windows = json!({
            "global_attn_every_n_layers": 2, "local_attention": 4, "global_rope_theta": 1e4, "local_rope_theta": 1e3,
        });
        let model = modernbert::ModernBert::load(vb, &config(windows)?)?;
        Ok(Box::new(move || {
            model.forward(&ids()?, &ids()?.ones_like()?)
        }))
    }),
    ("t5", |vb| {
        let sizes = t5::Config {
            vocab_size: 40,
            d_model: 32,
            d_kv: 4,
            d_ff: 48,
            num_layers: 2,
            ..Default::default()
        };
        let model = t5::T5ForConditionalGeneration::load(vb, &sizes)?;
        Ok(Box::new(move || model.clone().forward(&ids()?, &ids()?)))
    }),
];

pub const VISION: &[(&str, Build)] = &[
    ("resnet", |vb| on_images(resnet::resnet18(10, vb)?, 32)),
    ("convnext", |vb| {
        on_images(convnext::convnext(&convnext::Config::atto(), 10, vb)?, 32)
    }),
    ("efficientnet", |vb| {
        on_images(
            efficientnet::EfficientNet::new(vb, efficientnet::MBConvConfig::b0(), 10)?,
            32,
        )
    }),
    ("mobilenetv4", |vb| {
        on_images(
            mobilenetv4::mobilenetv4(&mobilenetv4::Config::small(), 10, vb)?,
            32,
        )
    }),
    ("repvgg", |vb| {
        on_images(repvgg::repvgg(&repvgg::Config::a0(), 10, vb)?, 32)
    }),
    ("vit", |vb| {
        let sizes = json!({"image_size": 16, "patch_size": 4, "num_channels": 3, "qkv_bias": true});
        let model = vit::Model::new(&config(sizes)?, 10, vb)?;
        on_images(move |x: &Tensor| model.forward(x), 16)
    }),
    ("dinov2", |vb| {
        on_input(
            dinov2::DinoVisionTransformer::new(vb, 1, 16, 2)?,
            &[1, 3, 518, 518],
        )
    }),
    ("segformer", |vb| {
        let sizes = json!({
            "num_channels": 3, "num_encoder_blocks": 2, "depths": [1, 1], "sr_ratios": [2, 1],
            "hidden_sizes": [8, 16], "patch_sizes": [7, 3], "strides": [4, 2], "num_attention_heads": [1, 2],
            "mlp_ratios": [2, 2], "decoder_hidden_size": 16,
        });
        on_images(
            segformer::SemanticSegmentationModel::new(&config(sizes)?, 5, vb)?,
            32,
        )
    }),
    ("segment_anything's encoder", |vb| {
        let model = segment_anything::image_encoder::ImageEncoderViT::new(
            32,
            8,
            3,
            16,
            2,
            2,
            8,
            true,
            true,
            true,
            2,
            &[1],
            vb,
        );
        on_input(model?, &[1, 3, 32, 32])
    }),
];

pub const AUDIO: &[(&str, Build)] = &[
    ("whisper", |vb| {
        let sizes = json!({
            "num_mel_bins": 6, "max_source_positions": 12, "max_target_positions": 8, "d_model": 16,
            "encoder_attention_heads": 2, "encoder_layers": 2, "decoder_attention_heads": 2, "decoder_layers": 2,
        });
        let (mut model, mel) = (
            whisper::model::Whisper::load(&vb, config(sizes)?)?,
            normal("input", &[2, 6, 24])?,
        );
        Ok(Box::new(move || {
            let audio = model.encoder.forward(&mel, true)?;
            let hidden = model.decoder.forward(&ids()?, &audio, true)?;
            model.decoder.final_linear(&hidden)
        }))
    }),
    ("dac's decoder", |vb| {
        on_input(dac::Decoder::new(4, 16, &[4, 2], 1, vb)?, &[2, 4, 6])
    }),
    ("encodec's encoder", |vb| {
        let sizes = encodec::Config {
            hidden_size: 8,
            num_filters: 4,
            upsampling_ratios: vec![4, 2],
            ..Default::default()
        };
        on_input(encodec::Encoder::new(&sizes, vb)?, &[2, 1, 64])
    }),
];
