//! Joins finished outputs to candle's graph.
//!
//! Kernels run first and are attached afterwards, so one launch can feed several nodes, and a node
//! can depend on any number of tensors of any dtype.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};

use candle_core::backprop::GradStore;
use candle_core::{
    Context, CpuStorage, CudaStorage, CustomOp1, CustomOp2, CustomOp3, DType, Error, Layout,
    MetalStorage, Result, Shape, Storage, Tensor, bail,
};

use super::output::Output;
use super::{lock, shortcut};

/// Makes `output` depend on `inputs`.
///
/// `backward` gets the incoming gradient and a mask of the inputs that need one, and must return
/// those. It should hold detached tensors only. With no tracked input it is dropped at once.
pub(crate) fn attach<const N: usize>(
    name: &'static str,
    output: Output,
    inputs: [Option<&Tensor>; N],
    backward: impl Fn(&Tensor, [bool; N]) -> Result<[Option<Tensor>; N]> + Send + Sync + 'static,
) -> Result<Tensor> {
    attach_with_output(name, output, inputs, move |dy, _, wanted| {
        backward(dy, wanted)
    })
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
    attach_many(name, output, &given, move |dy, y, wanted| {
        let mut wanted = wanted.iter();
        let wanted = present.map(|present| present && wanted.next() == Some(&true));
        let gradients = backward(dy, y, wanted)?.into_iter().zip(present);
        Ok(gradients
            .filter_map(|(gradient, present)| present.then_some(gradient))
            .collect())
    })
}

/// [`attach_with_output`], for a number of inputs that is not fixed.
pub(crate) fn attach_many(
    name: &'static str,
    output: Output,
    inputs: &[&Tensor],
    backward: impl Fn(&Tensor, &Tensor, &[bool]) -> Result<Vec<Option<Tensor>>> + Send + Sync + 'static,
) -> Result<Tensor> {
    let edges: Vec<&Tensor> = inputs
        .iter()
        .copied()
        .filter(|input| carries_gradient(input))
        .collect();
    let wanted: Vec<bool> = inputs.iter().map(|input| carries_gradient(input)).collect();
    let per_edge = move |dy: &Tensor, y: &Tensor| {
        let gradients = backward(dy, y, &wanted)?.into_iter().zip(&wanted);
        gradients
            .filter(|(_, wanted)| **wanted)
            .map(|(gradient, _)| {
                gradient
                    .with_context(|| format!("{name}: a gradient is missing"))
                    .map(Some)
            })
            .collect()
    };
    link(name, output, &edges, Box::new(per_edge))
}

/// Makes all `outputs` depend on all `inputs`, which must be tracked, with one call of `backward`.
///
/// That gets the gradients of the outputs that were used, and returns those of the inputs that have one.
pub(crate) fn attach_outputs(
    name: &'static str,
    mut outputs: Vec<Output>,
    inputs: &[Tensor],
    backward: impl Fn(Gradients) -> Result<Gradients> + Send + Sync + 'static,
) -> Result<Vec<Tensor>> {
    let (count, edges) = (outputs.len(), inputs.iter().collect::<Vec<_>>());
    // The engine needs a gradient for every edge but those to variables.
    let needy: Vec<_> = inputs
        .iter()
        .map(|input| (!input.is_variable()).then(|| input.detach()))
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
            .map(|output| link(name, output, &edges, backward))
            .into_iter()
            .collect();
    }
    // The outputs park their gradients for an empty token, which the engine visits after them.
    let parked = Parked::default();
    let pickup = Arc::clone(&parked);
    let hand_on = move |_: &Tensor, _: &Tensor| backward(collect_parked(name, &pickup)?);
    let token = link(
        name,
        Output::zeros(&[0], DType::F32, inputs[0].device())?,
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
    Ok(result)
}

/// Indices computed from a variable count as tracked, but the engine never visits them.
pub(crate) fn carries_gradient(input: &Tensor) -> bool {
    input.track_op() && input.dtype().is_float()
}

type Gradients = Vec<Option<Tensor>>;

/// From the incoming gradient and the output to one gradient per edge.
type Backward = Box<dyn Fn(&Tensor, &Tensor) -> Result<Gradients> + Send + Sync>;

/// Gradients on their way from one node to a later one, for each [`this_pass`].
type Parked = Arc<Mutex<HashMap<(ThreadId, usize), Gradients>>>;

thread_local!(static NESTING: Cell<usize> = const { Cell::new(0) });

/// Tells the running `backward()` from others that share its nodes.
fn this_pass() -> (ThreadId, usize) {
    (thread::current().id(), NESTING.get())
}

/// `start.backward()`, inside another's.
pub(crate) fn nested_backward(start: &Tensor) -> Result<GradStore> {
    let outer = NESTING.replace(NESTING.get() + 1);
    let gradients = shortcut::gradients(start);
    NESTING.set(outer);
    gradients
}

fn collect_parked(name: &str, parked: &Parked) -> Result<Gradients> {
    let gradients = lock(parked).remove(&this_pass());
    gradients.with_context(|| format!("{name}: gradients were not parked"))
}

