//! How each family differs from a plain Llama. docs/decoder.md says how to add one.

use candle_core::Result;

use super::config::DecoderConfig;
use super::fields::{Fields, Object, invalid};
use super::rope::RopeContext;
use crate::nn::activation::Activation;
use crate::nn::moe::MoeConfig;

pub(super) struct Family {
    model_type: &'static str,
    /// transformers' values for absent fields, where they are not Llama's.
    pub defaults: &'static str,
    /// Takes the family's own fields. Any that is left is an error.
    pub describe: fn(&mut DecoderConfig, &mut Fields) -> Result<()>,
}

const FAMILIES: [Family; 10] = [
    Family {
        model_type: "llama",
        defaults: "{}",
        describe: llama,
    },
    Family {
        model_type: "mistral",
        defaults: r#"{ "num_key_value_heads": 8, "sliding_window": 4096 }"#,
        describe: one_window,
    },
    Family {
        model_type: "qwen2",
        defaults: r#"{ "num_key_value_heads": 32, "sliding_window": 4096 }"#,
        describe: qwen2,
    },
    Family {
        model_type: "qwen3",
        defaults: r#"{ "num_key_value_heads": 32, "sliding_window": 4096, "head_dim": 128 }"#,
        describe: qwen3,
    },
    Family {
        model_type: "gemma2",
        defaults: r#"{ "num_key_value_heads": 4, "sliding_window": 4096, "head_dim": 256, "pad_token_id": 0,
            "tie_word_embeddings": true, "attn_logit_softcapping": 50, "final_logit_softcapping": 30 }"#,
        describe: gemma2,
    },
    Family {
        model_type: "gemma3_text",
        defaults: r#"{ "num_key_value_heads": 4, "sliding_window": 4096, "head_dim": 256, "pad_token_id": 0,
            "tie_word_embeddings": true, "rope_theta": 1e6, "sliding_window_pattern": 6 }"#,
        describe: gemma3,
    },
    Family {
        model_type: "phi3",
        defaults: r#"{ "rms_norm_eps": 1e-5, "pad_token_id": 32000, "original_max_position_embeddings": 4096 }"#,
        describe: phi3,
    },
    Family {
        model_type: "smollm3",
        defaults: r#"{ "num_key_value_heads": 4, "pad_token_id": 128004, "tie_word_embeddings": true,
            "rope_theta": 2e6, "no_rope_layer_interval": 4 }"#,
        describe: smollm3,
    },
    Family {
        model_type: "mixtral",
        defaults: r#"{ "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
            "num_experts_per_tok": 2 }"#,
        describe: mixtral,
    },
    Family {
        model_type: "qwen3_moe",
        defaults: r#"{ "num_key_value_heads": 4, "sliding_window": 4096, "num_experts_per_tok": 8,
            "decoder_sparse_step": 1 }"#,
        describe: qwen3_moe,
    },
];

impl Family {
    pub fn named(model_type: &str) -> Result<&'static Self> {
        let all = FAMILIES.map(|family| family.model_type).join(", ");
        let found = FAMILIES
            .iter()
            .find(|family| family.model_type == model_type);
        found.map_or_else(
            || invalid!("`model_type` is {model_type}, and only {all} are supported"),
            Ok,
        )
    }
}

fn llama(config: &mut DecoderConfig, fields: &mut Fields) -> Result<()> {
    config.mlp.bias = fields.is_set("mlp_bias")?;
    attention_bias(config, fields)
}

fn qwen2(config: &mut DecoderConfig, fields: &mut Fields) -> Result<()> {
    config.attention.qkv_bias = true;
    late_windows(config, fields)
}

fn qwen3(config: &mut DecoderConfig, fields: &mut Fields) -> Result<()> {
    config.attention.qk_norm = true;
    attention_bias(config, fields)?;
    late_windows(config, fields)
}

fn gemma2(config: &mut DecoderConfig, fields: &mut Fields) -> Result<()> {
    config.attention_soft_cap = fields.positive("attn_logit_softcapping")?;
    fields.skip(&["sliding_window_size"]);
    gemma(config, fields, 2)
}

