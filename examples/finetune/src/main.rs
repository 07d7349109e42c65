//! Fine-tunes a causal language model: `cargo run --release -p finetune -- --help`.

mod config;
mod console;
mod data;
mod fields;
mod flags;
mod hardware;
#[cfg(feature = "hub")]
mod hub;
mod memory;
mod optimizer;
mod options;
mod output;
mod progress;
mod ranks;
mod run;
mod sample;
mod schedule;
mod source;
mod stop;
#[cfg(test)]
mod tests;
mod trainer;
mod vocabulary;
mod weights;

use std::env;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use candle_fused::World;
use candle_fused::decoder::Decoder;
use candle_fused::optim::Algorithm;
use signal_hook::consts::{SIGINT, SIGTERM};

use data::{Batches, ChatTemplate, Encoder};
use flags::{Flags, Invocation};
use options::{OptimizerKind, Options};
use output::{Exporter, Folder, Notes, Output, SavedRun};
use progress::Progress;
use run::Run;
use sample::Sampler;
use schedule::Schedule;
use source::Source;
use trainer::Trainer;
use vocabulary::Vocabulary;
use weights::Weights;

fn main() -> ExitCode {
    // Without `HOME`, which Windows lacks, hf-hub would keep its cache and look for a token in /tmp.
    if let (None, Some(home)) = (env::var_os("HOME"), env::home_dir()) {
        // SAFETY: no other thread has been started.
        unsafe { env::set_var("HOME", home) };
    }
    let joined = Invocation::parse(env::args_os().collect())
        .and_then(|invocation| Ok((hardware::world(&invocation.options)?, invocation)));
    let Ok((world, invocation)) = joined.inspect_err(|error| console::error("", error)) else {
        return ExitCode::FAILURE;
    };
    console::set_quiet(world.rank() > 0);
    if let Err(error) = run_rank(invocation, &world) {
        let place = if world.size() > 1 {
            &format!(" on rank {}", world.rank())
        } else {
            ""
        };
        console::error(place, &error);
        world.leave(error);
        return ExitCode::FAILURE;
    }
    // Shells report a program that a signal has ended in the same way.
    stop::signal().map_or(ExitCode::SUCCESS, |signal| {
        ExitCode::from(128 + signal as u8)
    })
}

fn run_rank(mut invocation: Invocation, world: &World) -> Result<()> {
    ranks::settle(&mut invocation, world)?;
    let Invocation {
        options,
        flags,
        resumed,
    } = invocation;
    let outcome = match options.optimizer {
        OptimizerKind::Adamw => {
            finetune(optimizer::adamw(&options), &options, flags, resumed, world)
        }
        OptimizerKind::Muon => finetune(optimizer::muon(&options), &options, flags, resumed, world),
    };
    outcome.map_err(|error| memory::with_advice(error, &options))
}

fn finetune(
    params: impl Algorithm,
    options: &Options,
    mut flags: Flags,
    resumed: Option<SavedRun>,
    world: &World,
) -> Result<()> {
    let folder = options
        .output
        .as_deref()
        .map(|path| Folder::claim(path, options.resume, world))
        .transpose()?;
    let device = world.device();
    let dtype = hardware::dtype(options, device)?;
    candle_fused::retain_freed_memory(device)?;
    let source = Source::find(options, world)?;
    world.on_first_rank(|| output::check_places(options, &source))?;

    let config = &source.config;
    let (sequence, context) = (options.sequence.map_or(0, usize::from), config.context());
    ensure!(
        sequence <= context,
        "--sequence is {sequence}, and `max_position_embeddings` is {context}"
    );
    let vocabulary = &Vocabulary::of(&source, options.random_init)?;
    let weights = Weights::open(&source, options, dtype)?;
    ensure!(
        !(options.fp8 && weights.is_quantised),
        "--fp8 leaves NF4 layers out, and this model's are NF4"
    );
    let template = options.chat_template.as_deref();
    let encoder = Encoder {
        vocabulary,
        template: ChatTemplate::find(
            template,
            &source,
            vocabulary,
            options.date.unwrap_or_default(),
        ),
    };
    let batches = Batches::new(&encoder, config, options)?;
    ensure!(
        options.eval_every.is_none() || batches.held_out() > 0,
        "--eval-every needs --eval-data, or a --validation above 0"
    );
    hardware::check_fp8(options, &config.model, batches.size * batches.sequence)?;
    let sampler = Sampler::new(options, &encoder, config, &batches)?;
    let schedule = Schedule::new(options, &batches, weights.has_adapters);

    let mut notes = Notes::new();
    if folder.is_some() || world.size() > 1 {
        settle_defaults(&mut flags, options, &source, &weights, &batches, &schedule);
        notes = output::notes(options, &flags, &source, &weights, &batches)?;
        output::check_ranks(&notes, world)?;
        resumed
            .iter()
            .try_for_each(|run| run.check(&notes, &source))?;
    }
    let open_output = |folder| {
        let exporter = Exporter::new(&source, &weights, template, batches.end_token())?;
        Output::new(folder, exporter, &weights.variables, notes, world)
    };
    let output = folder.map(open_output).transpose()?;

    let description = config
        .model
        .clone()
        .with_checkpointing(options.checkpointing)
        .with_offload(options.offload);
    let model = Decoder::new(&description, weights.builder(&source, options, device)?)?;
    let headline = format!(
        "training {} parameters in {} on {}",
        weights.count(),
        dtype.as_str(),
        batches.summary
    );
    let of_model = model.expected_memory(batches.size * batches.sequence);
    let mut trainer = Trainer::new(params, options, &model, &weights, batches, schedule, world)?;
    let of_optimizer = trainer
        .optimizer
        .state_bytes(options.step_batches > world.size());
    if let Some(output) = output.as_ref().filter(|_| options.resume) {
        output.resume(&mut trainer.optimizer)?;
        world.check_equal("the step to resume after", &trainer.steps().to_string())?;
        trainer.skip_used_batches();
    }
    let metrics = output
        .as_ref()
        .filter(|_| world.rank() == 0)
        .map(|output| output.metrics(trainer.steps()))
        .transpose()?;

    stop::catch_signals()?;
    console::say(headline);
    ranks::announce(options, world);
    console::say(memory::expectation(of_model, of_optimizer, device)?);
    announce(options, resumed.as_ref(), &trainer);
    let mut run = Run {
        options,
        world,
        progress: Progress::new(trainer.schedule.steps, trainer.steps(), metrics, world)?,
        trainer,
        output,
    };
    let sample = |progress: &mut Progress, when: &str| {
        if let Some(sampler) = sampler.as_ref().filter(|_| !stop::is_requested()) {
            let text = sampler.sample(&model)?;
            progress.say(&format!("--- {when}\n{text}\n---"));
            progress.report.samples.push(text);
        }
        anyhow::Ok(())
    };
    world.on_first_rank(|| sample(&mut run.progress, "before"))?;
    run.train()?;
    world.on_first_rank(|| sample(&mut run.progress, "after"))?;
    run.progress.report.expected_bytes = of_model.weights + of_model.passes + of_optimizer;
    world.on_first_rank(|| conclude(run))
}

