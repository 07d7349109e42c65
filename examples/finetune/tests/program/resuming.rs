//! `--resume`.

use std::fs;

use serde_json::json;

use crate::support::{Desk, assert_close, curve_of_transformers, is_tiny, pairs};

#[test]
fn a_resumed_run_has_the_bits_of_an_unbroken_one() {
    // 14 steps go into a second epoch.
    let (steps, stop) = if is_tiny() { (2, 1) } else { (14, 5) };
    for kind in [
        "",
        "--dtype bf16 --accumulate 2",
        "--lora 2 --dtype bf16",
        "--optimizer muon --dtype bf16",
        "--data pairs.jsonl --dtype f16 --accumulate 2",
    ] {
        let desk = Desk::new("qwen2");
        desk.write_records("pairs.jsonl", pairs(40));
        let run = |flags: &str| desk.run(&format!("--steps {steps} {kind} {flags}"));
        let whole = run("--output whole");
        let first = run(&format!("--output parts --until {stop} --save-every 2"));
        let second = run("--output parts --resume");
        assert_eq!([first.losses, second.losses].concat(), whole.losses);
        assert_eq!(second.samples[1], whole.samples[1]);
        let [parts, whole] = ["parts", "whole"].map(|folder| {
            let mut files = desk.files(folder);
            // The state's header has no fixed order, and the metrics have times.
            files.remove("training-state.safetensors").unwrap();
            files.remove("metrics.jsonl").unwrap();
            files
        });
        assert!(parts == whole, "{kind}");
        assert!(run("--output parts --resume").losses.is_empty());
    }
}

#[test]
fn flags_that_are_left_out_are_the_runs_own() {
    let desk = Desk::new("qwen2");
    desk.write_records("pairs.jsonl", pairs(40));
    desk.write_records("held.jsonl", pairs(3));
    fs::create_dir(desk.path("elsewhere")).unwrap();
    for (case, flags) in [
        "--steps 9 --lr 0.02 --schedule linear --warmup 2 --clip 0.5 --weight-decay 0.3 --seed 5 --prompt=-a,b",
        "--data pairs.jsonl --eval-data held.jsonl !--steps --epochs 1.5 !--sequence --batch 1 --in-order",
        "--lora 3 --lora-alpha 5 --lora-targets q_proj,up_proj --accumulate 2 !--lr",
        "--random-init --model model/config.json",
    ]
    .into_iter()
    .enumerate()
    {
        let whole = desk.run(flags);
        desk.run(&format!("{flags} --output {case} --until 2"));
        let mut command = desk.bare_command(&format!("--resume --output ../{case} --report ../report.json"));
        let rest = desk.outcome(command.current_dir(desk.path("elsewhere"))).unwrap();
        assert!(!rest.losses.is_empty());
        assert_eq!(rest.losses, whole.losses[2..], "{flags}");
        assert_eq!(rest.validation_losses.last(), whole.validation_losses.last());
        assert_eq!(rest.samples[1], whole.samples[1]);
    }
    // A flag that is given takes the place of the run's, and is then the run's own.
    let resume =
        |flags: &str| desk.outcome(&mut desk.bare_command(&format!("--resume --output 1 {flags}")));
    resume("--steps 12 --until 10").unwrap();
    assert_eq!(resume("").unwrap().losses.len(), 2);
}

#[test]
fn other_base_weights_are_refused_and_moved_ones_are_not() {
    for (family, file) in [
        ("llama3", "model.safetensors"),
        ("mistral", "model-00002-of-00002.safetensors"),
    ] {
        let desk = Desk::new(family);
        desk.run("--lora 2 --output saved --until 2");
        fs::rename(desk.path("model"), desk.path("moved")).unwrap();
        desk.run("--model moved --output saved --resume --until 3");

        let (before, name) = (desk.files("saved"), format!("moved/{file}"));
        let mut bytes = fs::read(desk.path(&name)).unwrap();
        *bytes.iter_mut().nth_back(1).unwrap() ^= 1;
        desk.write(&name, bytes);
        desk.fails(
            "--model moved --output saved --resume",
            "is from another model: it has base weights",
        );
        assert!(desk.files("saved") == before);
    }
}

#[test]
fn the_metrics_lose_the_steps_that_were_not_saved() {
    let desk = Desk::new("llama3");
    desk.run("--output saved --until 2");
    let lost = format!("{}\n{{\"step\": 4, \"lo", json!({"step": 3, "loss": 9.0}));
    desk.write(
        "saved/metrics.jsonl",
        desk.read("saved/metrics.jsonl") + &lost,
    );
    desk.run("--output saved --resume --until 4");
    let steps: Vec<_> = desk
        .records("saved/metrics.jsonl")
        .iter()
        .map(|line| line["step"].clone())
        .collect();
    assert_eq!(steps, [0, 1, 2, 2, 3, 4, 4]);
}

/// Each fixture has 8 of the 20 steps of a curve of transformers.
#[test]
fn runs_of_every_format_version_resume() {
    for (version, flags) in [(1, "--steps 20 --lr 0.003"), (2, "")] {
        for (kind, family, curve) in [
            ("whole", "llama3", "llama3"),
            ("adapter", "qwen2", "qwen2 lora"),
        ] {
            let desk = Desk::new(family);
            desk.copy(&format!("runs/version-{version}/{kind}"), "saved");
            let flags =
                format!("--output saved --resume --model model --data text.txt {flags} --until 14");
            let output = desk.bare_command(&flags).output().unwrap();
            assert!(output.status.success(), "{output:?}");
            let said = String::from_utf8(output.stdout).unwrap();
            assert_eq!(said.contains("gets new batches"), version == 1, "{said}");
            let mut losses: Vec<f64> =
                serde_json::from_value(desk.json("report.json")["losses"].take()).unwrap();
            losses.extend(
                desk.outcome(&mut desk.bare_command("--output saved --resume"))
                    .unwrap()
                    .losses,
            );
            assert_close(&losses, &curve_of_transformers(curve)[8..], 1e-5);
        }
    }
}

#[test]
fn a_run_of_version_1_refuses_another_model() {
    let desk = Desk::new("qwen2");
    desk.copy("runs/version-1/whole", "whole");
    desk.fails("--output whole --resume", "is from another model");

    desk.copy("runs/version-1/adapter", "adapter");
    desk.copy("qwen2", "base");
    let mut config = desk.json("adapter/adapter_config.json");
    config["base_model_name_or_path"] = json!(desk.path("base"));
    desk.write("adapter/adapter_config.json", config.to_string());
    desk.fails(
        "--output adapter --resume",
        "is from another model: it has the base",
    );
}

#[test]
fn a_damaged_or_later_state_is_named() {
    let desk = Desk::new("llama3");
    desk.run("--output saved --until 1");
    let name = "saved/training-state.safetensors";
    let (mut bytes, note) = (fs::read(desk.path(name)).unwrap(), br#""note/format":"2""#);
    for length in [3, 100, bytes.len() - 1] {
        desk.write(name, &bytes[..length]);
        desk.fails("--output saved --resume", name);
    }
    let at = bytes
        .windows(note.len())
        .position(|window| window == note)
        .unwrap();
    bytes[at + note.len() - 2] = b'3';
    desk.write(name, bytes);
    desk.fails(
        "--output saved --resume",
        "has format 3, from a later finetune",
    );
}