/// Its sliding layers have a RoPE of their own.
fn gemma3(config: &mut DecoderConfig, fields: &mut Fields) -> Result<()> {
    config.attention.qk_norm = true;
    let period = fields.size("sliding_window_pattern")?;
    fields.skip(&["_sliding_window_pattern"]);
    gemma(config, fields, period)?;

    let global = RopeContext::take(fields, config.max_position_embeddings)?;
    let local = global.with_theta(fields.positive("rope_local_base_freq")?.unwrap_or(1e4));
    let by_type = fields.take("rope_parameters")?.unwrap_or_default();
    let [full, sliding] = fields.within("rope_parameters", by_type, |by_type| {
        Ok([
            by_type.take("full_attention")?,
            by_type.take::<Object>("sliding_attention")?,
        ])
    })?;
    fields
        .left
        .extend(full.map(|full| ("rope_parameters".into(), full.into())));
    config.ropes = vec![
        global.take_rope(fields)?,
        fields.within("sliding_attention", sliding.unwrap_or_default(), |own| {
            local.read(own)
        })?,
    ];
    config
        .layers
        .iter_mut()
        .for_each(|layer| layer.rope = Some(layer.window.is_some().into()));
    Ok(())
}

/// The last layer of each `period` attends to everything.
fn gemma(config: &mut DecoderConfig, fields: &mut Fields, period: usize) -> Result<()> {
    config.attention = config.attention.with_post_norm(true).with_unit_offset(true);
    config.mlp = config.mlp.with_post_norm(true).with_unit_offset(true);
    config.activation = fields
        .take("hidden_activation")?
        .unwrap_or(Activation::GeluPytorchTanh);
    config.embedding_scale = Some((config.attention.hidden_size as f64).sqrt());
    config.attention_scale = Some(
        fields
            .positive("query_pre_attn_scalar")?
            .unwrap_or(256.0)
            .powf(-0.5),
    );
    config.logit_soft_cap = fields.positive("final_logit_softcapping")?;
    attention_bias(config, fields)?;
    let window = fields.take("sliding_window")?;
    windows_by_type(config, fields, window, |layer| (layer + 1) % period != 0)
}

fn phi3(config: &mut DecoderConfig, fields: &mut Fields) -> Result<()> {
    (config.attention.fused_qkv, config.mlp.fused_gate_up) = (true, true);
    for dropout in ["embd_pdrop", "resid_pdrop"] {
        fields.expect(dropout, 0.0)?;
    }
    fields.expect("lm_head_bias", false)?;
    for unused in ["full_attn_mod", "interpolate_factor"] {
        fields.expect(unused, 1.0)?;
    }
    // transformers has the model itself, and needs the code that this names no more.
    fields.skip(&["auto_map"]);

    let mut share = fields.positive("partial_rotary_factor")?.unwrap_or(1.0);
    for name in ["rope_parameters", "rope_scaling"] {
        let Some(own) = fields.take::<Object>(name)? else {
            continue;
        };
        let mut own = Fields::new(own, &[]);
        share = own.positive("partial_rotary_factor")?.unwrap_or(share);
        // Early checkpoints have other names for LongRoPE.
        own.left
            .values_mut()
            .filter(|value| *value == "su" || *value == "yarn")
            .for_each(|kind| *kind = "longrope".into());
        fields.left.insert(name.into(), own.left.into());
    }
    config.rotary_size = (config.attention.head_size as f64 * share) as usize;
    one_window(config, fields)
}

/// Every few layers, one has no RoPE, and only those may have a window.
fn smollm3(config: &mut DecoderConfig, fields: &mut Fields) -> Result<()> {
    let (count, period) = (config.layers.len(), fields.size("no_rope_layer_interval")?);
    let listed = fields.per_layer::<u8>("no_rope_layers", count)?;
    let has_rope = |layer: usize| {
        listed
            .as_ref()
            .map_or(!(layer + 1).is_multiple_of(period), |all| all[layer] != 0)
    };
    for (index, layer) in config.layers.iter_mut().enumerate() {
        layer.rope = has_rope(index).then_some(0);
    }
    fields.skip(&["max_window_layers"]);
    let window = switched_window(fields)?;
    windows_by_type(config, fields, window, |layer| !has_rope(layer))?;
    llama(config, fields)
}

