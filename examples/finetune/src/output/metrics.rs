//! A line of JSON for each step and each validation, written as the run goes.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::{Value, json};

pub struct Metrics {
    file: File,
    path: PathBuf,
    /// The step of the last validation that a resumed run's file has.
    validated: Option<u64>,
}

impl Metrics {
    /// Drops the lines after the `done` steps that were saved, since those steps are taken again.
    pub fn open(path: &Path, done: usize) -> Result<Self> {
        let failure = || format!("cannot write {}", path.display());
        let file = File::options()
            .create(true)
            .append(true)
            .open(path)
            .with_context(failure)?;
        let (mut length, mut validated) = (0, None);
        for line in fs::read(path)
            .with_context(failure)?
            .split_inclusive(|&byte| byte == b'\n')
        {
            let fields: Value = serde_json::from_slice(line).unwrap_or_default();
            let step = fields["step"]
                .as_u64()
                .filter(|&step| done > 0 && step <= done as u64);
            if step.is_none() || !line.ends_with(b"\n") {
                break;
            }
            length += line.len() as u64;
            validated = fields.get("validation_loss").and(step);
        }
        file.set_len(length).with_context(failure)?;
        Ok(Self {
            file,
            path: path.into(),
            validated,
        })
    }

    pub fn add_validation(&mut self, step: usize, loss: f64) -> Result<()> {
        match self.validated == Some(step as u64) {
            true => Ok(()),
            false => self.add(&[json!({"step": step, "validation_loss": loss})]),
        }
    }

    pub fn add(&mut self, lines: &[Value]) -> Result<()> {
        let text: String = lines.iter().map(|line| format!("{line}\n")).collect();
        (self.file.write_all(text.as_bytes()))
            .with_context(|| format!("cannot write {}", self.path.display()))
    }
}
