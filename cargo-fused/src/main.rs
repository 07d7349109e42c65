//! `cargo fused` puts a project's candle-core, and every crate that uses candle-nn, on candle-fused.

mod copies;
mod edits;
mod manifest;
mod plan;
mod project;
mod transaction;
mod tree;

use std::io::{Write, stdout};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Parser};

use plan::Plan;
use transaction::Transaction;

#[derive(Parser)]
#[command(bin_name = "cargo")]
enum Cargo {
    Fused(Options),
}

/// Gives candle-core the autograd engine and kernels of candle-fused, and puts every crate that uses
/// candle-nn on it.
///
/// It writes copies of those crates to `fused/`, and points the manifests at them. No source file of
/// yours changes. Run it again after adding a dependency that uses candle-nn.
#[derive(Args)]
#[command(version)]
struct Options {
    /// Change nothing, and fail if a run would.
    #[arg(long)]
    check: bool,
    /// Remove the copies, and restore the manifests.
    #[arg(long, conflicts_with = "check")]
    undo: bool,
    /// The Cargo.toml of any crate in the workspace.
    #[arg(long, value_name = "PATH")]
    manifest_path: Option<PathBuf>,
}

/// The report, and whether all is well.
fn run(options: &Options) -> Result<(String, bool)> {
    let root = project::root(options.manifest_path.as_deref())?;
    let mut changes = Transaction::default();
    changes.watch(&root.join("Cargo.lock"))?;
    let plan = match options.undo {
        true => Plan::undo(&root)?,
        false => Plan::patch(&root)?,
    };
    let lines = plan.changes()?.join("\n");
    if lines.is_empty() {
        let state = if options.undo {
            "is not patched"
        } else {
            "is up to date"
        };
        return Ok((format!("{} {state}.", root.display()), true));
    }
    if options.check {
        return Ok((format!("`cargo fused` would:\n{lines}"), false));
    }
    plan.carry_out(&mut changes)?;
    changes.commit();
    let ending = match options.undo {
        true => "Done. The project is on the published candle-core again.",
        false => "Done. Commit fused/ with the manifests and Cargo.lock, and build as usual.",
    };
    Ok((format!("{lines}\n{ending}"), true))
}

fn main() -> ExitCode {
    let Cargo::Fused(options) = Cargo::parse();
    match run(&options) {
        Ok((report, is_well)) => {
            // A closed pipe loses the report alone.
            let _ = writeln!(stdout(), "{report}");
            ExitCode::from(u8::from(!is_well))
        }
        Err(error) => {
            eprintln!("error: {error:#}\nNothing was changed.");
            ExitCode::from(2)
        }
    }
}
