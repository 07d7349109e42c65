//! The benchmarks' one result schema. benches/python/measurements.py reads and writes the same.

use std::path::Path;

use serde::Serialize;
use serde_json::{Map, Value};

#[derive(Serialize)]
pub struct Measurement {
    /// The GPU's model, or the CPU's with its number of threads.
    pub device: String,
    pub workload: String,
    /// The implementation that was timed.
    pub by: &'static str,
    pub pass: &'static str,
    pub ms: f64,
    /// Further fields of the workload, such as the `bytes` that it must move.
    #[serde(flatten)]
    pub facts: Map<String, Value>,
}

/// Writes a JSON array with one measurement on each line, so that diffs stay readable.
pub fn save(measurements: &[Measurement], path: &Path) -> std::io::Result<()> {
    let lines = measurements.iter().map(serde_json::to_string);
    let lines = lines.collect::<Result<Vec<_>, _>>()?;
    std::fs::write(path, format!("[\n{}\n]\n", lines.join(",\n")))
}

pub fn cpu_name() -> String {
    let info = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = info
        .lines()
        .find_map(|line| line.strip_prefix("model name\t: "));
    let threads = candle_core::utils::get_num_threads();
    format!(
        "{}, {threads} threads",
        model.unwrap_or(std::env::consts::ARCH)
    )
}
