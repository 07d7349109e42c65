//! The protocol of a differentiable operator: choose the reference or the kernel, launch, detach the
//! inputs, and attach the output to the graph.

use candle_core::{Context, Result, Tensor, Var};

use super::dispatch::{keeps_graph_of_gradients, zero_gradients};
use super::graph::{mark_unread, without_values};
use super::mode::{Mode, detach_under_no_grad};
use super::node::{attach_with_output, carries_gradient};
use crate::backend::output::Output;

/// Defines a struct with one field for each input of an operator, such as a `needs_grad` mask or
/// the gradients. It converts from and to the public API's arrays, in the order of its fields.
macro_rules! per_input {
    ($(#[$doc:meta])* $name:ident { $($field:ident),+ $(,)? }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq)]
        pub(crate) struct $name<T> {
            $(pub $field: T,)+
        }

        impl<T> From<[T; [$(stringify!($field)),+].len()]> for $name<T> {
            fn from([$($field),+]: [T; [$(stringify!($field)),+].len()]) -> Self {
                Self { $($field),+ }
            }
        }

        impl<T> From<$name<T>> for [T; [$(stringify!($field)),+].len()] {
            fn from(named: $name<T>) -> Self {
                [$(named.$field),+]
            }
        }
    };
}
pub(crate) use per_input;

per_input!(
    /// The inputs of a norm, a convolution or a linear map.
    AffineInputs { x, weight, bias }
);

/// One call of an operator with `N` inputs. The value holds the call's checked arguments, and
/// becomes the state of its autograd node.
pub(crate) trait Operator<const N: usize>: Clone + Send + Sync + 'static {
    /// A `T` for each input; see [`per_input`].
    type PerInput<T>: From<[T; N]> + Into<[T; N]>;
    /// What the backward pass needs beside the inputs and the output.
    type Saved: Send + Sync + 'static;

    fn name(&self) -> &'static str;

    /// The tensors that the output depends on. They are mutable so that the protocol can detach them.
    fn inputs(&mut self) -> Self::PerInput<Option<&mut Tensor>>;

    /// Whether no kernel serves this call.
    fn needs_reference(&self) -> bool;

    /// The forward pass in plain candle ops, which candle differentiates.
    fn reference(&self) -> Result<(Tensor, Self::Saved)>;

    /// The forward kernel. Unless it `saves`, it may leave out what only the backward pass reads.
    fn launch(&self, saves: bool) -> Result<(Output, Self::Saved)>;

    /// The backward pass of a launch, with the inputs detached.
    fn gradients(
        &self,
        dy: &Tensor,
        y: &Tensor,
        saved: &Self::Saved,
        needs_grad: Self::PerInput<bool>,
    ) -> Result<Self::PerInput<Option<Tensor>>>;

    /// The inputs of which [`Self::gradients`] reads no more than the shape, dtype and device.
    fn unread_inputs(&self, _needs_grad: Self::PerInput<bool>) -> Self::PerInput<bool> {
        [false; N].into()
    }

    /// Whether [`Self::gradients`] reads the output.
    fn reads_output(&self) -> bool {
        false
    }

    /// The forward pass, in the graph.
    fn apply(mut self) -> Result<Tensor> {
        if self.takes_reference() {
            return Ok(detach_under_no_grad(self.reference()?.0));
        }
        let saves = self.is_tracked();
        let (y, saved) = self.launch(saves)?;
        self.attach(y, saved)
    }

    /// The forward pass outside the graph, with the one tensor that it saves.
    fn forward(mut self) -> Result<(Tensor, Tensor)>
    where
        Self::Saved: Into<Option<Tensor>>,
    {
        self.detach();
        let (y, saved) = match self.needs_reference() {
            true => self.reference()?,
            false => self
                .launch(true)
                .map(|(y, saved)| (y.into_tensor(), saved))?,
        };
        Ok((y, saved.into().context(NOT_SAVED)?))
    }

    /// The backward pass on a checked `dy`: by the reference where no kernel serves, and otherwise by
    /// `launch`. That sees no empty tensor, and is asked only for inputs that are present.
    fn dispatch_backward(
        &self,
        dy: &Tensor,
        needs_grad: Self::PerInput<bool>,
        launch: impl FnOnce(Self::PerInput<bool>) -> Result<Self::PerInput<Option<Output>>>,
    ) -> Result<Self::PerInput<Option<Tensor>>> {
        let mut op = self.clone();
        let (inputs, asked) = (op.input_array(), needs_grad.into());
        let needs_grad: [bool; N] = std::array::from_fn(|i| asked[i] && inputs[i].is_some());
        let gradients = if !needs_grad.contains(&true) || dy.elem_count() == 0 || any_empty(&inputs)
        {
            zero_gradients(inputs, needs_grad)?
        } else if self.needs_reference() {
            reference_gradients(op, dy, needs_grad)?
        } else {
            let outputs: [_; N] = launch(needs_grad.into())?.into();
            outputs.map(|output| output.map(Output::into_tensor))
        };
        Ok(gradients.into())
    }

    /// Whether [`Self::apply`] runs the reference. A kernel's gradient cannot be differentiated again,
    /// so that includes calls that may need second-order gradients.
    fn takes_reference(&mut self) -> bool {
        self.needs_reference()
            || (keeps_graph_of_gradients() && self.is_tracked() && !any_empty(&self.input_array()))
    }

    /// Makes a launch's output depend on the inputs.
    fn attach(mut self, y: Output, saved: Self::Saved) -> Result<Tensor> {
        if !self.is_tracked() {
            return Ok(y.into_tensor());
        }
        let needs_grad = self
            .input_array()
            .map(|input| input.is_some_and(carries_gradient));
        let unread: [bool; N] = self.unread_inputs(needs_grad.into()).into();
        for (input, is_unread) in self.inputs().into().into_iter().zip(unread) {
            if let Some(input) = input.filter(|_| is_unread) {
                *input = without_values(input);
            }
        }
        let (inputs, reads_output) = (
            self.input_array().map(|input| input.cloned()),
            self.reads_output(),
        );
        self.detach();
        let (name, inputs) = (self.name(), inputs.each_ref().map(Option::as_ref));
        let y = attach_with_output(name, y, inputs, move |dy, y, needs_grad| {
            Ok(self.gradients(dy, y, &saved, needs_grad.into())?.into())
        })?;
        if !reads_output {
            mark_unread(&y);
        }
        Ok(y)
    }

    fn is_tracked(&mut self) -> bool {
        self.input_array()
            .into_iter()
            .flatten()
            .any(carries_gradient)
    }

    fn detach(&mut self) {
        for input in self.inputs().into().into_iter().flatten() {
            *input = input.detach();
        }
    }

    fn input_array(&mut self) -> [Option<&Tensor>; N] {
        self.inputs().into().map(|input| input.map(|input| &*input))
    }
}

