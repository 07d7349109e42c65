//! The benchmarks' one timer: criterion, with the device synchronised after each sample.
//! benches/python/timer.py has the same paces for the peers.

use std::hint::black_box;
use std::time::{Duration, Instant};

use candle_core::{Device, Result};
use criterion::{BenchmarkFilter, Criterion, SamplingMode};
use serde_json::Value;

use crate::measurement::{self, Measurement};

/// Makes a [`Timer`] on the GPU with the `cuda` feature, and on the CPU without. It is a macro
/// because that feature is the caller's.
#[macro_export]
macro_rules! timer {
    ($pace:expr) => {{
        let device = candle_core::Device::cuda_if_available(0)?;
        #[cfg(feature = "cuda")]
        let name = device.as_cuda_device()?.cuda_stream().context().name()?;
        #[cfg(not(feature = "cuda"))]
        let name = $crate::measurement::cpu_name();
        $crate::timer::Timer::new(device, name, $pace)?
    }};
}

/// How samples are taken. A time is the median of its samples.
#[derive(Clone, Copy, PartialEq)]
pub enum Pace {
    /// Ten batches on end, for kernels that are bound by memory.
    Steady,
    /// Fifteen bursts of 5 ms, each after a rest. Tensor cores reach the power limit within tens of
    /// milliseconds, and the clock then swings.
    Bursts,
    /// A second at the power limit, after as long again to reach it.
    Sustained,
}

const REST: Duration = Duration::from_millis(20);
/// The clock needs this long to recover from a sustained run.
const RECOVERY: Duration = Duration::from_millis(300);

impl Pace {
    /// The number of samples, the warm-up, and the time of all samples together.
    fn plan(self, device: &Device) -> (usize, Duration, Duration) {
        let ms = Duration::from_millis;
        match self {
            Self::Steady if device.is_cuda() => (10, ms(50), ms(200)),
            Self::Steady => (10, ms(125), ms(500)),
            // The shortest warm-up is one call.
            Self::Bursts => (15, Duration::from_nanos(1), 15 * ms(5)),
            Self::Sustained => (10, ms(1000), ms(1000)),
        }
    }
}

/// One implementation of one pass of a workload.
pub struct Contender<'a> {
    by: &'static str,
    pass: &'static str,
    sustained_pass: Option<&'static str>,
    run: Box<dyn Fn() -> Result<()> + 'a>,
}

impl<'a> Contender<'a> {
    pub fn new<T>(by: &'static str, pass: &'static str, run: impl Fn() -> Result<T> + 'a) -> Self {
        Self {
            by,
            pass,
            sustained_pass: None,
            run: Box::new(move || black_box(run()).map(drop)),
        }
    }

    /// On a GPU it is then timed sustained too, as the pass of this name.
    pub fn also_sustained(self, pass: &'static str) -> Self {
        Self {
            sustained_pass: Some(pass),
            ..self
        }
    }
}

pub struct Timer {
    pub device: Device,
    device_name: String,
    pub pace: Pace,
    filter: String,
    criterion: Criterion,
    measurements: Vec<Measurement>,
}

impl Timer {
    pub fn new(device: Device, device_name: String, pace: Pace) -> Result<Self> {
        candle_fused::retain_freed_memory(&device)?;
        // The filter is applied here, so that a workload that is left out is not even built.
        let mut arguments = std::env::args().skip(1);
        let filter = arguments.find(|argument| !argument.starts_with('-'));
        let criterion = Criterion::default().nresamples(2000).configure_from_args();
        Ok(Self {
            device,
            device_name,
            pace,
            filter: filter.unwrap_or_default(),
            criterion: criterion.with_benchmark_filter(BenchmarkFilter::AcceptAll),
            measurements: Vec::new(),
        })
    }

    /// Whether the command line asks for this workload.
    pub fn wants(&self, workload: &str) -> bool {
        workload.contains(&self.filter)
    }

    /// Times each contender, if the workload is wanted. `facts` is an object of further fields.
    pub fn measure(
        &mut self,
        workload: &str,
        facts: Value,
        contenders: &[Contender],
    ) -> Result<()> {
        if !self.wants(workload) {
            return Ok(());
        }
        for contender in contenders {
            // The first call loads kernels and grows the memory pool, and reports any error.
            (contender.run)()?;
            self.device.synchronize()?;
            self.sample(workload, &facts, contender, contender.pass, self.pace);
            if let Some(pass) = contender.sustained_pass.filter(|_| self.device.is_cuda()) {
                self.sample(workload, &facts, contender, pass, Pace::Sustained);
                std::thread::sleep(RECOVERY);
            }
        }
        Ok(())
    }

    fn sample(
        &mut self,
        workload: &str,
        facts: &Value,
        contender: &Contender,
        pass: &'static str,
        pace: Pace,
    ) {
        let (count, warm_up, measuring) = pace.plan(&self.device);
        let mut samples = Vec::new();
        let mut batch = |calls: u64| {
            // A rest in the warm-up would mislead criterion's estimate of a call's time.
            if pace == Pace::Bursts && !samples.is_empty() {
                std::thread::sleep(REST);
            }
            let start = Instant::now();
            (0..calls)
                .try_for_each(|_| (contender.run)())
                .and_then(|()| self.device.synchronize())
                .expect("the workload failed");
            let elapsed = start.elapsed();
            samples.push((calls, elapsed.as_secs_f64() * 1e3 / calls as f64));
            elapsed
        };
        self.criterion
            .benchmark_group(workload)
            .sampling_mode(SamplingMode::Flat)
            .sample_size(count)
            .warm_up_time(warm_up)
            .measurement_time(measuring)
            .bench_function(format!("{}/{pass}", contender.by), |bencher| {
                bencher.iter_custom(&mut batch)
            });

        // The measured batches come last, and have one size.
        let Some(&(size, _)) = samples.last() else {
            return;
        };
        let measured = samples.iter().rev().take(count);
        let mut times = Vec::from_iter(
            measured
                .filter(|(calls, _)| *calls == size)
                .map(|(_, ms)| *ms),
        );
        times.sort_by(f64::total_cmp);
        self.measurements.push(Measurement {
            device: self.device_name.clone(),
            workload: workload.into(),
            by: contender.by,
            pass,
            ms: (times[times.len() / 2] * 1e5).round() / 1e5,
            facts: facts.as_object().cloned().unwrap_or_default(),
        });
    }

    /// Prints the times, and saves them to the file that `BENCH_JSON` names, if any.
    pub fn finish(self) -> std::io::Result<()> {
        println!("\n{}", self.device_name);
        for Measurement {
            workload,
            by,
            pass,
            ms,
            facts,
            ..
        } in &self.measurements
        {
            let bytes = facts.get("bytes").and_then(Value::as_f64);
            let rate = bytes.map(|bytes| format!("{:>9.1} GB/s", bytes / ms / 1e6));
            println!(
                "{workload:<52} {by:<8} {pass:<28} {ms:>10.4} ms{}",
                rate.unwrap_or_default()
            );
        }
        match std::env::var_os("BENCH_JSON") {
            Some(path) => measurement::save(&self.measurements, path.as_ref()),
            None => Ok(()),
        }
    }
}
