//! Checks candle-transformers' unchanged models under `cargo fused`.
//!
//! `survey [NAME]` prints the table of docs/models.md. `pretrained FOLDER` compares gradients with
//! those that record.py has written there.

mod pretrained;
mod survey;
mod zoo;

use anyhow::{Result, bail};

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["survey"] => survey::print(""),
        ["survey", name] => survey::print(name),
        ["pretrained", folder] => pretrained::compare(folder.as_ref()),
        _ => bail!("usage: survey [NAME] | pretrained FOLDER"),
    }
}
