//! Edits to manifests, which keep their comments and layout.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use toml_edit::{DocumentMut, InlineTable, Item, Table, TableLike, Value, value};

const KINDS: [&str; 3] = ["dependencies", "dev-dependencies", "build-dependencies"];

/// One of the user's manifests.
pub struct Manifest {
    pub path: PathBuf,
    pub document: DocumentMut,
    original: String,
}

impl Manifest {
    pub fn open(path: &Path) -> Result<Self> {
        let context = || format!("cannot read {path:?}");
        let original = std::fs::read_to_string(path).with_context(context)?;
        Ok(Self {
            path: path.into(),
            document: original.parse().with_context(context)?,
            original,
        })
    }

    /// The new text, if an edit has changed anything. toml_edit drops carriage returns.
    pub fn changed_text(&self) -> Result<Option<String>> {
        let text = self.document.to_string();
        if text == self.original.parse::<DocumentMut>()?.to_string() {
            return Ok(None);
        }
        Ok(Some(match self.original.contains("\r\n") {
            true => text.replace("\r\n", "\n").replace('\n', "\r\n"),
            false => text,
        }))
    }
}

/// The package that a dependency or a patch names.
pub fn package_of<'a>(key: &'a str, entry: &'a Item) -> &'a str {
    entry.get("package").and_then(Item::as_str).unwrap_or(key)
}

/// Visits each entry that asks for candle-nn, other than by inheriting it.
fn for_candle_nn(document: &mut DocumentMut, visit: &mut impl FnMut(&mut Item)) {
    fn within(table: &mut dyn TableLike, visit: &mut impl FnMut(&mut Item)) {
        for (key, item) in table.iter_mut() {
            let Some(inner) = item.as_table_like_mut() else {
                continue;
            };
            if key == "workspace" {
                within(inner, visit);
            } else if key == "target" {
                let targets = inner.iter_mut().filter_map(|(_, t)| t.as_table_like_mut());
                targets.for_each(|target| within(target, visit));
            } else if KINDS.contains(&key.replace('_', "-").as_str()) {
                for (name, entry) in inner.iter_mut() {
                    if package_of(&name, entry) == "candle-nn" && entry.get("workspace").is_none() {
                        visit(entry);
                    }
                }
            }
        }
    }
    within(document.as_table_mut(), visit);
}

/// Points the published candle-nn at the `facade`. Its version stays, for `cargo publish`.
pub fn swap_candle_nn(document: &mut DocumentMut, facade: &str) {
    for_candle_nn(document, &mut |entry| {
        if let Some(Value::String(version)) = entry.as_value() {
            let mut table = InlineTable::from_iter([("version", version.value())]);
            *table.decor_mut() = version.decor().clone();
            *entry = value(table);
        }
        if entry.get("path").is_none() && entry.get("git").is_none() {
            entry["path"] = value(facade);
            entry.as_inline_table_mut().map(InlineTable::fmt);
        }
    });
}

/// Takes [`swap_candle_nn`] back.
pub fn restore_candle_nn(document: &mut DocumentMut, facade: &str) {
    for_candle_nn(document, &mut |entry| {
        if entry.get("path").and_then(Item::as_str) != Some(facade) {
            return;
        }
        entry.as_table_like_mut().map(|table| table.remove("path"));
        let Some(table) = entry.as_inline_table_mut() else {
            return;
        };
        table.fmt();
        if let (1, false, Some(version)) = (table.len(), table.is_dotted(), table.get("version")) {
            let mut version = version.clone();
            *version.decor_mut() = table.decor().clone();
            *entry = Item::Value(version);
        }
    });
}

fn table_in<'a>(parent: &'a mut Item, key: &str) -> &'a mut Item {
    let mut table = Table::new();
    table.set_implicit(true);
    let new = match parent.is_inline_table() {
        true => value(InlineTable::new()),
        false => Item::Table(table),
    };
    parent[key].or_insert(new)
}

pub fn add_patch(root: &mut DocumentMut, name: &str, path: &str) {
    let patches = table_in(table_in(root.as_item_mut(), "patch"), "crates-io");
    patches[name].or_insert(value(InlineTable::from_iter([("path", path)])));
}

/// Removes every patch that points to `path`.
pub fn remove_patch(root: &mut DocumentMut, path: &str) {
    let Some(patch) = root.get_mut("patch").and_then(Item::as_table_like_mut) else {
        return;
    };
    let Some(patches) = patch.get_mut("crates-io").and_then(Item::as_table_like_mut) else {
        return;
    };
    let is_ours =
        |(_, entry): &(&str, &Item)| entry.get("path").and_then(Item::as_str) == Some(path);
    let names = Vec::from_iter(
        patches
            .iter()
            .filter(is_ours)
            .map(|(name, _)| name.to_string()),
    );
    names.iter().for_each(|name| drop(patches.remove(name)));
    if patches.is_empty() {
        patch.remove("crates-io");
    }
}

/// Keeps `folder` out of a workspace's members, or takes that back.
pub fn set_excluded(root: &mut DocumentMut, folder: &str, is_excluded: bool) {
    let Some(workspace) = root.get_mut("workspace").and_then(Item::as_table_like_mut) else {
        return;
    };
    let list = workspace
        .entry("exclude")
        .or_insert(value(toml_edit::Array::new()));
    let Some(list) = list.as_array_mut() else {
        return;
    };
    let is_folder = |entry: &Value| entry.as_str() == Some(folder);
    if !is_excluded {
        list.retain(|entry| !is_folder(entry));
    } else if !list.iter().any(is_folder) {
        list.push(folder);
    }
    if list.is_empty() {
        workspace.remove("exclude");
    }
}

/// Makes a published manifest that of a library alone, whose warnings stay hidden as they were.
pub fn as_copy(published: &str) -> Result<DocumentMut> {
    let mut document: DocumentMut = published.parse()?;
    for targets in ["bench", "bin", "example", "lints", "test"] {
        document.remove(targets);
    }
    table_in(table_in(document.as_item_mut(), "lints"), "rust")["warnings"] = value("allow");
    Ok(document)
}
