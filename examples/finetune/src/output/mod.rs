//! The output folder: a model or adapter for transformers or PEFT, and the state that a run resumes from.

mod export;
mod files;
mod folder;
mod metrics;
mod state;

use anyhow::Result;
use candle_fused::optim::{Algorithm, FusedOptimizer, SaveOptions};
use candle_fused::{VarMap, World};
use serde_json::json;

use crate::fields::Fields;
use crate::source::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, COMPANIONS, CONFIG, WEIGHTS, read_json};
pub use export::Exporter;
pub use files::{check_places, write};
pub use folder::Folder;
pub use metrics::Metrics;
pub use state::{Notes, SavedRun, check_ranks, notes};

const STATE: &str = "training-state.safetensors";
const LOCK: &str = ".lock";
const METRICS: &str = "metrics.jsonl";
const BEST: &str = "best";
/// In `BEST`, with its step and its loss.
const VALIDATION: &str = "validation.json";
const MERGED: &str = "merged";

/// Whether a run may write something of this name.
fn is_own_name(name: &str) -> bool {
    let names = [
        STATE,
        LOCK,
        METRICS,
        BEST,
        VALIDATION,
        MERGED,
        CONFIG,
        WEIGHTS,
        ADAPTER_CONFIG,
        ADAPTER_WEIGHTS,
    ];
    names
        .iter()
        .chain(&COMPANIONS)
        .any(|own| own.eq_ignore_ascii_case(name))
}

/// Every rank has it, and rank 0 writes.
pub struct Output<'a> {
    world: &'a World,
    folder: Folder,
    exporter: Exporter<'a>,
    variables: &'a VarMap,
    saving: SaveOptions,
    /// The validation loss of the model in `BEST`.
    best_loss: f64,
}

impl<'a> Output<'a> {
    pub fn new(
        folder: Folder,
        exporter: Exporter<'a>,
        variables: &'a VarMap,
        notes: Notes,
        world: &'a World,
    ) -> Result<Self> {
        let record = folder.path.join(BEST).join(VALIDATION);
        let best_loss = match record.is_file() {
            true => Fields(read_json(&record)?).require("validation_loss")?,
            false => f64::INFINITY,
        };
        let saving = SaveOptions::new().with_variables(true);
        Ok(Self {
            world,
            folder,
            exporter,
            variables,
            saving: (notes.into_iter())
                .fold(saving, |saving, (key, value)| saving.with_note(key, value)),
            best_loss,
        })
    }

    /// Loads the variables too. The learning rate and the weight decay stay those of the flags.
    pub fn resume(&self, optimizer: &mut FusedOptimizer<impl Algorithm>) -> Result<()> {
        let params = optimizer.params().clone();
        optimizer.load(self.variables, self.folder.path.join(STATE))?;
        optimizer.set_params(params);
        Ok(())
    }

    pub fn metrics(&self, done: usize) -> Result<Metrics> {
        Metrics::open(&self.folder.path.join(METRICS), done)
    }

    pub fn save(&self, optimizer: &FusedOptimizer<impl Algorithm>) -> Result<()> {
        // First, because a resumed run can write all else again.
        optimizer.save_with(self.variables, self.folder.path.join(STATE), &self.saving)?;
        self.world
            .on_first_rank(|| self.exporter.save(&self.folder.path))
    }

    pub fn save_merged(&self) -> Result<()> {
        self.world
            .on_first_rank(|| self.exporter.save_merged(&self.folder.path.join(MERGED)))
    }

    /// Keeps the model if no validation loss so far was as low.
    pub fn keep_if_best(&mut self, step: usize, loss: f64) -> Result<()> {
        self.world.on_first_rank(|| {
            if loss < self.best_loss {
                let folder = self.folder.path.join(BEST);
                self.exporter.save(&folder)?;
                files::write_json(
                    &folder.join(VALIDATION),
                    &json!({"step": step, "validation_loss": loss}),
                )?;
                self.best_loss = loss;
            }
            Ok(())
        })
    }
}
