//! Attention as f64 loops, with a bound on what each result may be off.

use rayon::prelude::*;

use super::case::Spec;

/// A sum of products. Kernels may round one factor of each to half precision.
#[derive(Clone, Copy, Default)]
pub struct Sum {
    pub value: f64,
    /// The most that the arithmetic may add.
    pub error: f64,
    /// Of the terms.
    pub squares: f64,
    /// Of the other factors' sizes, for factors that are rounded to a subnormal.
    pub others: f64,
}

fn add(sums: &mut [Sum], factor: f64, error: f64, scale: f64, others: &[f64]) {
    for (sum, other) in sums.iter_mut().zip(others) {
        let other = scale * other;
        sum.value += factor * other;
        sum.error += error * other.abs();
        sum.squares += (factor * other).powi(2);
        sum.others += other.abs();
    }
}

/// With the sum of the terms' sizes.
fn dot(a: &[f64], b: &[f64]) -> (f64, f64) {
    a.iter().zip(b).fold((0.0, 0.0), |(sum, size), (a, b)| {
        (sum + a * b, size + (a * b).abs())
    })
}

pub struct Given<'a> {
    pub spec: &'a Spec,
    /// q, k, v and dy.
    pub tensors: &'a [Vec<f64>],
    /// For every score.
    pub added: Option<&'a [f64]>,
    /// As it was rounded, for a backward that starts from it. Otherwise the exact one serves.
    pub y: Option<&'a [f64]>,
    /// The relative error of one step of the arithmetic.
    pub step: f64,
}

#[derive(Default)]
pub struct Expected {
    pub y: Vec<Sum>,
    pub lse: Vec<Sum>,
    /// Of q, k, v and what is added.
    pub gradients: [Vec<Sum>; 4],
}

impl Given<'_> {
    pub fn expected(&self) -> Expected {
        let Spec {
            batch,
            queries,
            keys,
            heads,
            kv_heads,
            size,
            value_size,
            ..
        } = *self.spec;
        let of_head = |line| self.one_head(line / heads, line % heads);
        let lines: Vec<Expected> = (0..batch * heads).into_par_iter().map(of_head).collect();
        let gather = |tokens: usize, count: usize, width: usize, of: fn(&Expected) -> &[Sum]| {
            let mut all = vec![Sum::default(); batch * tokens * count * width];
            for (line, expected) in lines.iter().enumerate() {
                let head = line % heads / (heads / count);
                for (i, term) in of(expected).iter().enumerate() {
                    let token = line / heads * tokens + i / width;
                    let sum = &mut all[(token * count + head) * width + i % width];
                    sum.value += term.value;
                    sum.error += term.error;
                    sum.squares += term.squares;
                    sum.others += term.others;
                }
            }
            all
        };
        Expected {
            y: gather(queries, heads, value_size, |of| &of.y),
            lse: lines.iter().flat_map(|of| of.lse.clone()).collect(),
            gradients: [
                gather(queries, heads, size, |of| &of.gradients[0]),
                gather(keys, kv_heads, size, |of| &of.gradients[1]),
                gather(keys, kv_heads, value_size, |of| &of.gradients[2]),
                lines
                    .iter()
                    .flat_map(|of| of.gradients[3].clone())
                    .collect(),
            ],
        }
    }

    fn one_head(&self, sample: usize, head: usize) -> Expected {
        let (spec, step) = (self.spec, self.step);
        let Spec {
            queries,
            keys,
            heads,
            kv_heads,
            size,
            value_size,
            ..
        } = *spec;
        let (scale, kv_head) = (f64::from(spec.scale), head / (heads / kv_heads));
        let query_row = |i: usize| (sample * queries + i) * heads + head;
        let key_row = |j: usize| (sample * keys + j) * kv_heads + kv_head;
        let k = |j| &self.tensors[1][key_row(j) * size..][..size];
        let v = |j| &self.tensors[2][key_row(j) * value_size..][..value_size];
        let zeros = |count: usize| vec![Sum::default(); count];
        let (mut ys, mut lses) = (zeros(queries * value_size), Vec::new());
        let [mut dq, mut dk, mut dv] = [queries * size, keys * size, keys * value_size].map(zeros);
        let mut dadded = zeros(self.added.map_or(0, |_| queries * keys));

        for i in 0..queries {
            let q = &self.tensors[0][query_row(i) * size..][..size];
            let dy = &self.tensors[3][query_row(i) * value_size..][..value_size];
            // A key, its logit, that one's slope, and its error.
            let logit = |j: usize| {
                let (score, score_size) = dot(q, k(j));
                let added = self.added.map_or(0.0, |all| {
                    all[((sample * heads + head) * queries + i) * keys + j]
                });
                let (logit, slope) = spec.cap.map_or((scale * score, 1.0), |cap| {
                    let squashed = (scale * score / cap).tanh();
                    (cap * squashed, 1.0 - squashed * squashed)
                });
                (
                    j,
                    logit + added,
                    slope,
                    step * (1.0 + scale.abs() * score_size + added.abs()),
                )
            };
            let seen = (0..keys).filter(|&j| spec.sees(sample, i, j)).map(logit);
            let seen: Vec<_> = seen.filter(|key| key.1 > f64::NEG_INFINITY).collect();
            let largest = seen
                .iter()
                .fold(f64::NEG_INFINITY, |most, key| key.1.max(most));
            let lse = largest
                + seen
                    .iter()
                    .map(|key| (key.1 - largest).exp())
                    .sum::<f64>()
                    .ln();
            let weight = |logit: f64| (logit - lse).exp();
            let lse_error = seen
                .iter()
                .map(|key| weight(key.1) * (key.3 + step * lse.abs()))
                .sum();
            lses.push(Sum {
                value: lse,
                error: lse_error,
                ..Sum::default()
            });

            // Weights below f32's normal numbers may be lost whole.
            let weight_error = |logit, error: f64| weight(logit) * (error + lse_error) + 1e-37;
            let y = &mut ys[i * value_size..][..value_size];
            for &(j, logit, _, error) in &seen {
                add(y, weight(logit), weight_error(logit, error), 1.0, v(j));
            }
            let y: Vec<f64> = match self.y {
                Some(all) => all[query_row(i) * value_size..][..value_size].to_vec(),
                None => y.iter().map(|sum| sum.value).collect(),
            };
            let (mean, mean_size) = dot(&y, dy);
            let mean_error = step * mean_size
                + seen
                    .iter()
                    .filter(|_| self.y.is_none())
                    .map(|key| weight_error(key.1, key.3) * dot(dy, v(key.0)).1)
                    .sum::<f64>();
            for &(j, logit, slope, error) in &seen {
                let (p, p_error, (dp, dp_size)) =
                    (weight(logit), weight_error(logit, error), dot(dy, v(j)));
                let dlogit = p * (dp - mean);
                let slope_error = spec.cap.map_or(0.0, |cap| step + error / cap);
                let error = p_error * (dp - mean).abs()
                    + p * (step * dp_size + mean_error)
                    + dlogit.abs() * slope_error;
                add(
                    &mut dq[i * size..][..size],
                    dlogit * slope,
                    error,
                    scale,
                    k(j),
                );
                add(&mut dk[j * size..][..size], dlogit * slope, error, scale, q);
                add(&mut dv[j * value_size..][..value_size], p, p_error, 1.0, dy);
                if self.added.is_some() {
                    add(&mut dadded[i * keys + j..][..1], dlogit, error, 1.0, &[1.0]);
                }
            }
        }
        Expected {
            y: ys,
            lse: lses,
            gradients: [dq, dk, dv, dadded],
        }
    }
}
