//! What the losses of post-training can be asked for.

use candle_core::{Result, Tensor};

use crate::backend::check::Check;
use crate::kernels::cross_entropy::options::Reduction;

/// Options for [`linear_log_probs_with`](crate::loss::linear_log_probs_with), which has an example.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct LogProbOptions {
    /// What the logits are divided by, after any soft cap.
    pub temperature: f64,
    /// The bound of the logits' soft cap, `cap * tanh(logits / cap)`.
    pub soft_cap: Option<f64>,
    /// Whether each row's entropy is computed too.
    pub entropy: bool,
    /// The target that is ignored, beside `u32::MAX`.
    pub ignore_index: i64,
    /// How many rows of logits exist at once, if not the operator's own choice.
    pub chunk_rows: Option<usize>,
}

impl Default for LogProbOptions {
    fn default() -> Self {
        Self {
            temperature: 1.0,
            soft_cap: None,
            entropy: false,
            ignore_index: -100,
            chunk_rows: None,
        }
    }
}

impl LogProbOptions {
    /// The options of the plain call.
    pub fn new() -> Self {
        Self::default()
    }

    /// Divides the logits by this, as sampling did.
    #[must_use]
    pub fn with_temperature(mut self, temperature: f64) -> Self {
        self.temperature = temperature;
        self
    }

    /// Replaces the logits by `cap * tanh(logits / cap)` first.
    #[must_use]
    pub fn with_soft_cap(mut self, cap: f64) -> Self {
        self.soft_cap = Some(cap);
        self
    }

    /// Also computes each row's entropy, which is differentiable too.
    #[must_use]
    pub fn with_entropy(mut self, entropy: bool) -> Self {
        self.entropy = entropy;
        self
    }

    /// Ignores this target instead of -100. It may be a class.
    #[must_use]
    pub fn with_ignore_index(mut self, index: i64) -> Self {
        self.ignore_index = index;
        self
    }

    /// Fewer rows take less memory, and more time.
    #[must_use]
    pub fn with_chunk_rows(mut self, rows: usize) -> Self {
        self.chunk_rows = Some(rows);
        self
    }
}

/// Chooses the divergence of [`linear_divergence`](crate::loss::linear_divergence), which has an
/// example.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DivergenceOptions {
    /// The teacher's share of the Jensen-Shannon mixture. 0 stands for KL, and 1 for reverse KL.
    pub beta: f64,
    /// What both models' logits are divided by, after any soft cap.
    pub temperature: f64,
    /// The bounds of the student's and the teacher's soft caps.
    pub soft_caps: [Option<f64>; 2],
    /// A u8 for each row, which is 0 for those that are left out.
    pub mask: Option<Tensor>,
    /// How the rows' divergences become the result.
    pub reduction: Reduction,
    /// How many rows of logits exist at once, if not the operator's own choice.
    pub chunk_rows: Option<usize>,
}

impl DivergenceOptions {
    /// `KL(teacher || student)`, the usual loss of distillation.
    pub fn kl() -> Self {
        Self::jensen_shannon(0.0)
    }

    /// `KL(student || teacher)`.
    pub fn reverse_kl() -> Self {
        Self::jensen_shannon(1.0)
    }

    /// `beta KL(teacher || m) + (1 - beta) KL(student || m)`, with the mixture
    /// `m = beta teacher + (1 - beta) student`. As in TRL and Liger-Kernel, a `beta` of 0 gives
    /// [`Self::kl`], and 1 gives [`Self::reverse_kl`].
    pub fn jensen_shannon(beta: f64) -> Self {
        Self {
            beta,
            temperature: 1.0,
            soft_caps: [None; 2],
            mask: None,
            reduction: Reduction::Mean,
            chunk_rows: None,
        }
    }

    /// Divides both models' logits by this. The loss is not multiplied by its square.
    #[must_use]
    pub fn with_temperature(mut self, temperature: f64) -> Self {
        self.temperature = temperature;
        self
    }

    /// Replaces a model's logits by `cap * tanh(logits / cap)` first.
    #[must_use]
    pub fn with_soft_caps(mut self, student: Option<f64>, teacher: Option<f64>) -> Self {
        self.soft_caps = [student, teacher];
        self
    }

    /// Leaves out the rows where this u8 vector is 0, also from a mean.
    #[must_use]
    pub fn with_mask(mut self, mask: Tensor) -> Self {
        self.mask = Some(mask);
        self
    }

    /// Chooses how the rows' divergences become the result.
    #[must_use]
    pub fn with_reduction(mut self, reduction: Reduction) -> Self {
        self.reduction = reduction;
        self
    }

    /// Fewer rows take less memory, and more time.
    #[must_use]
    pub fn with_chunk_rows(mut self, rows: usize) -> Self {
        self.chunk_rows = Some(rows);
        self
    }
}

/// What turns logits into the scores of a softmax.
#[derive(Clone, Copy)]
pub(super) struct Scoring {
    pub temperature: f64,
    pub soft_cap: Option<f64>,
}

impl Scoring {
    pub fn check(self, check: &Check) -> Result<()> {
        let is_valid = |value: f64| value > 0.0 && (value as f32).is_normal();
        for (name, value) in [
            ("temperature", Some(self.temperature)),
            ("soft_cap", self.soft_cap),
        ] {
            if let Some(value) = value.filter(|&value| !is_valid(value)) {
                return check.fail(name, "be finite and positive", value);
            }
        }
        Ok(())
    }
}
