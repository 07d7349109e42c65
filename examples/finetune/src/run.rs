//! The training loop: when to step, validate, save and stop.

use anyhow::Result;
use candle_fused::World;
use candle_fused::optim::Algorithm;

use crate::options::Options;
use crate::output::Output;
use crate::progress::Progress;
use crate::stop;
use crate::trainer::Trainer;

pub struct Run<'a, P> {
    pub options: &'a Options,
    pub world: &'a World,
    pub trainer: Trainer<'a, P>,
    pub progress: Progress,
    pub output: Option<Output<'a>>,
}

impl<P: Algorithm> Run<'_, P> {
    pub fn train(&mut self) -> Result<()> {
        let (options, first) = (self.options, self.trainer.steps() + 1);
        let last = self
            .trainer
            .schedule
            .steps
            .min(options.until.unwrap_or(usize::MAX));
        self.validate()?;
        if first > last {
            self.save()?;
        }
        let mut saved = first - 1;
        for step in (first..=last).take_while(|_| !stop::is_agreed(self.world)) {
            self.progress.add(|| self.trainer.step())?;
            let is_due = |period: usize| step % period == 0 || step == last;
            if is_due(options.save_every.get()) {
                self.save()?;
                saved = step;
            }
            if is_due(options.eval_every.unwrap_or(options.save_every).get())
                && let Some(loss) = self.validate()?
                && let (Some(output), Some(_)) = (&mut self.output, options.eval_every)
            {
                output.keep_if_best(step, loss)?;
            }
        }
        if saved < self.trainer.steps() {
            self.save()?;
        }
        match &self.output {
            Some(output) if options.merge && self.trainer.steps() >= last => output.save_merged(),
            _ => Ok(()),
        }
    }

    fn validate(&mut self) -> Result<Option<f64>> {
        self.progress.catch_up()?;
        let loss = self.trainer.validation_loss()?;
        if let Some(loss) = loss {
            self.progress.add_validation(self.trainer.steps(), loss)?;
        }
        Ok(loss)
    }

    fn save(&mut self) -> Result<()> {
        self.progress.catch_up()?;
        self.trainer.check_finite()?;
        (self.output.iter()).try_for_each(|output| output.save(&self.trainer.optimizer))
    }
}
