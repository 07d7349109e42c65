//! A crate's files, in memory.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};
use walkdir::WalkDir;

/// Contents by relative path, which has forward slashes on every system.
#[derive(Clone, Default, PartialEq)]
pub struct Tree(pub BTreeMap<String, Vec<u8>>);

/// What building a library does not read, at the top of a crate.
const LEFT_OUT: [&str; 6] = [
    "Cargo.lock",
    "Cargo.toml.orig",
    "benches",
    "examples",
    "target",
    "tests",
];

impl Tree {
    pub fn read(folder: &Path) -> Result<Self> {
        let is_kept = |entry: &walkdir::DirEntry| {
            let name = entry.file_name().to_string_lossy();
            !(name.starts_with('.') || entry.depth() == 1 && LEFT_OUT.contains(&&*name))
        };
        let mut tree = Self::default();
        let entries = WalkDir::new(folder).min_depth(1).into_iter();
        for entry in entries.filter_entry(is_kept) {
            let path = entry?.into_path();
            if path.is_file() {
                let bytes = fs::read(&path).with_context(|| format!("cannot read {path:?}"))?;
                tree.insert(&portable(path.strip_prefix(folder)?), bytes);
            }
        }
        Ok(tree)
    }

    pub fn insert(&mut self, path: &str, contents: impl Into<Vec<u8>>) {
        self.0.insert(path.to_string(), contents.into());
    }

    pub fn text(&self, path: &str) -> Result<String> {
        let bytes = self
            .0
            .get(path)
            .with_context(|| format!("{path} is missing"))?;
        Ok(String::from_utf8(bytes.clone())?)
    }

    /// SHA-256 of the names and contents of the files under `prefix`.
    pub fn digest(&self, prefix: &str) -> String {
        let mut hash = Sha256::new();
        for (path, bytes) in self.0.iter().filter(|(path, _)| path.starts_with(prefix)) {
            hash.update(format!("{path} {}\n", bytes.len()));
            hash.update(bytes);
        }
        hash.finalize()
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect()
    }
}

/// `path` as a manifest spells it on any system.
pub fn portable(path: &Path) -> String {
    path.to_string_lossy()
        .replace(std::path::MAIN_SEPARATOR, "/")
}
