//! Every family of the library's decoder, on the tiny checkpoints of its tests.

use std::fs;

use serde_json::json;

use crate::support::{Desk, is_tiny};

const CHECKPOINTS: &str = "../../../../tests/fixtures/decoder";

#[test]
fn each_family_learns_whole_or_with_lora_and_loads_again() {
    let all = [
        "qwen3_moe",
        "gemma3_text",
        "phi3",
        "llama",
        "mistral",
        "qwen2",
        "qwen3",
        "gemma2",
        "smollm3",
        "mixtral",
    ];
    for family in &all[..if is_tiny() { 1 } else { all.len() }] {
        let desk = Desk::new(&format!("{CHECKPOINTS}/{family}"));
        let record = |start: u32| json!({ "input_ids": Vec::from_iter((start..2 * start + 6).map(|i| 3 + i % 9)) });
        desk.write_records("ids.jsonl", (0..6).map(record));
        for (flags, saved) in [("", "whole"), ("--lora 4 --merge", "adapter")] {
            let common = "--data ids.jsonl --eval-data ids.jsonl --sample 0";
            let report = desk.run(&format!("{common} --output {saved} {flags}"));
            let [(_, before), (_, after)] = report.validation_losses[..] else {
                panic!("{report:?}")
            };
            assert!(after < 0.95 * before, "{family} {saved}: {report:?}");
            let merged = format!("{saved}/merged");
            for model in [saved, &merged]
                .into_iter()
                .filter(|name| fs::exists(desk.path(name)).unwrap())
            {
                let (_, again) = desk
                    .run(&format!("{common} --model {model} --until 0"))
                    .validation_losses[0];
                assert!(
                    (again / after - 1.0).abs() < 1e-5,
                    "{family} {model}: {again} and {after}"
                );
            }
        }
    }
}
