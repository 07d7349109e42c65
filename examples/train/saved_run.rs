//! `--save`, `--resume` and `--until`.

use std::ops::RangeInclusive;
use std::path::Path;

use anyhow::{Result, ensure};
use candle_core::DType;
use candle_fused::optim::SaveOptions;
use candle_fused::{AdamW, VarMap};

use crate::options::Options;
use crate::text::Text;

const STEPS_PER_SAVE: u32 = 500;

pub struct SavedRun<'a> {
    /// The steps that remain to be taken.
    pub steps: RangeInclusive<u32>,
    path: Option<&'a Path>,
    variables: &'a VarMap,
    /// Its notes have the flags that a resumed run must repeat, beyond those that shape the model.
    saving: SaveOptions,
}

impl<'a> SavedRun<'a> {
    /// With `--resume`, loads the variables and the optimizer's state.
    pub fn resume(
        options: &'a Options,
        text: &Text,
        variables: &'a VarMap,
        optimizer: &mut AdamW,
    ) -> Result<Self> {
        let saving = SaveOptions::new()
            .with_variables(true)
            .with_note("--batch", options.batch)
            .with_note("--accumulate", options.accumulate)
            .with_note("--dtype", DType::from(options.dtype).as_str())
            .with_note("--dropout", options.dropout)
            .with_note("--seed", options.seed)
            .with_note("a text whose hash is", text.fingerprint());
        if let Some(path) = &options.resume {
            let notes = optimizer.load(variables, path)?;
            for (key, given) in &saving.notes {
                let saved = notes.get(key).map_or("unknown", String::as_str);
                ensure!(
                    saved == given,
                    "{} was saved with {key} {saved}, not {given}",
                    path.display()
                );
            }
        }

        let last = options.until.unwrap_or(options.steps).min(options.steps);
        Ok(Self {
            steps: optimizer.steps() as u32 + 1..=last,
            path: options.save.as_deref(),
            variables,
            saving,
        })
    }

    /// The first step's save shows early whether the file can be written.
    pub fn save_if_due(&self, step: u32, optimizer: &AdamW) -> Result<()> {
        let is_due = step == *self.steps.start() || step.is_multiple_of(STEPS_PER_SAVE);
        // The end of the run saves the last step.
        if is_due && step != *self.steps.end() {
            self.save(optimizer)?;
        }
        Ok(())
    }

    pub fn save(&self, optimizer: &AdamW) -> Result<()> {
        if let Some(path) = self.path {
            optimizer.save_with(self.variables, path, &self.saving)?;
        }
        Ok(())
    }
}
