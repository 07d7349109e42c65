//! A thread's f32 matrices, and their products.

use std::ops::Range;

use candle_core::DType;

use crate::backend::cpu::floats::padded_stride;
use crate::backend::cpu::{Element, gemm};

#[derive(Default)]
pub(super) struct Matrix {
    values: Vec<f32>,
    rows: usize,
    columns: usize,
    stride: usize,
}

#[derive(Clone, Copy)]
pub(super) struct View<'a> {
    values: &'a [f32],
    dims: [usize; 2],
    strides: [usize; 2],
}

impl Matrix {
    /// Leaves any values in it.
    pub fn reshape(&mut self, rows: usize, columns: usize) {
        let stride = if columns > 128 {
            padded_stride(columns)
        } else {
            columns
        };
        (self.rows, self.columns, self.stride) = (rows, columns, stride);
        self.values
            .resize(self.values.len().max(rows * stride), 0.0);
    }

    pub fn zero(&mut self, rows: usize, columns: usize) {
        self.values.clear();
        self.reshape(rows, columns);
    }

    pub fn transpose_from(&mut self, other: &Self) {
        const BAND: usize = 16;
        self.reshape(other.columns, other.rows);
        for first in (0..other.rows).step_by(BAND) {
            let band = &other.values[first * other.stride..other.rows * other.stride];
            for column in 0..other.columns {
                let to = self.row_mut(column)[first..].iter_mut().take(BAND);
                to.zip(band.chunks_exact(other.stride))
                    .for_each(|(to, row)| *to = row[column]);
            }
        }
    }

    /// `other` has the same shape.
    pub fn add(&mut self, other: &Self) {
        self.values
            .iter_mut()
            .zip(&other.values)
            .for_each(|(sum, term)| *sum += term);
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> &[f32] {
        &self.values[row * self.stride..][..self.columns]
    }

    #[inline(always)]
    pub fn row_mut(&mut self, row: usize) -> &mut [f32] {
        &mut self.values[row * self.stride..][..self.columns]
    }

    pub fn view(&self) -> View<'_> {
        self.rows(&(0..self.rows))
    }

    pub fn rows(&self, rows: &Range<usize>) -> View<'_> {
        self.part(rows, &(0..self.columns))
    }

    pub fn columns(&self, columns: &Range<usize>) -> View<'_> {
        self.part(&(0..self.rows), columns)
    }

    fn part(&self, rows: &Range<usize>, columns: &Range<usize>) -> View<'_> {
        assert!(rows.end <= self.rows && columns.end <= self.columns);
        View {
            values: &self.values[rows.start * self.stride + columns.start..],
            dims: [rows.len(), columns.len()],
            strides: [self.stride, 1],
        }
    }
}

impl View<'_> {
    pub fn transposed(mut self) -> Self {
        self.dims.reverse();
        self.strides.reverse();
        self
    }
}

/// Writes `a b` to the rows of `to` from `first` on, or `adds` it there.
pub(super) fn multiply(to: &mut Matrix, first: usize, adds: bool, a: View, b: View) {
    product(to, first, adds, [a, b], false);
}

/// Sets `to` to the product of two inputs. They were widened from `T`, so bf16's instructions round nothing.
pub(super) fn multiply_inputs<T: Element>(to: &mut Matrix, a: View, b: View) {
    product(to, 0, false, [a, b], T::DTYPE == DType::BF16);
}

fn product(to: &mut Matrix, first: usize, adds: bool, [a, b]: [View; 2], in_bf16: bool) {
    let ([height, k], width) = (a.dims, to.columns);
    assert!(first + height <= to.rows && b.dims == [k, width]);
    let factors = [a, b].map(|view| gemm::Strided(view.values, view.strides));
    let result = (&mut to.values[first * to.stride..], to.stride);
    gemm::multiply([height, width, k], factors, result, adds, in_bf16);
}
