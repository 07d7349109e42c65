//! Writes the root of a crate whose modules are the published candle-transformers' own files, and
//! lists the public items of candle-nn for the tests.
//!
//! Only a few models are listed, since the whole crate takes minutes for each of its three builds.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const MODELS: [&str; 9] = [
    "bert",
    "convnext",
    "gemma3",
    "qwen2",
    "qwen3",
    "resnet",
    "t5",
    "vit",
    "with_tracing",
];

/// The `src` folder of a published crate, which cargo downloads for the first call.
fn published_sources(name: &str) -> Result<PathBuf, Box<dyn Error>> {
    let output = Command::new(env::var("CARGO")?)
        .args(["metadata", "--format-version", "1"])
        .output()?;
    if !output.status.success() {
        return Err(String::from_utf8_lossy(&output.stderr).into());
    }
    let metadata: serde_json::Value = serde_json::from_slice(&output.stdout)?;
    let packages = metadata["packages"].as_array().into_iter().flatten();
    let manifest = packages
        .filter(|package| package["name"] == name)
        .find_map(|package| package["manifest_path"].as_str())
        .ok_or(format!("{name} is not in the lock file"))?;
    Ok(PathBuf::from(manifest).with_file_name("src"))
}

/// The public items at the top level of `file`, and of its public modules, whose paths start with `prefix`.
fn public_items(file: &Path, prefix: &str) -> Result<Vec<String>, Box<dyn Error>> {
    let is_root = file.ends_with("mod.rs") || file.ends_with("lib.rs");
    let folder = if is_root {
        file.with_file_name("")
    } else {
        file.with_extension("")
    };
    let mut items = Vec::new();
    for line in fs::read_to_string(file)?
        .lines()
        .filter_map(|line| line.strip_prefix("pub "))
    {
        let words = line.split(|c: char| !c.is_alphanumeric() && c != '_');
        let mut words = words.filter(|word| !["", "unsafe", "async"].contains(word));
        match (words.next(), words.next(), words.next()) {
            (Some("use"), ..) => {}
            (Some("mod"), Some(name), _) => {
                let files =
                    [format!("{name}.rs"), format!("{name}/mod.rs")].map(|f| folder.join(f));
                if let Some(file) = files.iter().find(|file| file.is_file()) {
                    items.extend(public_items(file, &format!("{prefix}{name}::"))?);
                }
            }
            (Some("const"), Some("fn"), Some(name)) | (_, Some(name), _) => {
                items.push(format!("{prefix}{name}"));
            }
            _ => {}
        }
    }
    Ok(items)
}

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=../build.rs");
    println!("cargo::rerun-if-changed=../../../Cargo.lock");
    let sources = published_sources("candle-transformers")?;
    let module = |folder: &str, name: &str| {
        let path = sources.join(folder).join(format!("{name}.rs"));
        format!("#[allow(warnings, clippy::all)] #[path = {path:?}] pub mod {name};\n")
    };
    // Whisper's root is taken without its modules for audio and quantised weights.
    let whisper = fs::read_to_string(sources.join("models/whisper/mod.rs"))?;
    let whisper =
        Vec::from_iter(whisper.lines().filter(|line| !line.starts_with("pub mod "))).join("\n");
    let root = format!(
        "{}{}pub mod models {{ {} #[allow(warnings, clippy::all)] pub mod whisper {{ {whisper}\n{} }} }}",
        module("", "utils"),
        module("", "quantized_var_builder"),
        MODELS.map(|name| module("models", name)).concat(),
        module("models/whisper", "model"),
    );
    let items = public_items(&published_sources("candle-nn")?.join("lib.rs"), "")?;
    let root = format!("{root}\npub const CANDLE_NN_ITEMS: &[&str] = &{items:?};");
    fs::write(PathBuf::from(env::var("OUT_DIR")?).join("root.rs"), root)?;
    Ok(())
}
