//! How many steps a run has, and each one's learning rate.

use std::f64::consts::PI;

use crate::data::Batches;
use crate::options::{Decay, Options};

const USUAL_STEPS: usize = 100;

pub struct Schedule {
    pub steps: usize,
    pub highest_rate: f64,
    warmup: usize,
    decay: Decay,
}

impl Schedule {
    /// No batch may have been taken yet.
    pub fn new(options: &Options, batches: &Batches, trains_adapters: bool) -> Self {
        let steps = match options.epochs {
            Some(_) => batches.count().div_ceil(options.accumulate.get()),
            None => options.steps.unwrap_or(USUAL_STEPS),
        };
        Self {
            steps,
            highest_rate: options
                .lr
                .unwrap_or(if trains_adapters { 5e-4 } else { 1e-4 }),
            warmup: options.warmup.unwrap_or(steps / 20),
            decay: options.schedule,
        }
    }

    /// `step` counts from 1. It would reach zero one step after the last.
    pub fn learning_rate(&self, step: usize) -> f64 {
        if step <= self.warmup {
            return self.highest_rate * step as f64 / self.warmup as f64;
        }
        let progress = (step - self.warmup - 1) as f64 / (self.steps - self.warmup) as f64;
        self.highest_rate
            * match self.decay {
                Decay::Cosine => 0.5 * (1.0 + (PI * progress).cos()),
                Decay::Linear => 1.0 - progress,
                Decay::Constant => 1.0,
            }
    }
}
