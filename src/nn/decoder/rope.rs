//! RoPE's frequencies under each kind of scaling, rounded where transformers rounds them.

use std::f64::consts::TAU;

use candle_core::Result;

use super::fields::{Fields, invalid, missing};

const ORIGINAL: &str = "original_max_position_embeddings";

#[derive(Clone, Debug)]
pub(super) struct Rope {
    theta: f64,
    scaling: Scaling,
    /// What the cosines and sines are multiplied by.
    pub attention_factor: f64,
}

/// `original` is the context that the model was first trained on.
#[derive(Clone, Debug)]
enum Scaling {
    /// Slows every pair by the factor.
    Linear(f64),
    /// Slows the pairs that turn less than `turns[0]` times over the original context, leaves those
    /// that turn more than `turns[1]` times, and blends between, by their turns.
    Llama3 {
        factor: f64,
        turns: [f64; 2],
        original: f64,
    },
    /// The same, but it blends by the pairs' places, between two that it may round outwards.
    Yarn {
        factor: f64,
        turns: [f64; 2],
        original: f64,
        truncates: bool,
    },
    /// A factor for each pair, and another for sequences beyond the original context.
    LongRope {
        factors: [Vec<f32>; 2],
        original: f64,
    },
}

/// What a configuration says about RoPE outside RoPE's own object.
#[derive(Clone, Copy)]
pub(super) struct RopeContext {
    theta: f64,
    positions: Option<f64>,
    original: Option<f64>,
}

impl RopeContext {
    pub fn take(fields: &mut Fields, positions: Option<usize>) -> Result<Self> {
        fields.expect("partial_rotary_factor", 1.0)?;
        Ok(Self {
            theta: fields.positive("rope_theta")?.unwrap_or(1e4),
            positions: positions.map(|positions| positions as f64),
            original: fields.positive(ORIGINAL)?,
        })
    }

    pub fn with_theta(self, theta: f64) -> Self {
        Self { theta, ..self }
    }

    /// transformers 5 has `rope_parameters`, where earlier ones have `rope_scaling`.
    pub fn take_rope(self, fields: &mut Fields) -> Result<Rope> {
        let (name, own) = match (
            fields.take("rope_parameters")?,
            fields.take("rope_scaling")?,
        ) {
            (Some(_), Some(_)) => {
                return invalid!("it has both `rope_parameters` and `rope_scaling`");
            }
            (Some(own), None) => ("rope_parameters", own),
            (None, own) => ("rope_scaling", own.unwrap_or_default()),
        };
        fields.within(name, own, |own| self.read(own))
    }

    pub fn read(self, fields: &mut Fields) -> Result<Rope> {
        fields.expect("partial_rotary_factor", 1.0)?;
        let kind: Option<String> = fields.take("rope_type")?.or(fields.take("type")?);
        let original = self
            .original
            .or(fields.positive(ORIGINAL)?)
            .or(self.positions);
        let original = || original.map_or_else(|| missing(ORIGINAL), Ok);
        let (scaling, attention_factor) = match kind.as_deref() {
            None | Some("default") => (Scaling::Linear(1.0), 1.0),
            Some("linear") => (Scaling::Linear(fields.require_positive("factor")?), 1.0),
            Some("llama3") => (llama3(fields, original()?)?, 1.0),
            Some("yarn") => self.yarn(fields, original()?)?,
            Some("longrope") => self.long_rope(fields, original()?)?,
            Some(other) => {
                return invalid!(
                    "`rope_type` is {other}, and only default, linear, llama3, yarn and longrope are supported"
                );
            }
        };
        Ok(Rope {
            theta: fields.positive("rope_theta")?.unwrap_or(self.theta),
            scaling,
            attention_factor,
        })
    }

    /// How many times longer the context has become.
    fn factor(self, fields: &mut Fields, original: f64) -> Result<f64> {
        let implied = self.positions.map(|positions| positions / original);
        fields
            .positive("factor")?
            .or(implied)
            .map_or_else(|| missing("factor"), Ok)
    }

