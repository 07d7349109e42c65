//! `--fp8`, and FP8 checkpoints.

use std::collections::HashMap;

use candle_core::{DType, Device, Tensor, safetensors};
use serde_json::json;

use crate::support::{Desk, assert_close};

#[test]
fn fp8_follows_the_plain_run_and_resumes() {
    let desk = Desk::new("llama3");
    desk.fails("--fp8", "a hidden size from 1024 on");
    desk.fails("--fp8-gradients e5m2", "needs --fp8");
    let shape = json!({
        "model_type": "llama", "vocab_size": 256, "hidden_size": 1024, "intermediate_size": 1024,
        "num_hidden_layers": 1, "num_attention_heads": 8, "num_key_value_heads": 1,
    });
    desk.write("wide.json", shape.to_string());
    desk.write("long.txt", desk.read("text.txt").repeat(8));
    let wide = "--random-init --model wide.json --data long.txt --batch 32 --sequence 64";
    let command = |flags: &str| {
        desk.command(&format!(
            "{wide} --dtype bf16 --steps 4 --lr 0.0003 --sample 0 --validation 1 {flags}"
        ))
    };
    let run = |flags: &str| desk.outcome(&mut command(flags)).unwrap().losses;
    let fp8 = match desk.outcome(&mut command("--fp8")) {
        // An older GPU must say why it cannot.
        Err(error) if error.contains("capability 8.9") => return,
        outcome => outcome.unwrap().losses,
    };
    let plain = run("");
    assert!(
        fp8.iter().zip(&plain).all(|(fp8, plain)| fp8 != plain) && fp8[3] < 0.9 * fp8[0],
        "{fp8:?}"
    );
    assert_close(&fp8, &plain, 0.01);
    let parts = [
        run("--fp8 --checkpointing --output saved --until 2"),
        run("--output saved --resume"),
    ];
    assert_eq!(parts.concat(), fp8);
}

#[test]
fn an_fp8_checkpoint_is_tuned_and_saved_as_its_values() {
    let desk = Desk::new("llama3");
    let (path, mut codes, mut rounded) = (
        desk.path("model/model.safetensors"),
        HashMap::new(),
        HashMap::new(),
    );
    for (name, mut weight) in safetensors::load(&path, &Device::Cpu).unwrap() {
        codes.insert(name.clone(), weight.clone());
        if name.ends_with("_proj.weight") {
            let own = (weight.to_dtype(DType::F32).unwrap() * 64.0)
                .unwrap()
                .to_dtype(DType::F8E4M3)
                .unwrap();
            weight = (own.to_dtype(DType::F32).unwrap() / 64.0).unwrap();
            let scale = Tensor::new(1f32 / 64.0, &Device::Cpu).unwrap();
            codes.extend([(name.clone(), own), (format!("{name}_scale"), scale)]);
        }
        rounded.insert(name, weight);
    }
    safetensors::save(&rounded, &path).unwrap();
    let expected = [desk.run(""), desk.run("--lora 2")];
    safetensors::save(&codes, &path).unwrap();
    desk.configure(json!({ "quantization_config": { "quant_method": "compressed-tensors", "format": "float-quantized" } }));
    for (i, (flags, saved)) in [
        ("--output whole", "whole"),
        ("--lora 2 --merge --output adapter", "adapter/merged"),
    ]
    .into_iter()
    .enumerate()
    {
        assert_eq!(desk.run(flags), expected[i]);
        assert!(desk.json(&format!("{saved}/config.json"))["quantization_config"].is_null());
        let (_, again) = desk
            .run(&format!("--model {saved} --until 0"))
            .validation_losses[0];
        assert_close(&[again], &[expected[i].validation_losses[1].1], 1e-5);
    }
}
