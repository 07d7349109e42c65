//! Checks, routing and graph nodes of the activations, alone and as gates.

use candle_core::{Context, D, Result, Tensor};

#[cfg(feature = "cuda")]
use super::cuda;
pub(crate) use super::function::Function;
use super::options::GeluOptions;
use super::{cpu, reference};
use crate::autograd::dispatch::{
    composed_gradients, lacks_kernel, run_kernel, wants_second_order, zero_gradients,
};
use crate::autograd::node::{attach, attach_with_output};
use crate::backend::check::Check;
use crate::backend::output::Output;
use crate::backend::rows::adjacent_axes;

impl Function {
    /// `f(x)`, in the graph.
    pub fn apply(self, x: &Tensor) -> Result<Tensor> {
        self.check("x", x)?;
        if lacks_kernel(x) || wants_second_order(&[Some(x)]) {
            return reference::forward(self, x, None);
        }
        let y = Call::new(self, x, None).forward()?;
        let input = x.detach();
        attach_with_output(self.name(), y, [Some(x)], move |dy, y, _| {
            Ok([Some(self.backward(
                dy,
                if self.saves_output() { y } else { &input },
            )?)])
        })
    }

    /// On this thread: replaces `values` by the function's, or, with `saved`, by their gradients.
    pub fn apply_to_slice(self, values: &mut [f32], saved: Option<&[f32]>) -> Result<()> {
        cpu::in_slice(self, values, saved)
    }

    pub fn backward(self, dy: &Tensor, saved: &Tensor) -> Result<Tensor> {
        let name = if self.saves_output() { "y" } else { "x" };
        self.check(name, saved)?.like_x("dy", Some(dy))?;
        if self.saves_output() && lacks_kernel(saved) {
            return reference::backward_from_output(self, &dy.detach(), &saved.detach());
        }
        let [dx, _] = Call::new(self, saved, None).backward(dy, [true, false])?;
        dx.context("the gradient is missing")
    }
}

/// `f(gate) * up`, under an operator's name.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Gate(pub &'static str, pub Function);

impl Gate {
    pub const SILU: Self = Self("silu_mul", Function::Silu);

    pub fn gelu(options: GeluOptions) -> Self {
        Self("gelu_mul", Function::gelu(options))
    }

    fn check<'a>(self, gate: &'a Tensor, up: &Tensor) -> Result<Check<'a>> {
        let check = Check::float(self.0, "gate", gate)?;
        check.like_x("up", Some(up))?;
        Ok(check)
    }

    pub fn apply(self, gate: &Tensor, up: &Tensor) -> Result<Tensor> {
        self.check(gate, up)?;
        let inputs = [Some(gate), Some(up)];
        if lacks_kernel(gate) || wants_second_order(&inputs) {
            return reference::forward(self.1, gate, Some(up));
        }
        let y = Call::new(self.1, gate, Some(up)).forward()?;
        let (gate, up) = (gate.detach(), up.detach());
        attach(self.0, y, inputs, move |dy, wanted| {
            self.backward(dy, &gate, &up, wanted)
        })
    }

    pub fn backward(
        self,
        dy: &Tensor,
        gate: &Tensor,
        up: &Tensor,
        wanted: [bool; 2],
    ) -> Result<[Option<Tensor>; 2]> {
        self.check(gate, up)?.like_x("dy", Some(dy))?;
        Call::new(self.1, gate, Some(up)).backward(dy, wanted)
    }

    /// Of the two halves of an untracked `x`, which has a kernel.
    pub fn packed_forward(self, x: &Tensor) -> Result<Output> {
        let (_, gate, up) = halves(x, x)?;
        Call::new(self.1, &gate, Some(&up)).packed().forward()
    }

    /// `dx` of that, and on request its output again.
    pub fn packed_backward(
        self,
        dy: &Tensor,
        x: &Tensor,
        wants_output: bool,
    ) -> Result<[Option<Tensor>; 2]> {
        let (_, gate, up) = halves(x, x)?;
        let call = Call::new(self.1, &gate, Some(&up)).packed();
        #[cfg(feature = "cuda")]
        if x.device().is_cuda() {
            let [dx, _, y] = cuda::backward_and_output(call, dy, [true, true, wants_output])?;
            return Ok([dx, y].map(|result| result.map(Output::into_tensor)));
        }
        let y = wants_output.then(|| call.forward()).transpose()?;
        let [dx, _] = call.backward(dy, [true; 2])?;
        Ok([dx, y.map(Output::into_tensor)])
    }
}

