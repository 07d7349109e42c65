//! Sums the gradients of a half-precision variable's many uses in f32.
//!
//! candle's engine adds them in the variable's dtype, where 256 + 1 is 256 in bf16. So every use but
//! the first has its edge to one shared scalar, a collector, which the engine visits after them all.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};

use candle_core::{Context, DType, Result, Tensor, TensorId};

use super::custom_op::link;
use super::dispatch::keeps_graph_of_gradients;
use super::versions::updated_at;
use super::{captures, deferred};
use crate::backend::clock::{Time, created_at};
use crate::backend::lock;
use crate::backend::output::Output;

const NAME: &str = "a sum of gradients";

/// When a variable was created, and since when its uses may share a collector.
type Key = (Time, Time);

static KNOWN: Mutex<BTreeMap<Key, Weak<Uses>>> = Mutex::new(BTreeMap::new());

/// What the nodes of one forward pass share for one variable. It lasts as long as any of them.
struct Uses {
    key: Key,
    collector: Mutex<Option<Collector>>,
    /// After a backward pass, a further use belongs to another forward pass.
    is_closed: AtomicBool,
}

impl Drop for Uses {
    fn drop(&mut self) {
        let mut known = lock(&KNOWN);
        if (known.get(&self.key)).is_some_and(|uses| uses.strong_count() == 0) {
            known.remove(&self.key);
        }
    }
}

#[derive(Clone)]
struct Collector {
    node: Tensor,
    /// The key of the collector's deferred sum.
    key: TensorId,
}

impl Collector {
    fn new(variable: &Tensor) -> Result<Self> {
        let key = variable.detach().id();
        let hand_on = move |_: &Tensor, _: &Tensor| {
            let sum = deferred::take(key).with_context(|| format!("{NAME} was lost"))?;
            Ok(vec![sum])
        };
        let zero = Output::zeros(&[], DType::F32, variable.device())?;
        let node = link(NAME, zero, &[variable], Box::new(hand_on))?;
        Ok(Self { node, key })
    }
}

/// One node's use of a variable.
pub(super) struct Use {
    uses: Arc<Uses>,
    collector: Option<Collector>,
}

impl Use {
    /// `None` unless `input` is a half-precision variable, on candle's own engine.
    pub fn of(input: &Tensor) -> Result<Option<Self>> {
        let is_half = matches!(input.dtype(), DType::F16 | DType::BF16);
        if cfg!(patched) || !is_half || !input.is_variable() || keeps_graph_of_gradients() {
            return Ok(None);
        }
        // A collector serves neither past an update, nor across a checkpoint's boundary.
        let key = (created_at(input), updated_at(input).max(captures::start()));
        let earlier = lock(&KNOWN).get(&key).and_then(Weak::upgrade);
        let Some(uses) = earlier.filter(|uses| !uses.is_closed.load(Relaxed)) else {
            let uses = Arc::new(Uses {
                key,
                collector: Mutex::default(),
                is_closed: AtomicBool::default(),
            });
            lock(&KNOWN).insert(key, Arc::downgrade(&uses));
            return Ok(Some(Self {
                uses,
                collector: None,
            }));
        };
        let mut shared = lock(&uses.collector);
        if shared.is_none() {
            *shared = Some(Collector::new(input)?);
        }
        let collector = shared.clone();
        drop(shared);
        Ok(Some(Self { uses, collector }))
    }

    /// What the node has its edge to, if not the variable.
    pub fn edge(&self) -> Option<&Tensor> {
        self.collector.as_ref().map(|collector| &collector.node)
    }

    /// Turns the gradient of the variable into that of the edge.
    pub fn pass_on(&self, gradient: Option<Tensor>) -> Result<Option<Tensor>> {
        self.uses.is_closed.store(true, Relaxed);
        let Some(Collector { node, key }) = &self.collector else {
            return Ok(gradient);
        };
        let opened = deferred::add(*key, gradient)?;
        opened
            .map(|sum| deferred::keeper(node, vec![sum]))
            .transpose()
    }
}
