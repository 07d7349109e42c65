//! The output folder: a model or adapter for transformers or PEFT, and the state that a run resumes from.

use std::fs;
use std::hash::Hasher;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use candle_core::DType;
use candle_fused::AdamW;
use candle_fused::optim::SaveOptions;
use serde_json::Value;

use crate::batches::Batches;
use crate::config::READS_BYTES;
use crate::options::Options;
use crate::source::{COMPANIONS, CONFIG, Source, TOKENIZER, WEIGHTS};
use crate::weights::Weights;

pub const STATE: &str = "training-state.safetensors";

pub struct Output<'a> {
    folder: PathBuf,
    options: &'a Options,
    source: &'a Source,
    weights: &'a Weights,
    /// Its notes have what a resumed run must repeat.
    saving: SaveOptions,
}

/// Before any work: nothing will be overwritten but the run that is resumed, and all can be written.
pub fn check_places(options: &Options) -> Result<()> {
    for file in options.report.iter().chain(&options.gradients) {
        let is_data = file
            .canonicalize()
            .is_ok_and(|file| (options.data.canonicalize()).is_ok_and(|data| data == file));
        ensure!(
            !is_data && !file.is_dir(),
            "cannot write over {}",
            file.display()
        );
        if file.parent() != options.output.as_deref() {
            draft_beside(file)?;
        }
    }
    let Some(folder) = &options.output else {
        return Ok(());
    };
    let (name, has_run) = (folder.display(), folder.join(STATE).is_file());
    if options.resume {
        ensure!(has_run, "there is no run to resume: {name} has no {STATE}");
    } else {
        ensure!(
            !has_run,
            "{name} has a run: add --resume, or choose another --output"
        );
        let is_free = fs::read_dir(folder).map_or(true, |mut entries| entries.next().is_none());
        ensure!(is_free, "{name} is not empty: choose another --output");
    }
    fs::create_dir_all(folder).with_context(|| format!("cannot create {name}"))?;
    draft_beside(&folder.join(STATE)).map(drop)
}

fn draft_beside(path: &Path) -> Result<tempfile::NamedTempFile> {
    let folder = path.parent().filter(|folder| *folder != Path::new(""));
    // Made this way, it has the permissions of any new file.
    let draft = tempfile::Builder::new().make_in(folder.unwrap_or(Path::new(".")), |path| {
        fs::File::create_new(path)
    });
    draft.with_context(|| format!("cannot write {}", path.display()))
}

/// A crash leaves the old file whole.
pub fn write(path: &Path, bytes: impl AsRef<[u8]>) -> Result<()> {
    let mut draft = draft_beside(path)?;
    let written = draft.write_all(bytes.as_ref());
    let written = written.and_then(|()| Ok(draft.persist(path)?));
    (written.map(drop)).with_context(|| format!("cannot write {}", path.display()))
}

impl<'a> Output<'a> {
    /// `None` without `--output`.
    pub fn new(
        options: &'a Options,
        source: &'a Source,
        weights: &'a Weights,
        batches: &Batches,
    ) -> Option<Self> {
        let folder = options.output.clone()?;
        let mut config = fnv::FnvHasher::default();
        let mut fields: Vec<_> = source.config.json.iter().collect();
        fields.sort_by_key(|(name, _)| *name);
        (fields.iter()).for_each(|(name, value)| config.write(format!("{name}{value}").as_bytes()));
        let saving = SaveOptions::new()
            .with_variables(true)
            .with_note("--batch", options.batch)
            .with_note("--sequence", options.sequence)
            .with_note("--accumulate", options.accumulate)
            .with_note("--validation", batches.counts()[1])
            .with_note("--seed", options.seed)
            .with_note("--in-order", options.in_order)
            .with_note("--dtype", options.dtype().as_str())
            .with_note("--lora-alpha", options.lora_alpha())
            .with_note("a configuration whose hash is", config.finish())
            .with_note("data whose hash is", batches.fingerprint());
        Some(Self {
            folder,
            options,
            source,
            weights,
            saving,
        })
    }

    /// Loads the variables too. The learning rate and the weight decay stay those of the flags.
    pub fn resume(&self, optimizer: &mut AdamW) -> Result<()> {
        let (path, params) = (self.folder.join(STATE), optimizer.params().clone());
        let notes = optimizer.load(&self.weights.variables, &path)?;
        optimizer.set_params(params);
        for (key, given) in &self.saving.notes {
            let saved = notes.get(key).map_or("unknown", String::as_str);
            let name = self.folder.display();
            ensure!(
                saved == given,
                "the run in {name} has {key} {saved}, not {given}"
            );
        }
        Ok(())
    }

    pub fn save(&self, optimizer: &AdamW) -> Result<()> {
        let (folder, weights) = (&self.folder, self.weights);
        // First, because a resumed run can write all else again.
        optimizer.save_with(&weights.variables, folder.join(STATE), &self.saving)?;
        for name in COMPANIONS {
            if let Some(path) = self.source.file(name) {
                write(&folder.join(name), fs::read(path)?)?;
            }
        }
        if self.options.lora.is_some() {
            return weights.save_adapter(folder);
        }
        weights.save_whole(&folder.join(WEIGHTS))?;
        let mut config = self.source.config.json.clone();
        let is_half = self.options.dtype() == DType::BF16;
        // transformers 5 reads the first, and earlier ones the second.
        for key in ["dtype", "torch_dtype"] {
            config.insert(
                key.into(),
                if is_half { "bfloat16" } else { "float32" }.into(),
            );
        }
        if self.source.file(TOKENIZER).is_none() {
            config.insert(READS_BYTES.into(), true.into());
        }
        write(
            &folder.join(CONFIG),
            format!("{:#}\n", Value::Object(config)),
        )
    }
}