fn link(
    name: &'static str,
    output: Output,
    edges: &[&Tensor],
    backward: Backward,
) -> Result<Tensor> {
    match *edges {
        [] => Ok(output.into_tensor()),
        [a] => a.apply_op1(Node::new(name, output, backward)),
        [a, b] => a.apply_op2(b, Node::new(name, output, backward)),
        [a, b, c] => a.apply_op3(b, c, Node::new(name, output, backward)),
        // candle's nodes have three edges at most, so an empty token stands in for each third. They
        // form a tree, because the engine walks the graph recursively.
        _ => {
            let third = |i: usize| &edges[i * edges.len() / 3..(i + 1) * edges.len() / 3];
            let branches = (0..3).map(|i| Branch::new(name, third(i)));
            let (ends, branches): (Vec<_>, Vec<_>) = branches.collect::<Result<_>>()?;
            let park = move |dy: &Tensor, y: &Tensor| {
                let mut gradients = backward(dy, y)?.into_iter();
                Ok(branches
                    .iter()
                    .map(|branch: &Branch| branch.park(&mut gradients))
                    .collect())
            };
            link(
                name,
                output,
                &ends.iter().collect::<Vec<_>>(),
                Box::new(park),
            )
        }
    }
}

/// One edge that stands for several.
enum Branch {
    Direct,
    /// The engine visits the token after its node, on the same thread, and it hands on the
    /// gradients that the node has parked.
    Token {
        edges: usize,
        parked: Parked,
        gradient: Tensor,
    },
}

impl Branch {
    /// With the tensor that it ends in.
    fn new(name: &'static str, edges: &[&Tensor]) -> Result<(Tensor, Self)> {
        if let [only] = *edges {
            return Ok((only.clone(), Self::Direct));
        }
        let parked = Parked::default();
        let pickup = Arc::clone(&parked);
        let hand_on = move |_: &Tensor, _: &Tensor| collect_parked(name, &pickup);
        let empty = Output::zeros(&[0], DType::F32, edges[0].device())?;
        let token = link(name, empty, edges, Box::new(hand_on))?;
        let (edges, gradient) = (edges.len(), token.detach());
        Ok((
            token,
            Self::Token {
                edges,
                parked,
                gradient,
            },
        ))
    }

    /// Takes its edges' gradients, and returns its own.
    fn park(&self, gradients: &mut impl Iterator<Item = Option<Tensor>>) -> Option<Tensor> {
        let Self::Token {
            edges,
            parked,
            gradient,
        } = self
        else {
            return gradients.next().flatten();
        };
        lock(parked).insert(this_pass(), gradients.take(*edges).collect());
        Some(gradient.clone())
    }
}

/// A custom op whose forward only hands over the finished output.
struct Node {
    name: &'static str,
    output: Mutex<Option<Output>>,
    backward: Backward,
}

impl Node {
    fn new(name: &'static str, output: Output, backward: Backward) -> Self {
        Self {
            name,
            output: Mutex::new(Some(output)),
            backward,
        }
    }

    fn gradients<const N: usize>(
        &self,
        inputs: [&Tensor; N],
        y: &Tensor,
        dy: &Tensor,
    ) -> Result<[Option<Tensor>; N]> {
        let mut left = [const { None }; N];
        for ((left, input), gradient) in left.iter_mut().zip(inputs).zip((self.backward)(dy, y)?) {
            *left = gradient.map_or(Ok(None), |gradient| shortcut::offer(y, input, gradient))?;
        }
        Ok(left)
    }
}

/// The forward methods of a custom op, given one name per input.
macro_rules! forward_methods {
    ($($input:ident),+) => {
        fn name(&self) -> &'static str {
            self.name
        }
        forward_methods!(@on cpu_fwd Cpu CpuStorage: $($input),+);
        forward_methods!(@on cuda_fwd Cuda CudaStorage: $($input),+);
        forward_methods!(@on metal_fwd Metal MetalStorage: $($input),+);
    };
    (@on $method:ident $device:ident $storage:ty: $($input:ident),+) => {
        fn $method(&self, $($input: &$storage, _: &Layout),+) -> Result<($storage, Shape)> {
            match lock(&self.output).take() {
                Some(Output { storage: Storage::$device(storage), shape }) => Ok((storage, shape)),
                _ => Err(Error::msg(format!("{}: inputs are on different devices", self.name))),
            }
        }
    };
}

impl CustomOp1 for Node {
    forward_methods!(_a);

    fn bwd(&self, a: &Tensor, y: &Tensor, dy: &Tensor) -> Result<Option<Tensor>> {
        self.gradients([a], y, dy).map(|[da]| da)
    }
}

impl CustomOp2 for Node {
    forward_methods!(_a, _b);

    fn bwd(
        &self,
        a: &Tensor,
        b: &Tensor,
        y: &Tensor,
        dy: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>)> {
        self.gradients([a, b], y, dy).map(Into::into)
    }
}

impl CustomOp3 for Node {
    forward_methods!(_a, _b, _c);

    fn bwd(
        &self,
        a: &Tensor,
        b: &Tensor,
        c: &Tensor,
        y: &Tensor,
        dy: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        self.gradients([a, b, c], y, dy).map(Into::into)
    }
}

#[cfg(test)]
mod tests {
    use candle_core::Var;

    use super::*;
    use crate::plumbing::test_devices;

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
                assert!((f64::from(got) / factor - 87654.321).abs() < 0.02, "{got}");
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
            let y = attach("test", Output::zeros_like(&x)?, inputs, |dy, wanted| {
                assert_eq!(wanted, [true, false]);
                Ok([Some(dy.clone()), None])
            })?;
            assert_eq!(y.backward()?.get(&x).unwrap().to_vec1::<f32>()?, [1.0, 1.0]);
        }
        Ok(())
    }
}
