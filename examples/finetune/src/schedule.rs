//! How many steps a run has, and each one's learning rate.

use candle_fused::optim::LrSchedule;

use crate::data::Batches;
use crate::options::{Decay, Options};

const USUAL_STEPS: usize = 100;

pub struct Schedule {
    pub steps: usize,
    pub highest_rate: f64,
    pub rates: LrSchedule,
}

impl Schedule {
    /// No batch may have been taken yet.
    pub fn new(options: &Options, batches: &Batches, trains_adapters: bool) -> Self {
        let steps = match options.epochs {
            Some(_) => batches.count().div_ceil(options.step_batches),
            None => options.steps.unwrap_or(USUAL_STEPS),
        };
        let highest_rate = options
            .lr
            .unwrap_or(if trains_adapters { 5e-4 } else { 1e-4 });
        let rates = match options.schedule {
            Decay::Cosine => LrSchedule::cosine(highest_rate, steps as u64),
            Decay::Linear => LrSchedule::linear(highest_rate, steps as u64),
            Decay::Constant => LrSchedule::constant(highest_rate),
        };
        Self {
            steps,
            highest_rate,
            rates: rates.with_warmup(options.warmup.unwrap_or(steps / 20) as u64),
        }
    }
}
