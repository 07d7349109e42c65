//! The progress bar, and the speed.

use std::time::Instant;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};

use crate::model::CONTEXT;
use crate::options::Options;

pub struct Progress {
    bar: ProgressBar,
    first_step: u32,
    steps: u32,
    tokens_per_step: usize,
    start: Instant,
    tokens_per_second: f64,
}

impl Progress {
    pub fn new(options: &Options, first_step: u32) -> Result<Self> {
        let style = ProgressStyle::with_template("{bar:30} {pos}/{len}  {msg}  {eta} left")?;
        let bar = ProgressBar::new(options.steps.into()).with_style(style);
        Ok(Self {
            bar: bar.with_position((first_step - 1).into()),
            first_step,
            steps: options.steps,
            tokens_per_step: usize::from(options.batch) * usize::from(options.accumulate) * CONTEXT,
            start: Instant::now(),
            tokens_per_second: 0.0,
        })
    }

    pub fn step(&mut self, step: u32, loss: f32) {
        let tokens = (step - self.first_step).max(1) as usize * self.tokens_per_step;
        self.tokens_per_second = tokens as f64 / self.start.elapsed().as_secs_f64();
        if step == self.first_step {
            // The first step also loads the kernels, so later speeds leave it out.
            self.start = Instant::now();
        }
        let status = format!("loss {loss:.3}  {:.0} tokens/s", self.tokens_per_second);
        if self.bar.is_hidden() && step.is_multiple_of(100) {
            eprintln!("{step}/{}  {status}", self.steps);
        }
        self.bar.set_message(status);
        self.bar.inc(1);
    }

    /// Returns the speed, in tokens a second.
    pub fn finish(self) -> f64 {
        self.bar.finish_and_clear();
        self.tokens_per_second
    }
}
