//! linear_divergence: checks, and the pass over the chunks.

use std::sync::Mutex;

use candle_core::{DType, Result, Tensor};

#[cfg(feature = "cuda")]
use super::cuda;
use super::options::{DivergenceOptions, Scoring};
use super::{cpu, reference};
use crate::autograd::dispatch::{has_kernel, run_kernel};
use crate::autograd::mode::is_tracked;
use crate::autograd::operator::Operator;
use crate::backend::check::Check;
use crate::backend::dtype::compute_dtype;
use crate::backend::output::Output;
use crate::kernels::cross_entropy::LinearCrossEntropySaved as Saved;
use crate::kernels::cross_entropy::chunk::LogitGrads;
use crate::kernels::cross_entropy::head::{Head, HeadInputs, HeadLoss};
use crate::kernels::cross_entropy::op::loss_of;
use crate::kernels::cross_entropy::options::Reduction;
use crate::kernels::cross_entropy::targets::{STATS, matrix_shape};
use crate::kernels::linear::linear;

const NAME: &str = "linear_divergence";

#[derive(Clone)]
pub(super) struct LinearDivergence {
    student: [Tensor; 2],
    teacher: [Tensor; 2],
    options: DivergenceOptions,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    ForwardKl,
    ReverseKl,
    /// With the teacher's share of the mixture.
    JensenShannon(f64),
}

/// What a kernel does with a chunk of both models' logits. It returns statistics that start as cross
/// entropy's do, with each row's loss and weight, and any gradient of the student's logits.
#[derive(Clone, Copy)]
pub(super) struct DivergenceChunk<'a> {
    pub kind: Kind,
    pub scorings: [Scoring; 2],
    #[cfg_attr(not(feature = "cuda"), expect(dead_code))]
    pub classes: usize,
    pub mask: Option<&'a Tensor>,
    pub writes_gradient: bool,
    /// For each row. Absent means 1.
    pub dy: Option<&'a Tensor>,
    pub boost: f32,
}

impl LinearDivergence {
    pub fn new(
        student: [&Tensor; 2],
        teacher: [&Tensor; 2],
        options: &DivergenceOptions,
    ) -> Result<Self> {
        const HIDDEN: &str = "the student's hidden";
        let [rows, width] = matrix_shape(NAME, HIDDEN, student[0])?;
        let [vocab_size, _] = matrix_shape(NAME, "the student's weight", student[1])?;
        let [_, teacher_width] = matrix_shape(NAME, "the teacher's hidden", teacher[0])?;
        let check = Check::any(NAME, HIDDEN, student[0]);
        check.parameter(
            "the student's weight",
            Some(student[1]),
            &[vocab_size, width],
        )?;
        check.like_x_but_shaped("the teacher's hidden", teacher[0], &[rows, teacher_width])?;
        check.parameter(
            "the teacher's weight",
            Some(teacher[1]),
            &[vocab_size, teacher_width],
        )?;
        check.tensor("mask", options.mask.as_ref(), &[rows], [DType::U8; 2])?;
        if teacher.into_iter().any(is_tracked) {
            return check.fail(
                "the teacher",
                "be detached, because it gets no gradient",
                "a tracked tensor",
            );
        }
        if width == 0 || teacher_width == 0 {
            return check.fail(
                "both models' widths",
                "be at least 1",
                format!("{width} and {teacher_width}"),
            );
        }
        if vocab_size == 0 && rows > 0 {
            return check.fail("the number of classes", "be at least 1", vocab_size);
        }
        if !(0.0..=1.0).contains(&options.beta) {
            return check.fail("beta", "be between 0 and 1", options.beta);
        }
        if options.chunk_rows == Some(0) {
            return check.fail("chunk_rows", "be at least 1", 0);
        }
        let op = Self {
            student: student.map(Tensor::clone),
            teacher: teacher.map(Tensor::detach),
            options: options.clone(),
        };
        op.scorings()
            .iter()
            .try_for_each(|scoring| scoring.check(&check))?;
        Ok(op)
    }

    /// The forward pass, which for a reduced loss also computes the gradients in `needs_grad`.
    pub fn forward_for(&self, needs_grad: HeadInputs<bool>) -> Result<(Output, Saved)> {
        let loss = if self.rows() == 0 {
            Output::zeros(
                &self.reduction().dims(0),
                self.dtype(),
                self.student[0].device(),
            )?
        } else if self.needs_reference() {
            Output::copy_of(&self.reference()?.0)?
        } else {
            let saved = self.first_sweep(needs_grad)?;
            return Ok((
                loss_of(self.reduction(), &saved.stats, self.dtype())?,
                saved,
            ));
        };
        Ok((loss, self.nothing_saved()?))
    }