    fn yarn(self, fields: &mut Fields, original: f64) -> Result<(Scaling, f64)> {
        let factor = self.factor(fields, original)?;
        let mut nonzero = |name| {
            Ok::<_, candle_core::Error>(fields.take::<f64>(name)?.filter(|&value| value != 0.0))
        };
        let turns = [
            nonzero("beta_slow")?.unwrap_or(1.0),
            nonzero("beta_fast")?.unwrap_or(32.0),
        ];
        if turns[0] < 0.0 || turns[1] < turns[0] {
            return invalid!("`beta_slow` must be positive, and at most `beta_fast`");
        }
        let gain = |slope: f64| 1.0 + 0.1 * slope * factor.max(1.0).ln();
        let implied = match nonzero("mscale")?.zip(nonzero("mscale_all_dim")?) {
            Some((own, of_all)) => gain(own) / gain(of_all),
            None => gain(1.0),
        };
        let truncates = fields.take("truncate")?.unwrap_or(true);
        let scaling = Scaling::Yarn {
            factor,
            turns,
            original,
            truncates,
        };
        Ok((
            scaling,
            fields.positive("attention_factor")?.unwrap_or(implied),
        ))
    }

    fn long_rope(self, fields: &mut Fields, original: f64) -> Result<(Scaling, f64)> {
        let implied = (1.0 + self.factor(fields, original)?.max(1.0).ln() / original.ln()).sqrt();
        let factors = [
            fields.require("short_factor")?,
            fields.require("long_factor")?,
        ];
        Ok((
            Scaling::LongRope { factors, original },
            fields.positive("attention_factor")?.unwrap_or(implied),
        ))
    }
}

fn llama3(fields: &mut Fields, original: f64) -> Result<Scaling> {
    let turns = [
        fields.require("low_freq_factor")?,
        fields.require("high_freq_factor")?,
    ];
    if turns[1] <= turns[0] {
        return invalid!("`high_freq_factor` must be above `low_freq_factor`");
    }
    Ok(Scaling::Llama3 {
        factor: fields.require_positive("factor")?,
        turns,
        original,
    })
}

impl Rope {
    /// Whether it suits heads of which `size` columns are turned.
    pub fn check(&self, size: usize) -> Result<()> {
        let Scaling::LongRope { factors, .. } = &self.scaling else {
            return Ok(());
        };
        for (name, factors) in ["short_factor", "long_factor"].iter().zip(factors) {
            if factors.len() != size / 2 || factors.iter().any(|&factor| factor <= 0.0) {
                return invalid!(
                    "`{name}` must be {} positive numbers, one for each pair",
                    size / 2
                );
            }
        }
        Ok(())
    }

    /// Whether a sequence of so many tokens takes LongRoPE's second factors.
    pub fn is_long(&self, tokens: usize) -> bool {
        matches!(self.scaling, Scaling::LongRope { original, .. } if tokens as f64 > original)
    }

    /// The angle by which each pair of `size` columns turns from one position to the next.
    pub fn frequencies(&self, size: usize, is_long: bool) -> Vec<f32> {
        let of_pair = |pair: usize| {
            let period = (self.theta as f32).powf((2 * pair) as f32 / size as f32);
            let plain = period.recip();
            let blend = |kept: f64, factor: f64| {
                let kept = kept.clamp(0.0, 1.0) as f32;
                (1.0 - kept) * plain / factor as f32 + kept * plain
            };
            match self.scaling {
                Scaling::Linear(factor) => plain / factor as f32,
                Scaling::Llama3 {
                    factor,
                    turns: [low, high],
                    original,
                } => blend(
                    (original * f64::from(plain) / TAU - low) / (high - low),
                    factor,
                ),
                Scaling::Yarn {
                    factor,
                    turns,
                    original,
                    truncates,
                } => {
                    let place = |turns: f64| {
                        size as f64 * (original / (turns * TAU)).ln() / (2.0 * self.theta.ln())
                    };
                    let [mut last, mut first] = turns.map(place);
                    if truncates {
                        (first, last) = (first.floor(), last.ceil());
                    }
                    let (first, last) = (first.max(0.0), last.min(size as f64 - 1.0));
                    let span = if last == first { 1e-3 } else { last - first };
                    blend(1.0 - (pair as f64 - first) / span, factor)
                }
                Scaling::LongRope { ref factors, .. } => {
                    (factors[usize::from(is_long)][pair] * period).recip()
                }
            }
        };
        (0..size / 2).map(of_pair).collect()
    }
}
