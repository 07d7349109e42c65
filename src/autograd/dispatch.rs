//! The conditions that choose between an operator's kernels and its reference in plain candle ops.

use std::sync::LazyLock;

use candle_core::{Device, Result, Tensor};

use super::mode::is_tracked;
use crate::backend::dtype::is_kernel_dtype;

/// Where a reference can borrow a kernel for `x`. Metal has none.
pub(crate) fn kernel_device(x: &Tensor) -> &Device {
    if x.device().is_metal() {
        &Device::Cpu
    } else {
        x.device()
    }
}

/// An empty input needs no kernel, and candle's own ops would cut its parameters' gradients.
pub(crate) fn lacks_kernel(x: &Tensor) -> bool {
    !has_kernel(x) && x.elem_count() > 0
}

pub(crate) fn has_kernel(x: &Tensor) -> bool {
    is_kernel_dtype(x.dtype()) && !x.device().is_metal()
}

pub(crate) fn any_tracked(inputs: &[Option<&Tensor>]) -> bool {
    inputs.iter().flatten().any(|input| is_tracked(input))
}

pub(crate) fn keeps_graph_of_gradients() -> bool {
    static KEEPS_GRAPH: LazyLock<bool> = LazyLock::new(|| {
        std::env::var("CANDLE_GRAD_DO_NOT_DETACH").is_ok_and(|flag| !matches!(&*flag, "" | "0"))
    });
    *KEEPS_GRAPH
}

/// Whether the gradients of `inputs` may be differentiated again, which fused ones cannot be.
pub(crate) fn wants_second_order(inputs: &[Option<&Tensor>]) -> bool {
    keeps_graph_of_gradients()
        && any_tracked(inputs)
        && inputs.iter().flatten().all(|t| t.elem_count() > 0)
}

/// The gradients of an operator on an empty input.
pub(crate) fn zero_gradients<const N: usize>(
    inputs: [Option<&Tensor>; N],
    needs_grad: [bool; N],
) -> Result<[Option<Tensor>; N]> {
    let mut gradients = [const { None }; N];
    for (i, input) in inputs.into_iter().enumerate() {
        gradients[i] = input
            .filter(|_| needs_grad[i])
            .map(Tensor::zeros_like)
            .transpose()?;
    }
    Ok(gradients)
}

/// Calls `cpu::function::<T>` or `cuda::function` of the calling module, by the device of `x`.
macro_rules! run_kernel {
    ($x:expr, $function:ident($($argument:expr),*)) => {
        match ($x.device(), $x.dtype()) {
            #[cfg(feature = "cuda")]
            (candle_core::Device::Cuda(_), _) => cuda::$function($($argument),*),
            (_, candle_core::DType::F16) => cpu::$function::<half::f16>($($argument),*),
            (_, candle_core::DType::BF16) => cpu::$function::<half::bf16>($($argument),*),
            _ => cpu::$function::<f32>($($argument),*),
        }
    };
}
pub(crate) use run_kernel;
