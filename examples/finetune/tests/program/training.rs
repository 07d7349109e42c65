//! The losses that a run goes through.

use serde_json::json;

use crate::support::{
    AS_IN_TRANSFORMERS, Desk, FAMILIES, assert_close, curve_of_transformers, is_tiny,
};

#[test]
fn each_family_follows_transformers() {
    for family in FAMILIES {
        let (desk, curve) = (Desk::new(family), curve_of_transformers(family));
        let steps = if is_tiny() { 2 } else { curve.len() };
        for (dtype, tolerance) in [("f32", 1e-5), ("bf16", 5e-3)] {
            let report = desk.run(&format!(
                "{AS_IN_TRANSFORMERS} --until {steps} --dtype {dtype}"
            ));
            assert_close(&report.losses, &curve[..steps], tolerance);
        }
    }
}

#[test]
fn f16_follows_transformers_under_its_loss_scale() {
    let desk = Desk::new("llama3");
    let report = desk.run(&format!(
        "{AS_IN_TRANSFORMERS} --dtype f16 --output saved --gradients half.safetensors"
    ));
    assert_eq!(desk.json("saved/config.json")["dtype"], "float16");
    let norms = desk.records("saved/metrics.jsonl");
    assert!(
        norms
            .iter()
            .filter(|line| line["grad_norm"].is_f64())
            .count()
            == 20,
        "{norms:?}"
    );
    assert_close(&report.losses, &curve_of_transformers("llama3"), 5e-3);

    desk.run(&format!(
        "{AS_IN_TRANSFORMERS} --until 1 --gradients single.safetensors"
    ));
    let [half, single] =
        ["half", "single"].map(|name| desk.gradient_norm(&format!("{name}.safetensors")));
    assert_close(
        &[half, norms[1]["grad_norm"].as_f64().unwrap()],
        &[single; 2],
        5e-3,
    );
}

#[test]
fn adapters_follow_peft() {
    let report = Desk::new("qwen2").run(&format!("{AS_IN_TRANSFORMERS} --lora 4"));
    assert_close(&report.losses, &curve_of_transformers("qwen2 lora"), 1e-5);
}

#[test]
fn checkpointing_and_the_plain_backward_change_nothing() {
    let desk = Desk::new("llama3");
    for usual in ["", "--dtype bf16", "--lora 2"] {
        let expected = desk.run(usual);
        for flag in ["--checkpointing", "--plain-backward"] {
            assert_eq!(desk.run(&format!("{usual} {flag}")), expected);
        }
    }
}

#[test]
fn an_adapters_dropout_acts_in_training_alone() {
    let desk = Desk::new("llama3");
    let [plain, dropped] = ["0", "0.5"].map(|p| desk.run(&format!("--lora 2 --lora-dropout {p}")));
    assert_ne!(plain.losses.last(), dropped.losses.last());
    assert_eq!(desk.json("report.json")["is_replayed"], false);
    assert_eq!(
        desk.run("--lora 2 --lora-dropout 0.5 --checkpointing"),
        dropped
    );
    // A resumed run goes on with the same masks.
    let resumed = "--lora 2 --lora-dropout 0.5 --output saved";
    desk.run(&format!("{resumed} --until 1"));
    assert_eq!(
        desk.run(&format!("{resumed} --resume")).losses,
        dropped.losses[1..]
    );
    assert_eq!(desk.json("saved/adapter_config.json")["lora_dropout"], 0.5);
}

#[cfg(feature = "cuda")]
#[test]
fn a_replayed_graph_changes_nothing() {
    for (family, flags) in [
        ("llama3", "--dtype bf16 --batch 5"),
        (
            "mistral",
            "--dtype bf16 --batch 5 --accumulate 3 --checkpointing",
        ),
        (
            "qwen2",
            "--dtype bf16 --lora 2 --lora-targets q_proj,v_proj,down_proj",
        ),
        ("qwen2", ""),
        ("llama3", "--dtype bf16 --data pairs.jsonl"),
        ("mistral", "--dtype f16 --data pairs.jsonl --accumulate 2"),
        ("qwen2", "--data pairs.jsonl --lora 2"),
    ] {
        let desk = Desk::new(family);
        desk.write_records("pairs.jsonl", crate::support::pairs(60));
        let [replayed, launched] = [("", true), ("--no-replay", false)].map(|(flag, expected)| {
            let report = desk.run(&format!("{flags} {flag} --steps 8 --save-every 4"));
            assert_eq!(desk.json("report.json")["is_replayed"], expected, "{flags}");
            report
        });
        assert_eq!(replayed, launched, "{flags}");
    }
}

