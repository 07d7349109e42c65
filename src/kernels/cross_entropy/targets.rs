//! Checked targets and options, and what the kernels of both devices share.

use candle_core::{Result, Tensor};

use super::options::{CrossEntropyOptions, Reduction};
use crate::autograd::mode::is_tracked;
use crate::backend::check::{Check, fail};
use crate::backend::dtype::compute_dtype;

/// The columns of a row's statistics; see [`forward::cross_entropy`](crate::forward::cross_entropy).
pub(crate) const STATS: usize = 5;

/// What a target asks for. The values are those of cuda/cross_entropy/cross_entropy.cu.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    Class = 0,
    /// The maximum of u8 or i64, if that is no class. As in candle-nn it adds nothing, but counts
    /// towards the mean.
    Nothing = -1,
    /// Out of range, which only a GPU lets pass.
    Bad = -2,
    Ignored = -3,
}

#[derive(Clone, Copy)]
pub(crate) struct Objective<'a> {
    pub name: &'static str,
    pub targets: &'a Tensor,
    pub classes: usize,
    pub options: &'a CrossEntropyOptions,
}

/// What a row's gradient is multiplied by: `scale * dy`, over the total weight for a mean.
#[derive(Clone, Copy)]
pub(crate) struct Incoming<'a> {
    /// A scalar, or one for each row. Absent means 1.
    pub dy: Option<&'a Tensor>,
    /// The statistics of all rows, for a mean.
    pub mean_of: Option<&'a Tensor>,
    pub scale: f32,
}

impl<'a> Incoming<'a> {
    pub const ONE: Self = Self {
        dy: None,
        mean_of: None,
        scale: 1.0,
    };

    pub fn of(reduction: Reduction, dy: Option<&'a Tensor>, stats: &'a Tensor) -> Self {
        Self {
            dy,
            mean_of: (reduction == Reduction::Mean).then_some(stats),
            scale: 1.0,
        }
    }
}

pub(crate) fn matrix_shape(
    operator: &'static str,
    name: &'static str,
    x: &Tensor,
) -> Result<[usize; 2]> {
    Check::float(operator, name, x)?;
    match *x.dims() {
        [rows, columns] => Ok([rows, columns]),
        _ => fail(
            operator,
            name,
            "have rank 2",
            format!("shape {:?}", x.dims()),
        ),
    }
}

impl<'a> Objective<'a> {
    /// `check` is for `x`, the operator's main input.
    pub fn new(
        name: &'static str,
        check: &Check,
        x: &Tensor,
        [rows, classes]: [usize; 2],
        targets: &'a Tensor,
        options: &'a CrossEntropyOptions,
    ) -> Result<Self> {
        check.integers("targets", targets)?;
        check.tensor("targets", Some(targets), &[rows], [targets.dtype(); 2])?;
        if classes == 0 && rows > 0 {
            return check.fail("the number of classes", "be at least 1", classes);
        }
        let weights = options.class_weights.as_ref();
        check.tensor(
            "class_weights",
            weights,
            &[classes],
            [x.dtype(), compute_dtype(x.dtype())],
        )?;
        if weights.is_some_and(is_tracked) {
            return check.fail(
                "class_weights",
                "be detached, because they get no gradient",
                "a tracked tensor",
            );
        }
        if !(0.0..=1.0).contains(&options.label_smoothing) {
            return check.fail(
                "label_smoothing",
                "be between 0 and 1",
                options.label_smoothing,
            );
        }
        if !(options.z_loss >= 0.0 && (options.z_loss as f32).is_finite()) {
            return check.fail("z_loss", "be finite and not negative", options.z_loss);
        }
        if let Some(cap) = options
            .soft_cap
            .filter(|&cap| !(cap > 0.0 && (cap as f32).is_normal()))
        {
            return check.fail("soft_cap", "be finite and positive", cap);
        }
        if options.chunk_rows == Some(0) {
            return check.fail("chunk_rows", "be at least 1", 0);
        }
        Ok(Self {
            name,
            targets,
            classes,
            options,
        })
    }

    pub fn rows(self) -> usize {
        self.targets.elem_count()
    }

    pub fn loss_dims(self) -> Vec<usize> {
        self.options.reduction.dims(self.rows())
    }

    /// The weights that label smoothing gives the target, and every class.
    pub fn target_weights(self) -> [f64; 2] {
        let smoothing = self.options.label_smoothing;
        [1.0 - smoothing, smoothing / self.classes as f64]
    }

    /// Whether the GPU's kernels must cap or smooth.
    #[cfg(feature = "cuda")]
    pub fn is_general(self) -> bool {
        self.options.soft_cap.is_some() || self.options.label_smoothing > 0.0
    }
}
