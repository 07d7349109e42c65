//! Finds a model's files, on the disk or on the Hugging Face Hub.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::config::Config;
use crate::options::Options;

pub const CONFIG: &str = "config.json";
pub const TOKENIZER: &str = "tokenizer.json";
pub const WEIGHTS: &str = "model.safetensors";
/// What a saved model takes along, where they exist.
pub const COMPANIONS: [&str; 5] = [
    TOKENIZER,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "generation_config.json",
];

pub struct Source {
    pub config: Config,
    /// `None` for a configuration file alone.
    pub folder: Option<PathBuf>,
    /// What an adapter calls its base: the Hub's name, or a whole path.
    pub name: String,
}

impl Source {
    pub fn find(options: &Options) -> Result<Self> {
        let (name, path) = (&options.model, Path::new(&options.model));
        let read = |path: &Path| Config::read(path, &options.ignore_field);
        if path.is_file() {
            ensure!(
                options.random_init,
                "{name} is a file: give --model its folder, or add --random-init to train a configuration"
            );
            return Ok(Self {
                config: read(path)?,
                folder: None,
                name: name.clone(),
            });
        }
        let (folder, name) = match path.is_dir() {
            true => (path.into(), path.canonicalize()?.display().to_string()),
            false => (download(options)?, name.clone()),
        };
        Ok(Self {
            config: read(&folder.join(CONFIG))?,
            folder: Some(folder),
            name,
        })
    }

    pub fn file(&self, name: &str) -> Option<PathBuf> {
        Some(self.folder.as_ref()?.join(name)).filter(|path| path.is_file())
    }
}

fn download(options: &Options) -> Result<PathBuf> {
    let name = &options.model;
    let is_word = |part: &str| {
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        part.starts_with(char::is_alphanumeric) && part.chars().all(is_allowed)
    };
    ensure!(
        name.split('/').count() <= 2 && name.split('/').all(is_word),
        "{name} is neither a folder nor a Hugging Face name, such as owner/model"
    );
    #[cfg(feature = "hub")]
    return crate::hub::download(options);
    #[cfg(not(feature = "hub"))]
    anyhow::bail!("{name} is not a folder, and downloads need the `hub` feature")
}
