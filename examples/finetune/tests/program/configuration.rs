//! config.json, and weights that do not fit it.

use std::fs;

use serde_json::json;

use crate::support::Desk;

#[test]
fn what_is_unsupported_or_does_not_fit_is_named() {
    let dynamic = json!({ "rope_type": "dynamic", "factor": 4.0 });
    for (fields, expected) in [
        (json!({ "model_type": "gemma" }), "`model_type` is gemma"),
        (
            json!({ "attention_dropout": 0.1 }),
            "`attention_dropout` is 0.1",
        ),
        (
            json!({ "rope_parameters": dynamic }),
            "`rope_type` is dynamic",
        ),
        (
            json!({ "partial_rotary_factor": 0.5 }),
            "`partial_rotary_factor`",
        ),
        (
            json!({ "quantization_config": {} }),
            "field `quantization_config`",
        ),
        (json!({ "hidden_act": "relu" }), "activation"),
        (json!({ "hidden_size": null }), "`hidden_size` is missing"),
        (
            json!({ "hidden_size": "16" }),
            "`hidden_size`: invalid type",
        ),
        (json!({ "num_key_value_heads": 3 }), "kv_heads"),
        (json!({ "intermediate_size": 32 }), "mlp.gate_proj.weight"),
        (json!({ "num_hidden_layers": 1 }), "more than the 1 layers"),
        (json!({ "num_hidden_layers": 3 }), "model.layers.2"),
        (json!({ "attention_bias": false }), "q_proj.bias"),
        (json!({ "tie_word_embeddings": false }), "lm_head.weight"),
    ] {
        let desk = Desk::new("llama3");
        desk.configure(fields);
        desk.fails("", expected);
    }
    let untied = Desk::new("mistral");
    untied.configure(json!({ "tie_word_embeddings": true }));
    untied.fails("", "lm_head.weight differs from the embedding");
}

#[test]
fn a_field_can_be_ignored_on_request() {
    let desk = Desk::new("mistral");
    let expected = desk.run("");
    desk.configure(json!({ "trained_by": "us" }));
    desk.fails("", "--ignore-field");
    assert_eq!(desk.run("--ignore-field trained_by"), expected);
}

#[test]
fn rope_has_two_spellings() {
    let desk = Desk::new("llama3");
    let expected = desk.run("");
    let mut scaling = desk.json("model/config.json")["rope_parameters"].take();
    let theta = scaling.as_object_mut().unwrap().remove("rope_theta");
    desk.configure(json!({ "rope_parameters": null, "rope_theta": theta }));
    assert!((desk.run("").losses[0] - expected.losses[0]).abs() > 1e-3);
    desk.configure(json!({ "rope_scaling": scaling }));
    assert_eq!(desk.run(""), expected);
}

#[test]
fn a_missing_or_damaged_file_is_named() {
    for name in [
        "config.json",
        "tokenizer.json",
        "model-00002-of-00002.safetensors",
    ] {
        let desk = Desk::new("mistral");
        let path = desk.path("model").join(name);
        let bytes = fs::read(&path).unwrap();
        fs::write(&path, &bytes[..bytes.len() / 2]).unwrap();
        desk.fails("", name);
        fs::remove_file(path).unwrap();
        desk.fails("", name);
    }
}