/// A resumed run keeps what the defaults came to, also on another machine or in a later release.
fn settle_defaults(
    flags: &mut Flags,
    options: &Options,
    source: &Source,
    weights: &Weights,
    batches: &Batches,
    schedule: &Schedule,
) {
    match Path::new(&options.model) {
        path if path.exists() => flags.set_path("model", Some(path)),
        _ => flags.set("model", [&options.model]),
    }
    flags.set("commit", &source.commit);
    flags.set("dtype", [weights.dtype.as_str()]);
    flags.set("batch", [batches.size]);
    flags.set("sequence", [batches.sequence]);
    flags.set(
        "validation",
        options.eval_data.is_none().then(|| batches.held_out()),
    );
    flags.set("steps", options.epochs.is_none().then_some(schedule.steps));
    flags.set("lr", [schedule.highest_rate]);
}

fn announce(options: &Options, resumed: Option<&SavedRun>, trainer: &Trainer<impl Algorithm>) {
    let Schedule {
        steps,
        highest_rate,
        ..
    } = trainer.schedule;
    if options.output.is_none() {
        console::say("nothing will be saved without --output");
    }
    if let Some(run) = resumed {
        console::say(format!(
            "resuming after step {} of {steps}, with --lr {highest_rate}",
            trainer.steps()
        ));
        if run.is_version_1() {
            console::say(
                "this run was saved before records were kept whole, so it gets new batches and validation \
                 data; it did not record --steps, --lr or the schedule",
            );
        }
    }
}

fn conclude(mut run: Run<impl Algorithm>) -> Result<()> {
    run.trainer.note_memory()?;
    let mut report = run.progress.finish();
    report.driver_bytes = run.trainer.driver_bytes;
    report.is_replayed = run.trainer.is_replaying();
    report.peak_bytes = candle_fused::peak_memory(run.world.device())?;
    if let Some(path) = &run.options.report {
        output::write(path, serde_json::to_string(&report)? + "\n")?;
    }
    match stop::signal().map(|signal| signal as i32) {
        None => {
            report
                .tokens_per_second
                .inspect(|speed| console::log(format!("{speed:.0} tokens/s")));
            if let Some((tensors, all)) = report.peak_bytes.zip(report.driver_bytes) {
                let [tensors, all] = [tensors, all].map(memory::size);
                console::log(format!(
                    "{tensors} at the peak, and {all} as the driver sees it"
                ));
            }
        }
        Some(SIGINT | SIGTERM) => {
            let steps = run.trainer.steps();
            console::log(match run.options.output.as_ref().filter(|_| steps > 0) {
                Some(folder) => format!(
                    "saved after step {steps}: continue with --output {} --resume",
                    folder.display()
                ),
                None => format!("stopped after step {steps}, with nothing saved"),
            });
        }
        Some(_) => {}
    }
    Ok(())
}
