//! The two 8-bit float formats. cuda/fp8/quantise.cu rounds the same on the GPU.

use std::sync::{Arc, OnceLock};

use candle_core::Tensor;

/// An 8-bit float, by its bits of exponent and of mantissa.
///
/// ```
/// # use candle_fused::{Fp8Format, Fp8Options};
/// let hybrid = Fp8Options::new().with_gradient_format(Fp8Format::E5M2);
/// assert_ne!(hybrid, Fp8Options::new());
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fp8Format {
    /// From 2^-9 to 448, in steps of at most 1 in 8.
    E4M3,
    /// From 2^-16 to 57344, in steps of at most 1 in 4.
    E5M2,
}

/// Asks the kernel that makes a tensor to take its amax on the way, which spares a pass. Not every
/// kernel can, and those of the CPU do not. The default asks nothing.
#[derive(Clone, Debug, Default)]
pub(crate) struct FusedAmax(Option<(Fp8Format, Arc<OnceLock<Tensor>>)>);

impl FusedAmax {
    pub fn new(format: Option<Fp8Format>) -> Self {
        Self(format.map(|format| (format, Arc::default())))
    }

    /// The tensor's scale, if the kernel has found it.
    pub fn scale(&self) -> Option<Tensor> {
        self.0.as_ref()?.1.get().cloned()
    }

    #[cfg(feature = "cuda")]
    pub fn format(&self) -> Option<Fp8Format> {
        Some(self.0.as_ref()?.0)
    }

    #[cfg(feature = "cuda")]
    pub fn give(&self, scale: Tensor) {
        let is_first = self.0.as_ref().is_some_and(|own| own.1.set(scale).is_ok());
        assert!(is_first, "an amax serves one tensor");
    }
}

const NAN: u8 = 0x7f;
const F32_BIAS: i32 = 127;
const F32_MANTISSA_BITS: u32 = 23;

fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits(((exponent + F32_BIAS) as u32) << F32_MANTISSA_BITS)
}

impl Fp8Format {
    /// The bits of the mantissa, and the exponents of the least normal value and of the largest value.
    fn layout(self) -> (u32, i32, i32) {
        match self {
            Self::E4M3 => (3, -6, 8),
            Self::E5M2 => (2, -14, 15),
        }
    }

    /// The least power of two by which codes reach `largest`. Such a scale rounds nothing itself.
    pub(crate) fn scale_for(self, largest: f32) -> f32 {
        // Both formats end at 1.75 times a power of two, and the sum carries past that.
        let exponent = ((largest.to_bits() + 0x1f_ffff) >> F32_MANTISSA_BITS) as i32 - F32_BIAS;
        power_of_two((exponent - self.layout().2).max(1 - F32_BIAS))
    }

    /// Rounds to the nearest, and ties to even. What is too large saturates, but an infinity becomes
    /// NaN, so that an overflow stays visible.
    #[inline]
    pub(crate) fn encode(self, value: f32) -> u8 {
        let (mantissa_bits, least, most) = self.layout();
        let size = value.abs().min(1.75 * power_of_two(most));
        let code = if size < power_of_two(least) {
            // The last bit of this sum is worth one subnormal step.
            let shift = power_of_two(least + (F32_MANTISSA_BITS - mantissa_bits) as i32);
            (size + shift).to_bits() - shift.to_bits()
        } else {
            let (bits, dropped) = (size.to_bits(), F32_MANTISSA_BITS - mantissa_bits);
            let rounded = (bits + (1 << (dropped - 1)) - 1 + ((bits >> dropped) & 1)) >> dropped;
            rounded - (((least - 1 + F32_BIAS) as u32) << mantissa_bits)
        };
        match value.is_finite() {
            true => code as u8 | u8::from(value.is_sign_negative()) << 7,
            false => NAN,
        }
    }

    /// The value of each code. E5M2's infinities count as NaN.
    pub(crate) fn values(self) -> [f32; 256] {
        let (mantissa_bits, least, most) = self.layout();
        std::array::from_fn(|code| {
            let (exponent, one) = (((code & 0x7f) >> mantissa_bits) as i32, 1 << mantissa_bits);
            let steps = (code % one + if exponent > 0 { one } else { 0 }) as f32;
            let size = steps * power_of_two(least + (exponent - 1).max(0) - mantissa_bits as i32);
            match (size <= 1.75 * power_of_two(most), code >> 7) {
                (false, _) => f32::NAN,
                (true, 0) => size,
                (true, _) => -size,
            }
        })
    }
}