/// The gate and `up` in the two halves of the last axis.
fn halves<'a>(x: &'a Tensor, source: &Tensor) -> Result<(Check<'a>, Tensor, Tensor)> {
    let check = Check::new("swiglu", "x", x, 1)?;
    let width = x.dim(D::Minus1)?;
    if width % 2 == 1 {
        let got = format!("shape {:?}", x.dims());
        return check.fail("x", "have a last axis of even size", got);
    }
    let half = |part: usize| source.narrow(D::Minus1, part * width / 2, width / 2);
    Ok((check, half(0)?, half(1)?))
}

pub(crate) fn swiglu(x: &Tensor) -> Result<Tensor> {
    if lacks_kernel(x) || wants_second_order(&[Some(x)]) {
        let (_, gate, up) = halves(x, x)?;
        return reference::forward(Function::Silu, &gate, Some(&up));
    }
    let saved = x.detach();
    let y = Gate::SILU.packed_forward(&saved)?;
    attach("swiglu", y, [Some(x)], move |dy, _| {
        Ok([Some(swiglu_backward(dy, &saved)?)])
    })
}

pub(crate) fn swiglu_backward(dy: &Tensor, x: &Tensor) -> Result<Tensor> {
    let (check, gate, up) = halves(x, &x.detach())?;
    check.like_x_but_shaped("dy", dy, gate.dims())?;
    if x.elem_count() == 0 {
        return x.zeros_like();
    }
    let call = Call::new(Function::Silu, &gate, Some(&up)).packed();
    match call.backward(dy, [true; 2])? {
        [Some(dgate), Some(dup)] => Tensor::cat(&[dgate, dup], D::Minus1),
        [packed, _] => packed.context("the gradient is missing"),
    }
}

/// One pass of a kernel, on checked arguments.
#[derive(Clone, Copy)]
pub(super) struct Call<'a> {
    pub function: Function,
    /// In the backward, what the forward saved.
    pub x: &'a Tensor,
    pub up: Option<&'a Tensor>,
    /// Whether `x` and `up` are halves of one tensor, so that a kernel writes their gradients as one.
    pub packed: bool,
}

impl<'a> Call<'a> {
    fn new(function: Function, x: &'a Tensor, up: Option<&'a Tensor>) -> Self {
        Self {
            function,
            x,
            up,
            packed: false,
        }
    }

    fn packed(self) -> Self {
        Self {
            packed: true,
            ..self
        }
    }

    /// How many trailing axes make a row.
    pub fn axes(self, dy: Option<&Tensor>) -> usize {
        if self.packed {
            1
        } else {
            adjacent_axes(&[Some(self.x), self.up, dy])
        }
    }

    /// The shape of the first gradient.
    pub fn dx_dims(self) -> Vec<usize> {
        let mut dims = self.x.dims().to_vec();
        if let Some(width) = dims.last_mut().filter(|_| self.packed) {
            *width *= 2;
        }
        dims
    }

    fn forward(self) -> Result<Output> {
        if self.x.elem_count() == 0 {
            return Output::zeros_like(self.x);
        }
        run_kernel!(self.x, forward(self))
    }

    fn backward(self, dy: &Tensor, wanted: [bool; 2]) -> Result<[Option<Tensor>; 2]> {
        let inputs = [Some(self.x), self.up];
        if self.x.elem_count() == 0 || wanted == [false; 2] {
            return zero_gradients(inputs, wanted);
        }
        if lacks_kernel(self.x) {
            return composed_gradients(dy, inputs, wanted, |[x, up]| {
                reference::forward(self.function, x.unwrap_or(self.x), up)
            });
        }
        let gradients = run_kernel!(self.x, backward(self, dy, wanted))?;
        Ok(gradients.map(|gradient| gradient.map(Output::into_tensor)))
    }
}
