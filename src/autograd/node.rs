//! Attaches finished outputs to candle's autograd graph.
//!
//! Kernels run first and are attached afterwards, so one launch can feed several nodes, and a node
//! can depend on any number of tensors of any dtype.

use std::sync::Arc;

use candle_core::{Context, DType, Result, Tensor, bail};

use super::custom_op::{Backward, Gradients, Parked, collect_parked, link, this_pass};
use super::fan_in::Use;
use super::graph::mark_unread;
use super::mode::{detach_under_no_grad, is_tracked};
use super::{captures, versions};
use crate::backend::lock;
use crate::backend::output::Output;

/// Makes `output` depend on `inputs`.
///
/// `backward` gets the incoming gradient and a mask of the inputs that need one, and must return
/// those. It should hold detached tensors only. With no tracked input it is dropped at once. If it
/// does not read an input, pass that [`without_values`](super::graph::without_values).
pub(crate) fn attach<const N: usize>(
    name: &'static str,
    output: Output,
    inputs: [Option<&Tensor>; N],
    backward: impl Fn(&Tensor, [bool; N]) -> Result<[Option<Tensor>; N]> + Send + Sync + 'static,
) -> Result<Tensor> {
    attach_with_output(name, output, inputs, move |dy, _, needs_grad| {
        backward(dy, needs_grad)
    })
    .inspect(mark_unread)
}

/// [`attach`], where `backward` also gets the output, after the incoming gradient.
pub(crate) fn attach_with_output<const N: usize>(
    name: &'static str,
    output: Output,
    inputs: [Option<&Tensor>; N],
    backward: impl Fn(&Tensor, &Tensor, [bool; N]) -> Result<[Option<Tensor>; N]>
    + Send
    + Sync
    + 'static,
) -> Result<Tensor> {
    let present = inputs.map(|input| input.is_some());
    let given: Vec<&Tensor> = inputs.into_iter().flatten().collect();
    attach_boxed(
        name,
        output,
        &given,
        Box::new(move |dy, y, needs_grad| {
            let mut needs_grad = needs_grad.iter();
            let needs_grad = present.map(|present| present && needs_grad.next() == Some(&true));
            let gradients = backward(dy, y, needs_grad)?.into_iter().zip(present);
            Ok(gradients
                .filter_map(|(gradient, present)| present.then_some(gradient))
                .collect())
        }),
    )
}

/// [`attach`], for a number of inputs that is not fixed.
pub(crate) fn attach_many(
    name: &'static str,
    output: Output,
    inputs: &[&Tensor],
    backward: impl Fn(&Tensor, &[bool]) -> Result<Vec<Option<Tensor>>> + Send + Sync + 'static,
) -> Result<Tensor> {
    let backward = move |dy: &Tensor, _: &Tensor, needs_grad: &[bool]| backward(dy, needs_grad);
    attach_boxed(name, output, inputs, Box::new(backward)).inspect(mark_unread)
}

type MaskedBackward = Box<dyn Fn(&Tensor, &Tensor, &[bool]) -> Result<Gradients> + Send + Sync>;

/// It is not generic, so that it is compiled once for all operators.
fn attach_boxed(
    name: &'static str,
    output: Output,
    inputs: &[&Tensor],
    backward: MaskedBackward,
) -> Result<Tensor> {
    let edges: Vec<&Tensor> = inputs
        .iter()
        .copied()
        .filter(|input| carries_gradient(input))
        .collect();
    let needs_grad: Vec<bool> = inputs.iter().map(|input| carries_gradient(input)).collect();
    let per_edge = move |dy: &Tensor, y: &Tensor| {
        let gradients = backward(dy, y, &needs_grad)?.into_iter().zip(&needs_grad);
        gradients
            .filter(|(_, needs_grad)| **needs_grad)
            .map(|(gradient, _)| {
                gradient
                    .with_context(|| format!("{name}: a gradient is missing"))
                    .map(Some)
            })
            .collect()
    };
    connect(name, output, inputs, &edges, Box::new(per_edge))
}

/// Makes all `outputs` depend on all `inputs`, which must be tracked, with one call of `backward`.
///
/// That gets the gradients of the outputs that were used, and returns those of the inputs that have
/// one.
pub(crate) fn attach_outputs(
    name: &'static str,
    mut outputs: Vec<Output>,
    inputs: &[Tensor],
    backward: impl Fn(Gradients) -> Result<Gradients> + Send + Sync + 'static,
) -> Result<Vec<Tensor>> {
    let (count, edges) = (outputs.len(), inputs.iter().collect::<Vec<_>>());
    // candle's engine needs a gradient for every edge but those to variables.
    let needy: Vec<_> = inputs
        .iter()
        .map(|input| (!input.is_variable() && !cfg!(patched)).then(|| input.detach()))
        .collect();
    let backward = move |dys| -> Result<Gradients> {
        let or_zeros = |(gradient, needy): (Option<Tensor>, &Option<Tensor>)| match gradient {
            None => needy.as_ref().map(Tensor::zeros_like).transpose(),
            gradient => Ok(gradient),
        };
        backward(dys)?
            .into_iter()
            .zip(&needy)
            .map(or_zeros)
            .collect()
    };
    if count <= 1 {
        let backward = Box::new(move |dy: &Tensor, _: &Tensor| backward(vec![Some(dy.clone())]));
        return outputs
            .pop()
            .map(|output| connect(name, output, &edges, &edges, backward))
            .into_iter()
            .collect();
    }
    // The outputs park their gradients for an empty token, which the engine visits after them.
    let parked = Parked::default();
    let pickup = Arc::clone(&parked);
    let hand_on = move |_: &Tensor, _: &Tensor| backward(collect_parked(name, &pickup)?);
    let token = connect(
        name,
        Output::zeros(&[0], DType::F32, inputs[0].device())?,
        &edges,
        &edges,
        Box::new(hand_on),
    )?;
    let attach_one = |(index, output): (usize, Output)| {
        let (parked, gradient) = (Arc::clone(&parked), token.detach());
        attach(name, output, [Some(&token)], move |dy, _| {
            let mut parked = lock(&parked);
            parked
                .entry(this_pass())
                .or_insert_with(|| vec![None; count])[index] = Some(dy.clone());
            Ok([Some(gradient.clone())])
        })
    };
    outputs.into_iter().enumerate().map(attach_one).collect()
}