#[cfg(feature = "cuda")]
#[test]
fn passes_that_upload_are_not_replayed() {
    let desk = Desk::new("mistral");
    // Such heads take the composed attention, whose mask comes from the host.
    desk.configure(json!({"head_dim": 4}));
    let report = desk.run("--random-init");
    assert_eq!(desk.json("report.json")["is_replayed"], false);
    assert_eq!(report, desk.run("--random-init --no-replay"));
}

#[test]
fn accumulated_batches_are_one_large_batch() {
    let desk = Desk::new("mistral");
    // Their lengths are the same, so that both runs pack them alike, but their counts of targets differ.
    let record =
        |i: usize| json!({"prompt": "{".repeat(i % 14), "completion": "}".repeat(15 - i % 14)});
    desk.write_records("pairs.jsonl", (0..60).map(record));
    let whole = desk.run("--data pairs.jsonl --in-order --batch 6");
    let in_parts = desk.run("--data pairs.jsonl --in-order --batch 2 --accumulate 3");
    assert_close(&in_parts.losses, &whole.losses, 1e-5);
}

#[test]
fn schedules_and_the_warm_up_set_the_rate() {
    let desk = Desk::new("llama3");
    // The third loss shows the rates of the first two steps.
    let third = |flags: &str| desk.run(&format!("--until 3 {flags}")).losses[2];
    let second = |flags: &str| desk.run(&format!("--until 2 {flags}")).losses[1];
    assert_eq!(second("--warmup 4 --lr 0.04"), second("--lr 0.01"));
    // Both fall to three quarters.
    let linear = third("--schedule linear --steps 4");
    assert_close(&[third("--schedule cosine --steps 3")], &[linear], 1e-7);
    let constant = third("--schedule constant --steps 4");
    assert_eq!(third("--schedule constant --steps 9"), constant);
    assert!((constant - linear).abs() > 1e-3);
}

#[test]
fn a_configuration_alone_learns_bytes_from_its_seed() {
    let desk = Desk::new("llama3");
    let flags = "--random-init --model model/config.json --steps 40";
    let report = desk.run(&format!("{flags} --output new"));
    let [(0, before), (40, after)] = report.validation_losses[..] else {
        panic!("{report:?}");
    };
    assert!(after < 0.7 * before, "{report:?}");
    assert!(report.samples.iter().all(|s| s.starts_with("A tensor")));
    assert_eq!(desk.run(flags), report);
    assert_ne!(desk.run(&format!("{flags} --seed 1")).losses, report.losses);
    let reloaded = desk.run("--model new --steps 0");
    assert_eq!(reloaded.validation_losses, [(0, after)]);
}

#[test]
fn bad_flags_are_named() {
    let desk = Desk::new("llama3");
    for (flags, expected) in [
        ("--lr nan", "--lr must be finite"),
        ("--batch 0", "--batch"),
        ("--epochs 0 !--steps", "--epochs must be above 0"),
        ("--epochs 1", "cannot be used with"),
        ("--lora-alpha 4", "need --lora"),
        ("--lora 2 --lora-dropout 1", "--lora-dropout must be"),
        ("--merge --output saved", "need --lora"),
        ("--eval-every 2 --validation 0", "--eval-every needs"),
        ("--sample 300", "`max_position_embeddings` is 256"),
        ("--sequence 300", "`max_position_embeddings` is 256"),
        ("--validation 1000", "text.txt is too short"),
        ("--lora 2 --lora-targets q_proj,w_proj", "w_proj"),
        ("--lora 2 --lora-targets embed_tokens", "embed_tokens"),
        ("--data absent.txt", "there is no file absent.txt"),
        (
            "--model ./absent",
            "neither a folder nor a Hugging Face name",
        ),
        ("--model model/config.json", "--random-init"),
        ("--gradients text.txt", "cannot write over text.txt"),
    ] {
        desk.fails(flags, expected);
    }
}

#[test]
fn muon_learns_and_leaves_the_embedding_the_head_and_vectors_to_adamw() {
    let desk = Desk::new("mistral");
    let [adamw, muon] = ["adamw", "muon"].map(|name| {
        desk.run(&format!("--steps 20 --optimizer {name} --output {name}"))
            .losses
    });
    assert!(
        muon[0] == adamw[0] && muon[1] != adamw[1] && muon[19] < 0.8 * muon[0],
        "{muon:?}"
    );
    let state = candle_core::safetensors::load(
        desk.path("muon/training-state.safetensors"),
        &candle_core::Device::Cpu,
    )
    .unwrap();
    for name in state.keys().filter(|name| !name.starts_with("muon/")) {
        let part = if name.ends_with("_proj.weight") {
            "momentum"
        } else {
            "second_moment"
        };
        assert!(state.contains_key(&format!("muon/{name}/{part}")), "{name}");
    }
    desk.fails(
        "--steps 21 --output muon --resume --optimizer adamw",
        "holds no AdamW state, but that of muon",
    );
}
