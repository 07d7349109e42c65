//! The loops around the micro-kernels. A part of `b` stays in L2 while strips of `a` pass through L1.
//!
//! A result's bits depend on K and on the kernel alone, not on how its rows and columns are cut into calls.

use std::arch::x86_64::__cpuid_count;
use std::cell::RefCell;
use std::sync::LazyLock;

use super::pack::{BLOCK_K, Block, SIDE, Stored, pack};
use super::{Strided, amx, avx512, check};
use crate::backend::cpu::InstructionSet;

/// The most blocks along K, and the most columns, of a part of `b`.
const DEPTH: usize = 20;
const COLUMNS: usize = 576;
const STRIP: usize = 2 * SIDE;

/// Only a CPU that has the instruction yields one.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Bf16Kernel {
    is_amx: bool,
}

/// So many rows and columns of a result, which a micro-kernel sets or `adds` to. All of them must be
/// writable, and used by nothing else.
#[derive(Clone, Copy)]
pub(super) struct Corner {
    pub first: *mut f32,
    pub stride: usize,
    pub rows: usize,
    pub columns: usize,
    pub adds: bool,
}

impl Corner {
    #[inline(always)]
    pub fn from(self, row: usize, column: usize) -> Self {
        Self {
            first: self.first.wrapping_add(row * self.stride + column),
            rows: self.rows.saturating_sub(row),
            columns: self.columns - column,
            ..self
        }
    }
}

impl Bf16Kernel {
    /// The fastest is last.
    fn available() -> Vec<Self> {
        let has_dot_product =
            is_x86_feature_detected!("avx512bf16") && is_x86_feature_detected!("avx512vl");
        let all = [
            (false, has_dot_product),
            (true, has_dot_product && amx::request()),
        ];
        all.into_iter()
            .filter_map(|(is_amx, is_there)| is_there.then_some(Self { is_amx }))
            .collect()
    }

    /// `None` where widening is faster, as for a product so thin that packing would be most of it.
    pub fn for_shape([m, n, k]: [usize; 3]) -> Option<Self> {
        static CHOSEN: LazyLock<Option<Bf16Kernel>> = LazyLock::new(|| {
            // On Intel's cores the dot product has half the speed of f32's FMA.
            let is_amd = __cpuid_count(0, 0).ebx == u32::from_le_bytes(*b"Auth");
            let all = InstructionSet::is_detected().then(Bf16Kernel::available);
            all?.pop().filter(|kernel| kernel.is_amx || is_amd)
        });
        (m.min(n) > 4 && k >= BLOCK_K / 2)
            .then(|| *CHOSEN)
            .flatten()
    }

