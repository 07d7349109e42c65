//! Writes files whole or not at all, and never over an input.

use std::fs;
use std::io::Write;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use same_file::is_same_file;
use serde::Serialize;
use tempfile::NamedTempFile;

use super::{BEST, MERGED, is_own_name};
use crate::options::Options;
use crate::source::Source;

/// A crash leaves the old file whole.
pub fn write(path: &Path, bytes: impl AsRef<[u8]>) -> Result<()> {
    let mut draft = draft_beside(path)?;
    let written = draft
        .write_all(bytes.as_ref())
        .and_then(|()| draft.as_file().sync_all());
    let written = written.and_then(|()| Ok(draft.persist(path)?));
    (written.map(drop)).with_context(|| format!("cannot write {}", path.display()))
}

pub fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    write(path, serde_json::to_string_pretty(value)? + "\n")
}

pub(super) fn draft_beside(path: &Path) -> Result<NamedTempFile> {
    // Made this way, it has the permissions of any new file.
    let draft =
        tempfile::Builder::new().make_in(folder_of(path), |path| fs::File::create_new(path));
    draft.with_context(|| format!("cannot write {}", path.display()))
}

/// Whether tempfile chose this name, here or in the library.
pub(super) fn is_draft(name: &str) -> bool {
    let is_random =
        |rest: &str| rest.len() == 6 && rest.bytes().all(|byte| byte.is_ascii_alphanumeric());
    name.strip_prefix(".tmp").is_some_and(is_random)
}

fn folder_of(path: &Path) -> &Path {
    (path.parent().filter(|folder| *folder != Path::new(""))).unwrap_or(Path::new("."))
}

/// Links count as what they lead to. Opening a named pipe would wait, so only regular files are opened.
fn is_same(a: &Path, b: &Path) -> bool {
    let is_plain = |path: &Path| path.is_file() || path.is_dir();
    is_plain(a) && is_plain(b) && is_same_file(a, b).unwrap_or(false)
}

/// Whether two files that need not exist yet have one name in one folder.
fn is_same_place(a: &Path, b: &Path) -> bool {
    let is_spelled_alike = path::absolute(a).ok() == path::absolute(b).ok();
    is_spelled_alike || (a.file_name() == b.file_name() && is_same(folder_of(a), folder_of(b)))
}

/// Before any work: nothing that is written is also read, or written twice, and all can be written.
/// The output folder must exist.
pub fn check_places(options: &Options, source: &Source) -> Result<()> {
    let mut inputs: Vec<PathBuf> = options.inputs().map(Into::into).collect();
    inputs.extend([&options.model, "/dev/stdin"].map(PathBuf::from));
    inputs.extend(source.files()?);

    let own_folders = options
        .output
        .iter()
        .flat_map(|top| [top.clone(), top.join(BEST), top.join(MERGED)]);
    let own_folders: Vec<PathBuf> = own_folders.collect();
    let is_own = |file: &Path| {
        let has_own_name = file
            .file_name()
            .and_then(|name| name.to_str())
            .is_some_and(is_own_name);
        has_own_name
            && own_folders
                .iter()
                .any(|folder| is_same(folder, folder_of(file)))
    };
    for input in inputs.iter().filter(|input| input.is_file()) {
        let is_at_risk = is_own(input) || input.canonicalize().is_ok_and(|target| is_own(&target));
        ensure!(!is_at_risk, "--output would write over {}", input.display());
    }
    if let (Some(report), Some(gradients)) = (&options.report, &options.gradients) {
        ensure!(
            !is_same_place(report, gradients),
            "--report and --gradients name the same file"
        );
    }
    for file in options.report.iter().chain(&options.gradients) {
        let is_taken = is_own(file) || inputs.iter().any(|input| is_same(input, file));
        // A draft would replace a folder's or a device's name too.
        let is_special = file.exists() && !file.is_file();
        ensure!(
            !is_taken && !is_special,
            "cannot write over {}",
            file.display()
        );
        draft_beside(file)?;
    }
    Ok(())
}
