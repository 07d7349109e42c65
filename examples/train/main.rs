//! Trains a small byte-level transformer: `cargo run --release --example train -- --help`.
//!
//! Read model.rs and training.rs first. The other files serve the command line.

mod model;
mod options;
mod progress;
mod sample;
mod saved_run;
mod stock;
#[cfg(test)]
mod tests;
mod text;
mod training;
mod variants;
mod weights;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use options::Options;
use sample::printable;
use text::Text;
use training::Outcome;

fn main() -> ExitCode {
    match run(&Options::parse()) {
        Ok(outcome) => {
            println!("{}\n", printable(&outcome.sample));
            println!("{:.0} tokens/s", outcome.tokens_per_second);
            println!("validation loss {:.3}", outcome.validation_loss);
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(options: &Options) -> Result<Outcome> {
    options.check()?;
    let (text, device) = (Text::load(options.text.as_deref())?, options.device()?);
    candle_fused::retain_freed_memory(&device)?;
    if options.dropout > 0.0 || options.lora.is_some() {
        candle_fused::set_seed(options.seed);
    }
    if options.stock {
        stock::train(options, &text, &device)
    } else {
        training::train(options, &text, &device)
    }
}
