//! Packs an operand into blocks of 16 lines by 16 words, which is one AMX tile.
//!
//! A word is two bf16 that are adjacent along K, which is what both instructions multiply.

use std::arch::x86_64::*;
use std::mem::transmute;
use std::ops::Range;

use half::bf16;

use super::Strided;

/// The lines of a block, and the words of each.
pub(super) const SIDE: usize = 16;
pub(super) const BLOCK_K: usize = 2 * SIDE;

pub(super) type Block = [__m512i; SIDE];

/// An element as it is stored. Both loads give bf16, fill up with zeros beyond `count`, and read no further.
pub(crate) trait Stored: Copy {
    /// # Safety
    /// The CPU must have AVX512-BF16, and `from` so many elements, up to 16.
    unsafe fn load_16(from: *const Self, count: usize) -> __m256i;

    /// # Safety
    /// As above, for up to 32 elements.
    unsafe fn load_32(from: *const Self, count: usize) -> __m512i;
}

#[inline(always)]
pub(super) fn mask(count: usize) -> u32 {
    ((1u64 << count) - 1) as u32
}

impl Stored for f32 {
    #[inline(always)]
    unsafe fn load_16(from: *const Self, count: usize) -> __m256i {
        // SAFETY: the caller vouches for it.
        unsafe {
            transmute(_mm512_cvtneps_pbh(_mm512_maskz_loadu_ps(
                mask(count) as u16,
                from,
            )))
        }
    }

    #[inline(always)]
    unsafe fn load_32(from: *const Self, count: usize) -> __m512i {
        // SAFETY: the caller vouches for it.
        unsafe {
            let low = _mm512_maskz_loadu_ps(mask(count) as u16, from);
            let high = _mm512_maskz_loadu_ps((mask(count) >> SIDE) as u16, from.wrapping_add(SIDE));
            transmute(_mm512_cvtne2ps_pbh(high, low))
        }
    }
}

impl Stored for bf16 {
    #[inline(always)]
    unsafe fn load_16(from: *const Self, count: usize) -> __m256i {
        // SAFETY: the caller vouches for it.
        unsafe { _mm256_maskz_loadu_epi16(mask(count) as u16, from.cast()) }
    }

    #[inline(always)]
    unsafe fn load_32(from: *const Self, count: usize) -> __m512i {
        // SAFETY: the caller vouches for it.
        unsafe { _mm512_maskz_loadu_epi16(mask(count), from.cast()) }
    }
}

/// Four times, the rows of the two halves are interleaved. That moves a bit of the row's index to the column's.
#[target_feature(enable = "avx512f")]
fn transpose(block: &mut Block) {
    let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
    let mut rows = *block;
    for _ in 0..4 {
        let before = rows;
        for i in 0..SIDE / 2 {
            rows[2 * i] = _mm512_permutex2var_epi32(before[i], low, before[i + SIDE / 2]);
            rows[2 * i + 1] = _mm512_permutex2var_epi32(before[i], high, before[i + SIDE / 2]);
        }
    }
    *block = rows;
}

/// Fills `blocks` with panels of 16 of the matrix's rows, its `lines`, each of which runs along `k`. A vector of
/// a block is a line if `by_line`, and otherwise a word of every line.
///
/// # Safety
/// The CPU must have AVX512-BF16, and the matrix these rows and columns.
#[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512bf16,bmi2")]
pub(super) unsafe fn pack<T: Stored>(
    Strided(values, [across, along]): Strided<T>,
    [lines, k]: [Range<usize>; 2],
    by_line: bool,
    blocks: &mut [Block],
) {
    let depth = k.len().div_ceil(BLOCK_K);
    let at = |line: usize, k: usize| values.as_ptr().wrapping_add(line * across + k * along);
    let mut fill = |panel: usize, step: usize| {
        let (line, first) = (lines.start + panel * SIDE, k.start + step * BLOCK_K);
        let (height, length) = (SIDE.min(lines.end - line), BLOCK_K.min(k.end - first));
        let block = &mut blocks[panel * depth + step];
        // SAFETY: the counts keep every load within the lines and K.
        unsafe {
            if along == 1 {
                for (i, vector) in block.iter_mut().enumerate() {
                    *vector = T::load_32(at(line + i, first), if i < height { length } else { 0 });
                }
            } else {
                let load = |offset: usize| {
                    _mm512_cvtepu16_epi32(T::load_16(
                        at(line, first + offset),
                        if offset < length { height } else { 0 },
                    ))
                };
                for (i, vector) in block.iter_mut().enumerate() {
                    *vector =
                        _mm512_or_si512(load(2 * i), _mm512_slli_epi32::<16>(load(2 * i + 1)));
                }
            }
        }
        if (along == 1) != by_line {
            transpose(block);
        }
    };
    // The inner loop follows the source's rows, which the prefetcher then sees.
    let panels = lines.len().div_ceil(SIDE);
    let [outer, inner] = if along == 1 {
        [panels, depth]
    } else {
        [depth, panels]
    };
    for i in 0..outer {
        for j in 0..inner {
            let [panel, step] = if along == 1 { [i, j] } else { [j, i] };
            fill(panel, step);
        }
    }
}
