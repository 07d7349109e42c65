//! Joins kernels to candle's autograd graph, and chooses between a kernel and its reference.

pub(crate) mod autocast;
pub(crate) mod captures;
pub(crate) mod custom_op;
pub(crate) mod deferred;
pub(crate) mod dispatch;
pub(crate) mod early_grads;
mod fan_in;
pub(crate) mod graph;
pub(crate) mod leaf_grads;
pub(crate) mod mode;
pub(crate) mod node;
pub(crate) mod operator;
mod own_walk;
pub(crate) mod versions;