    /// As [`multiply`](super::multiply). K is not 0.
    pub fn multiply<T: Stored>(
        self,
        shape @ [m, n, k]: [usize; 3],
        factors @ [a, b]: [Strided<T>; 2],
        (result, stride): (&mut [f32], usize),
        adds: bool,
    ) {
        thread_local!(static BLOCKS: RefCell<Vec<Block>> = const { RefCell::new(Vec::new()) });
        check(shape, &factors, result, stride);
        assert!(a.1.contains(&1) && b.1.contains(&1));
        let c = Corner {
            first: result.as_mut_ptr(),
            stride,
            rows: m,
            columns: n,
            adds,
        };
        let run = if self.is_amx {
            amx::multiply
        } else {
            avx512::multiply
        };
        // Equal parts, so that none is too small to pay for its packing.
        let even = |whole: usize, most: usize, unit: usize| {
            whole.div_ceil(whole.div_ceil(most)).next_multiple_of(unit)
        };
        let (step, width) = (
            even(k, DEPTH * BLOCK_K, BLOCK_K),
            even(n, COLUMNS, 3 * STRIP),
        );
        // SAFETY: zeros are a block, the CPU has the instructions, and the shapes have been checked.
        BLOCKS.with_borrow_mut(|blocks| unsafe {
            blocks.resize((STRIP + COLUMNS) / SIDE * DEPTH, std::mem::zeroed());
            let (of_a, of_b) = blocks.split_at_mut(STRIP / SIDE * DEPTH);
            let _tiles = self.is_amx.then(|| amx::Tiles::configure());
            for column in (0..n).step_by(width) {
                let columns = width.min(n - column);
                for first in (0..k).step_by(step) {
                    let (part, adds) = (first..k.min(first + step), adds || first > 0);
                    pack(b.t(), [column..column + columns, part.clone()], false, of_b);
                    for row in (0..m).step_by(STRIP) {
                        let rows = STRIP.min(m - row);
                        pack(a, [row..row + rows, part.clone()], true, of_a);
                        let corner = Corner {
                            rows,
                            columns,
                            adds,
                            ..c.from(row, column)
                        };
                        run(of_a, of_b, part.len().div_ceil(BLOCK_K), corner);
                    }
                }
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use half::bf16;

    use super::*;

    /// Small whole numbers, whose sums are exact. The rows' padding is NaN.
    fn matrix(rows: usize, columns: usize, is_transposed: bool) -> (Vec<f32>, [usize; 2]) {
        let strides = if is_transposed {
            [1, rows + 3]
        } else {
            [columns + 3, 1]
        };
        let mut values = vec![f32::NAN; (rows - 1) * strides[0] + (columns - 1) * strides[1] + 1];
        for (i, j) in (0..rows).flat_map(|i| (0..columns).map(move |j| (i, j))) {
            values[i * strides[0] + j * strides[1]] = ((i * 7 + j * j + i * j) % 19) as f32 - 9.0;
        }
        (values, strides)
    }

    #[test]
    fn each_kernel_of_this_cpu_is_exact_at_every_edge() {
        let shapes = [
            [1, 1, 1],
            [8, 16, 32],
            [33, 47, 31],
            [64, 96, 65],
            [17, 600, 33],
            [40, 70, 1301],
        ];
        for kernel in Bf16Kernel::available() {
            for (shape @ [m, n, k], layout) in shapes
                .into_iter()
                .flat_map(|shape| (0..8).map(move |i| (shape, i)))
            {
                let (a, b, adds) = (
                    matrix(m, k, layout & 1 > 0),
                    matrix(k, n, layout & 2 > 0),
                    layout & 4 > 0,
                );
                let (before, [stride, _]) = matrix(m, n, false);
                let mut expected = before.clone();
                for (i, j) in (0..m).flat_map(|i| (0..n).map(move |j| (i, j))) {
                    let term =
                        |l: usize| a.0[i * a.1[0] + l * a.1[1]] * b.0[l * b.1[0] + j * b.1[1]];
                    let start = if adds { before[i * stride + j] } else { 0.0 };
                    expected[i * stride + j] = (0..k).map(term).fold(start, |sum, term| sum + term);
                }
                let halves = [&a, &b]
                    .map(|(values, _)| Vec::from_iter(values.iter().copied().map(bf16::from_f32)));
                let mut results = [before.clone(), before];
                let wide = [Strided(&a.0[..], a.1), Strided(&b.0[..], b.1)];
                kernel.multiply(shape, wide, (&mut results[0], stride), adds);
                let narrow = [Strided(&halves[0][..], a.1), Strided(&halves[1][..], b.1)];
                kernel.multiply(shape, narrow, (&mut results[1], stride), adds);
                let is_same = |(got, expected): (&f32, &f32)| {
                    got == expected || (got.is_nan() && expected.is_nan())
                };
                let is_right = results
                    .iter()
                    .all(|result| result.iter().zip(&expected).all(is_same));
                assert!(is_right, "{kernel:?} {shape:?} {layout}");
            }
        }
    }

    #[test]
    fn f32_is_rounded_to_the_nearest_even() {
        let values = [
            1.003_906_3,
            1.011_718_8,
            -1.004,
            f32::MAX,
            f32::INFINITY,
            f32::from_bits(0x7f80_0001),
            0.0,
        ];
        for kernel in Bf16Kernel::available() {
            for strides in [[1, 1], [1, 7]] {
                let mut got = [0.0; 7];
                kernel.multiply(
                    [7, 1, 1],
                    [Strided(&values, strides), Strided(&[1.0], [1, 1])],
                    (&mut got, 1),
                    false,
                );
                let expected = values.map(|value| bf16::from_f32(value).to_f32());
                assert_eq!(format!("{got:?}"), format!("{expected:?}"));
            }
        }
    }
}
