//! Stochastic rounding, and the codes of 8-bit moments. cuda/optim/rounding.cuh has the same for the GPU.
//!
//! Element `i` takes word `i` of a Philox stream: the low half for its value, and the high half for its
//! moments. The stream is the variable's step, so a run repeats and resumes without any saved state.
//!
//! An 8-bit moment lies on one grid, the f32 numbers with three bits of mantissa, whose index is its
//! level. A block keeps its top level, and a code counts down from there. As the grid never moves, a new
//! top rounds nothing.

use candle_core::DType;

use crate::backend::rng::{BATCH_WORDS, RandomKey};

/// The elements that share a top.
pub(super) const BLOCK: usize = 128;
const SIGN: u32 = 1 << 31;
const LEVEL_SHIFT: u32 = 20;

/// Where an element's noise comes from.
#[derive(Clone, Copy)]
pub(super) struct Noise {
    key: RandomKey,
    /// The variable's element that a tensor begins with.
    first: usize,
}

impl Noise {
    /// For a variable's step of this number.
    pub fn of_step(step: u32) -> Self {
        Self::of_stream(step.into())
    }

    /// For the sum of the gradients before step `step`, which has so many `terms` already.
    pub fn of_sum(step: u64, terms: u64) -> Self {
        Self::of_stream(1 << 63 | (step << 24).wrapping_add(terms))
    }

    fn of_stream(stream: u64) -> Self {
        Self {
            key: RandomKey::new(u64::from_be_bytes(*b"rounding"), stream),
            first: 0,
        }
    }

    /// For a shard that begins with this element, so that it rounds as it would within the whole.
    pub fn for_shard(self, first: usize) -> Self {
        Self { first, ..self }
    }

    #[cfg(feature = "cuda")]
    pub fn stream(self) -> u64 {
        self.key.stream
    }

    /// For the block that starts at element `first`.
    #[inline(always)]
    pub fn of_block(self, first: usize) -> [u32; BLOCK] {
        const _: () = assert!(BATCH_WORDS == BLOCK);
        self.key.words((self.first + first) as u64 / 4)
    }
}

/// One of the two values of `dtype` around `value`, each the likelier the nearer it is. `noise` has 16 bits.
#[inline(always)]
pub(super) fn round_randomly(value: f32, dtype: DType, noise: u32) -> f32 {
    const LEAST_NORMAL_F16: f32 = 1.0 / 16384.0;
    match dtype {
        _ if !value.is_finite() => value,
        DType::BF16 => f32::from_bits((value.to_bits() + noise) & 0xffff_0000),
        DType::F16 => {
            // The shift gives f16's subnormals the spacing of its least normal numbers.
            let size = value.abs();
            let shift = if size < LEAST_NORMAL_F16 {
                LEAST_NORMAL_F16
            } else {
                0.0
            };
            let bits = ((size + shift).to_bits() + (noise >> 3)) & !0x1fff;
            (f32::from_bits(bits) - shift).copysign(value)
        }
        _ => value,
    }
}

/// What is too large or not finite takes the highest level.
#[inline(always)]
pub(super) fn level_of(value: f32, noise: u32) -> u32 {
    ((value.to_bits() & !SIGN).min(0x7f60_0000) + (noise << 4)) >> LEVEL_SHIFT
}

/// The codes of one block.
///
/// A first moment has a sign and 127 levels, a range of 2^16, below which it is zero. A second moment
/// has 256 levels, a range of 2^32, below which it is raised: a divisor must never be too small.
#[derive(Clone, Copy)]
pub(super) struct BlockCodes {
    is_signed: bool,
    base: u32,
}

impl BlockCodes {
    /// For a variable's moment number `moment`.
    #[inline(always)]
    pub fn new(moment: usize, top: u32) -> Self {
        let is_signed = moment == 0;
        Self {
            is_signed,
            base: top.saturating_sub(if is_signed { 127 } else { 255 }),
        }
    }

    #[inline(always)]
    pub fn code(self, level: u32, sign: f32) -> u8 {
        let is_negative = self.is_signed && sign.is_sign_negative();
        level.saturating_sub(self.base) as u8 | u8::from(is_negative) << 7
    }

    #[inline(always)]
    pub fn value(self, code: u8) -> f32 {
        let (size, sign) = match self.is_signed {
            true => (u32::from(code & 0x7f), u32::from(code >> 7) * SIGN),
            false => (code.into(), 0),
        };
        let level = if self.is_signed && size == 0 {
            0
        } else {
            size + self.base
        };
        f32::from_bits(level << LEVEL_SHIFT | sign)
    }
}
