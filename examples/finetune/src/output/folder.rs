//! Claims the output folder for one run.

use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use candle_fused::World;

use super::files::{draft_beside, is_draft};
use super::{BEST, LOCK, MERGED, METRICS, STATE};

pub struct Folder {
    pub path: PathBuf,
    /// Rank 0 has it. The system releases it however the process ends, so it is never stale.
    _lock: Option<File>,
}

impl Folder {
    /// Nothing will be overwritten but the run that is resumed.
    pub fn claim(path: &Path, resumes: bool, world: &World) -> Result<Self> {
        let mut lock = None;
        world.on_first_rank(|| Self::lock(path, resumes).map(|file| lock = Some(file)))?;
        Ok(Self {
            path: path.into(),
            _lock: lock,
        })
    }

    fn lock(path: &Path, resumes: bool) -> Result<File> {
        let name = path.display();
        // A folder that is somebody else's does not even get a lock file.
        if !path.join(LOCK).exists() {
            check_contents(path, resumes)?;
        }
        fs::create_dir_all(path).with_context(|| format!("cannot create {name}"))?;
        let lock = File::options()
            .create(true)
            .append(true)
            .open(path.join(LOCK));
        let lock = lock.with_context(|| format!("cannot write in {name}"))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => bail!("{name} is in use by another run"),
            // Some clusters' file systems have no locks.
            Err(TryLockError::Error(error)) if error.kind() == ErrorKind::Unsupported => {}
            outcome => outcome.with_context(|| format!("cannot lock {name}"))?,
        }
        check_contents(path, resumes)?;
        for folder in [path.into(), path.join(BEST), path.join(MERGED)] {
            for draft in names_in(&folder)
                .filter(|name| is_draft(name))
                .map(|name| folder.join(name))
            {
                fs::remove_file(&draft)
                    .with_context(|| format!("cannot remove {}", draft.display()))?;
            }
        }
        draft_beside(&path.join(STATE))?;
        Ok(lock)
    }
}

fn check_contents(path: &Path, resumes: bool) -> Result<()> {
    let (name, has_run) = (path.display(), path.join(STATE).is_file());
    if resumes {
        ensure!(has_run, "there is no run to resume: {name} has no {STATE}");
        return Ok(());
    }
    ensure!(
        !has_run,
        "{name} has a run: add --resume, or choose another --output"
    );
    // A run that ended before its first save leaves these.
    let is_leftover = |name: String| [LOCK, METRICS].contains(&&*name) || is_draft(&name);
    let was_claimed = path.join(LOCK).exists();
    ensure!(
        names_in(path).all(|name| was_claimed && is_leftover(name)),
        "{name} is not empty: choose another --output"
    );
    Ok(())
}

fn names_in(folder: &Path) -> impl Iterator<Item = String> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| entry.file_name().to_string_lossy().into())
}
