//! The notes in a run's state file: its flags, and what a resumed run must repeat.

use std::collections::BTreeMap;
use std::fs::File;
use std::hash::Hasher;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use candle_fused::World;
use safetensors::tensor::Metadata;
use serde_json::Value;
use twox_hash::XxHash3_64;

use super::STATE;
use crate::data::Batches;
use crate::flags::Flags;
use crate::options::{FormerShape, Options};
use crate::source::{ADAPTER_CONFIG, Source, read_json};
use crate::weights::Weights;

/// Version 1 has no such note.
const FORMAT: &str = "format";
const VERSION: &str = "2";
const FLAGS: &str = "flags";
const CONFIGURATION: &str = "a configuration whose hash is";
const BASE: &str = "base weights whose hash is";
/// What one process would need, whatever the number of ranks.
const STEP_BATCHES: &str = "--accumulate";
const QUANTIZE: &str = "--quantize";
const DATA: &str = "data whose hash is";
/// safetensors' own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

pub type Notes = BTreeMap<String, String>;

pub fn notes(
    options: &Options,
    flags: &Flags,
    source: &Source,
    weights: &Weights,
    batches: &Batches,
) -> Result<Notes> {
    let notes = [
        (FORMAT, VERSION.into()),
        (FLAGS, serde_json::to_string(flags)?),
        ("--batch", batches.size.to_string()),
        ("--sequence", batches.sequence.to_string()),
        (STEP_BATCHES, options.step_batches.to_string()),
        ("--validation", batches.held_out().to_string()),
        ("--seed", options.seed.to_string()),
        ("--in-order", options.in_order.to_string()),
        ("--dtype", weights.dtype.as_str().into()),
        ("--lora-alpha", options.lora_alpha().to_string()),
        (CONFIGURATION, configuration_hash(source).to_string()),
        (BASE, weights_hash(source, options)?.to_string()),
        (DATA, batches.fingerprint().to_string()),
    ];
    // Only such a run has this note, since older ones lack it.
    let name = if options.no_double_quant {
        "nf4 --no-double-quant"
    } else {
        "nf4"
    };
    let quantisation = options.quantize.map(|_| (QUANTIZE, name.into()));
    Ok(notes
        .into_iter()
        .chain(quantisation)
        .map(|(key, value)| (key.into(), value))
        .collect())
}

/// Fails unless all ranks have read the same model and data.
pub fn check_ranks(notes: &Notes, world: &World) -> Result<()> {
    let lines = |keys: &[&str]| {
        String::from_iter(keys.iter().map(|key| format!("{key} {}\n", notes[*key])))
    };
    world.check_equal("the model", &lines(&[CONFIGURATION, BASE, "--dtype"]))?;
    Ok(world.check_equal(
        "the data",
        &lines(&[DATA, "--batch", "--sequence", "--validation"]),
    )?)
}

fn configuration_hash(source: &Source) -> u64 {
    let (mut hasher, mut fields) = (
        fnv::FnvHasher::default(),
        Value::from(source.config.json.clone()),
    );
    fields.sort_all_objects();
    for (name, value) in fields.as_object().into_iter().flatten() {
        hasher.write(format!("{name}{value}").as_bytes());
    }
    hasher.finish()
}

/// Of every byte, since fine-tuned relatives may differ in a few tensors only.
fn weights_hash(source: &Source, options: &Options) -> Result<u64> {
    let mut hasher = XxHash3_64::new();
    for path in source
        .weight_files()?
        .iter()
        .filter(|_| !options.random_init)
    {
        let mut add = || {
            let mut file = BufReader::with_capacity(1 << 20, File::open(path)?);
            while let block @ [_, ..] = file.fill_buf()? {
                hasher.write(block);
                let length = block.len();
                file.consume(length);
            }
            anyhow::Ok(())
        };
        add().with_context(|| path.display().to_string())?;
    }
    Ok(hasher.finish())
}

/// What a saved run says of itself, which is needed before there is a model to load it into.
pub struct SavedRun {
    folder: PathBuf,
    notes: Notes,
    pub flags: Flags,
}

impl SavedRun {
    pub fn read(folder: &Path) -> Result<Self> {
        let (path, name) = (folder.join(STATE), folder.display());
        ensure!(
            path.is_file(),
            "there is no run to resume: {name} has no {STATE}"
        );
        let header =
            read_header(&path).with_context(|| format!("cannot read {}", path.display()))?;
        let note = |(key, value): (&String, &String)| {
            Some((key.strip_prefix("note/")?.into(), value.clone()))
        };
        let notes: Notes = header.iter().filter_map(note).collect();
        let flags = match notes.get(FORMAT) {
            None => flags_of_version_1(folder, &notes, &header)?,
            Some(version) => {
                ensure!(
                    version == VERSION,
                    "the run in {name} has format {version}, from a later finetune"
                );
                serde_json::from_str(notes.get(FLAGS).map_or("", String::as_str))
                    .with_context(|| format!("the flags in {}", path.display()))?
            }
        };
        Ok(Self {
            folder: folder.into(),
            notes,
            flags,
        })
    }

