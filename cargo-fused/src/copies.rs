//! The crates in the project's `fused` folder, and the record that tells them from hand-edited ones.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use cargo_metadata::{Dependency, Package};
use toml_edit::{Array, DocumentMut, InlineTable, Item, table, value};

use crate::edits::{self, CANDLE_VERSION, SEAMS_VERSION};
use crate::manifest;
use crate::transaction::{Transaction, read_if_present};
use crate::tree::{Tree, portable};

pub const FOLDER: &str = "fused";
/// It has candle-nn's name, and re-exports candle-fused. Cargo lets no crate depend on one package
/// under two names, so a manifest that also asks for candle-fused could not be swapped directly.
pub const FACADE: &str = "candle-nn";
const RECORD: &str = "record.toml";
/// With these, a clone has every file, byte for byte, whatever the project's own rules are.
const FOR_GIT: [(&str, &str); 2] = [(".gitignore", "!*\n"), (".gitattributes", "* -text\n")];

#[derive(Clone)]
pub struct Crate {
    pub version: String,
    pub files: Tree,
}

/// By name.
pub type Copies = BTreeMap<String, Crate>;

/// What an earlier run has left, and whether its seams are today's.
pub fn load(root: &Path) -> Result<(Copies, bool)> {
    let folder = root.join(FOLDER);
    let Some(record) = read_if_present(&folder.join(RECORD))? else {
        ensure!(
            !folder.exists(),
            "{folder:?} exists, and has no {RECORD} from `cargo fused`. Move it away"
        );
        return Ok((Copies::new(), true));
    };
    let damaged = || format!("{FOLDER}/{RECORD} is damaged. Restore it from version control");
    let record: DocumentMut = String::from_utf8(record)?.parse().with_context(damaged)?;
    let (mut copies, crates) = (Copies::new(), record.get("crates").and_then(Item::as_table));
    for (name, entry) in crates.with_context(damaged)? {
        let field = |key| entry.get(key).and_then(Item::as_str).with_context(damaged);
        let is_plain = name
            .chars()
            .all(|c| c.is_alphanumeric() || "-_".contains(c));
        ensure!(is_plain && !name.is_empty(), damaged());
        let files = Tree::read(&folder.join(name)).unwrap_or_default();
        ensure!(
            files.digest("") == field("sha256")?,
            "{FOLDER}/{name} has been edited since `cargo fused` wrote it. Keep your edits \
             elsewhere, and restore it from version control"
        );
        let version = field("version")?.to_string();
        copies.insert(name.to_string(), Crate { version, files });
    }
    let seams = record.get("seams").and_then(Item::as_integer);
    Ok((copies, seams == Some(SEAMS_VERSION)))
}

/// Every file of the folder.
fn files(root: &Path, copies: &Copies) -> BTreeMap<PathBuf, Vec<u8>> {
    let (folder, mut files) = (root.join(FOLDER), BTreeMap::new());
    let mut record = DocumentMut::new();
    record["seams"] = value(SEAMS_VERSION);
    record["crates"] = table();
    for (
        name,
        Crate {
            version,
            files: tree,
        },
    ) in copies
    {
        let fields = [("version", version), ("sha256", &tree.digest(""))];
        record["crates"][name] = value(InlineTable::from_iter(fields));
        for (path, bytes) in &tree.0 {
            files.insert(folder.join(name).join(path), bytes.clone());
        }
    }
    if !copies.is_empty() {
        let heading = "# `cargo fused` wrote this folder. Commit it, and do not edit it.";
        files.insert(folder.join(RECORD), format!("{heading}\n{record}").into());
        files.extend(FOR_GIT.map(|(name, text)| (folder.join(name), text.into())));
    }
    files
}

pub fn store(changes: &mut Transaction, root: &Path, old: &Copies, new: &Copies) -> Result<()> {
    let (old, new) = (files(root, old), files(root, new));
    for (path, bytes) in &new {
        changes.set(path, Some(bytes))?;
    }
    let mut gone = old.keys().filter(|path| !new.contains_key(*path));
    gone.try_for_each(|path| changes.set(path, None))
}

/// candle-core with its seams, or another crate on the facade.
pub fn of_published(package: &Package) -> Result<Crate> {
    let mut files = Tree::read(package.manifest_path.with_file_name("").as_std_path())?;
    let mut document = manifest::as_copy(&files.text("Cargo.toml")?)?;
    if package.name == "candle-core" {
        edits::open_seams(&mut files)?;
        document["package"]["build"] = value("build.rs");
        document["package"]["links"] = value("candle-seams");
    }
    manifest::swap_candle_nn(&mut document, &format!("../{FACADE}"));
    files.insert("Cargo.toml", document.to_string());
    let version = package.version.to_string();
    Ok(Crate { version, files })
}

/// `declared` is how the project asks for `fused`.
pub fn facade(root: &Path, fused: &Package, declared: &Dependency) -> Result<Crate> {
    let mut document: DocumentMut = format!(
        "[package]\nname = \"{FACADE}\"\nversion = \"{CANDLE_VERSION}\"\nedition = \"2024\"\n\
         publish = false\n\n[dependencies]\n\n[features]\n"
    )
    .parse()?;
    let source = source_of(declared, &root.join(FOLDER).join(FACADE))?;
    document["dependencies"]["candle-fused"] = value(source);
    for feature in fused.features.keys() {
        let forwarded = Array::from_iter([format!("candle-fused/{feature}")]);
        document["features"][feature] = value(forwarded);
    }
    let mut files = Tree::default();
    files.insert("Cargo.toml", document.to_string());
    let library = "//! candle-fused, under candle-nn's name.\npub use candle_fused::*;\n";
    files.insert("src/lib.rs", library);
    let version = CANDLE_VERSION.to_string();
    Ok(Crate { version, files })
}

/// `dependency`, as the manifest in `folder` must spell it.
fn source_of(dependency: &Dependency, folder: &Path) -> Result<InlineTable> {
    let source = dependency.source.as_ref();
    let git = source.and_then(|source| source.repr.strip_prefix("git+"));
    let fields = match (&dependency.path, git) {
        (Some(path), _) => {
            let path = pathdiff::diff_paths(path, folder).unwrap_or(path.into());
            vec![("path".into(), portable(&path))]
        }
        (None, Some(address)) => {
            let mut address = url::Url::parse(address)?;
            let reference = Vec::from_iter(address.query_pairs().into_owned());
            address.set_query(None);
            [vec![("git".into(), address.into())], reference].concat()
        }
        _ if dependency.registry.is_none() => vec![("version".into(), dependency.req.to_string())],
        _ => bail!("candle-fused must come from crates.io, from git or from a path"),
    };
    Ok(InlineTable::from_iter(fields))
}
