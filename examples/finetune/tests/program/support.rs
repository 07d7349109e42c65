//! A folder with a model and a text, and the program run in it.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde::Deserialize;
use serde_json::Value;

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
        let (desk, fixtures) = (Self(tempfile::tempdir().unwrap()), Path::new(FIXTURES));
        fs::create_dir(desk.path("model")).unwrap();
        let files = fs::read_dir(fixtures.join(family)).unwrap();
        let files = files.map(|entry| entry.unwrap().path());
        for file in files.chain([fixtures.join("tokenizer.json")]) {
            fs::copy(&file, desk.path("model").join(file.file_name().unwrap())).unwrap();
        }
        fs::copy(fixtures.join("text.txt"), desk.path("text.txt")).unwrap();
        desk
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.path(name), bytes).unwrap();
    }

    pub fn json(&self, name: &str) -> Value {
        serde_json::from_slice(&fs::read(self.path(name)).unwrap()).unwrap()
    }

    /// The contents of a folder's files, by name.
    pub fn files(&self, folder: &str) -> BTreeMap<String, Vec<u8>> {
        let entries = fs::read_dir(self.path(folder)).unwrap().map(Result::unwrap);
        let named = entries.map(|e| (e.file_name().into_string().unwrap(), e.path()));
        (named.map(|(name, path)| (name, fs::read(path).unwrap()))).collect()
    }

    /// Sets fields of the model's configuration.
    pub fn configure(&self, fields: Value) {
        let mut config = self.json("model/config.json");
        (config.as_object_mut().unwrap()).extend(fields.as_object().unwrap().clone());
        self.write("model/config.json", config.to_string());
    }

    /// `$FINETUNE` names the program on a machine other than the one that built it.
    pub fn command(&self, flags: &str) -> Command {
        let program = std::env::var_os("FINETUNE").unwrap_or(env!("CARGO_BIN_EXE_finetune").into());
        let (mut command, given) = (Command::new(program), flags.split_whitespace());
        let is_left = |(flag, _): &(&str, &str)| !given.clone().any(|word| word == *flag);
        for (flag, value) in USUAL_FLAGS.into_iter().filter(is_left) {
            command.args([flag, value]);
        }
        // compute-sanitizer loses track of the memory that a graph reuses.
        if std::env::var_os("CANDLE_FUSED_TEST_SMALL").is_some() && !flags.contains("--no-replay") {
            command.arg("--no-replay");
        }
        command.args(given).args(["--report", "report.json"]);
        command.current_dir(self.0.path());
        command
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

    #[track_caller]
    pub fn fails(&self, flags: &str, expected: &str) {
        let complaint = self.outcome(&mut self.command(flags)).expect_err(flags);
        assert!(complaint.contains(expected), "{flags}: {complaint}");
    }
}

#[track_caller]
pub fn assert_close(got: &[f64], expected: &[f64], tolerance: f64) {
    let is_close = |(got, expected): (&f64, &f64)| (got / expected - 1.0).abs() <= tolerance;
    assert!(
        got.len() == expected.len() && got.iter().zip(expected).all(is_close),
        "{got:?} is not {expected:?}"
    );
}
