//! Which inputs each output reads along one axis. cuda/pool/windows.cuh mirrors the formulas.

use std::ops::Range;

/// The first of the `inputs` has one weight, and all later ones another.
pub(super) struct Window {
    pub inputs: Range<usize>,
    first: f64,
    later: f64,
}

impl Window {
    pub fn weight(&self, input: usize) -> f64 {
        if input == self.inputs.start {
            self.first
        } else {
            self.later
        }
    }
}

#[repr(i32)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Rule {
    Sliding,
    Adaptive,
    Nearest,
    Linear,
}

/// Every window has an input, and neither of its ends lies before that of the window before it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Axis {
    pub rule: Rule,
    pub input: usize,
    pub output: usize,
    /// These four describe sliding windows.
    pub kernel: usize,
    pub stride: usize,
    pub padding: usize,
    pub counts_padding: bool,
    /// A resized output `o` is at `o * scale + offset` among the inputs.
    pub scale: f64,
    pub offset: f64,
}

/// f32 counts no further.
const LARGEST_IN_F32: usize = 1 << 24;

impl Axis {
    /// Leaves `size` positions where they are.
    pub fn identity(size: usize) -> Self {
        Self {
            rule: Rule::Sliding,
            input: size,
            output: size,
            kernel: 1,
            stride: 1,
            padding: 0,
            counts_padding: false,
            scale: 1.0,
            offset: 0.0,
        }
    }

    pub fn adaptive(input: usize, output: usize) -> Self {
        let (rule, size) = match input.is_multiple_of(output) {
            true => (Rule::Sliding, input / output),
            false => (Rule::Adaptive, 1),
        };
        Self {
            rule,
            output,
            kernel: size,
            stride: size,
            scale: input as f64 / output as f64,
            ..Self::identity(input)
        }
    }

    pub fn resized(
        rule: Rule,
        [input, output]: [usize; 2],
        factor: Option<f64>,
        align_corners: bool,
    ) -> Self {
        let scale = match (align_corners, factor) {
            _ if input == output => return Self::identity(input),
            (true, _) if output == 1 => 0.0,
            (true, _) => (input - 1) as f64 / (output - 1) as f64,
            // PyTorch doubles exactly, whatever factor has led to that size.
            (false, Some(_)) if rule == Rule::Nearest && output == 2 * input => 0.5,
            (false, Some(factor)) => factor.recip(),
            (false, None) => input as f64 / output as f64,
        };
        Self {
            rule,
            output,
            scale,
            offset: if align_corners {
                0.0
            } else {
                (scale - 1.0) / 2.0
            },
            ..Self::identity(input)
        }
    }

    pub fn window(&self, index: usize) -> Window {
        let mean = |inputs: Range<usize>, count: usize| Window {
            inputs,
            first: 1.0 / count as f64,
            later: 1.0 / count as f64,
        };
        match self.rule {
            Rule::Sliding => {
                let (start, padding) = (index * self.stride, self.padding);
                let inputs =
                    start.saturating_sub(padding)..self.input.min(start + self.kernel - padding);
                let padded = self.kernel.min(self.input + 2 * padding - start);
                let count = if self.counts_padding {
                    padded
                } else {
                    inputs.len()
                };
                mean(inputs, count)
            }
            Rule::Adaptive => {
                let inputs = index * self.input / self.output
                    ..((index + 1) * self.input).div_ceil(self.output);
                mean(inputs.clone(), inputs.len())
            }
            Rule::Nearest => {
                // PyTorch multiplies in f32, which picks another input now and then.
                let source = match self.input.max(self.output) <= LARGEST_IN_F32 {
                    true => (index as f32 * self.scale as f32) as usize,
                    false => (index as f64 * self.scale) as usize,
                };
                let source = source.min(self.input - 1);
                mean(source..source + 1, 1)
            }
            Rule::Linear => {
                let source = (index as f64).mul_add(self.scale, self.offset);
                let source = source.clamp(0.0, (self.input - 1) as f64);
                // Where only rounding keeps it from an input, that one is read alone.
                let is_whole =
                    (source - source.round()).abs() < (source + 1.0) * 8.0 * f64::EPSILON;
                let source = if is_whole { source.round() } else { source };
                let (start, share) = (source as usize, source.fract());
                Window {
                    inputs: start..start + 1 + usize::from(share > 0.0),
                    first: 1.0 - share,
                    later: share,
                }
            }
        }
    }

