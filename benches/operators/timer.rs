//! Runs criterion with the device synchronised around each sample, and keeps the medians.

use std::hint::black_box;
use std::time::{Duration, Instant};

use candle_core::{DType, Device};
use criterion::{Criterion, SamplingMode};

#[derive(Clone, PartialEq)]
pub struct Setting {
    pub section: &'static str,
    pub dtype: DType,
    pub dims: Vec<usize>,
}

impl Setting {
    pub fn shape(&self) -> String {
        self.dims
            .iter()
            .map(usize::to_string)
            .collect::<Vec<_>>()
            .join("x")
    }
}

pub struct Measurement {
    pub setting: Setting,
    pub operator: &'static str,
    pub pass: &'static str,
    /// The least that the pass must read and write.
    pub bytes: usize,
    pub ms: f64,
}

pub struct Timer {
    criterion: Criterion,
    device: Device,
    measurements: Vec<Measurement>,
}

const SAMPLES: usize = 10;

impl Timer {
    pub fn new(device: &Device) -> Self {
        let measuring = Duration::from_millis(if device.is_cuda() { 200 } else { 500 });
        let criterion = Criterion::default()
            .sample_size(SAMPLES)
            .nresamples(2000)
            .warm_up_time(measuring / 4)
            .measurement_time(measuring)
            .configure_from_args();
        Self {
            criterion,
            device: device.clone(),
            measurements: Vec::new(),
        }
    }

    /// Times `run`, which must move `bytes`.
    pub fn time<T>(
        &mut self,
        setting: &Setting,
        operator: &'static str,
        pass: &'static str,
        bytes: usize,
        run: impl Fn() -> candle_core::Result<T>,
    ) {
        let repeat = |times: u64| {
            let start = Instant::now();
            for _ in 0..times {
                black_box(run().expect("the operator failed"));
            }
            self.device.synchronize().expect("the device failed");
            start.elapsed()
        };
        let mut samples = Vec::new();
        let name = [setting.section, setting.dtype.as_str(), &setting.shape()].join("/");
        let mut group = self.criterion.benchmark_group(name);
        group.sampling_mode(SamplingMode::Flat);
        group.bench_function(format!("{operator}/{pass}"), |bencher| {
            if samples.is_empty() && self.device.is_cuda() {
                // Loading the kernel would mislead criterion's estimate of the iterations.
                repeat(1);
            }
            bencher.iter_custom(|times| {
                let elapsed = repeat(times);
                samples.push((times, elapsed.as_secs_f64() * 1e3 / times as f64));
                elapsed
            });
        });
        group.finish();

        // Warm-up batches are shorter than the measured ones, which come last.
        let Some(&(batch, _)) = samples.last() else {
            return;
        };
        let measured = samples
            .iter()
            .rev()
            .take(SAMPLES)
            .filter(|(times, _)| *times == batch);
        let mut measured: Vec<f64> = measured.map(|(_, ms)| *ms).collect();
        measured.sort_by(f64::total_cmp);
        self.measurements.push(Measurement {
            setting: setting.clone(),
            operator,
            pass,
            bytes,
            ms: measured[measured.len() / 2],
        });
    }

    pub fn finish(self) -> Vec<Measurement> {
        self.criterion.final_summary();
        self.measurements
    }
}
