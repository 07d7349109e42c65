//! A folder with a model and a text, and the program run in it.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde::Deserialize;
use serde_json::{Value, json};

pub const FAMILIES: [&str; 3] = ["llama3", "mistral", "qwen2"];
/// Relative to the package, where cargo runs its tests.
pub const FIXTURES: &str = "tests/data";

/// What a run has where it does not say otherwise.
const USUAL_FLAGS: [(&str, &str); 8] = [
    ("--model", "model"),
    ("--data", "text.txt"),
    ("--dtype", "f32"),
    ("--steps", "6"),
    ("--batch", "2"),
    ("--sequence", "32"),
    ("--lr", "0.01"),
    ("--sample", "4"),
];

/// Under racecheck a step takes seconds, and later steps launch no other kernels.
pub fn is_tiny() -> bool {
    std::env::var("CANDLE_FUSED_TEST_SMALL").is_ok_and(|level| level == "2")
}

#[derive(Debug, Deserialize, PartialEq)]
pub struct Report {
    pub losses: Vec<f64>,
    pub validation_losses: Vec<(usize, f64)>,
    pub samples: Vec<String>,
}

pub struct Desk(tempfile::TempDir);

impl Desk {
    pub fn new(family: &str) -> Self {
        let desk = Self(tempfile::tempdir().unwrap());
        desk.copy(family, "model");
        desk.copy("tokenizer.json", "model/tokenizer.json");
        desk.copy("text.txt", "text.txt");
        desk
    }

