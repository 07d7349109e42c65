//! The scope in which layers multiply in FP8.

use super::mode::Mode;
use crate::backend::fp8::Fp8Format;

/// Options for [`fp8_autocast`], which has an example.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Fp8Options {
    /// The format of the gradients. Inputs and weights are always E4M3.
    pub gradient_format: Fp8Format,
    /// A layer with fewer inputs or outputs keeps its input's dtype.
    pub min_width: usize,
    /// So does a call with fewer rows, as in generation. For experts it is their mean that counts.
    pub min_rows: usize,
}

impl Default for Fp8Options {
    fn default() -> Self {
        Self {
            gradient_format: Fp8Format::E4M3,
            min_width: 1024,
            min_rows: 2048,
        }
    }
}

impl Fp8Options {
    /// E4M3 throughout, from 1024 inputs and outputs and 2048 rows on. Below that, converting the
    /// operands costs about what the products gain, or more.
    pub fn new() -> Self {
        Self::default()
    }

    /// E5M2 is Transformer Engine's "hybrid" format.
    #[must_use]
    pub fn with_gradient_format(mut self, format: Fp8Format) -> Self {
        self.gradient_format = format;
        self
    }

    /// Changes which layers and calls are large enough.
    #[must_use]
    pub fn with_min_size(mut self, width: usize, rows: usize) -> Self {
        (self.min_width, self.min_rows) = (width, rows);
        self
    }

    /// Whether a layer of this size multiplies so many rows in FP8. Its widths must also be multiples
    /// of 16. A [`Linear`](crate::Linear) outside a sublayer must be well past the bounds.
    pub fn applies(&self, rows: usize, inputs: usize, outputs: usize) -> bool {
        let suits = |width: usize| width >= self.min_width.max(1) && width.is_multiple_of(16);
        rows >= self.min_rows.max(1) && suits(inputs) && suits(outputs)
    }

    /// Outside a sublayer no kernel shares the conversions, whose cost beside the products' is this sum.
    /// The bound is where an H100 breaks even.
    pub(crate) fn pays_alone(&self, rows: usize, inputs: usize, outputs: usize) -> bool {
        let share = |least: usize, size: usize| least as f64 / size as f64;
        share(self.min_width, inputs)
            + share(self.min_width, outputs)
            + 0.75 * share(self.min_rows, rows)
            < 1.35
    }
}

/// Runs `function` with FP8 products on this thread, in each [`Linear`](crate::Linear),
/// [sublayer](crate::sublayer), [`Moe`](crate::Moe) and [`grouped_linear`](crate::ops::grouped_linear).
/// Their backward passes follow, wherever they run.
///
/// Each operand is scaled by its own largest value, and sums are f32. A GPU needs compute capability
/// 8.9. The CPU rounds the same way, but gains no speed.
///
/// ```
/// use candle_core::{DType, Device, Module, Tensor};
/// use candle_fused::{Fp8Options, Linear, fp8_autocast};
///
/// let layer = Linear::new(Tensor::eye(16, DType::F32, &Device::Cpu)?, None);
/// let x = Tensor::full(1.1f32, (1, 16), &Device::Cpu)?;
/// let y = fp8_autocast(Fp8Options::new().with_min_size(0, 0), || layer.forward(&x))?;
/// assert_eq!(y.to_vec2::<f32>()?, [[1.125; 16]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
///
/// With `None` for the options it leaves a part of the model out, such as the LM head.
pub fn fp8_autocast<R>(options: impl Into<Option<Fp8Options>>, function: impl FnOnce() -> R) -> R {
    let mode = Mode {
        fp8: options.into(),
        ..Mode::current()
    };
    mode.run(function)
}
