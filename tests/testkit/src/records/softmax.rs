//! softmax and log_softmax.

use candle_fused::{SoftmaxOptions, backward, ops};

use super::{FIRST, LAST, Operator, SECOND, USUAL, dim, only};
use crate::reference::softmax as reference;

const fn softmax<const LOG: bool, const AXIS: u8, const WIDENS: bool>(
    name: &'static str,
) -> Operator {
    Operator {
        name,
        widens: WIDENS,
        axes: if AXIS == SECOND { 2 } else { 1 },
        apply: |a| {
            let (x, axis) = (&a[0], dim(AXIS, a[0].rank()));
            let options = SoftmaxOptions::new().with_f32_output(true);
            Ok(vec![match (LOG, WIDENS) {
                (false, false) if AXIS == LAST => ops::softmax_last_dim(x)?,
                (false, false) => ops::softmax(x, axis)?,
                (true, false) => ops::log_softmax(x, axis)?,
                (false, true) => ops::softmax_with(x, axis, options)?,
                (true, true) => ops::log_softmax_with(x, axis, options)?,
            }])
        },
        backward: |s, w| {
            let (x, function) = (
                &s.arguments[0],
                if LOG {
                    backward::log_softmax
                } else {
                    backward::softmax
                },
            );
            let axis = dim(AXIS, x.rank());
            only(w, function(&s.dys[0], &s.outputs[0], axis, x.dtype()))
        },
        reference: |given| reference::along(given, dim(AXIS, given.dims.len()), LOG),
        ..USUAL
    }
}

pub const SOFTMAX: Operator = softmax::<false, LAST, false>("softmax");
pub const LOG_SOFTMAX: Operator = softmax::<true, LAST, false>("log_softmax");
pub const ALONG_SECOND: Operator = softmax::<false, SECOND, false>("softmax along axis 1");

pub const KERNELS: &[Operator] = &[SOFTMAX, LOG_SOFTMAX];

pub const VARIANTS: &[Operator] = &[
    ALONG_SECOND,
    softmax::<true, FIRST, false>("log_softmax along axis 0"),
    softmax::<false, LAST, true>("softmax to f32"),
    softmax::<true, SECOND, true>("log_softmax along axis 1 to f32"),
];
