//! Finds a model's files, on the disk or on the Hugging Face Hub.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use candle_fused::World;
use encoding_rs_io::DecodeReaderBytesBuilder;
use serde_json::{Map, Value};

use crate::config::Config;
use crate::fields::Fields;
use crate::options::Options;

pub const CONFIG: &str = "config.json";
pub const GENERATION_CONFIG: &str = "generation_config.json";
pub const TOKENIZER: &str = "tokenizer.json";
pub const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub const SPECIAL_TOKENS: &str = "special_tokens_map.json";
pub const CHAT_TEMPLATE: &str = "chat_template.jinja";
pub const WEIGHTS: &str = "model.safetensors";
pub const INDEX: &str = "model.safetensors.index.json";
pub const ADAPTER_CONFIG: &str = "adapter_config.json";
pub const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";
/// What a saved model takes along, where they exist.
pub const COMPANIONS: [&str; 5] = [
    TOKENIZER,
    TOKENIZER_CONFIG,
    SPECIAL_TOKENS,
    CHAT_TEMPLATE,
    GENERATION_CONFIG,
];

pub struct Source {
    pub config: Config,
    /// `None` for a configuration file alone.
    pub folder: Option<PathBuf>,
    /// What an adapter calls its base: the Hub's name, or a whole path.
    pub name: String,
    /// Of a model from the Hub.
    pub commit: Option<String>,
    /// Whether a revision was asked for, without which an adapter would be loaded onto other weights.
    pub is_pinned: bool,
    /// The folder of an adapter that is trained further. The rest is then about its base.
    pub adapter: Option<PathBuf>,
}

impl Source {
    pub fn find(options: &Options, world: &World) -> Result<Self> {
        let (name, path) = (&options.model, Path::new(&options.model));
        if path.is_file() {
            ensure!(
                options.random_init,
                "{name} is a file: give --model its folder, or add --random-init to train a configuration"
            );
            return Ok(Self {
                config: Config::read(path, &options.ignore_field)?,
                folder: None,
                name: name.clone(),
                commit: None,
                is_pinned: false,
                adapter: None,
            });
        }
        if !path.join(ADAPTER_CONFIG).is_file() {
            return Self::whole(name, options.revision.as_deref(), options, world);
        }
        ensure!(
            options.lora.is_none() && !options.random_init,
            "{name} is an adapter, which is trained further as it is: leave out --lora and --random-init"
        );
        let find_base = || {
            let mut fields = Fields(read_json(&path.join(ADAPTER_CONFIG))?);
            // transformers too prefers a model that lies beside the adapter.
            let base = match path.join(CONFIG).is_file() {
                true => name.clone(),
                false => fields.require("base_model_name_or_path")?,
            };
            let revision = options.revision.clone().or(fields.take("revision")?);
            Self::whole(&base, revision.as_deref(), options, world)
        };
        Ok(Self {
            adapter: Some(path.into()),
            ..find_base().with_context(|| format!("the base model in {name}/{ADAPTER_CONFIG}"))?
        })
    }

    fn whole(name: &str, revision: Option<&str>, options: &Options, world: &World) -> Result<Self> {
        let path = Path::new(name);
        let (folder, name) = match path.is_dir() {
            true => (path.into(), path.canonicalize()?.display().to_string()),
            false => {
                let revision = options.commit.as_deref().or(revision);
                let folder: PathBuf = world.on_first_rank(|| download(name, revision, options))?;
                ensure!(
                    folder.is_dir(),
                    "rank 0 has {name} in {}, which this node lacks: put HF_HOME where all nodes see it",
                    folder.display()
                );
                (folder, name.into())
            }
        };
        Ok(Self {
            config: Config::read(&folder.join(CONFIG), &options.ignore_field)?,
            commit: commit_of(&folder)
                .filter(|_| !path.is_dir())
                .map(Into::into),
            is_pinned: revision.is_some(),
            folder: Some(folder),
            name,
            adapter: None,
        })
    }

    /// An adapter's own tokenizer and template go before its base's.
    pub fn file(&self, name: &str) -> Option<PathBuf> {
        let mut paths = self
            .adapter
            .iter()
            .chain(&self.folder)
            .map(|folder| folder.join(name));
        paths.find(|path| path.is_file())
    }

    /// Empty if there is no such file.
    pub fn json(&self, name: &str) -> Result<Map<String, Value>> {
        self.file(name)
            .map_or(Ok(Map::new()), |path| read_json(&path))
    }

    /// All that the model is read from.
    pub fn files(&self) -> Result<Vec<PathBuf>> {
        let names = COMPANIONS.iter().chain(&[CONFIG, INDEX, ADAPTER_CONFIG]);
        let folders = || self.adapter.iter().chain(&self.folder);
        let named = names.flat_map(|name| folders().map(move |folder| folder.join(name)));
        Ok(named.chain(self.weight_files()?).collect())
    }

    /// The safetensors files, in an order that does not depend on where they are.
    pub fn weight_files(&self) -> Result<Vec<PathBuf>> {
        let mut files: Vec<_> = self.file(WEIGHTS).into_iter().collect();
        if let (true, Some(index)) = (files.is_empty(), self.file(INDEX)) {
            files.extend(
                shards(&index)?
                    .iter()
                    .map(|shard| index.with_file_name(shard)),
            );
        }
        files.extend(
            self.adapter
                .iter()
                .map(|folder| folder.join(ADAPTER_WEIGHTS)),
        );
        Ok(files)
    }
}

/// A snapshot's folder in the Hub's cache is named after its commit.
pub fn commit_of(snapshot: &Path) -> Option<&str> {
    snapshot.file_name()?.to_str()
}

/// The files that an index names.
pub fn shards(index: &Path) -> Result<BTreeSet<String>> {
    let homes = Fields(read_json(index)?).require::<BTreeMap<String, String>>("weight_map");
    Ok(homes.context(INDEX)?.into_values().collect())
}

/// UTF-8 or UTF-16, as UTF-8 without a byte-order mark.
pub fn decode(bytes: impl Read) -> impl Read {
    DecodeReaderBytesBuilder::new()
        .utf8_passthru(true)
        .strip_bom(true)
        .build(bytes)
}

pub fn read_text(path: &Path) -> Result<String> {
    let mut text = String::new();
    (File::open(path).and_then(|file| decode(file).read_to_string(&mut text)))
        .with_context(|| path.display().to_string())?;
    Ok(text)
}

pub fn read_json(path: &Path) -> Result<Map<String, Value>> {
    serde_json::from_str(&read_text(path)?).with_context(|| path.display().to_string())
}

#[cfg_attr(not(feature = "hub"), expect(unused_variables))]
fn download(name: &str, revision: Option<&str>, options: &Options) -> Result<PathBuf> {
    let is_word = |part: &str| {
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        part.starts_with(char::is_alphanumeric) && part.chars().all(is_allowed)
    };
    ensure!(
        name.split('/').count() <= 2 && name.split('/').all(is_word),
        "{name} is neither a folder nor a Hugging Face name, such as owner/model"
    );
    // It becomes a path in the cache.
    let is_plain = |revision: &str| {
        revision
            .split(['/', '\\'])
            .all(|part| !["", ".", ".."].contains(&part))
    };
    ensure!(
        revision.is_none_or(is_plain),
        "the revision is not the name of a branch, tag or commit"
    );
    #[cfg(feature = "hub")]
    return crate::hub::download(name, revision, options);
    #[cfg(not(feature = "hub"))]
    anyhow::bail!("{name} is not a folder, and downloads need the `hub` feature")
}
