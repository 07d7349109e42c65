//! NF4 as bitsandbytes defines it (Dettmers et al., "QLoRA", 2023), and this crate's layout of it.

use std::sync::LazyLock;

use candle_core::Result;

use crate::backend::cpu::parallel_consume;

/// The elements that share a scale, which is their largest size.
pub(crate) const BLOCK: usize = 64;
/// With double quantisation, the blocks whose scales are 8-bit codes under one scale.
pub(crate) const GROUP: usize = 256;

/// Quantiles of the normal distribution, scaled to end at 1.
pub(crate) const LEVELS: [f32; 16] = [
    -1.0,
    -0.696_192_8,
    -0.525_073_05,
    -0.394_917_5,
    -0.284_441_38,
    -0.184_773_43,
    -0.091_050_036,
    0.0,
    0.079_580_3,
    0.160_930_2,
    0.246_112_3,
    0.337_915_24,
    0.440_709_83,
    0.562_617,
    0.722_956_84,
    1.0,
];

/// The levels of a scale's code: 0, 1, and in each of seven decades twice as many as in the one below.
static SCALE_LEVELS: LazyLock<Vec<f32>> = LazyLock::new(|| {
    let mut levels = vec![0.0, 1.0];
    for decade in 0..7 {
        let (count, size) = (1u8 << decade, 10f64.powi(decade - 6) as f32);
        // The last bit depends on counting from the nearer end, as `torch.linspace` does.
        let step = (1.0 - 0.1f32) / f32::from(count);
        let bound = |i: u8| match i < count.div_ceil(2) {
            true => step.mul_add(i.into(), 0.1),
            false => (-step).mul_add((count - i).into(), 1.0),
        };
        let middles = (0..count).map(|i| size * ((bound(i) + bound(i + 1)) / 2.0));
        levels.extend(middles.flat_map(|level| [level, -level]));
    }
    levels.sort_by(f32::total_cmp);
    levels
});

/// A weight's parts, as bitsandbytes stores them.
pub(crate) struct Parts {
    /// Two to a byte, the first in the high half.
    pub codes: Vec<u8>,
    pub scales: Scales,
}

pub(crate) enum Scales {
    Plain(Vec<f32>),
    /// A block's scale is `levels[code] * of_groups[group] + offset`.
    Double {
        codes: Vec<u8>,
        levels: Vec<f32>,
        of_groups: Vec<f32>,
        offset: f32,
    },
}

/// Where the parts lie in a weight's one allocation: the codes, then all f32 numbers, then any codes of
/// the scales.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    pub count: usize,
    pub is_double: bool,
}

impl Layout {
    pub fn floats_at(self) -> usize {
        self.count.div_ceil(2).next_multiple_of(16)
    }

    pub fn scale_codes_at(self) -> usize {
        let blocks = self.count.div_ceil(BLOCK);
        self.floats_at()
            + 4 * if self.is_double {
                257 + blocks.div_ceil(GROUP)
            } else {
                blocks
            }
    }

    pub fn bytes(self) -> usize {
        self.scale_codes_at() + usize::from(self.is_double) * self.count.div_ceil(BLOCK)
    }

    #[inline]
    pub fn scale(self, bytes: &[u8], block: usize) -> f32 {
        let floats = bytes[self.floats_at()..].as_chunks().0;
        let float = |i: usize| f32::from_ne_bytes(floats[i]);
        match self.is_double {
            true => {
                float(bytes[self.scale_codes_at() + block].into()) * float(257 + block / GROUP)
                    + float(256)
            }
            false => float(block),
        }
    }
}

fn largest_size(values: &[f32]) -> f32 {
    // Sizes are ordered as their bits, and a NaN comes out on top.
    f32::from_bits(
        values
            .iter()
            .map(|value| value.abs().to_bits())
            .fold(0, u32::max),
    )
}

fn factor_for(scale: f32) -> f32 {
    scale.max(1e-38).recip()
}

fn midpoints(levels: &[f32]) -> Vec<f32> {
    levels
        .windows(2)
        .map(|pair| (pair[0] + pair[1]) / 2.0)
        .collect()
}

impl Parts {
    /// `read(first, values)` fills a piece of the weight's `count` values. `None` if one is not finite.
    pub fn quantise(
        count: usize,
        is_double: bool,
        read: impl Fn(usize, &mut [f32]) -> Result<()> + Sync,
    ) -> Result<Option<Self>> {
        const PIECE: usize = GROUP * BLOCK;
        let (mut codes, mut scales) =
            (vec![0; count.div_ceil(2)], vec![0.0; count.div_ceil(BLOCK)]);
        let bounds = midpoints(&LEVELS);
        let pieces = codes.chunks_mut(PIECE / 2).zip(scales.chunks_mut(GROUP));
        parallel_consume(pieces.enumerate(), |(piece, (codes, scales))| {
            let mut values = vec![0.0; PIECE];
            read(
                piece * PIECE,
                &mut values[..PIECE.min(count - piece * PIECE)],
            )?;
            let blocks = values.as_chunks::<BLOCK>().0.iter();
            for ((values, codes), scale) in blocks.zip(codes.chunks_mut(BLOCK / 2)).zip(scales) {
                *scale = largest_size(values);
                let (factor, mut nearest) = (factor_for(*scale), [0u32; BLOCK]);
                for &bound in &bounds {
                    (nearest.iter_mut().zip(values))
                        .for_each(|(code, value)| *code += u32::from(value * factor > bound));
                }
                for (code, [first, second]) in codes.iter_mut().zip(nearest.as_chunks().0) {
                    *code = (first << 4 | second) as u8;
                }
            }
            Ok(())
        })?;
        Ok(largest_size(&scales).is_finite().then(|| Self {
            codes,
            scales: if is_double {
                quantise_scales(scales)
            } else {
                Scales::Plain(scales)
            },
        }))
    }

    /// The allocation that [`Layout`] describes.
    pub fn into_bytes(self) -> Vec<u8> {
        let (floats, scale_codes) = match self.scales {
            Scales::Plain(scales) => (scales, Vec::new()),
            Scales::Double {
                codes,
                levels,
                of_groups,
                offset,
            } => ([levels, vec![offset], of_groups].concat(), codes),
        };
        let mut bytes = self.codes;
        bytes.resize(bytes.len().next_multiple_of(16), 0);
        bytes.extend(
            floats
                .into_iter()
                .flat_map(f32::to_ne_bytes)
                .chain(scale_codes),
        );
        bytes
    }
}

fn quantise_scales(mut scales: Vec<f32>) -> Scales {
    const STEPS: f32 = 65535.0;
    let offset = (scales.iter().copied().map(f64::from).sum::<f64>() / scales.len() as f64) as f32;
    scales.iter_mut().for_each(|scale| *scale -= offset);
    let of_groups = Vec::from_iter(scales.chunks(GROUP).map(largest_size));
    let (bounds, mut codes) = (midpoints(&SCALE_LEVELS), Vec::new());
    for (scales, &largest) in scales.chunks(GROUP).zip(&of_groups) {
        codes.extend(scales.iter().map(|scale| {
            // On the CPU bitsandbytes looks the code up by the nearest of these steps.
            let step = ((scale * factor_for(largest) + 1.0) * 0.5 * STEPS + 0.5).floor();
            bounds.partition_point(|&bound| bound < 2.0 * step / STEPS - 1.0) as u8
        }));
    }
    Scales::Double {
        codes,
        levels: SCALE_LEVELS.clone(),
        of_groups,
        offset,
    }
}
