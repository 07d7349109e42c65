//! The closing table, and the same figures as JSON for `benches/report.py`.

use serde_json::json;

use crate::timer::Measurement;

pub fn print(measurements: &[Measurement]) {
    println!(
        "\n{:<22} {:<32} {:<14} {:>9} {:>7} {:>8} {:>9}",
        "input", "operator", "pass", "ms", "GB/s", "of copy", "vs stock"
    );
    for m in measurements {
        let beside = |operator: &str, pass: &str| {
            let key = (&m.setting, operator, pass);
            measurements
                .iter()
                .find(|o| (&o.setting, o.operator, o.pass) == key)
        };
        let speed = |m: &Measurement| m.bytes as f64 / m.ms / 1e6;
        let stock = match m.pass {
            "forward" => beside(m.operator, "stock_forward"),
            "both" | "graph" => beside(m.operator, "stock_graph"),
            _ => None,
        };
        let main_copy = || {
            let key = ("main", m.setting.dtype, "copy");
            measurements
                .iter()
                .find(|o| (o.setting.section, o.setting.dtype, o.operator) == key)
        };
        let of_copy = beside("copy", "forward")
            .or_else(main_copy)
            .map(|copy| 100.0 * speed(m) / speed(copy));
        println!(
            "{:<22} {:<32} {:<14} {:>9.4} {:>7.1} {:>8} {:>9}",
            format!("{} {}", m.setting.dtype.as_str(), m.setting.shape()),
            m.operator,
            m.pass,
            m.ms,
            speed(m),
            of_copy.map_or(String::new(), |percent| format!("{percent:.0}%")),
            stock.map_or(String::new(), |stock| format!("{:.1}x", stock.ms / m.ms)),
        );
    }
}

/// An array with one measurement per line.
pub fn to_json(measurements: &[Measurement]) -> String {
    let line = |m: &Measurement| {
        let record = json!({
            "section": m.setting.section,
            "dtype": m.setting.dtype.as_str(),
        "shape": m.setting.shape(),
            "operator": m.operator,
            "pass": m.pass,
            "bytes": m.bytes,
            "ms": (m.ms * 1e5).round() / 1e5,
        });
        record.to_string()
    };
    let lines: Vec<String> = measurements.iter().map(line).collect();
    format!("[\n{}\n]\n", lines.join(",\n"))
}
