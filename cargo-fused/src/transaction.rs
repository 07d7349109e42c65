//! Changes files so that all of it can be taken back.

use std::fs;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// Dropping it restores every file that it has changed or watched.
#[derive(Default)]
pub struct Transaction {
    /// Earlier contents, oldest first. `None` stands for no file.
    before: Vec<(PathBuf, Option<Vec<u8>>)>,
}

pub fn read_if_present(path: &Path) -> Result<Option<Vec<u8>>> {
    match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        bytes => bytes
            .map(Some)
            .with_context(|| format!("cannot read {path:?}")),
    }
}

impl Transaction {
    /// For a file that Cargo may change.
    pub fn watch(&mut self, path: &Path) -> Result<()> {
        self.before.push((path.into(), read_if_present(path)?));
        Ok(())
    }

    /// Writes a file, or with `None` removes it.
    pub fn set(&mut self, path: &Path, contents: Option<&[u8]>) -> Result<()> {
        self.watch(path)?;
        replace(path, contents).with_context(|| format!("cannot change {path:?}"))
    }

    pub fn commit(mut self) {
        self.before.clear();
    }
}

impl Drop for Transaction {
    fn drop(&mut self) {
        for (path, contents) in self.before.iter().rev() {
            if let Err(error) = replace(path, contents.as_deref()) {
                eprintln!("error: cannot restore {path:?}: {error}");
            }
        }
    }
}

/// An existing file is swapped by a rename, so an interruption cannot leave half of it.
fn replace(path: &Path, contents: Option<&[u8]>) -> Result<()> {
    let old = read_if_present(path)?;
    match (contents, old.as_deref()) {
        (new, old) if new == old => {}
        (None, _) => {
            fs::remove_file(path)?;
            // This stops at the first folder that is not empty.
            let _ = path.ancestors().skip(1).try_for_each(fs::remove_dir);
        }
        (Some(new), None) => {
            fs::create_dir_all(path.parent().context("it has no folder")?)?;
            fs::write(path, new)?;
        }
        (Some(new), Some(_)) => {
            let target = path.canonicalize()?;
            let folder = target.parent().context("it has no folder")?;
            let mut file = tempfile::NamedTempFile::new_in(folder)?;
            file.write_all(new)?;
            fs::set_permissions(file.path(), fs::metadata(&target)?.permissions())?;
            file.persist(&target)?;
        }
    }
    Ok(())
}
