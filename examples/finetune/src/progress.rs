//! The progress bar, and the record of a run.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use candle_fused::World;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use serde::Serialize;
use serde_json::json;

use crate::output::Metrics;
use crate::trainer::Step;
use crate::{console, stop};

/// Reading a loss leaves the GPU idle until the host has caught up again.
const TIME_BETWEEN_READS: Duration = Duration::from_millis(500);
const TIME_BETWEEN_LINES: Duration = Duration::from_secs(30);
/// They load kernels and fill the allocator, so the speed leaves them out if it can.
const SLOW_STEPS: usize = 3;

#[derive(Debug, Default, Serialize)]
pub struct Report {
    /// Of each step that this process took.
    pub losses: Vec<f64>,
    /// Each with the steps before it.
    pub validation_losses: Vec<(usize, f64)>,
    pub samples: Vec<String>,
    /// Without padding, validation and saving.
    pub tokens_per_second: Option<f64>,
    /// The share of this process's training batches that was padding.
    pub padding: Option<f64>,
    /// What was announced for `peak_bytes`.
    pub expected_bytes: usize,
    /// Of all tensors, on a GPU.
    pub peak_bytes: Option<usize>,
    /// The most that the driver had given out, with CUDA graphs, the context and any other processes.
    pub driver_bytes: Option<usize>,
    /// Whether the passes ran as a CUDA graph.
    pub is_replayed: bool,
}

pub struct Progress {
    pub report: Report,
    world: World,
    bar: ProgressBar,
    metrics: Option<Metrics>,
    unread: Vec<Step>,
    /// All ranks must read together, so they count steps in place of time.
    steps_between_reads: usize,
    /// When the first of those began.
    start: Instant,
    /// The tokens that the speed is taken over, and their time.
    timed: (usize, Duration),
    /// The padding so far, and all tokens with it.
    padded: (usize, usize),
    last_line: Instant,
}

impl Progress {
    pub fn new(steps: usize, done: usize, metrics: Option<Metrics>, world: &World) -> Result<Self> {
        let style = ProgressStyle::with_template("{bar:30} {pos}/{len}  {msg}  {eta} left")?;
        let bar = ProgressBar::new(steps as u64).with_style(style);
        if world.rank() > 0 {
            bar.set_draw_target(ProgressDrawTarget::hidden());
        }
        Ok(Self {
            world: world.clone(),
            steps_between_reads: 1,
            report: Report::default(),
            bar: bar.with_position(done as u64),
            metrics,
            unread: Vec::new(),
            start: Instant::now(),
            timed: Default::default(),
            padded: Default::default(),
            last_line: Instant::now(),
        })
    }

    pub fn say(&self, text: &str) {
        self.bar.suspend(|| console::say(text));
    }

    pub fn add(&mut self, step: impl FnOnce() -> Result<Step>) -> Result<()> {
        if self.unread.is_empty() {
            self.start = Instant::now();
        }
        self.unread.push(step()?);
        if self.report.losses.len() < SLOW_STEPS || self.unread.len() >= self.steps_between_reads {
            self.catch_up()?;
        }
        Ok(())
    }

    pub fn add_validation(&mut self, step: usize, loss: f64) -> Result<()> {
        self.say(&format!("validation loss {loss:.4} after {step} steps"));
        self.report.validation_losses.push((step, loss));
        match &mut self.metrics {
            Some(metrics) => metrics.add_validation(step, loss),
            None => Ok(()),
        }
    }

    /// Waits for all steps so far, on all ranks.
    pub fn catch_up(&mut self) -> Result<()> {
        let steps = std::mem::take(&mut self.unread);
        let mut own = steps.iter().map(Step::loss).collect::<Result<Vec<_>>>()?;
        let count = |of: fn(&Step) -> usize| steps.iter().map(of).sum::<usize>() as f64;
        let share_of_time = self.start.elapsed().as_secs_f64() / self.world.size() as f64;
        own.extend([
            count(|step| step.tokens),
            count(|step| step.padding),
            share_of_time,
        ]);
        let sums = self.world.sum(&own)?;
        stop::share(&self.world)?;
        let &[ref losses @ .., tokens, padding, seconds] = &sums[..] else {
            return Ok(());
        };
        let Some(last_loss) = losses.last() else {
            return Ok(());
        };
        let (tokens, padding, time) = (
            tokens as usize,
            padding as usize,
            Duration::from_secs_f64(seconds),
        );
        let first = self.bar.position() + 1;
        self.steps_between_reads =
            (TIME_BETWEEN_READS.div_duration_f64(time) * steps.len() as f64).ceil() as usize;
        if let Some(metrics) = &mut self.metrics {
            let line = |(number, (step, loss)): (u64, (&Step, &f64))| {
                Ok(json!({
                    "step": number,
                    "loss": loss,
                    "grad_norm": step.grad_norm()?,
                    "learning_rate": step.learning_rate,
                    "tokens_per_second": (tokens as f64 / time.as_secs_f64()).round(),
                }))
            };
            metrics.add(
                &(first..)
                    .zip(steps.iter().zip(losses))
                    .map(line)
                    .collect::<Result<Vec<_>>>()?,
            )?;
        }
        for (number, loss) in (first..).zip(losses) {
            ensure!(
                loss.is_finite(),
                "the loss became {loss} at step {number}; try a lower --lr"
            );
        }

        if self.report.losses.len() <= SLOW_STEPS {
            self.timed = Default::default();
        }
        self.timed = (self.timed.0 + tokens, self.timed.1 + time);
        let speed = self.timed.0 as f64 / self.timed.1.as_secs_f64();
        self.padded = (self.padded.0 + padding, self.padded.1 + padding + tokens);
        self.report.tokens_per_second = Some(speed);
        self.report.padding = Some(self.padded.0 as f64 / self.padded.1 as f64);
        self.report.losses.extend(losses);
        self.bar.inc(losses.len() as u64);
        let status = format!("loss {last_loss:.3}  {speed:.0} tokens/s");
        if self.bar.is_hidden() && self.last_line.elapsed() > TIME_BETWEEN_LINES {
            console::log(format!("step {}  {status}", self.bar.position()));
            self.last_line = Instant::now();
        }
        self.bar.set_message(status);
        Ok(())
    }

    pub fn finish(self) -> Report {
        self.bar.finish_and_clear();
        self.report
    }
}
