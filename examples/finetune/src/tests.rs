//! Whole runs on several ranks, which are threads on the library's stand-in for NCCL.
//! tests/program/ranks.rs has processes on NCCL itself.

#[path = "../../../tests/testkit/src/stand_in.rs"]
#[expect(dead_code)]
mod stand_in;

use std::fs;
use std::time::Duration;

use anyhow::Result;
use candle_core::{Device, Tensor};
use candle_fused::World;
use serde_json::{Value, json};

use crate::flags::Invocation;
use crate::{console, run_rank};

struct Desk(tempfile::TempDir);

impl Desk {
    fn new() -> Self {
        let desk = Self(tempfile::tempdir().unwrap());
        for (model, family) in [("model0", "llama3"), ("model1", "qwen2")] {
            fs::create_dir(desk.0.path().join(model)).unwrap();
            for file in [
                &format!("{family}/config.json"),
                &format!("{family}/model.safetensors"),
                "tokenizer.json",
            ] {
                let name = file.rsplit('/').next().unwrap();
                fs::copy(
                    format!("tests/data/{file}"),
                    desk.0.path().join(model).join(name),
                )
                .unwrap();
            }
        }
        // The batches' numbers of targets differ by a factor of several.
        let record = |i: usize| json!({"prompt": "?".repeat(1 + i % 11), "completion": "xy".repeat(1 + i * i % 7)});
        for (name, count) in [("data0.jsonl", 67), ("data1.jsonl", 68)] {
            let lines = (0..count).map(|i| format!("{}\n", record(i)));
            fs::write(desk.0.path().join(name), String::from_iter(lines)).unwrap();
        }
        desk
    }

    /// `@` stands for the folder.
    fn rank(&self, world: &World, flags: &str) -> Result<()> {
        console::set_quiet(true);
        let line = format!("finetune --report @/report.json {flags}");
        let words = line
            .split_whitespace()
            .map(|word| word.replace('@', self.0.path().to_str().unwrap()).into());
        run_rank(Invocation::parse(words.collect())?, world).inspect_err(|error| world.leave(error))
    }

    /// Each rank's outcome. `#` stands for 1 on the last rank, and for 0 on the others.
    fn outcomes(&self, size: usize, flags: &str) -> Vec<Result<()>> {
        if size == 1 {
            return vec![
                World::join_on(|_| anyhow::Ok(Device::Cpu))
                    .and_then(|world| self.rank(&world, flags)),
            ];
        }
        stand_in::on_ranks(size, Duration::from_secs(120), |world, _| {
            self.rank(
                &world,
                &flags.replace('#', if world.rank() + 1 == size { "1" } else { "0" }),
            )
        })
    }

    /// The losses of the steps, and then the last validation's.
    #[track_caller]
    fn run(&self, size: usize, flags: &str) -> Vec<f64> {
        self.outcomes(size, flags)
            .into_iter()
            .for_each(Result::unwrap);
        let report: Value =
            serde_json::from_slice(&fs::read(self.0.path().join("report.json")).unwrap()).unwrap();
        let last = &report["validation_losses"]
            .as_array()
            .unwrap()
            .last()
            .unwrap()[1];
        let losses = report["losses"].as_array().unwrap().iter().chain([last]);
        losses.map(|loss| loss.as_f64().unwrap()).collect()
    }

    fn tensors(&self, folder: &str) -> Vec<(String, Tensor)> {
        let path = self
            .0
            .path()
            .join(folder)
            .join("training-state.safetensors");
        let all = candle_core::safetensors::load(path, &Device::Cpu).unwrap();
        std::collections::BTreeMap::from_iter(all)
            .into_iter()
            .collect()
    }
}

const USUAL: &str = "--model @/model0 --data @/data0.jsonl --batch 2 --sequence 32 --lr 0.003 --validation 13 --sample 2";

#[track_caller]
fn assert_close(got: &[f64], expected: &[f64]) {
    let is_close = got
        .iter()
        .zip(expected)
        .all(|(got, expected)| (got / expected - 1.0).abs() < 1e-4);
    assert!(
        is_close && got.len() == expected.len(),
        "{got:?} is not {expected:?}"
    );
}

/// The epoch's last step has fewer batches than there are ranks.
#[test]
fn ranks_follow_one_process_on_the_same_global_batch() {
    let desk = Desk::new();
    for (size, each, flags) in [
        (2, 1, "--epochs 1"),
        (3, 2, "--epochs 1.3 --optimizer muon"),
        (3, 1, "--epochs 1 --eval-every 2"),
    ] {
        let [alone, shared] = ["alone", "shared"].map(|name| format!("{name}-{size}-{each}"));
        let expected = desk.run(
            1,
            &format!(
                "{USUAL} {flags} --accumulate {} --output @/{alone}",
                size * each
            ),
        );
        assert_close(
            &desk.run(
                size,
                &format!("{USUAL} {flags} --accumulate {each} --output @/{shared}"),
            ),
            &expected,
        );
        let kinds = |folder: &str| {
            let all = desk.tensors(folder).into_iter();
            Vec::from_iter(all.map(|(name, tensor)| (name, tensor.dtype(), tensor.shape().clone())))
        };
        assert_eq!(kinds(&shared), kinds(&alone));
        let lines = |folder: &str| {
            fs::read_to_string(desk.0.path().join(folder).join("metrics.jsonl"))
                .unwrap()
                .lines()
                .count()
        };
        assert_eq!(lines(&shared), lines(&alone));
    }
}

#[test]
fn a_run_resumes_on_more_ranks_or_fewer() {
    let desk = Desk::new();
    let expected = desk.run(1, &format!("{USUAL} --steps 10 --accumulate 2"));
    let mut losses = Vec::new();
    for (size, flags) in [
        (2, &*format!("{USUAL} --steps 10 --until 2")),
        (3, "--resume --until 4"),
        (1, "--resume --until 6"),
        // Each batch is cut in two, and one rank is idle.
        (5, &format!("{USUAL} --resume --until 8 --accumulate 1")),
        (1, "--resume --accumulate 2"),
    ] {
        losses.pop();
        losses.extend(desk.run(size, &format!("{flags} --output @/run")));
    }
    assert_close(&losses, &expected);
}

#[test]
fn ranks_that_disagree_or_fail_all_end_with_the_cause() {
    let desk = Desk::new();
    for (flags, expected) in [
        (
            "--model @/model0 --data @/data#.jsonl",
            "the ranks disagree on the data",
        ),
        (
            "--model @/model# --data @/data0.jsonl",
            "the ranks disagree on the model",
        ),
        (
            &format!("{USUAL} --seed #"),
            "their flags: rank 0 has `--seed 0` where rank 2 has `--seed 1`",
        ),
        (&format!("{USUAL} --until 1#"), "their flags"),
        (&format!("{USUAL} --output @/model1"), "is not empty"),
        ("--model @/model0 --data -", "not a pipe"),
        #[cfg(unix)]
        (
            &format!("{USUAL} --eval-data /dev/null").replace("--validation 13", ""),
            "not a pipe",
        ),
        (
            "--model @/model0/#/.. --data @/data0.jsonl",
            "neither a folder nor",
        ),
    ] {
        for outcome in desk.outcomes(3, flags) {
            let error = format!("{:#}", outcome.expect_err(flags));
            assert!(error.contains(expected), "{flags}: {error}");
        }
    }
}