const NOT_SAVED: &str = "the forward pass saved nothing";

/// What a launch that `saves` has left for the backward pass.
pub(crate) fn saved_tensor(saved: &Option<Tensor>) -> Result<&Tensor> {
    saved.as_ref().context(NOT_SAVED)
}

fn any_empty(inputs: &[Option<&Tensor>]) -> bool {
    inputs.iter().flatten().any(|input| input.elem_count() == 0)
}

/// Has candle differentiate the reference, with a new leaf for each input that needs a gradient.
fn reference_gradients<const N: usize>(
    mut op: impl Operator<N>,
    dy: &Tensor,
    needs_grad: [bool; N],
) -> Result<[Option<Tensor>; N]> {
    op.detach();
    for (input, needs_grad) in op.inputs().into().into_iter().zip(needs_grad) {
        if let Some(input) = input.filter(|_| needs_grad) {
            *input = Var::from_tensor(input)?.into_inner();
        }
    }
    let gradients = Mode::DEFAULT.run(|| op.reference()?.0.mul(&dy.detach())?.backward())?;
    // candle also gives a gradient to the constant operand of a binary op.
    let leaves = op.input_array();
    Ok(std::array::from_fn(|i| {
        let leaf = leaves[i].filter(|_| needs_grad[i])?;
        gradients.get(leaf).map(Tensor::detach)
    }))
}
