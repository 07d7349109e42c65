//! A mixture-of-experts layer, one token and expert at a time.

use std::collections::BTreeMap;

use candle_fused::MoeConfig;

/// Row-major values by checkpoint name. The input is "x".
pub type Named = BTreeMap<String, Vec<f64>>;

pub struct Outcome {
    pub y: Vec<f64>,
    pub balance_loss: f64,
    pub counts: Vec<f64>,
}

fn times(matrix: &[f64], x: &[f64]) -> Vec<f64> {
    let dot = |row: &[f64]| row.iter().zip(x).map(|(w, x)| w * x).sum();
    matrix.chunks(x.len()).map(dot).collect()
}

fn sigmoid(v: f64) -> f64 {
    1.0 / (1.0 + (-v).exp())
}

/// `names` are those of the gate, up and down projections.
pub fn forward(config: MoeConfig, names: [&str; 3], tensors: &Named) -> Outcome {
    let weight = |name: &str| &tensors[&format!("{name}.weight")];
    let expert = |prefix: &str, x: &[f64]| {
        let [gate, up, down] = names.map(|name| weight(&format!("{prefix}.{name}")));
        let inner: Vec<f64> = times(gate, x)
            .into_iter()
            .zip(times(up, x))
            .map(|(gate, up)| gate * sigmoid(gate) * up)
            .collect();
        times(down, &inner)
    };
    let (mut y, mut counts, mut totals) = (
        Vec::new(),
        vec![0.0; config.experts],
        vec![0.0; config.experts],
    );
    let tokens = tensors["x"].chunks(config.hidden_size);
    for x in tokens.clone() {
        let odds: Vec<f64> = times(weight("gate"), x).into_iter().map(f64::exp).collect();
        let mut order: Vec<usize> = (0..config.experts).collect();
        order.sort_by(|&a, &b| odds[b].total_cmp(&odds[a]));
        let (chosen, all) = (&order[..config.top_k], odds.iter().sum::<f64>());
        let divisor = if config.norm_topk_prob {
            chosen.iter().map(|&e| odds[e]).sum()
        } else {
            all
        };
        let mut terms: Vec<_> = chosen
            .iter()
            .map(|&e| (odds[e] / divisor, expert(&format!("experts.{e}"), x)))
            .collect();
        if config.shared_expert_size.is_some() {
            terms.push((
                sigmoid(times(weight("shared_expert_gate"), x)[0]),
                expert("shared_expert", x),
            ));
        }
        y.extend((0..x.len()).map(|i| {
            terms
                .iter()
                .map(|(share, result)| share * result[i])
                .sum::<f64>()
        }));
        chosen.iter().for_each(|&e| counts[e] += 1.0);
        totals
            .iter_mut()
            .zip(&odds)
            .for_each(|(total, odds)| *total += odds / all);
    }
    let products: f64 = counts
        .iter()
        .zip(totals)
        .map(|(count, total)| count * total)
        .sum();
    Outcome {
        y,
        balance_loss: products * config.experts as f64 / tokens.len().pow(2) as f64,
        counts,
    }
}