    /// Copies a file or a folder from the fixtures.
    pub fn copy(&self, fixture: &str, name: &str) {
        let Ok(entries) = fs::read_dir(Path::new(FIXTURES).join(fixture)) else {
            return self.write(name, fs::read(Path::new(FIXTURES).join(fixture)).unwrap());
        };
        fs::create_dir(self.path(name)).unwrap();
        for entry in entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()) {
            self.copy(&format!("{fixture}/{entry}"), &format!("{name}/{entry}"));
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.path(name), bytes).unwrap();
    }

    pub fn write_records(&self, name: &str, records: impl IntoIterator<Item = Value>) {
        self.write(
            name,
            records
                .into_iter()
                .map(|record| format!("{record}\n"))
                .collect::<String>(),
        );
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn records(&self, name: &str) -> Vec<Value> {
        self.read(name)
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    pub fn json(&self, name: &str) -> Value {
        serde_json::from_slice(&fs::read(self.path(name)).unwrap()).unwrap()
    }

    /// Of all tensors in a file together.
    pub fn gradient_norm(&self, name: &str) -> f64 {
        let tensors =
            candle_core::safetensors::load(self.path(name), &candle_core::Device::Cpu).unwrap();
        let values = tensors
            .values()
            .flat_map(|tensor| tensor.flatten_all().unwrap().to_vec1::<f32>().unwrap());
        values
            .map(|value| f64::from(value).powi(2))
            .sum::<f64>()
            .sqrt()
    }

    /// The contents of a folder's files, by name.
    pub fn files(&self, folder: &str) -> BTreeMap<String, Vec<u8>> {
        let entries = fs::read_dir(self.path(folder)).unwrap().map(Result::unwrap);
        let named = entries.map(|e| (e.file_name().into_string().unwrap(), e.path()));
        let named = named.filter(|(_, path)| path.is_file());
        (named.map(|(name, path)| (name, fs::read(path).unwrap()))).collect()
    }

    /// Sets fields of the model's configuration.
    pub fn configure(&self, fields: Value) {
        let mut config = self.json("model/config.json");
        (config.as_object_mut().unwrap()).extend(fields.as_object().unwrap().clone());
        self.write("model/config.json", config.to_string());
    }

    /// With these flags alone. `$FINETUNE` names the program on a machine other than the one that built it.
    pub fn bare_command(&self, flags: &str) -> Command {
        let program = std::env::var_os("FINETUNE").unwrap_or(env!("CARGO_BIN_EXE_finetune").into());
        let mut command = Command::new(program);
        // compute-sanitizer loses track of the memory that a graph reuses.
        if std::env::var_os("CANDLE_FUSED_TEST_SMALL").is_some() && !flags.contains("--no-replay") {
            command.arg("--no-replay");
        }
        if !flags.contains("--report") {
            command.args(["--report", "report.json"]);
        }
        command
            .args(flags.split_whitespace())
            .current_dir(self.0.path());
        command
    }

    /// With the usual flags too, but for those that `flags` has, or leaves out with a `!`, as in `!--steps`.
    pub fn command(&self, flags: &str) -> Command {
        let given = flags.split_whitespace();
        let is_left = |(flag, _): &(&str, &str)| {
            !given
                .clone()
                .any(|word| word.trim_start_matches('!') == *flag)
        };
        let usual = USUAL_FLAGS
            .into_iter()
            .filter(is_left)
            .flat_map(|(flag, value)| [flag, value]);
        let all: Vec<&str> = usual
            .chain(given.clone().filter(|word| !word.starts_with('!')))
            .collect();
        self.bare_command(&all.join(" "))
    }

    /// The report, or the error's text.
    pub fn outcome(&self, command: &mut Command) -> Result<Report, String> {
        let output = command.output().unwrap();
        let complaint = String::from_utf8(output.stderr).unwrap();
        match output.status.code() {
            Some(0) => Ok(serde_json::from_value(self.json("report.json")).unwrap()),
            Some(1 | 2) => Err(complaint),
            _ => panic!("{command:?} crashed: {complaint}"),
        }
    }

    #[track_caller]
    pub fn run(&self, flags: &str) -> Report {
        self.outcome(&mut self.command(flags)).unwrap()
    }

    /// What it prints on standard output.
    #[track_caller]
    pub fn says(&self, flags: &str) -> String {
        let output = self.command(flags).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    /// The losses of two steps on all of `records`. Two files give the same only if they have the same
    /// tokens and labels.
    #[track_caller]
    pub fn learn(&self, records: &[Value], flags: &str) -> Vec<f64> {
        self.write_records("learned.jsonl", records.to_vec());
        self.learn_file("learned.jsonl", flags)
    }

    #[track_caller]
    pub fn learn_file(&self, name: &str, flags: &str) -> Vec<f64> {
        let all = "--steps 2 --batch 16 !--sequence --validation 0 --in-order --sample 0";
        self.run(&format!("--data {name} {all} {flags}")).losses
    }

    #[track_caller]
    pub fn fails(&self, flags: &str, expected: &str) {
        let complaint = self.outcome(&mut self.command(flags)).expect_err(flags);
        assert!(complaint.contains(expected), "{flags}: {complaint}");
    }
}

#[cfg(unix)]
pub fn send_signal(process: &std::process::Child, signal: &str) {
    let kill = format!("kill -{signal} {}", process.id());
    assert!(
        Command::new("sh")
            .args(["-c", &kill])
            .status()
            .unwrap()
            .success()
    );
}

/// As proof/compare.py runs it. At the usual rate, transformers' own bf16 strays by over 1%.
pub const AS_IN_TRANSFORMERS: &str = "--steps 20 --lr 0.003 --validation 4 --in-order";

pub fn curve_of_transformers(name: &str) -> Vec<f64> {
    let curves = fs::read(format!("{FIXTURES}/losses.json")).unwrap();
    let mut curves: Value = serde_json::from_slice(&curves).unwrap();
    serde_json::from_value(curves[name].take()).unwrap()
}

/// Prompts and completions of many lengths, none above 32 tokens.
pub fn pairs(count: usize) -> Vec<Value> {
    let pair = |i: usize| json!({"prompt": format!("{i}{}", "?".repeat(i % 7)), "completion": "xyz".repeat(1 + i % 5)});
    (0..count).map(pair).collect()
}

#[track_caller]
pub fn assert_close(got: &[f64], expected: &[f64], tolerance: f64) {
    let is_close = |(got, expected): (&f64, &f64)| (got / expected - 1.0).abs() <= tolerance;
    assert!(
        got.len() == expected.len() && got.iter().zip(expected).all(is_close),
        "{got:?} is not {expected:?}"
    );
}
