//! Writes the root of a crate whose modules are the published candle-transformers' own files.
//!
//! Only five models are listed, since the whole crate takes minutes for each of its three builds.

use std::error::Error;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

const MODELS: [&str; 6] = [
    "bert",
    "convnext",
    "gemma3",
    "qwen2",
    "qwen3",
    "with_tracing",
];

/// The `src` folder of candle-transformers, which cargo downloads for the first call.
fn published_sources() -> Result<PathBuf, Box<dyn Error>> {
    let output = Command::new(env::var("CARGO")?)
        .args(["metadata", "--format-version", "1"])
        .output()?;
    if !output.status.success() {
        return Err(String::from_utf8_lossy(&output.stderr).into());
    }
    let metadata: serde_json::Value = serde_json::from_slice(&output.stdout)?;
    let packages = metadata["packages"].as_array().into_iter().flatten();
    let manifest = packages
        .filter(|package| package["name"] == "candle-transformers")
        .find_map(|package| package["manifest_path"].as_str())
        .ok_or("candle-transformers is not in the lock file")?;
    Ok(PathBuf::from(manifest).with_file_name("src"))
}

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=../build.rs");
    let sources = published_sources()?;
    let module = |folder: &str, name: &str| {
        let path = sources.join(folder).join(format!("{name}.rs"));
        format!("#[allow(warnings, clippy::all)] #[path = {path:?}] pub mod {name};\n")
    };
    let root = format!(
        "{}{}pub mod models {{ {} }}",
        module("", "utils"),
        module("", "quantized_var_builder"),
        MODELS.map(|name| module("models", name)).concat(),
    );
    fs::write(PathBuf::from(env::var("OUT_DIR")?).join("root.rs"), root)?;
    Ok(())
}