fn mixtral(config: &mut DecoderConfig, fields: &mut Fields) -> Result<()> {
    fields.expect("router_jitter_noise", 0.0)?;
    let ([count, top_k], mlp) = (routing(config, fields)?, config.mlp);
    let experts = MoeConfig::mixtral(mlp.hidden_size, mlp.intermediate_size, count, top_k);
    config.moe = Some((experts, "block_sparse_moe"));
    config
        .layers
        .iter_mut()
        .for_each(|layer| layer.has_experts = true);
    one_window(config, fields)
}

fn qwen3_moe(config: &mut DecoderConfig, fields: &mut Fields) -> Result<()> {
    config.attention.qk_norm = true;
    let ([count, top_k], inner) = (
        routing(config, fields)?,
        fields.size("moe_intermediate_size")?,
    );
    let experts = MoeConfig::qwen(config.mlp.hidden_size, inner, count, top_k);
    config.moe = Some((
        experts.with_norm_topk_prob(fields.is_set("norm_topk_prob")?),
        "mlp",
    ));
    let dense: Vec<usize> = fields.take("mlp_only_layers")?.unwrap_or_default();
    let (period, window) = (
        fields.size("decoder_sparse_step")?,
        switched_window(fields)?,
    );
    for (index, layer) in config.layers.iter_mut().enumerate() {
        layer.has_experts = (index + 1) % period == 0 && !dense.contains(&index);
        layer.window = window;
    }
    fields.skip(&["max_window_layers"]);
    attention_bias(config, fields)
}

fn attention_bias(config: &mut DecoderConfig, fields: &mut Fields) -> Result<()> {
    let bias = fields.is_set("attention_bias")?;
    config.attention = config.attention.with_qkv_bias(bias).with_output_bias(bias);
    Ok(())
}

/// The number of experts, and how many of them a token goes to.
fn routing(config: &mut DecoderConfig, fields: &mut Fields) -> Result<[usize; 2]> {
    if !matches!(config.activation, Activation::Silu | Activation::Swish) {
        return invalid!(
            "`hidden_act` is {:?}, and experts support only SiLU",
            config.activation
        );
    }
    let weight = fields.take("router_aux_loss_coef")?.unwrap_or(0.001);
    config.balance_loss_weight = if fields.is_set("output_router_logits")? {
        weight
    } else {
        0.0
    };
    let name = if fields.left.contains_key("num_local_experts") {
        "num_local_experts"
    } else {
        "num_experts"
    };
    Ok([fields.size(name)?, fields.size("num_experts_per_tok")?])
}

fn one_window(config: &mut DecoderConfig, fields: &mut Fields) -> Result<()> {
    let window = fields.take("sliding_window")?;
    config
        .layers
        .iter_mut()
        .for_each(|layer| layer.window = window);
    Ok(())
}

fn switched_window(fields: &mut Fields) -> Result<Option<usize>> {
    let is_used = fields.is_set("use_sliding_window")?;
    Ok(fields.take("sliding_window")?.filter(|_| is_used))
}

/// Qwen's layers have the window from some layer on.
fn late_windows(config: &mut DecoderConfig, fields: &mut Fields) -> Result<()> {
    let (window, first) = (
        switched_window(fields)?,
        fields.take("max_window_layers")?.unwrap_or(28),
    );
    windows_by_type(config, fields, window, |layer| layer >= first)
}

/// Gives `window` to the layers that `layer_types` names, or without that list to those that `slides`.
fn windows_by_type(
    config: &mut DecoderConfig,
    fields: &mut Fields,
    window: Option<usize>,
    slides: impl Fn(usize) -> bool,
) -> Result<()> {
    let types = fields.per_layer::<String>("layer_types", config.layers.len())?;
    for (index, layer) in config.layers.iter_mut().enumerate() {
        layer.window = match types.as_ref().map(|types| &*types[index]) {
            None => window.filter(|_| slides(index)),
            Some("full_attention") => None,
            Some("sliding_attention") if window.is_some() => window,
            Some(other) => {
                return invalid!(
                    "`layer_types` has {other}, which is not supported with these settings"
                );
            }
        };
    }
    Ok(())
}
