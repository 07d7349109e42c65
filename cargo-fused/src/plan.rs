//! What a run changes, worked out before anything is written.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use toml_edit::Item;

use crate::copies::{self, Copies, FACADE, FOLDER};
use crate::manifest::{self, Manifest};
use crate::project::{Project, cargo};
use crate::transaction::Transaction;
use crate::tree::portable;

pub struct Plan {
    root: PathBuf,
    old: Copies,
    new: Copies,
    /// The root's is first.
    manifests: Vec<Manifest>,
}

impl Plan {
    pub fn patch(root: &Path) -> Result<Self> {
        let (old, has_todays_seams) = copies::load(root)?;
        ensure!(
            has_todays_seams,
            "another version of `cargo fused` wrote {FOLDER}/. Run `cargo fused --undo`, then `cargo fused`"
        );
        let root_manifest = Manifest::open(&root.join("Cargo.toml"))?;
        refuse_other_patch(&root_manifest, "candle-core")?;
        let project = Project::resolve(root)?;
        let ((fused, declared), core) = (project.fused()?, project.candle_core()?);

        let mut new = old.clone();
        new.retain(|name, _| project.named(name).any(|package| project.is_copy(package)));
        new.insert(FACADE.into(), copies::facade(root, fused, declared)?);
        let core = (!project.is_copy(core)).then_some(core);
        for package in project.users_of_candle_nn()?.into_iter().chain(core) {
            refuse_other_patch(&root_manifest, &package.name)?;
            new.insert(package.name.to_string(), copies::of_published(package)?);
        }
        Self::new(root, &project, old, new)
    }

    pub fn undo(root: &Path) -> Result<Self> {
        let project = Project::resolve(root).or_else(|_| Project::members(root))?;
        Self::new(root, &project, copies::load(root)?.0, Copies::new())
    }

    /// Edits the manifests to match the `new` copies.
    fn new(root: &Path, project: &Project, old: Copies, new: Copies) -> Result<Self> {
        let first = root.join("Cargo.toml");
        let others = project.own().map(|own| own.manifest_path.as_std_path());
        let others = BTreeSet::from_iter(others.filter(|path| *path != first));
        let paths = [first.as_path()].into_iter().chain(others);
        let mut manifests: Vec<_> = paths.map(Manifest::open).collect::<Result<_>>()?;
        for Manifest { path, document, .. } in &mut manifests {
            let facade =
                pathdiff::diff_paths(root.join(FOLDER).join(FACADE), path.with_file_name(""));
            let facade = portable(&facade.context("a manifest has no path to the root")?);
            match new.is_empty() {
                true => manifest::restore_candle_nn(document, &facade),
                false => manifest::swap_candle_nn(document, &facade),
            }
        }
        let document = &mut manifests[0].document;
        for name in old.keys().filter(|name| !new.contains_key(*name)) {
            manifest::remove_patch(document, &format!("{FOLDER}/{name}"));
        }
        for name in new.keys().filter(|name| *name != FACADE) {
            manifest::add_patch(document, name, &format!("{FOLDER}/{name}"));
        }
        if !(old.is_empty() && new.is_empty()) {
            manifest::set_excluded(document, FOLDER, !new.is_empty());
        }
        Ok(Self {
            root: root.into(),
            old,
            new,
            manifests,
        })
    }

    /// One line for each change.
    pub fn changes(&self) -> Result<Vec<String>> {
        let mut lines = Vec::new();
        for (name, copy) in &self.new {
            if self.old.get(name).is_none_or(|old| old.files != copy.files) {
                let what = match name.as_str() {
                    FACADE => "candle-fused under candle-nn's name".to_string(),
                    "candle-core" => format!("{name} {}, with candle-fused's engine", copy.version),
                    _ => format!("{name} {}, on candle-fused", copy.version),
                };
                lines.push(format!("write  {FOLDER}/{name}: {what}"));
            }
        }
        let gone = self.old.keys().filter(|name| !self.new.contains_key(*name));
        lines.extend(gone.map(|name| format!("remove {FOLDER}/{name}")));
        for manifest in &self.manifests {
            if manifest.changed_text()?.is_some() {
                let path = manifest
                    .path
                    .strip_prefix(&self.root)
                    .unwrap_or(&manifest.path);
                lines.push(format!("edit   {}", path.display()));
            }
        }
        Ok(lines)
    }

    /// Writes the changes, and has Cargo confirm them in the lock file.
    pub fn carry_out(&self, changes: &mut Transaction) -> Result<()> {
        copies::store(changes, &self.root, &self.old, &self.new)?;
        for manifest in &self.manifests {
            if let Some(text) = manifest.changed_text()? {
                changes.set(&manifest.path, Some(text.as_bytes()))?;
            }
        }
        let project = Project::resolve(&self.root)?;
        // A package that changes its source is resolved anew, so a later release could take its place.
        let pinned = if self.new.is_empty() {
            &self.old
        } else {
            &self.new
        };
        for (name, copy) in pinned.iter().filter(|(name, _)| *name != FACADE) {
            if let Some(moved) = project
                .named(name)
                .find(|p| p.version.to_string() != copy.version)
            {
                cargo(
                    &self.root,
                    &["update", &moved.id.repr, "--precise", &copy.version],
                )?;
            }
        }
        if !self.new.is_empty() {
            let left = Self::patch(&self.root)?.changes()?;
            ensure!(
                left.is_empty(),
                "Cargo does not use the patch. Still to do: {}",
                left.join("; ")
            );
        }
        Ok(())
    }
}

fn refuse_other_patch(root: &Manifest, name: &str) -> Result<()> {
    let patches = root
        .document
        .get("patch")
        .and_then(|patch| patch.get("crates-io"));
    for (key, entry) in patches
        .and_then(Item::as_table_like)
        .iter()
        .flat_map(|table| table.iter())
    {
        let is_ours = entry.get("path").and_then(Item::as_str) == Some(&format!("{FOLDER}/{name}"));
        if manifest::package_of(key, entry) == name && !is_ours {
            bail!(
                "{name} is already patched in {:?}. Remove it from [patch.crates-io] first",
                root.path
            );
        }
    }
    Ok(())
}
