//! Checks and dispatch of the activations, alone and as gates.

use candle_core::{Context, D, Result, Tensor};

#[cfg(feature = "cuda")]
use super::cuda;
pub(crate) use super::function::Function;
use super::options::GeluOptions;
use super::{cpu, reference};
use crate::autograd::dispatch::{lacks_kernel, run_kernel};
use crate::autograd::operator::{Operator, per_input};
use crate::backend::check::Check;
use crate::backend::output::Output;
use crate::backend::rows::adjacent_axes;

per_input!(ActivationInputs { x, up });

/// `function(x)`, times `up` if there is one.
#[derive(Clone)]
pub(super) struct ActivationOp {
    name: &'static str,
    x_name: &'static str,
    pub function: Function,
    /// In the backward pass of a function that saves its output, this is that output.
    pub x: Tensor,
    pub up: Option<Tensor>,
    /// Whether `x` and `up` are halves of one tensor, so that a kernel writes their gradients as one.
    pub packed: bool,
}

impl Function {
    /// `f(x)`, in the graph.
    pub fn apply(self, x: &Tensor) -> Result<Tensor> {
        ActivationOp::plain(self, "x", x)?.apply()
    }

    /// On this thread: replaces `values` by the function's, or, with `saved`, by their gradients.
    pub fn apply_to_slice(self, values: &mut [f32], saved: Option<&[f32]>) -> Result<()> {
        cpu::in_slice(self, values, saved)
    }

    pub fn backward(self, dy: &Tensor, saved: &Tensor) -> Result<Tensor> {
        let op = ActivationOp::plain(self, if self.saves_output() { "y" } else { "x" }, saved)?;
        if self.saves_output() && op.needs_reference() {
            op.check_dy(dy)?;
            return reference::backward_from_output(self, &dy.detach(), &saved.detach());
        }
        let gradients = op.backward(dy, ActivationInputs { x: true, up: false })?;
        gradients.x.context("the gradient is missing")
    }
}

/// `function(gate) * up`, under an operator's name.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Gate {
    pub name: &'static str,
    pub function: Function,
}

/// The backward pass of a gate whose inputs are the halves of one tensor.
pub(crate) struct PackedGateGradient {
    pub dgate_up: Tensor,
    /// The gate's output, recomputed on request.
    pub output: Option<Tensor>,
}

impl Gate {
    pub const SILU: Self = Self {
        name: "silu_mul",
        function: Function::Silu,
    };

    pub fn gelu(options: GeluOptions) -> Self {
        Self {
            name: "gelu_mul",
            function: Function::gelu(options),
        }
    }

    pub fn apply(self, gate: &Tensor, up: &Tensor) -> Result<Tensor> {
        ActivationOp::gated(self, gate, up)?.apply()
    }

    pub fn backward(
        self,
        dy: &Tensor,
        gate: &Tensor,
        up: &Tensor,
        needs_grad: ActivationInputs<bool>,
    ) -> Result<ActivationInputs<Option<Tensor>>> {
        ActivationOp::gated(self, gate, up)?.backward(dy, needs_grad)
    }

    /// The output for the two halves of `gate_up`, which is untracked and has a kernel.
    pub fn packed_forward(self, gate_up: &Tensor) -> Result<Output> {
        Ok(ActivationOp::halves(self.function, gate_up)?
            .launch(false)?
            .0)
    }

    /// The backward pass of [`Self::packed_forward`]. On CUDA one kernel also recomputes the output.
    pub fn packed_backward(
        self,
        dy: &Tensor,
        gate_up: &Tensor,
        needs_output: bool,
    ) -> Result<PackedGateGradient> {
        let op = ActivationOp::halves(self.function, gate_up)?;
        let (gradients, output) = match gate_up.device() {
            #[cfg(feature = "cuda")]
            candle_core::Device::Cuda(_) => cuda::backward_and_output(&op, dy, BOTH, needs_output)?,
            _ => {
                let output = needs_output
                    .then(|| self.packed_forward(gate_up))
                    .transpose()?;
                (run_kernel!(gate_up, backward(&op, dy, BOTH))?, output)
            }
        };
        Ok(PackedGateGradient {
            dgate_up: gradients
                .x
                .context("the gradient is missing")?
                .into_tensor(),
            output: output.map(Output::into_tensor),
        })
    }
}

const BOTH: ActivationInputs<bool> = ActivationInputs { x: true, up: true };

impl ActivationOp {
    fn plain(function: Function, x_name: &'static str, x: &Tensor) -> Result<Self> {
        function.check(x_name, x)?;
        Ok(Self {
            name: function.name(),
            x_name,
            function,
            x: x.clone(),
            up: None,
            packed: false,
        })
    }

    fn gated(Gate { name, function }: Gate, gate: &Tensor, up: &Tensor) -> Result<Self> {
        Check::float(name, "gate", gate)?.like_x("up", Some(up))?;
        Ok(Self {
            name,
            x_name: "gate",
            function,
            x: gate.clone(),
            up: Some(up.clone()),
            packed: false,
        })
    }

