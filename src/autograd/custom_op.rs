//! Autograd nodes with any number of edges, built from candle's `CustomOp`s.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, ThreadId};

use candle_core::{
    Context, CpuStorage, CudaStorage, CustomOp1, CustomOp2, CustomOp3, DType, Error, Layout,
    MetalStorage, Result, Shape, Storage, Tensor,
};

use super::mode::Mode;
use super::own_walk::Registration;
use super::{deferred, leaf_grads};
use crate::backend::check::fail;
use crate::backend::lock;
use crate::backend::output::Output;

pub(crate) type Gradients = Vec<Option<Tensor>>;

/// From the incoming gradient and the output to one gradient per edge.
pub(crate) type Backward = Box<dyn Fn(&Tensor, &Tensor) -> Result<Gradients> + Send + Sync>;

/// Gradients on their way from one node to a later one, for each [`this_pass`].
pub(super) type Parked = Arc<Mutex<HashMap<(ThreadId, usize), Gradients>>>;

thread_local!(static NESTING: Cell<usize> = const { Cell::new(0) });

/// Tells the running `backward()` from others that share its nodes.
pub(super) fn this_pass() -> (ThreadId, usize) {
    (thread::current().id(), NESTING.get())
}

/// Runs a `backward()` inside another's.
pub(crate) fn nested<R>(backward: impl FnOnce() -> R) -> R {
    let outer = NESTING.replace(NESTING.get() + 1);
    let gradients = backward();
    NESTING.set(outer);
    gradients
}

pub(super) fn collect_parked(name: &str, parked: &Parked) -> Result<Gradients> {
    let gradients = lock(parked).remove(&this_pass());
    gradients.with_context(|| format!("{name}: gradients were not parked"))
}

/// Makes `output` depend on the tracked `edges`, exactly as they are.
pub(crate) fn link(
    name: &'static str,
    output: Output,
    edges: &[&Tensor],
    backward: Backward,
) -> Result<Tensor> {
    match *edges {
        [] => Ok(output.into_tensor()),
        [_] | [_, _] | [_, _, _] => Node::new(name, output, backward).apply(edges),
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
    /// Returns the tensor that the branch ends in, and the branch.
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
    output: Mutex<Option<Output>>,
    rule: Arc<Rule>,
}

/// A node's backward pass.
pub(super) struct Rule {
    name: &'static str,
    backward: Backward,
    #[cfg_attr(patched, expect(dead_code))]
    registration: OnceLock<Registration>,
}

impl Node {
    fn new(name: &'static str, output: Output, backward: Backward) -> Self {
        Self {
            output: Mutex::new(Some(output)),
            rule: Arc::new(Rule {
                name,
                backward,
                registration: OnceLock::new(),
            }),
        }
    }

    /// On one to three edges.
    #[cfg(not(patched))]
    fn apply(self, edges: &[&Tensor]) -> Result<Tensor> {
        let rule = Arc::clone(&self.rule);
        let node = match *edges {
            [a] => a.apply_op1(self),
            [a, b] => a.apply_op2(b, self),
            _ => edges[0].apply_op3(edges[1], edges[2], self),
        }?;
        rule.registration
            .get_or_init(|| Registration::new(&node, &rule, edges));
        Ok(node)
    }

    /// On one to three edges. They keep no values, since `backward` holds those that it reads.
    #[cfg(patched)]
    fn apply(self, edges: &[&Tensor]) -> Result<Tensor> {
        use candle_core::{op::Op, seams};
        let (storage, shape) = lock(&self.output).take().context("no output")?.into_parts();
        let edge = |i: usize| super::graph::without_values(edges[i]);
        let op = match edges.len() {
            1 => Op::CustomOp1(edge(0), Arc::new(Box::new(self))),
            2 => Op::CustomOp2(edge(0), edge(1), Arc::new(Box::new(self))),
            _ => Op::CustomOp3(edge(0), edge(1), edge(2), Arc::new(Box::new(self))),
        };
        let node = seams::node(storage, shape, Some(op));
        (seams::notes(&node).is_fused).store(true, std::sync::atomic::Ordering::Relaxed);
        Ok(node)
    }

    fn gradients<const N: usize>(
        &self,
        inputs: [&Tensor; N],
        y: &Tensor,
        dy: &Tensor,
    ) -> Result<[Option<Tensor>; N]> {
        let mut left = self.rule.gradients(&inputs, y, dy)?;
        Ok(std::array::from_fn(|i| left[i].take()))
    }
}

impl Rule {
    /// What the engine must add to the gradient of each of the `inputs`.
    pub fn gradients(&self, inputs: &[&Tensor], y: &Tensor, dy: &Tensor) -> Result<Gradients> {
        let mut left = vec![None; inputs.len()];
        if leaf_grads::defers(y, dy)? {
            // The engine cannot be stopped, and needs a gradient for every edge but those to variables.
            for (left, input) in left.iter_mut().zip(inputs) {
                *left = (!input.is_variable())
                    .then(|| input.zeros_like())
                    .transpose()?;
            }
            return Ok(left);
        }
        let dy = deferred::collect(y, Some(dy.clone()))?.context("a gradient is missing")?;
        // A backward pass is that of its forward pass, whatever has been switched off since.
        let gradients = Mode::DEFAULT.run(|| (self.backward)(&dy, y))?;
        for ((left, input), gradient) in left.iter_mut().zip(inputs).zip(gradients) {
            *left = gradient.map_or(Ok(None), |gradient| leaf_grads::offer(y, input, gradient))?;
            // candle's engine adds it up with kernels that count elements in 32 bits.
            let is_too_large = input.device().is_cuda() && input.elem_count() > u32::MAX as usize;
            if left.is_some() && is_too_large && !cfg!(patched) {
                let expected =
                    "have fewer than 2^32 elements in `backward()`; `backward::*` takes more";
                return fail(self.name, "an input", expected, input.elem_count());
            }
        }
        Ok(left)
    }
}

/// The forward methods of a custom op, given one name per input.
macro_rules! forward_methods {
    ($($input:ident),+) => {
        fn name(&self) -> &'static str {
            self.rule.name
        }
        forward_methods!(@on cpu_fwd Cpu CpuStorage: $($input),+);
        forward_methods!(@on cuda_fwd Cuda CudaStorage: $($input),+);
        forward_methods!(@on metal_fwd Metal MetalStorage: $($input),+);
    };
    (@on $method:ident $device:ident $storage:ty: $($input:ident),+) => {
        fn $method(&self, $($input: &$storage, _: &Layout),+) -> Result<($storage, Shape)> {
            match lock(&self.output).take().map(Output::into_parts) {
                Some((Storage::$device(storage), shape)) => Ok((storage, shape)),
                _ => Err(Error::msg(format!("{}: inputs are on different devices", self.rule.name))),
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