/// Returns `result`, which has lost its gradient, such that `backward()` through it is an error.
pub(crate) fn refuse_backward(
    name: &'static str,
    mut result: Tensor,
    inputs: &[Option<&Tensor>],
) -> Result<Tensor> {
    for &input in inputs.iter().flatten().filter(|t| carries_gradient(t)) {
        let zero = Output::zeros(&[], result.dtype(), result.device())?;
        let refusal = attach(name, zero, [Some(input)], move |_, _| {
            bail!("{name} has no backward pass: detach its inputs, or use differentiable operators")
        })?;
        result = result.broadcast_add(&refusal)?;
    }
    Ok(detach_under_no_grad(result))
}

/// Indices computed from a variable count as tracked, but the engine never visits them.
pub(crate) fn carries_gradient(input: &Tensor) -> bool {
    is_tracked(input) && input.dtype().is_float()
}

/// [`link`] for an operator. Its backward pass fails if one of the `inputs` has changed. `edges` are
/// those that are tracked, and the node reaches some of them through other tensors.
fn connect(
    name: &'static str,
    output: Output,
    inputs: &[&Tensor],
    edges: &[&Tensor],
    backward: Backward,
) -> Result<Tensor> {
    if edges.is_empty() {
        return Ok(output.into_tensor());
    }
    let (mut ends, mut uses) = (Vec::new(), Vec::new());
    for edge in edges {
        let edge = captures::edge_to(edge)?;
        let usage = Use::of(&edge)?;
        ends.push(usage.as_ref().and_then(Use::edge).cloned().unwrap_or(edge));
        uses.push(usage);
    }
    let watch = |input: &&Tensor| match carries_gradient(input) {
        true => (*input).clone(),
        false => input.detach(),
    };
    let inputs: Vec<Tensor> = inputs.iter().map(watch).collect();
    let update_before = versions::latest_update();
    let checked = move |dy: &Tensor, y: &Tensor| {
        versions::check_node(name, y, &inputs, update_before)?;
        let pass_on = |(gradient, usage): (_, &Option<Use>)| match usage {
            Some(usage) => usage.pass_on(gradient),
            None => Ok(gradient),
        };
        backward(dy, y)?
            .into_iter()
            .zip(&uses)
            .map(pass_on)
            .collect()
    };
    link(
        name,
        output,
        &ends.iter().collect::<Vec<_>>(),
        Box::new(checked),
    )
}

#[cfg(test)]
mod tests {
    use std::thread;

    use candle_core::Var;

    use super::*;
    use crate::backend::test_devices;

    #[test]
    fn a_node_takes_many_inputs_from_several_threads() -> Result<()> {
        for device in test_devices() {
            let leaf = Var::new(&[1f32], &device)?;
            let scaled = (1..=8).map(|i| leaf.affine(10f64.powi(i - 4), 0.0));
            let scaled = scaled.collect::<Result<Vec<_>>>()?;
            let inputs: [_; 8] = std::array::from_fn(|i| Some(&scaled[i]));
            let y = attach("test", Output::zeros_like(&leaf)?, inputs, |dy, _| {
                Ok(std::array::from_fn(|i| dy.affine(i as f64 + 1.0, 0.0).ok()))
            })?;
            let check = |factor: f64| {
                let gradients = y.affine(factor, 0.0).unwrap().backward().unwrap();
                let got = gradients.get(&leaf).unwrap().to_vec1::<f32>().unwrap()[0];
                approx::assert_abs_diff_eq!(f64::from(got) / factor, 87654.321, epsilon = 0.02);
            };
            device.synchronize()?;
            thread::scope(|scope| {
                for factor in [1.0, 2.0, 4.0] {
                    let device = &device;
                    scope.spawn(move || {
                        (0..50).for_each(|_| check(factor));
                        // It ran only candle's kernels: see "Faults in candle-core" in docs/drop-in.md.
                        device.synchronize().unwrap();
                    });
                }
            });
        }
        Ok(())
    }

    #[test]
    fn indices_from_a_variable_get_no_gradient() -> Result<()> {
        for device in test_devices() {
            let x = Var::new(&[1f32, 2.0], &device)?;
            let ids = x.argmax_keepdim(0)?;
            let inputs = [Some(x.as_tensor()), Some(&ids)];
            let y = attach("test", Output::zeros_like(&x)?, inputs, |dy, needs_grad| {
                assert_eq!(needs_grad, [true, false]);
                Ok([Some(dy.clone()), None])
            })?;
            assert_eq!(y.backward()?.get(&x).unwrap().to_vec1::<f32>()?, [1.0, 1.0]);
        }
        Ok(())
    }
}