    /// The gate and `up` are the two halves of the last axis.
    fn halves(function: Function, x: &Tensor) -> Result<Self> {
        let check = Check::new(SWIGLU, "x", x, 1)?;
        let width = x.dim(D::Minus1)?;
        if width % 2 == 1 {
            let got = format!("shape {:?}", x.dims());
            return check.fail("x", "have a last axis of even size", got);
        }
        let half = |part: usize| x.narrow(D::Minus1, part * width / 2, width / 2);
        Ok(Self {
            name: SWIGLU,
            x_name: "x",
            function,
            x: half(0)?,
            up: Some(half(1)?),
            packed: true,
        })
    }

    /// How many trailing axes make a row.
    pub fn axes(&self, dy: Option<&Tensor>) -> usize {
        if self.packed {
            1
        } else {
            adjacent_axes(&[Some(&self.x), self.up.as_ref(), dy])
        }
    }

    /// The shape of the gradient of `x`, which holds that of `up` too if they are packed.
    pub fn dx_dims(&self) -> Vec<usize> {
        let mut dims = self.x.dims().to_vec();
        if let Some(width) = dims.last_mut().filter(|_| self.packed) {
            *width *= 2;
        }
        dims
    }

    fn check_dy(&self, dy: &Tensor) -> Result<()> {
        Check::any(self.name, self.x_name, &self.x).like_x("dy", Some(dy))
    }

    fn backward(
        &self,
        dy: &Tensor,
        needs_grad: ActivationInputs<bool>,
    ) -> Result<ActivationInputs<Option<Tensor>>> {
        self.check_dy(dy)?;
        self.dispatch_backward(dy, needs_grad, |needs_grad| {
            run_kernel!(self.x, backward(self, dy, needs_grad))
        })
    }
}

impl Operator<2> for ActivationOp {
    type PerInput<T> = ActivationInputs<T>;
    type Saved = ();

    fn name(&self) -> &'static str {
        self.name
    }

    fn inputs(&mut self) -> ActivationInputs<Option<&mut Tensor>> {
        ActivationInputs {
            x: Some(&mut self.x),
            up: self.up.as_mut(),
        }
    }

    fn needs_reference(&self) -> bool {
        lacks_kernel(&self.x)
    }

    fn reference(&self) -> Result<(Tensor, ())> {
        Ok((
            reference::forward(self.function, &self.x, self.up.as_ref())?,
            (),
        ))
    }

    fn launch(&self, _: bool) -> Result<(Output, ())> {
        let y = match self.x.elem_count() {
            0 => Output::zeros_like(&self.x)?,
            _ => run_kernel!(self.x, forward(self))?,
        };
        Ok((y, ()))
    }

    fn unread_inputs(&self, _: ActivationInputs<bool>) -> ActivationInputs<bool> {
        ActivationInputs {
            x: self.reads_output(),
            up: false,
        }
    }

    /// ReLU's output has its input's sign, and the next layer keeps it anyway.
    fn reads_output(&self) -> bool {
        self.function.saves_output() || matches!(self.function, Function::Relu)
    }

    fn gradients(
        &self,
        dy: &Tensor,
        y: &Tensor,
        _: &(),
        needs_grad: ActivationInputs<bool>,
    ) -> Result<ActivationInputs<Option<Tensor>>> {
        if !self.reads_output() {
            return self.backward(dy, needs_grad);
        }
        Ok(ActivationInputs {
            x: Some(self.function.backward(dy, y)?),
            up: None,
        })
    }
}

const SWIGLU: &str = "swiglu";

/// SiLU's gate on the halves of one tensor, which gets one gradient.
#[derive(Clone)]
pub(super) struct SwigluOp(pub Tensor);

impl SwigluOp {
    pub fn backward(&self, dy: &Tensor) -> Result<Tensor> {
        let op = ActivationOp::halves(Function::Silu, &self.0.detach())?;
        op.check_dy(dy)?;
        if self.0.elem_count() == 0 {
            return self.0.zeros_like();
        }
        match op.backward(dy, BOTH)? {
            // The reference gives a gradient for each half.
            ActivationInputs {
                x: Some(dgate),
                up: Some(dup),
            } => Tensor::cat(&[dgate, dup], D::Minus1),
            packed => packed.x.context("the gradient is missing"),
        }
    }
}

impl Operator<1> for SwigluOp {
    type PerInput<T> = [T; 1];
    type Saved = ();

    fn name(&self) -> &'static str {
        SWIGLU
    }

    fn inputs(&mut self) -> [Option<&mut Tensor>; 1] {
        [Some(&mut self.0)]
    }

    fn needs_reference(&self) -> bool {
        lacks_kernel(&self.0)
    }

    fn reference(&self) -> Result<(Tensor, ())> {
        ActivationOp::halves(Function::Silu, &self.0)?.reference()
    }

    fn launch(&self, _: bool) -> Result<(Output, ())> {
        Ok((Gate::SILU.packed_forward(&self.0.detach())?, ()))
    }

    fn gradients(
        &self,
        dy: &Tensor,
        _: &Tensor,
        _: &(),
        _: [bool; 1],
    ) -> Result<[Option<Tensor>; 1]> {
        Ok([Some(self.backward(dy)?)])
    }
}
