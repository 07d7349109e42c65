//! What the strided kernels compute, in f32.

use candle_core::op::CmpOp;

pub(crate) const MOST_INPUTS: usize = 4;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Formula {
    /// Each input times its factor, plus a constant. One input or four may give f32 from half
    /// precision, and one may give half precision from f32.
    Sum([f32; MOST_INPUTS], f32),
    /// The product, times a factor.
    Mul(f32),
    Div,
    Maximum,
    Minimum,
    /// With the exponent of [`Function::Powf`].
    Unary(Function, f32),
    /// From dy, and the output of `Recip` and `Sqrt` or the input of the others. The gradients of
    /// `Exp` and `Sqr` are plain products, and the rounding functions have none.
    UnaryGradient(Function, f32),
    /// The result is u8.
    Compare(CmpOp),
    /// A u8 mask, then the values where it is set and those where it is not.
    Select,
}

/// In the order of cuda/strided/strided_functions.cu.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Function {
    Exp,
    Log,
    Sin,
    Cos,
    Abs,
    Recip,
    Sqr,
    Sqrt,
    Erf,
    Powf,
    Floor,
    Ceil,
    Round,
    Sign,
}

impl Formula {
    pub const COPY: Self = Self::sum([1.0; MOST_INPUTS]);

    /// Adding -0 changes nothing, where adding 0 would turn -0 into 0.
    pub const fn sum(factors: [f32; MOST_INPUTS]) -> Self {
        Self::Sum(factors, -0.0)
    }
}

/// A bit for each outcome that makes `comparison` true: less, equal, greater, unordered.
pub(super) fn outcomes(comparison: CmpOp) -> u8 {
    match comparison {
        CmpOp::Lt => 0b0001,
        CmpOp::Eq => 0b0010,
        CmpOp::Le => 0b0011,
        CmpOp::Gt => 0b0100,
        CmpOp::Ge => 0b0110,
        CmpOp::Ne => 0b1101,
    }
}
