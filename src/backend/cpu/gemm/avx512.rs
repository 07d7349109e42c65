//! The micro-kernel of AVX512-BF16: 8 rows by 48 columns of sums, in 24 registers.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::pack::{Block, SIDE, mask};
use super::packed::Corner;

const ROWS: usize = 8;
const PANELS: usize = 3;

/// `a` has a vector for each line, and `b` one for each word. Their panels are `depth` blocks long.
///
/// # Safety
/// The CPU must have AVX512-BF16, and `c` must be as its type says.
pub(super) unsafe fn multiply(a: &[Block], b: &[Block], depth: usize, c: Corner) {
    for column in (0..c.columns).step_by(PANELS * SIDE) {
        let b = &b[column / SIDE * depth..];
        for row in (0..c.rows).step_by(ROWS) {
            let (a, c) = (&a[row / SIDE * depth..][..depth], c.from(row, column));
            let tile = match c.columns.div_ceil(SIDE) {
                1 => tile::<1>,
                2 => tile::<2>,
                _ => tile::<PANELS>,
            };
            // SAFETY: the caller vouches for it.
            unsafe { tile(a, row % SIDE, b, c) };
        }
    }
}

/// The lines of one panel of `a` from `line` on, times `N` panels of `b`.
///
/// # Safety
/// As above.
#[target_feature(enable = "avx512f,avx512bf16")]
unsafe fn tile<const N: usize>(a: &[Block], line: usize, b: &[Block], c: Corner) {
    assert!(b.len() >= N * a.len() && line + ROWS <= SIDE);
    let mut sums = [[_mm512_setzero_ps(); N]; ROWS];
    for (step, block) in a.iter().enumerate() {
        let words = block[line..].as_ptr().cast::<i32>();
        for word in 0..SIDE {
            // SAFETY: both were checked to have these.
            unsafe {
                let pairs = |vector| transmute::<__m512i, __m512bh>(vector);
                let columns: [_; N] =
                    std::array::from_fn(|n| b.get_unchecked(n * a.len() + step)[word]);
                for (row, sums) in sums.iter_mut().enumerate() {
                    let left = pairs(_mm512_set1_epi32(*words.add(row * SIDE + word)));
                    for (sum, right) in sums.iter_mut().zip(columns) {
                        *sum = _mm512_dpbf16_ps(*sum, left, pairs(right));
                    }
                }
            }
        }
    }
    for (row, sums) in sums.into_iter().enumerate() {
        for (n, mut sum) in sums.into_iter().enumerate() {
            let count = if row < c.rows {
                SIDE.min(c.columns - n * SIDE)
            } else {
                0
            };
            let (to, kept) = (c.from(row, n * SIDE).first, mask(count) as u16);
            // SAFETY: the mask keeps both within `c`.
            unsafe {
                if c.adds {
                    sum = _mm512_add_ps(sum, _mm512_maskz_loadu_ps(kept, to));
                }
                _mm512_mask_storeu_ps(to, kept, sum);
            }
        }
    }
}
