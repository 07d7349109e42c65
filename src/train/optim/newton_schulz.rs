//! The Newton-Schulz iteration, which moves a matrix's singular values towards 1, as a list of products.
//!
//! A step is `x = (a + b r + c r^2) x` with the Gram matrix `r = x x^T`, taken over the shorter side. The
//! polynomials in `r` commute, so for a long matrix several steps can stay among the small squares, and
//! multiply `x` once (Gram Newton-Schulz). Rounding gives `r` negative eigenvalues, which grow with each
//! step, so it is computed from `x` again after two steps, and then after every three.

use std::mem::swap;

use candle_core::{Context, Result, Tensor};

use crate::backend::dtype::compute_dtype;
use crate::kernels::matmul::{Dest, Operand};

#[derive(Clone, Copy)]
pub(super) struct NewtonSchulz {
    pub coefficients: [f64; 3],
    pub steps: usize,
}

/// A place for a matrix. The first [`RECTANGLES`] have the input's shape, and the input starts in 0.
/// The rest are symmetric, of its shorter side.
pub(super) type Slot = usize;
pub(super) const RECTANGLES: usize = 2;
pub(super) const SLOTS: usize = 6;

pub(super) enum Instruction {
    Product(Product),
    /// Adds this to the diagonal.
    AddIdentity(Slot, f64),
}

/// `result = scale * factors[0] factors[1] + weight * addend`.
pub(super) struct Product {
    pub result: Slot,
    /// Each with whether it is transposed.
    pub factors: [(Slot, bool); 2],
    pub scale: f64,
    pub addend: Option<(Slot, f64)>,
}

#[derive(Default)]
struct Program(Vec<Instruction>);

impl Program {
    fn product(
        &mut self,
        result: Slot,
        factors: [(Slot, bool); 2],
        scale: f64,
        addend: Option<(Slot, f64)>,
    ) {
        self.0.push(Instruction::Product(Product {
            result,
            factors,
            scale,
            addend,
        }));
    }

    /// `result = (a + z) other`. Rounding leaves these not quite symmetric, and to read one transposed
    /// would make that error grow with each step.
    fn shifted_product(&mut self, result: Slot, (a, z): (f64, Slot), other: Slot) {
        self.product(result, [(z, false), (other, false)], 1.0, Some((other, a)));
    }
}

impl NewtonSchulz {
    pub const USUAL_COEFFICIENTS: [f64; 3] = [3.4445, -4.775, 2.0315];

    /// The instructions for a matrix of this shape, and the slot of their result.
    pub fn program(self, [rows, columns]: [usize; 2]) -> (Vec<Instruction>, Slot) {
        let ([a, b, c], is_tall) = (self.coefficients, rows > columns);
        // It saves work only past this ratio, and is known to be stable only with these coefficients.
        let stays_among_squares = 2 * rows.max(columns) > 3 * rows.min(columns)
            && self.coefficients == Self::USUAL_COEFFICIENTS;
        let [mut x, mut next_x, gram, mut z, mut spare, mut all] = std::array::from_fn(|slot| slot);
        let (mut program, mut done) = (Program::default(), 0);
        while done < self.steps {
            let most = match (stays_among_squares, done) {
                (false, _) => 1,
                (true, 0) => 2,
                (true, _) => 3,
            };
            let steps = most.min(self.steps - done);
            program.product(gram, [(x, is_tall), (x, !is_tall)], 1.0, None);
            for step in 0..steps {
                program.product(z, [(gram, false); 2], c, Some((gram, b)));
                if step + 1 < steps {
                    program.shifted_product(spare, (a, z), gram);
                    program.shifted_product(gram, (a, z), spare);
                }
                // `all` is the product of the steps' polynomials so far.
                if step == 0 {
                    swap(&mut all, &mut z);
                    program
                        .0
                        .extend((steps > 1).then_some(Instruction::AddIdentity(all, a)));
                } else {
                    program.shifted_product(spare, (a, z), all);
                    swap(&mut all, &mut spare);
                }
            }
            let factors = match is_tall {
                true => [(x, false), (all, true)],
                false => [(all, false), (x, false)],
            };
            program.product(next_x, factors, 1.0, (steps == 1).then_some((x, a)));
            swap(&mut x, &mut next_x);
            done += steps;
        }
        (program.0, x)
    }

    /// Runs the program on `matrix`, whose norm is at most 1. As on a GPU, each result is rounded once to
    /// its dtype.
    pub fn run(self, matrix: Tensor) -> Result<Tensor> {
        let ((rows, columns), dtype) = (matrix.dims2()?, matrix.dtype());
        let ((program, last), side) = (self.program([rows, columns]), rows.min(columns));
        let wide = compute_dtype(dtype);
        let mut slots: [Option<Tensor>; SLOTS] = Default::default();
        slots[0] = Some(matrix);
        for instruction in program {
            let read = |slot: Slot| slots[slot].as_ref().context("a slot is empty");
            let (slot, value) = match instruction {
                Instruction::AddIdentity(slot, times) => {
                    let identity = Tensor::eye(side, wide, read(slot)?.device())?;
                    (slot, (identity * times)?.add(&read(slot)?.to_dtype(wide)?)?)
                }
                Instruction::Product(product) => {
                    let [a, b] = product.factors.map(|(slot, is_transposed)| {
                        let operand = Operand::new(read(slot)?, dtype)?;
                        Result::Ok(if is_transposed { operand.t() } else { operand })
                    });
                    let dest = match product.addend {
                        Some((slot, weight)) => {
                            Dest::AddResidual((read(slot)?.to_dtype(wide)? * weight)?)
                        }
                        None if product.result < RECTANGLES => Dest::New(vec![rows, columns], wide),
                        None => Dest::New(vec![side; 2], wide),
                    };
                    let value = a?.times(&b?).scaled(product.scale).run(dest)?;
                    (product.result, value.into_tensor())
                }
            };
            slots[slot] = Some(value.to_dtype(dtype)?);
        }
        slots[last].take().context("a slot is empty")
    }
}

#[cfg(test)]
mod tests {
    use candle_core::{DType, Device};

    use super::*;

    /// PyTorch's bf16 is off by 0.015 on these.
    #[test]
    fn the_f16_of_a_gpu_stays_near_f64() -> Result<()> {
        let iteration = NewtonSchulz {
            coefficients: NewtonSchulz::USUAL_COEFFICIENTS,
            steps: 5,
        };
        let norm = |matrix: &Tensor| matrix.sqr()?.sum_all()?.sqrt()?.to_scalar::<f64>();
        for (rows, columns) in [(17, 101), (101, 17), (64, 256), (33, 35)] {
            let values = (0..rows * columns).map(|i| ((i * i) as f64).sin());
            let matrix = Tensor::from_iter(values, &Device::Cpu)?.reshape((rows, columns))?;
            let matrix = (&matrix / norm(&matrix)?)?;
            let [half, exact] = [DType::F16, DType::F64]
                .map(|dtype| iteration.run(matrix.to_dtype(dtype)?)?.to_dtype(DType::F64));
            let exact = exact?;
            let error = norm(&(half? - &exact)?)? / norm(&exact)?;
            assert!(error < 0.006, "{rows} x {columns}: {error}");
        }
        Ok(())
    }
}
