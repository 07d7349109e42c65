//! Where candle-fused takes over from candle-core. `cargo fused` added this file; it holds no rule and
//! no kernel.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, OnceLock};

use super::{Tensor, Tensor_, TensorId};
use crate::backprop::GradStore;
use crate::op::{BackpropOp, BinaryOp, CmpOp, Op, ReduceOp, UnaryOp};
use crate::quantized::QTensor;
use crate::scalar::{TensorOrScalar, TensorScalar};
use crate::{CpuStorage, DType, Layout, Result, Storage};

/// A method of `Tensor` with its arguments, which candle has not checked yet.
#[derive(Clone, Copy)]
pub enum Call<'a> {
    Unary(&'a Tensor, UnaryOp),
    Binary(&'a Tensor, &'a Tensor, BinaryOp),
    Affine(&'a Tensor, f64, f64),
    Elu(&'a Tensor, f64),
    Powf(&'a Tensor, f64),
    Cmp(&'a Tensor, &'a Tensor, CmpOp),
    WhereCond(&'a Tensor, &'a Tensor, &'a Tensor),
    Clamp(&'a Tensor, &'a Tensor, &'a Tensor),
    ToDType(&'a Tensor, DType),
    Copy(&'a Tensor),
    Cat(&'a [&'a Tensor], usize),
    /// The axes, and whether they are kept.
    Reduce(&'a Tensor, ReduceOp, &'a [usize], bool),
    Mean(&'a Tensor, &'a [usize], bool),
    /// With candle's own kernel for them.
    Matmul(&'a Tensor, &'a Tensor, &'a dyn Fn() -> Result<Storage>),
    QMatMul(&'a Tensor, &'a Arc<QTensor>),
    /// Padding, stride, dilation and groups.
    Conv(&'a Tensor, &'a Tensor, [usize; 4]),
    /// The same, and the output's padding.
    ConvTranspose(&'a Tensor, &'a Tensor, [usize; 4], usize),
    /// The kernel and the stride.
    AvgPool(&'a Tensor, [usize; 2], [usize; 2]),
    MaxPool(&'a Tensor, [usize; 2], [usize; 2]),
    Nearest1d(&'a Tensor, usize),
    Nearest2d(&'a Tensor, [usize; 2]),
    Bilinear(&'a Tensor, [usize; 2], bool),
    BilinearByScale(&'a Tensor, [f64; 2], bool),
    /// The ids, then any source, then the axis.
    IndexSelect(&'a Tensor, &'a Tensor, usize),
    IndexAdd(&'a Tensor, &'a Tensor, &'a Tensor, usize),
    Gather(&'a Tensor, &'a Tensor, usize),
    ScatterAdd(&'a Tensor, &'a Tensor, &'a Tensor, usize),
    /// The axis, the size and the step.
    Unfold(&'a Tensor, usize, usize, usize),
    /// An op's name and inputs, and a function that repeats the call on other inputs.
    NoBackward(
        &'static str,
        &'a [&'a Tensor],
        &'a dyn Fn(&[Tensor]) -> Result<Tensor>,
    ),
}

pub struct Hooks {
    /// `None` leaves the call to candle.
    pub forward: fn(Call) -> Result<Option<Tensor>>,
    /// What the graph keeps of a new node.
    pub record: fn(Op) -> Option<Op>,
    /// Follows a write in place: the writer's name, its destination and its sources.
    pub written: fn(&'static str, &Tensor, &[&Tensor]),
    /// A custom op, which may wait for rayon, starts (`true`) or ends.
    pub wait: fn(bool),
    pub backward: fn(&Tensor) -> Result<GradStore>,
    pub sorted_nodes: fn(&Tensor) -> Vec<&Tensor>,
}

/// candle-fused sets them before `main` starts.
pub static HOOKS: OnceLock<Hooks> = OnceLock::new();

macro_rules! seam {
    ($($call:tt)+) => {
        if let Some(hooks) = $crate::seams::HOOKS.get() {
            if let Some(result) = (hooks.forward)($crate::seams::Call::$($call)+)? {
                return Ok(result);
            }
        }
    };
}
pub(crate) use seam;

pub(crate) fn record(op: Option<Op>) -> BackpropOp {
    match HOOKS.get() {
        Some(hooks) => BackpropOp(op.and_then(hooks.record)),
        None => BackpropOp(op),
    }
}

pub(crate) fn written(writer: &'static str, destination: &Tensor, sources: &[&Tensor]) {
    if let Some(hooks) = HOOKS.get() {
        (hooks.written)(writer, destination, sources);
    }
}

/// Lasts as long as a custom op runs.
pub(crate) struct Wait(fn(bool));

impl Wait {
    pub(crate) fn open() -> Option<Self> {
        let wait = HOOKS.get()?.wait;
        wait(true);
        Some(Self(wait))
    }
}

impl Drop for Wait {
    fn drop(&mut self) {
        (self.0)(false);
    }
}

pub(crate) fn backward(loss: &Tensor) -> Result<GradStore> {
    let Some(hooks) = HOOKS.get() else {
        crate::bail!(
            "backward: `cargo fused` has handed it to candle-fused, which this program does not link. \
             Depend on candle-fused, and write `use candle_fused as _;` (or `use candle_nn as _;`)"
        )
    };
    (hooks.backward)(loss)
}

/// A bound of `clamp`, as a tensor like `x`.
pub(crate) fn bound(x: &Tensor, bound: impl TensorOrScalar) -> Result<Tensor> {
    match bound.to_tensor_scalar()? {
        TensorScalar::Tensor(bound) => Ok(bound),
        TensorScalar::Scalar(bound) => bound
            .to_dtype(x.dtype)?
            .to_device(&x.device)?
            .broadcast_as(x.shape()),
    }
}

/// What candle-fused has noted on a storage.
#[derive(Default)]
pub struct Notes {
    /// When it was last written in place, and by what.
    pub update: parking_lot::Mutex<(usize, &'static str)>,
    /// An op without a gradient has written tracked values here.
    pub cut_by: OnceLock<&'static str>,
    /// Tensors with a lower id than this are tracked, so that `backward` finds the cut.
    pub cut_at: AtomicUsize,
    /// One of candle-fused's operators made it.
    pub is_fused: AtomicBool,
    /// That operator's backward pass does not read it.
    pub is_unread: AtomicBool,
}

/// Takes the place of a storage's lock.
pub(crate) struct RwLock<T>(parking_lot::RwLock<T>, Notes);

impl<T> RwLock<T> {
    pub(crate) fn new(storage: T) -> Self {
        Self(parking_lot::RwLock::new(storage), Notes::default())
    }
}

impl<T> std::ops::Deref for RwLock<T> {
    type Target = parking_lot::RwLock<T>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

pub fn notes(tensor: &Tensor) -> &Notes {
    &tensor.storage.1
}

pub fn is_cut(tensor: &Tensor) -> bool {
    tensor.id.0 < notes(tensor).cut_at.load(Relaxed)
}

pub fn op(tensor: &Tensor) -> Option<&Op> {
    tensor.op().as_ref()
}

/// It takes no lock.
pub fn storage_address(tensor: &Tensor) -> *const Storage {
    tensor.storage.data_ptr()
}

/// A new node, on new storage.
pub fn node(storage: Storage, shape: crate::Shape, op: Option<Op>) -> Tensor {
    super::from_storage(storage, shape, BackpropOp(op), false)
}

/// A new node, on the storage of `tensor`. `layout` must lie inside that.
pub unsafe fn view(tensor: &Tensor, layout: Layout, op: Option<Op>) -> Tensor {
    like(
        tensor,
        TensorId::new(),
        tensor.storage.clone(),
        layout,
        BackpropOp(op),
    )
}

/// No kernel takes its dtype, so reading it is an error.
static NO_VALUES: LazyLock<Arc<RwLock<Storage>>> =
    LazyLock::new(|| Arc::new(RwLock::new(Storage::Cpu(CpuStorage::F4(Vec::new())))));

/// The same node of the graph, which does not keep the storage alive.
pub fn without_values(tensor: &Tensor) -> Tensor {
    like(
        tensor,
        tensor.id,
        NO_VALUES.clone(),
        tensor.layout.clone(),
        tensor.op.clone(),
    )
}

pub fn has_values(tensor: &Tensor) -> bool {
    !Arc::ptr_eq(&tensor.storage, &NO_VALUES)
}

fn like(
    tensor: &Tensor,
    id: TensorId,
    storage: Arc<RwLock<Storage>>,
    layout: Layout,
    op: BackpropOp,
) -> Tensor {
    let (dtype, device) = (tensor.dtype, tensor.device.clone());
    Tensor(Arc::new(Tensor_ {
        id,
        storage,
        layout,
        op,
        is_variable: false,
        dtype,
        device,
    }))
}

thread_local!(static DROPPING: std::cell::RefCell<Option<Vec<Op>>> = const { std::cell::RefCell::new(None) });

/// The outermost drop works through a list, so the stack does not grow with the graph's depth.
impl Drop for BackpropOp {
    fn drop(&mut self) {
        let Some(op) = self.0.take() else { return };
        let _ = DROPPING.try_with(|list| {
            let is_outermost = list.borrow().is_none();
            list.borrow_mut().get_or_insert_default().push(op);
            let next = || list.borrow_mut().as_mut().and_then(Vec::pop);
            if is_outermost {
                std::iter::from_fn(next).for_each(drop);
                list.take();
            }
        });
    }
}
