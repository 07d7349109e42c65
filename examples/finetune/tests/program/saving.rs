//! The output folder.

use serde_json::json;

use crate::support::{Desk, FAMILIES, assert_close, is_tiny};

#[test]
fn a_resumed_run_has_the_bits_of_an_unbroken_one() {
    // 14 steps go into a second epoch.
    let (steps, stop) = if is_tiny() { (2, 1) } else { (14, 5) };
    for kind in ["", "--dtype bf16 --accumulate 2", "--lora 2 --dtype bf16"] {
        let desk = Desk::new("qwen2");
        let run = |flags: &str| desk.run(&format!("--steps {steps} {kind} {flags}"));
        let whole = run("--output whole");
        let first = run(&format!("--output parts --until {stop} --save-every 2"));
        let second = run("--output parts --resume");
        assert_eq!([first.losses, second.losses].concat(), whole.losses);
        assert_eq!(second.samples[1], whole.samples[1]);
        let [parts, whole] = ["parts", "whole"].map(|folder| {
            let mut files = desk.files(folder);
            // Its header has no fixed order.
            assert!(files.remove("training-state.safetensors").is_some());
            files
        });
        assert!(parts == whole, "{kind}");
        assert!(run("--output parts --resume").losses.is_empty());
    }
}

#[test]
fn a_saved_model_is_a_model() {
    for family in FAMILIES {
        let desk = Desk::new(family);
        let trained = desk.run("--output saved");
        let reloaded = desk.run("--model saved --steps 0");
        let losses = [
            &reloaded.validation_losses[0],
            &trained.validation_losses[1],
        ];
        assert_close(&[losses[0].1], &[losses[1].1], 1e-6);
        assert_eq!(reloaded.samples[0], trained.samples[1]);
        assert_eq!(desk.json("saved/config.json")["dtype"], "float32");
    }
}

#[test]
fn an_adapter_names_its_base_and_its_settings() {
    let desk = Desk::new("mistral");
    desk.run("--output saved --lora 3 --lora-alpha 12 --lora-targets v_proj");
    let config = desk.json("saved/adapter_config.json");
    let base = desk.path("model").canonicalize().unwrap();
    assert_eq!(config["base_model_name_or_path"], json!(base));
    assert_eq!(config["r"], 3);
    assert_eq!(config["lora_alpha"].as_f64(), Some(12.0));
    assert_eq!(config["target_modules"], json!(["v_proj"]));
    assert!(!desk.path("saved/model.safetensors").exists());
}

#[test]
fn a_refused_or_failed_run_leaves_every_file_as_it_was() {
    let desk = Desk::new("llama3");
    desk.run("--output saved --until 2");
    desk.write("other.txt", "Other words, and enough of them. ".repeat(20));
    let before = ["saved", "model"].map(|folder| desk.files(folder));
    for (flags, expected) in [
        ("--output saved", "saved has a run: add --resume"),
        ("--output model", "model is not empty"),
        ("--output model --resume", "there is no run to resume"),
        ("--output text.txt", "cannot create text.txt"),
        ("--output saved --resume --batch 3", "--batch 2, not 3"),
        (
            "--output saved --resume --data other.txt",
            "the run in saved has",
        ),
        ("--output saved --resume --lora 2", "is from another model"),
        ("--output saved --resume --lr 1e38", "try a lower --lr"),
        (
            "--output saved --resume --lr 1e39 --until 3",
            "try a lower --lr",
        ),
    ] {
        desk.fails(flags, expected);
        assert!(["saved", "model"].map(|folder| desk.files(folder)) == before);
    }
}
