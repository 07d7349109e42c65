//! The rotary embedding's angles, rounded where transformers rounds them.

use std::f32::consts::TAU;

use anyhow::{Context, Result, bail, ensure};
use candle_core::{Device, Tensor};

use crate::fields::Fields;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rope {
    theta: f32,
    scaling: Option<Llama3>,
}

/// Slows the pairs that turn less than `low` times over the original context by `factor`, leaves
/// those that turn more than `high` times, and blends between.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Llama3 {
    factor: f32,
    low: f32,
    high: f32,
    original_positions: f32,
}

impl Rope {
    /// transformers 5 has `rope_parameters`, where earlier ones have `rope_theta` and `rope_scaling`.
    pub fn take(config: &mut Fields, ignored: &[String]) -> Result<Self> {
        config.expect("partial_rotary_factor", 1.0)?;
        let theta = config.take("rope_theta")?.unwrap_or(10_000.0);
        let (name, inner) = match (
            config.take("rope_parameters")?,
            config.take("rope_scaling")?,
        ) {
            (Some(_), Some(_)) => bail!("it has both `rope_parameters` and `rope_scaling`"),
            (Some(inner), None) => ("rope_parameters", inner),
            (None, inner) => ("rope_scaling", inner.unwrap_or_default()),
        };
        let rope = Self::parse(Fields(inner), theta, ignored).context(format!("`{name}`"))?;
        ensure!(rope.theta > 0.0, "`rope_theta` must be positive");
        Ok(rope)
    }

    fn parse(mut fields: Fields, theta: f32, ignored: &[String]) -> Result<Self> {
        fields.expect("partial_rotary_factor", 1.0)?;
        let kind: Option<String> = fields.take("rope_type")?.or(fields.take("type")?);
        let scaling = match kind.as_deref() {
            None | Some("default") => None,
            Some("llama3") => Some(Llama3 {
                factor: fields.require("factor")?,
                low: fields.require("low_freq_factor")?,
                high: fields.require("high_freq_factor")?,
                original_positions: fields.require("original_max_position_embeddings")?,
            }),
            Some(other) => {
                bail!("`rope_type` is {other}, and only default and llama3 are supported")
            }
        };
        ensure!(
            scaling.is_none_or(|scaling| scaling.factor > 0.0 && scaling.high > scaling.low),
            "`factor` must be positive, and `high_freq_factor` above `low_freq_factor`"
        );
        let theta = fields.take("rope_theta")?.unwrap_or(theta);
        fields.finish(ignored)?;
        Ok(Self { theta, scaling })
    }

    /// The angle by which each pair turns from one position to the next.
    pub fn speeds(self, head_size: usize) -> Vec<f32> {
        let of_pair = |pair: usize| {
            let speed = self
                .theta
                .powf((2 * pair) as f32 / head_size as f32)
                .recip();
            let Some(scaling) = self.scaling else {
                return speed;
            };
            let turns = scaling.original_positions * speed / TAU;
            let kept = ((turns - scaling.low) / (scaling.high - scaling.low)).clamp(0.0, 1.0);
            (1.0 - kept) * speed / scaling.factor + kept * speed
        };
        (0..head_size / 2).map(of_pair).collect()
    }

    /// The cosines and the sines, with a row for each position.
    pub fn tables(
        self,
        head_size: usize,
        positions: usize,
        device: &Device,
    ) -> Result<[Tensor; 2]> {
        let speeds = Tensor::new(self.speeds(head_size), &Device::Cpu)?;
        let positions = Tensor::from_iter((0..positions).map(|i| i as f32), &Device::Cpu)?;
        let angles = positions.unsqueeze(1)?.broadcast_mul(&speeds)?;
        let [cos, sin] = [angles.cos()?, angles.sin()?].map(|table| table.to_device(device));
        Ok([cos?, sin?])
    }
}
