//! Times contenders in turn, so that all meet the same noise and the same GPU clock.

use std::time::{Duration, Instant};

use candle_core::{Device, Result};
use serde_json::{Value, json};

/// Tensor cores reach the power limit within tens of milliseconds, and the clock then swings. So a
/// sample is a short burst after a rest. benches/bursts.py does the same.
const BURST: Duration = Duration::from_millis(5);
const REST: Duration = Duration::from_millis(20);
const ROUNDS: usize = 15;
const SUSTAINED: Duration = Duration::from_secs(1);

pub struct Contender<'a> {
    by: &'static str,
    pass: &'static str,
    /// The name of the pass when it is also timed sustained, on a GPU.
    sustained: Option<&'static str>,
    run: Box<dyn Fn() -> Result<()> + 'a>,
}

impl<'a> Contender<'a> {
    pub fn new<T>(by: &'static str, pass: &'static str, run: impl Fn() -> Result<T> + 'a) -> Self {
        Self {
            by,
            pass,
            sustained: (pass == "both").then_some("sustained"),
            run: Box::new(move || run().map(drop)),
        }
    }

    #[allow(dead_code, reason = "not every benchmark uses it")]
    pub fn also_sustained(self, pass: &'static str) -> Self {
        Self {
            sustained: Some(pass),
            ..self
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
    fn sustained(&self, ms: f64, device: &Device) -> Result<f64> {
        let times = times_in(SUSTAINED, ms);
        self.repeat(times, device)?;
        self.repeat(times, device)
    }
}

fn times_in(duration: Duration, ms: f64) -> usize {
    (duration.as_secs_f64() * 1e3 / ms).ceil() as usize
}

/// Each one's median, in ms.
fn in_bursts(contenders: &[Contender], device: &Device) -> Result<Vec<f64>> {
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

/// Prints and returns a record for each. On the GPU a pass named "both" is also timed sustained.
pub fn measure(workload: &str, contenders: &[Contender], device: &Device) -> Result<Vec<Value>> {
    let mut records = Vec::new();
    let mut record = |by: &str, pass: &str, ms: f64| {
        println!("{workload:<36} {by:<8} {pass:<28} {ms:>9.4} ms");
        records.push(
            json!({"workload": workload, "by": by, "pass": pass, "ms": (ms * 1e4).round() / 1e4}),
        );
    };
    for (contender, ms) in contenders.iter().zip(in_bursts(contenders, device)?) {
        record(contender.by, contender.pass, ms);
        if let Some(pass) = contender.sustained.filter(|_| device.is_cuda()) {
            record(contender.by, pass, contender.sustained(ms, device)?);
        }
    }
    Ok(records)
}

/// The first argument that is no flag.
pub fn filter() -> String {
    std::env::args()
        .skip(1)
        .find(|argument| !argument.starts_with('-'))
        .unwrap_or_default()
}

/// To the file that `BENCH_JSON` names, if any.
pub fn save(records: &[Value]) -> std::io::Result<()> {
    let lines: Vec<String> = records.iter().map(Value::to_string).collect();
    std::env::var_os("BENCH_JSON").map_or(Ok(()), |path| {
        std::fs::write(path, format!("[\n{}\n]\n", lines.join(",\n")))
    })
}
