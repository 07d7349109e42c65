//! Times contenders in turn, so that all meet the same noise and the same GPU clock.

use std::time::{Duration, Instant};

use candle_core::{Device, Result};

/// Tensor cores reach the power limit within tens of milliseconds, and the clock then swings. So a
/// sample is a short burst after a rest. benches/grouped_peers.py does the same.
const BURST: Duration = Duration::from_millis(5);
const REST: Duration = Duration::from_millis(20);
const ROUNDS: usize = 15;
const SUSTAINED: Duration = Duration::from_secs(1);

pub struct Contender<'a> {
    pub by: &'static str,
    pub pass: &'static str,
    run: Box<dyn Fn() -> Result<()> + 'a>,
}

impl<'a> Contender<'a> {
    pub fn new<T>(by: &'static str, pass: &'static str, run: impl Fn() -> Result<T> + 'a) -> Self {
        Self {
            by,
            pass,
            run: Box::new(move || run().map(drop)),
        }
    }

    /// In ms for each.
    fn repeat(&self, times: usize, device: &Device) -> Result<f64> {
        let start = Instant::now();
        (0..times).try_for_each(|_| (self.run)())?;
        device.synchronize()?;
        Ok(start.elapsed().as_secs_f64() * 1e3 / times as f64)
    }

    /// The mean at the power limit, after as long again to reach it.
    pub fn sustained(&self, ms: f64, device: &Device) -> Result<f64> {
        let times = times_in(SUSTAINED, ms);
        self.repeat(times, device)?;
        self.repeat(times, device)
    }
}

fn times_in(duration: Duration, ms: f64) -> usize {
    (duration.as_secs_f64() * 1e3 / ms).ceil() as usize
}

/// Each one's median, in ms.
pub fn in_bursts(contenders: &[Contender], device: &Device) -> Result<Vec<f64>> {
    // Lets the clock recover from the last sustained run.
    std::thread::sleep(15 * REST);
    let mut samples = Vec::new();
    for contender in contenders {
        contender.repeat(1, device)?;
        samples.push((times_in(BURST, contender.repeat(1, device)?), Vec::new()));
    }
    for _ in 0..ROUNDS {
        for (contender, (times, samples)) in contenders.iter().zip(&mut samples) {
            std::thread::sleep(REST);
            samples.push(contender.repeat(*times, device)?);
        }
    }
    let median = |(_, mut samples): (usize, Vec<f64>)| {
        samples.sort_by(f64::total_cmp);
        samples[ROUNDS / 2]
    };
    Ok(samples.into_iter().map(median).collect())
}
