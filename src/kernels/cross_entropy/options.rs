//! What the cross entropies can be asked for.

use candle_core::Tensor;

/// How the rows' losses become the result.
///
/// ```
/// # use candle_core::{DType, Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::{loss, CrossEntropyOptions, loss::Reduction};
/// let logits = Tensor::zeros((2, 2), DType::F32, &Device::Cpu)?;
/// let targets = Tensor::new(&[1i64, -100], &Device::Cpu)?;
/// let options = CrossEntropyOptions::new().with_reduction(Reduction::None);
/// assert_eq!(to_vec1_round(&loss::cross_entropy_with(&logits, &targets, &options)?, 3)?, [0.693, 0.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduction {
    /// Their sum, over the sum of their targets' class weights; 0 if that is 0.
    #[default]
    Mean,
    /// Their sum.
    Sum,
    /// One for each row, 0 where the target is ignored.
    None,
}

impl Reduction {
    /// The result's shape.
    pub(crate) fn dims(self, rows: usize) -> Vec<usize> {
        match self {
            Self::None => vec![rows],
            _ => Vec::new(),
        }
    }
}

/// Options for [`cross_entropy_with`](super::cross_entropy_with) and
/// [`linear_cross_entropy_with`](super::linear_cross_entropy_with).
///
/// ```
/// # use candle_core::{DType, Device, Tensor, test_utils::to_vec0_round};
/// # use candle_fused::{loss, CrossEntropyOptions};
/// let logits = Tensor::zeros((1, 2), DType::F32, &Device::Cpu)?;
/// let targets = Tensor::new(&[1u32], &Device::Cpu)?;
/// let options = CrossEntropyOptions::new().with_label_smoothing(0.1).with_z_loss(1.);
/// // ln(2) + ln(2)^2
/// assert_eq!(to_vec0_round(&loss::cross_entropy_with(&logits, &targets, &options)?, 3)?, 1.174);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CrossEntropyOptions {
    /// The target that is ignored, beside `u32::MAX`.
    pub ignore_index: i64,
    /// A weight for each class.
    pub class_weights: Option<Tensor>,
    /// The share of the target that is spread over all classes.
    pub label_smoothing: f64,
    /// The factor of `logsumexp(row)^2` in a row's loss.
    pub z_loss: f64,
    /// The bound of the logits' soft cap, `cap * tanh(logits / cap)`.
    pub soft_cap: Option<f64>,
    /// How the rows' losses become the result.
    pub reduction: Reduction,
    /// Whether half-precision logits give an f32 loss. `linear_cross_entropy` always does.
    pub f32_output: bool,
    /// How many rows of logits `linear_cross_entropy` holds at once, if not its own choice.
    pub chunk_rows: Option<usize>,
}

impl Default for CrossEntropyOptions {
    fn default() -> Self {
        Self {
            ignore_index: -100,
            class_weights: None,
            label_smoothing: 0.0,
            z_loss: 0.0,
            soft_cap: None,
            reduction: Reduction::Mean,
            f32_output: false,
            chunk_rows: None,
        }
    }
}

impl CrossEntropyOptions {
    /// The options of the plain calls.
    pub fn new() -> Self {
        Self::default()
    }

    /// Ignores this target instead of -100. It may be a class.
    #[must_use]
    pub fn with_ignore_index(mut self, index: i64) -> Self {
        self.ignore_index = index;
        self
    }

    /// Weighs each class's terms, as PyTorch does. The weights get no gradient, so they must not be
    /// tracked.
    #[must_use]
    pub fn with_class_weights(mut self, weights: Tensor) -> Self {
        self.class_weights = Some(weights);
        self
    }

    /// Moves this share of the target, from 0 to 1, evenly to all classes.
    #[must_use]
    pub fn with_label_smoothing(mut self, share: f64) -> Self {
        self.label_smoothing = share;
        self
    }

    /// Adds `factor * logsumexp(row)^2`, times the target's class weight, to each row's loss.
    #[must_use]
    pub fn with_z_loss(mut self, factor: f64) -> Self {
        self.z_loss = factor;
        self
    }

    /// Replaces the logits by `cap * tanh(logits / cap)` first.
    #[must_use]
    pub fn with_soft_cap(mut self, cap: f64) -> Self {
        self.soft_cap = Some(cap);
        self
    }

    /// Chooses how the rows' losses become the result.
    #[must_use]
    pub fn with_reduction(mut self, reduction: Reduction) -> Self {
        self.reduction = reduction;
        self
    }

    /// Keeps the loss of half-precision logits in f32.
    #[must_use]
    pub fn with_f32_output(mut self, f32_output: bool) -> Self {
        self.f32_output = f32_output;
        self
    }

    /// Fewer rows take less memory, and more time.
    #[must_use]
    pub fn with_chunk_rows(mut self, rows: usize) -> Self {
        self.chunk_rows = Some(rows);
        self
    }
}