    pub fn windows(&self) -> impl Iterator<Item = Window> {
        (0..self.output).map(|index| self.window(index))
    }
}

/// Bounds that a GPU's tiles are planned with.
#[cfg(any(test, feature = "cuda"))]
impl Axis {
    /// How many more inputs or outputs rounding may bring into a range.
    fn slack(&self) -> f64 {
        self.input.max(self.output) as f64 / f64::from(1 << 21)
    }

    /// The most inputs from the first to the last that `count` adjacent outputs read.
    pub fn most_inputs(&self, count: usize) -> usize {
        let spanned = |steps: usize| (steps as f64 * self.scale + self.slack()) as usize + 2;
        self.input.min(match (self.rule, count) {
            (Rule::Sliding, _) => (count - 1) * self.stride + self.kernel,
            (Rule::Adaptive, _) => spanned(count),
            (Rule::Nearest, 1) => 1,
            (Rule::Nearest, _) => spanned(count - 1),
            (Rule::Linear, 1) => 2,
            (Rule::Linear, _) => spanned(count - 1) + 1,
        })
    }

    /// The most outputs that read any of `count` adjacent inputs.
    pub fn most_outputs(&self, count: usize) -> usize {
        let is_exact = self.scale.log2().fract() == 0.0 && self.output <= LARGEST_IN_F32;
        let within = |length: usize| match length as f64 / self.scale {
            outputs if is_exact => outputs.ceil() as usize,
            outputs => (outputs + self.slack() + 1.0) as usize,
        };
        self.output.min(match self.rule {
            Rule::Sliding => (count + self.kernel - 1).div_ceil(self.stride),
            Rule::Adaptive => within(count) + 1,
            Rule::Nearest => within(count),
            Rule::Linear => within(count + 1),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bounds_of_a_tile_hold() {
        let small = (1..40).flat_map(|input| (1..70).map(move |output| [input, output]));
        for sizes @ [input, output] in small.chain([[1000, 77_777], [77_777, 1000], [3, 100_003]]) {
            let factor = (output as f64 + 0.9) / input as f64;
            let kernel = output.min(input);
            let axes = [
                Axis::adaptive(input, output),
                Axis::resized(Rule::Nearest, sizes, None, false),
                Axis::resized(Rule::Nearest, sizes, Some(factor), false),
                Axis::resized(Rule::Linear, sizes, None, false),
                Axis::resized(Rule::Linear, sizes, None, true),
                Axis::resized(Rule::Linear, sizes, Some(factor), false),
                Axis {
                    output: (input + kernel / 2 * 2 - kernel) / 3 + 1,
                    kernel,
                    stride: 3,
                    padding: kernel / 2,
                    ..Axis::identity(input)
                },
            ];
            for (axis, count) in axes
                .iter()
                .flat_map(|axis| [1, 2, 5].map(|count| (axis, count)))
            {
                let windows = Vec::from_iter(axis.windows().map(|window| window.inputs));
                for run in windows.windows(count) {
                    let inputs = run[count - 1].end - run[0].start;
                    assert!(inputs <= axis.most_inputs(count), "{axis:?}");
                }
                for first in 0..input {
                    let outputs = windows.partition_point(|window| window.start < first + count)
                        - windows.partition_point(|window| window.end <= first);
                    assert!(outputs <= axis.most_outputs(count), "{axis:?}");
                }
            }
        }
    }
}