    /// Its batches were cut from all records joined together.
    pub fn is_version_1(&self) -> bool {
        !self.notes.contains_key(FORMAT)
    }

    /// The batches in its steps, unless `accumulate` is another than it had.
    pub fn step_batches(&self, accumulate: usize) -> Option<usize> {
        let own = self
            .flags
            .get("accumulate")
            .and_then(|values| values.first()?.parse().ok());
        let batches = self.notes.get(STEP_BATCHES)?.parse().ok();
        batches.filter(|&batches| batches > 0 && own.unwrap_or(1) == accumulate)
    }

    pub fn former_shape(&self) -> FormerShape {
        let number = |key| {
            self.notes
                .get(key)
                .filter(|_| self.is_version_1())?
                .parse()
                .ok()
        };
        FormerShape {
            sequence: number("--sequence"),
            validation: number("--validation"),
        }
    }

    /// Fails unless the run with the notes `new` continues this one.
    pub fn check(&self, new: &Notes, source: &Source) -> Result<()> {
        let name = self.folder.display();
        let unchecked = match self.is_version_1() {
            true => &[FORMAT, FLAGS, BASE, DATA, "--sequence", "--validation"][..],
            false => &[FLAGS],
        };
        let differences = new
            .iter()
            .filter(|(key, _)| !unchecked.contains(&key.as_str()));
        let mut differences: Vec<_> = differences
            .filter(|(key, value)| self.notes.get(*key) != Some(value))
            .collect();
        // Other data changes what is held out, and another model changes the tokens, so the cause goes first.
        let causes = [
            CONFIGURATION,
            BASE,
            "--batch",
            "--sequence",
            "--seed",
            "--validation",
        ];
        differences.sort_by_key(|(key, _)| {
            causes
                .iter()
                .position(|cause| cause == key)
                .unwrap_or(causes.len())
        });
        if let Some((key, given)) = differences.first() {
            let absent = if *key == QUANTIZE { "off" } else { "unknown" };
            let saved = self.notes.get(*key).map_or(absent, String::as_str);
            let preface = if [CONFIGURATION, BASE].contains(&key.as_str()) {
                "is from another model: it "
            } else {
                ""
            };
            anyhow::bail!("the run in {name} {preface}has {key} {saved}, not {given}");
        }
        // Version 1 has no hash of the base weights, but its adapter names them.
        if self.is_version_1()
            && let Some([base]) = self.flags.get("model").map(Vec::as_slice)
        {
            let has_moved = Path::new(base).has_root() && !Path::new(base).exists();
            ensure!(
                has_moved || *base == source.name,
                "the run in {name} is from another model: it has the base {base}, not {}",
                source.name
            );
        }
        Ok(())
    }
}

fn read_header(path: &Path) -> Result<Notes> {
    let (mut file, mut length) = (File::open(path)?, [0; 8]);
    file.read_exact(&mut length)?;
    let header = file.take(u64::from_le_bytes(length).min(MAX_HEADER_BYTES));
    let header: Metadata = serde_json::from_reader(BufReader::new(header))?;
    Ok(header.metadata().clone().into_iter().flatten().collect())
}

/// As many as its notes, its optimizer and its adapter tell.
fn flags_of_version_1(folder: &Path, notes: &Notes, header: &Notes) -> Result<Flags> {
    let mut flags = Flags::default();
    for name in ["batch", "accumulate", "seed", "dtype"] {
        flags.set(name, notes.get(&format!("--{name}")));
    }
    flags.set("weight-decay", header.get("weight_decay"));
    if notes.get("--in-order").is_some_and(|value| value == "true") {
        flags.switch_on("in-order");
    }
    let path = folder.join(ADAPTER_CONFIG);
    if path.is_file() {
        let adapter = Value::from(read_json(&path)?);
        flags.set("model", adapter["base_model_name_or_path"].as_str());
        flags.set("lora", adapter["r"].as_u64());
        flags.set("lora-alpha", notes.get("--lora-alpha"));
        flags.set("lora-dropout", adapter["lora_dropout"].as_f64());
        flags.set(
            "lora-targets",
            adapter["target_modules"]
                .as_array()
                .into_iter()
                .flatten()
                .filter_map(Value::as_str),
        );
    }
    Ok(flags)
}
