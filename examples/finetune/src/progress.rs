//! The progress bar, and the record of a run.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

use crate::options::Options;
use crate::trainer::Loss;

/// Reading a loss leaves the GPU idle until the host has caught up again.
const TIME_BETWEEN_READS: Duration = Duration::from_millis(500);
/// They load kernels and fill the allocator, so the speed leaves them out if it can.
const SLOW_STEPS: usize = 3;

#[derive(Debug, Default, Serialize)]
pub struct Report {
    /// Of each step that this process took.
    pub losses: Vec<f64>,
    /// Each with the steps before it.
    pub validation_losses: Vec<(usize, f64)>,
    pub samples: Vec<String>,
    /// Without validation and saving.
    pub tokens_per_second: Option<f64>,
    /// On a GPU.
    pub peak_bytes: Option<usize>,
    /// Whether the passes ran as a CUDA graph.
    pub is_replayed: bool,
}

pub struct Progress {
    pub report: Report,
    bar: ProgressBar,
    tokens_per_step: usize,
    unread: Vec<Loss>,
    /// When the first of those began.
    start: Instant,
    /// The steps that the speed is taken over, and their time.
    timed: (usize, Duration),
    last_line: Instant,
}

impl Progress {
    pub fn new(options: &Options, done: usize) -> Result<Self> {
        let style = ProgressStyle::with_template("{bar:30} {pos}/{len}  {msg}  {eta} left")?;
        let bar = ProgressBar::new(options.steps as u64).with_style(style);
        Ok(Self {
            report: Report::default(),
            bar: bar.with_position(done as u64),
            tokens_per_step: options.batch.get()
                * options.sequence.get()
                * options.accumulate.get(),
            unread: Vec::new(),
            start: Instant::now(),
            timed: Default::default(),
            last_line: Instant::now(),
        })
    }

    pub fn say(&self, text: &str) {
        self.bar.suspend(|| println!("{text}"));
    }

    pub fn add(&mut self, step: impl FnOnce() -> Result<Loss>) -> Result<()> {
        if self.unread.is_empty() {
            self.start = Instant::now();
        }
        self.unread.push(step()?);
        if self.report.losses.len() < SLOW_STEPS || self.start.elapsed() > TIME_BETWEEN_READS {
            self.catch_up()?;
        }
        Ok(())
    }

    /// Waits for all steps so far.
    pub fn catch_up(&mut self) -> Result<()> {
        const TIME_BETWEEN_LINES: Duration = Duration::from_secs(30);

        let (steps, losses) = (self.unread.len(), &mut self.report.losses);
        if steps == 0 {
            return Ok(());
        }
        if losses.len() <= SLOW_STEPS {
            self.timed = Default::default();
        }
        for loss in self.unread.drain(..) {
            let (loss, step) = (loss.read()?, self.bar.position() + 1);
            ensure!(
                loss.is_finite(),
                "the loss became {loss} at step {step}; try a lower --lr"
            );
            losses.push(loss);
            self.bar.inc(1);
        }
        self.timed = (self.timed.0 + steps, self.timed.1 + self.start.elapsed());
        let speed = (self.timed.0 * self.tokens_per_step) as f64 / self.timed.1.as_secs_f64();
        self.report.tokens_per_second = Some(speed);
        let status = format!("loss {:.3}  {speed:.0} tokens/s", losses[losses.len() - 1]);
        if self.bar.is_hidden() && self.last_line.elapsed() > TIME_BETWEEN_LINES {
            eprintln!("step {}  {status}", self.bar.position());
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
