//! What a configuration may hold.

use candle_core::{DType, Device, Result};
use candle_fused::VarBuilder;
use candle_fused::decoder::{Decoder, DecoderConfig};
use serde_json::{Value, json};

use super::family;
use crate::support::assert_error;

fn changed(name: &str, fields: Value) -> String {
    let mut config: Value = serde_json::from_str(family(name).configs[0]).unwrap();
    config
        .as_object_mut()
        .unwrap()
        .extend(fields.as_object().unwrap().clone());
    config.to_string()
}

#[test]
fn a_field_that_cannot_be_honoured_is_named() {
    let rope = |own: Value| json!({ "rope_parameters": own });
    let long = json!({ "rope_type": "longrope", "short_factor": [1, 1], "long_factor": [1, 1] });
    for (name, fields, expected) in [
        (
            "llama",
            json!({ "model_type": "gemma3" }),
            "`model_type` is gemma3",
        ),
        (
            "llama",
            json!({ "num_hidden_layers": 1u64 << 40 }),
            "at most 65536",
        ),
        (
            "llama",
            json!({ "sliding_window": 8 }),
            "field `sliding_window`",
        ),
        (
            "llama",
            rope(json!({ "rope_type": "dynamic" })),
            "`rope_type` is dynamic",
        ),
        (
            "llama",
            rope(json!({ "rope_type": "linear" })),
            "`factor` is missing",
        ),
        (
            "llama",
            rope(json!({ "rope_theta": -1 })),
            "`rope_theta` must be positive",
        ),
        (
            "llama",
            rope(json!({ "mrope_section": [1] })),
            "field `mrope_section`",
        ),
        (
            "qwen3",
            json!({ "partial_rotary_factor": 0.5 }),
            "`partial_rotary_factor` is 0.5",
        ),
        (
            "qwen3",
            json!({ "layer_types": ["full_attention"] }),
            "1 of 2 layers",
        ),
        (
            "gemma2",
            json!({ "use_bidirectional_attention": true }),
            "`use_bidirectional_attention`",
        ),
        (
            "gemma2",
            json!({ "final_logit_softcapping": 0 }),
            "`final_logit_softcapping`",
        ),
        (
            "gemma3_text",
            json!({ "attn_logit_softcapping": 50 }),
            "`attn_logit_softcapping`",
        ),
        (
            "gemma3_text",
            json!({ "sliding_window_pattern": 0 }),
            "`sliding_window_pattern`",
        ),
        (
            "gemma3_text",
            rope(json!({ "rope_theta": 1 })),
            "field `rope_theta`",
        ),
        (
            "phi3",
            json!({ "resid_pdrop": 0.1 }),
            "`resid_pdrop` is 0.1",
        ),
        ("phi3", rope(long), "`short_factor` must be 3"),
        (
            "smollm3",
            json!({ "no_rope_layers": [1] }),
            "`no_rope_layers` has 1",
        ),
        (
            "mixtral",
            json!({ "router_jitter_noise": 0.01 }),
            "`router_jitter_noise`",
        ),
        ("mixtral", json!({ "hidden_act": "gelu" }), "`hidden_act`"),
        (
            "qwen3_moe",
            json!({ "decoder_sparse_step": 0 }),
            "`decoder_sparse_step`",
        ),
    ] {
        assert_error(
            DecoderConfig::from_json(&changed(name, fields)),
            &[expected],
        );
    }
    assert_error(DecoderConfig::from_json("[]"), &["expected a map"]);
}

/// Whatever a field holds, reading and building give an answer and no panic.
#[test]
fn no_value_of_a_field_panics() {
    let (mut accepted, mut refused) = (0, 0);
    for family in &super::FAMILIES {
        let config: Value = serde_json::from_str(family.configs[0]).unwrap();
        for name in config.as_object().unwrap().keys() {
            for value in [
                json!(null),
                json!(0),
                json!(-1),
                json!(3),
                json!(0.5),
                json!("x"),
                json!([]),
                json!({}),
            ] {
                let config =
                    DecoderConfig::from_json(&changed(family.name, json!({ name: value })));
                match config.and_then(|config| {
                    Decoder::new(&config, VarBuilder::zeros(DType::F32, &Device::Cpu))
                }) {
                    Ok(_) => accepted += 1,
                    Err(_) => refused += 1,
                }
            }
        }
    }
    assert!(accepted > 100 && refused > 100, "{accepted} and {refused}");
}

#[test]
fn a_file_opens_as_editors_save_it_and_a_field_can_be_ignored() -> Result<()> {
    let folder = tempfile::tempdir()?;
    assert_error(DecoderConfig::open(&folder), &["config.json"]);
    let text = family("qwen3").configs[0].replace('\n', "\r\n");
    std::fs::write(folder.path().join("config.json"), format!("\u{feff}{text}"))?;
    assert_eq!(DecoderConfig::open(&folder)?.vocab_size, 40);

    let text = changed("qwen3", json!({ "trained_by": "us" }));
    assert_error(
        DecoderConfig::from_json(&text),
        &["unsupported field `trained_by`"],
    );
    assert!(
        DecoderConfig::from_json_ignoring(&text, &["trained_by"])?
            .attention
            .qk_norm
    );
    Ok(())
}

#[test]
fn the_balance_loss_counts_only_if_router_logits_are_asked_for() -> Result<()> {
    let weight = |is_asked: bool| {
        let config = DecoderConfig::from_json(&changed(
            "mixtral",
            json!({ "output_router_logits": is_asked }),
        ));
        config.map(|config| config.balance_loss_weight)
    };
    assert_eq!([weight(true)?, weight(false)?], [0.5, 0.0]);
    Ok(())
}
