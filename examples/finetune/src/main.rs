//! Fine-tunes a Llama-family model: `cargo run --release -p finetune -- --help`.

mod batches;
mod config;
mod corpus;
mod fields;
#[cfg(feature = "hub")]
mod hub;
mod model;
mod options;
mod output;
mod progress;
#[cfg(feature = "cuda")]
mod replay;
mod rope;
mod sample;
mod source;
mod trainer;
mod vocabulary;
mod weights;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::Parser;

use batches::Batches;
use corpus::Corpus;
use model::Model;
use options::Options;
use output::Output;
use progress::Progress;
use sample::Sampler;
use source::Source;
use trainer::Trainer;
use vocabulary::Vocabulary;
use weights::Weights;

fn main() -> ExitCode {
    match run(&Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(options: &Options) -> Result<()> {
    options.check()?;
    ensure!(
        options.data.exists(),
        "there is no file {}",
        options.data.display()
    );
    output::check_places(options)?;
    let device = &options.device()?;
    candle_fused::retain_freed_memory(device)?;

    let source = Source::find(options)?;
    let (config, length) = (&source.config, options.sequence.get());
    let vocabulary = Vocabulary::of(&source, options.random_init)?;
    let batches = Batches::new(Corpus::read(&options.data, &vocabulary, config)?, options)?;
    let sampler = Sampler::new(options, &vocabulary, config, batches.corpus())?;
    let positions = length.max(sampler.positions());
    if let Some(most) = config.most_positions {
        ensure!(
            positions <= most,
            "--sequence, or the prompt and --sample, take {positions} positions, and \
             `max_position_embeddings` is {most}"
        );
    }
    let weights = Weights::open(&source, options)?;
    let model = Model::new(
        config,
        options,
        positions,
        &weights.builder(&source, options, device)?,
    )?;
    let variables = weights.variables.all_vars();
    let [training, validation] = batches.counts();
    println!(
        "training {} parameters in {} on {training} sequences of {length} tokens, with {validation} held out",
        variables
            .iter()
            .map(|variable| variable.elem_count())
            .sum::<usize>(),
        options.dtype().as_str(),
    );

    let output = Output::new(options, &source, &weights, &batches);
    let mut trainer = Trainer::new(options, &model, &weights.variables, batches, device)?;
    match &output {
        Some(output) if options.resume => output.resume(&mut trainer.optimizer)?,
        Some(_) => {}
        None => println!("nothing will be saved without --output"),
    }
    let mut progress = Progress::new(options, trainer.steps())?;
    let sample = |progress: &mut Progress, when: &str| {
        if options.sample > 0 {
            let text = sampler.sample(&model)?;
            progress.say(&format!("--- {when}\n{text}\n---"));
            progress.report.samples.push(text);
        }
        anyhow::Ok(())
    };
    sample(&mut progress, "before")?;
    train(&mut trainer, &mut progress, output.as_ref(), options)?;
    sample(&mut progress, "after")?;

    let mut report = progress.finish();
    report.is_replayed = trainer.is_replaying();
    report.peak_bytes = candle_fused::peak_memory(device)?;
    if let Some(speed) = report.tokens_per_second {
        eprintln!("{speed:.0} tokens/s");
    }
    if let Some(bytes) = report.peak_bytes {
        eprintln!("{:.2} GB at the peak", bytes as f64 / 1e9);
    }
    if let Some(path) = &options.report {
        output::write(path, serde_json::to_string(&report)? + "\n")?;
    }
    Ok(())
}

fn train(
    trainer: &mut Trainer,
    progress: &mut Progress,
    output: Option<&Output>,
    options: &Options,
) -> Result<()> {
    let validate = |trainer: &Trainer, progress: &mut Progress| {
        if let Some(loss) = trainer.validation_loss()? {
            let step = trainer.steps();
            progress.say(&format!("validation loss {loss:.4} after {step} steps"));
            progress.report.validation_losses.push((step, loss));
        }
        anyhow::Ok(())
    };
    let save = |trainer: &Trainer| {
        trainer.check_finite()?;
        output.map_or(Ok(()), |output| output.save(&trainer.optimizer))
    };
    let last = options.steps.min(options.until.unwrap_or(usize::MAX));
    validate(trainer, progress)?;
    if trainer.steps() >= last {
        return save(trainer);
    }
    for step in trainer.steps() + 1..=last {
        progress.add(|| trainer.step())?;
        if step % options.save_every == 0 || step == last {
            progress.catch_up()?;
            save(trainer)?;
            validate(trainer, progress)?;
        }
    }
    Ok(())
}