    pub fn backward(
        &self,
        dy: &Tensor,
        saved: &Saved,
        needs_grad: HeadInputs<bool>,
    ) -> Result<HeadInputs<Option<Tensor>>> {
        let check = Check::any(NAME, "the student's hidden", &self.student[0]);
        check.tensor(
            "dy",
            Some(dy),
            &self.reduction().dims(self.rows()),
            [self.dtype(); 2],
        )?;
        check.stats(&saved.stats, &[self.rows(), STATS])?;
        let asked = [needs_grad.hidden, needs_grad.weight, false, false];
        let [hidden, weight, ..] = self.dispatch_backward(dy, asked, |_| {
            let gradients = self.scale_gradients(dy, saved, needs_grad)?;
            Ok([gradients.hidden, gradients.weight, None, None])
        })?;
        Ok(HeadInputs { hidden, weight })
    }

    fn nothing_saved(&self) -> Result<Saved> {
        let stats = Tensor::zeros((self.rows(), STATS), self.dtype(), self.student[0].device())?;
        Ok(Saved::without_gradients(stats))
    }

    fn kind(&self) -> Kind {
        match self.options.beta {
            0.0 => Kind::ForwardKl,
            1.0 => Kind::ReverseKl,
            beta => Kind::JensenShannon(beta),
        }
    }

    fn scorings(&self) -> [Scoring; 2] {
        let temperature = self.options.temperature;
        self.options.soft_caps.map(|soft_cap| Scoring {
            temperature,
            soft_cap,
        })
    }

    fn rows(&self) -> usize {
        self.student[0].dims()[0]
    }

    fn dtype(&self) -> DType {
        compute_dtype(self.student[0].dtype())
    }
}

impl HeadLoss for LinearDivergence {
    const NAME: &str = NAME;

    fn head(&self) -> HeadInputs<&Tensor> {
        self.student.each_ref().into()
    }

    fn reduction(&self) -> Reduction {
        self.options.reduction
    }

    /// Reverse KL's gradient grows with the logarithm of a ratio, so it needs more room.
    fn boost(&self) -> f32 {
        if self.student[0].dtype() != DType::F16 {
            return 1.0;
        }
        let room = if self.kind() == Kind::ReverseKl {
            64.0
        } else {
            1024.0
        };
        room * self.options.temperature as f32
    }

    fn sweep(&self, row_dy: Option<&Tensor>, needs_grad: HeadInputs<bool>) -> Result<Saved> {
        let [student, teacher] =
            [&self.student, &self.teacher].map(|[hidden, weight]| Head::new(hidden, weight));
        let (mut student, teacher, mut all_stats) = (student?, teacher?, Vec::new());
        for rows in student.chunks(2, self.options.chunk_rows) {
            let own = |all: Option<&Tensor>| {
                all.map(|all| all.detach().narrow(0, rows.start, rows.len()))
                    .transpose()
            };
            let (mask, dy) = (own(self.options.mask.as_ref())?, own(row_dy)?);
            let chunk = DivergenceChunk {
                kind: self.kind(),
                scorings: self.scorings(),
                classes: self.student[1].dim(0)?,
                mask: mask.as_ref(),
                writes_gradient: needs_grad.hidden || needs_grad.weight,
                dy: dy.as_ref(),
                boost: self.boost(),
            };
            let logits = [student.logits(&rows)?, teacher.logits(&rows)?].map(Output::into_tensor);
            let (stats, dlogits) = run_kernel!(logits[0], divergence(chunk, &logits))?;
            drop(logits);
            all_stats.push(stats.into_tensor());
            if let Some(dlogits) = dlogits {
                student.add_gradients(&rows, &LogitGrads::plain(dlogits), needs_grad)?;
            }
        }
        Ok(Saved {
            stats: Tensor::cat(&all_stats, 0)?,
            gradients: student.into_gradients(),
        })
    }
}

impl Operator<4> for LinearDivergence {
    /// The student's two, then the teacher's, which are here to be watched for updates.
    type PerInput<T> = [T; 4];
    type Saved = Mutex<Saved>;

    fn name(&self) -> &'static str {
        NAME
    }

    fn inputs(&mut self) -> [Option<&mut Tensor>; 4] {
        let ([hidden, weight], [other_hidden, other_weight]) =
            (&mut self.student, &mut self.teacher);
        [hidden, weight, other_hidden, other_weight].map(Some)
    }

    fn needs_reference(&self) -> bool {
        !has_kernel(&self.student[0]) && self.rows() > 0
    }

    fn reference(&self) -> Result<(Tensor, Mutex<Saved>)> {
        let logits = |[hidden, weight]: &[Tensor; 2]| linear(hidden, weight, None);
        let both = [logits(&self.student)?, logits(&self.teacher)?];
        let loss = reference::divergence(self.kind(), self.scorings(), &both, &self.options)?;
        Ok((loss, self.nothing_saved()?.into()))
    }

    fn launch(&self, _: bool) -> Result<(Output, Mutex<Saved>)> {
        let (loss, saved) = self.forward_for(self.student.each_ref().map(is_tracked).into())?;
        Ok((loss, saved.into()))
    }

    fn gradients(
        &self,
        dy: &Tensor,
        _: &Tensor,
        saved: &Mutex<Saved>,
        [hidden, weight, ..]: [bool; 4],
    ) -> Result<[Option<Tensor>; 4]> {
        let gradients = self.backward(dy, &Saved::take(saved), HeadInputs { hidden, weight })?;
        Ok([gradients.hidden, gradients.weight, None, None])
    }
}
