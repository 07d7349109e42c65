//! A thread's switches: gradient tracking, LoRA adapters, FP8, and the watch on writes.

use candle_core::Tensor;

use super::autocast::Fp8Options;
use crate::backend::task_local::task_local;

#[derive(Clone, Copy)]
pub(crate) struct Mode {
    pub grad_enabled: bool,
    pub adapters_enabled: bool,
    pub fp8: Option<Fp8Options>,
    /// A KV cache is appending, so writes in place leave its earlier entries alone.
    #[cfg_attr(not(patched), expect(dead_code))]
    pub is_appending: bool,
}

task_local!(static MODE: Mode);

impl Default for Mode {
    fn default() -> Self {
        Self::DEFAULT
    }
}

impl Mode {
    pub const DEFAULT: Self = Self {
        grad_enabled: true,
        adapters_enabled: true,
        fp8: None,
        is_appending: false,
    };

    pub fn current() -> Self {
        MODE.with(|mode| *mode)
    }

    /// Runs `function` in this mode.
    pub fn run<R>(self, function: impl FnOnce() -> R) -> R {
        MODE.scoped(self, function)
    }
}

/// Runs `function` without gradients: on this thread, this crate's operators track and save nothing,
/// and LoRA's dropout is off. Use it to evaluate and to generate.
///
/// Under `cargo fused` that holds for `Tensor`'s own methods too. Without it they still track a
/// variable that they are given directly.
///
/// ```
/// use candle_core::{Device, Var};
/// use candle_fused::{no_grad, ops};
///
/// let x = Var::new(&[-1f32, 2.], &Device::Cpu)?;
/// assert!(!no_grad(|| ops::relu(&x))?.track_op());
/// assert!(ops::relu(&x)?.track_op());
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn no_grad<R>(function: impl FnOnce() -> R) -> R {
    let mode = Mode {
        grad_enabled: false,
        ..Mode::current()
    };
    mode.run(function)
}

/// Runs `function` with all LoRA adapters switched off on this thread, so that a reference model
/// shares the weights of the one that is trained.
///
/// If a [`Pretrained`](crate::Pretrained) also changes tensors of its base model, no switch brings
/// that model back, and its layers return an error.
///
/// ```
/// use candle_core::{Device, Module, Tensor};
/// use candle_fused::{Linear, Lora, without_adapters};
///
/// let one = Tensor::new(&[[1f32]], &Device::Cpu)?;
/// let layer = Linear::new(one.clone(), None).with_lora(Lora::new(one.clone(), one.clone(), 2.)?)?;
/// assert_eq!(layer.forward(&one)?.to_vec2::<f32>()?, [[3.]]);
/// assert_eq!(without_adapters(|| layer.forward(&one))?.to_vec2::<f32>()?, [[1.]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn without_adapters<R>(function: impl FnOnce() -> R) -> R {
    let mode = Mode {
        adapters_enabled: false,
        ..Mode::current()
    };
    mode.run(function)
}

/// Runs `function` with gradients, also inside [`no_grad`].
pub(crate) fn enable_grad<R>(function: impl FnOnce() -> R) -> R {
    let mode = Mode {
        grad_enabled: true,
        ..Mode::current()
    };
    mode.run(function)
}

/// Whether an operator must keep `tensor` in the graph.
pub(crate) fn is_tracked(tensor: &Tensor) -> bool {
    tensor.track_op() && Mode::current().grad_enabled
}

/// For a result of plain candle ops, which on the published candle-core know nothing of [`no_grad`].
pub(crate) fn detach_under_no_grad(result: Tensor) -> Tensor {
    match Mode::current().grad_enabled {
        true => result,
        false => result.detach(),
    }
}
