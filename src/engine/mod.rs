//! The autograd engine and the forward kernels that `cargo fused` puts behind candle-core's `Tensor`.

mod accumulate;
mod arithmetic;
mod forward;
mod indexing;
mod matmul;
mod record;
mod rules;
mod unary;
mod walk;
mod writes;

use candle_core::Tensor;
use candle_core::seams::{HOOKS, Hooks};

use crate::autograd::dispatch::{has_kernel, keeps_graph_of_gradients};
pub(crate) use walk::{gradients_since, nodes_since};

// It runs before `main`, so the hooks are in place even if no function of this crate has been called.
ctor::declarative::ctor! {
    #[ctor(unsafe)]
    fn install_hooks() {
        HOOKS.get_or_init(|| Hooks {
            forward: forward::route,
            record: record::record,
            written: writes::written,
            wait: crate::backend::task_local::mark_wait,
            backward: |loss| gradients_since(loss, 0),
            sorted_nodes: |output| nodes_since(output, 0),
        });
    }
}

/// Whether this crate's kernels take `x`. candle-core may have been built for CUDA without them.
fn is_fused(x: &Tensor) -> bool {
    has_kernel(x) && x.elem_count() > 0 && (cfg!(feature = "cuda") || x.device().is_cpu())
}

/// Whether a rule may call kernels on `dy`, whose results are outside the graph.
fn is_fused_gradient(dy: &Tensor) -> bool {
    is_fused(dy) && !keeps_graph_of_gradients()
}

fn are_alike(a: &Tensor, b: &Tensor) -> bool {
    a.dtype() == b.dtype() && share_device(a, b)
}

fn share_device(a: &Tensor, b: &Tensor) -> bool {
    a.device().location() == b.device().location()
}

/// Whether `input` of a node gets a gradient. Unlike an operator, a rule ignores `no_grad`.
fn needs_grad(input: &Tensor) -> bool {
    input.track_op() && input.dtype().is_float()
}
