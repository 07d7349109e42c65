//! Makes the `Divisor` of cuda/common/divisor.cuh.

#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Divisor {
    value: u32,
    multiplier: u32,
    shift: u32,
}

impl Divisor {
    /// Granlund and Montgomery's round-up method, which is exact for dividends below 2^31. The
    /// divisor must be too, and 0 is taken as 1.
    pub fn new(value: usize) -> Self {
        let value = value.max(1) as u64;
        let power = value.next_power_of_two();
        Self {
            value: value as u32,
            multiplier: (((power - value) << 32) / value + 1) as u32,
            shift: power.trailing_zeros(),
        }
    }
}
