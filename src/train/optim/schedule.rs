//! Learning-rate schedules.

use std::f64::consts::PI;

/// A learning rate for each step: a linear warm-up, perhaps a stable phase, and a decay.
///
/// It has no state, so a resumed run needs only the optimizer's count of steps.
///
/// ```
/// use candle_core::{Device, Var};
/// use candle_fused::optim::LrSchedule;
/// use candle_fused::{AdamW, Optimizer};
///
/// let weight = Var::new(1f32, &Device::Cpu)?;
/// let mut optimizer = AdamW::new_lr(vec![weight.clone()], 0.)?;
/// let schedule = LrSchedule::linear(0.5, 6).with_warmup(2);
/// for expected in [0.25, 0.5, 0.5, 0.375, 0.25, 0.125] {
///     optimizer.set_learning_rate(schedule.after(optimizer.steps()));
///     optimizer.backward_step(&weight.sqr()?)?;
///     assert_eq!(optimizer.learning_rate(), expected);
/// }
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LrSchedule {
    highest: f64,
    lowest: f64,
    warmup: u64,
    stable: u64,
    /// The steps of the whole run.
    steps: u64,
    decay: Decay,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Decay {
    None,
    Linear,
    Cosine,
}

impl LrSchedule {
    /// Stays at `lr`.
    pub fn constant(lr: f64) -> Self {
        Self {
            highest: lr,
            lowest: 0.0,
            warmup: 0,
            stable: 0,
            steps: 0,
            decay: Decay::None,
        }
    }

    /// Falls from `lr` along a line, and reaches zero after `steps`, which include the warm-up.
    pub fn linear(lr: f64, steps: u64) -> Self {
        Self {
            steps,
            decay: Decay::Linear,
            ..Self::constant(lr)
        }
    }

    /// The same along half a period of the cosine.
    pub fn cosine(lr: f64, steps: u64) -> Self {
        Self {
            decay: Decay::Cosine,
            ..Self::linear(lr, steps)
        }
    }

    /// Rises over so many steps first, from `lr / steps` to `lr`.
    #[must_use]
    pub fn with_warmup(mut self, steps: u64) -> Self {
        self.warmup = steps;
        self
    }

    /// Stays at `lr` for so many steps between the warm-up and the decay (warmup-stable-decay).
    #[must_use]
    pub fn with_stable(mut self, steps: u64) -> Self {
        self.stable = steps;
        self
    }

    /// Ends the decay here, and not at zero.
    #[must_use]
    pub fn with_min_lr(mut self, lr: f64) -> Self {
        self.lowest = lr;
        self
    }

    /// The learning rate of the next step, after so many have been taken.
    pub fn after(&self, steps: u64) -> f64 {
        if steps < self.warmup {
            return self.highest * (steps + 1) as f64 / self.warmup as f64;
        }
        let start = self.warmup.saturating_add(self.stable);
        let progress = match steps < self.steps {
            true => {
                steps.saturating_sub(start) as f64 / self.steps.saturating_sub(start).max(1) as f64
            }
            false => 1.0,
        };
        let share = match self.decay {
            Decay::None => return self.highest,
            Decay::Linear => 1.0 - progress,
            Decay::Cosine => 0.5 * (1.0 + (PI * progress).cos()),
        };
        self.lowest + (self.highest - self.lowest) * share
    }
}
