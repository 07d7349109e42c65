//! What lies between a packed QKV projection and attention: QK-norm, then RoPE, in one pass.
//!
//! Either may be absent, and RoPE may turn only the start of each head.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;

use candle_core::{Result, Tensor};

use crate::autograd::dispatch::run_kernel;
use crate::kernels::norm::options::RmsNormOptions;
use crate::kernels::rope::op::Rotation;

/// As in cuda/qk_norm/qk_norm.cu.
pub(crate) const LARGEST_NORMED_HEAD: usize = 512;

/// The arguments of both passes. They take contiguous `[batch, tokens, heads + 2 kv heads, size]`
/// that has a kernel, is not empty, and is theirs to overwrite.
pub(crate) struct QkNorm<'a> {
    /// Of queries and of keys.
    heads: [usize; 2],
    /// The queries' and the keys', each with a weight of `[size]`.
    norms: Option<[(&'a Tensor, RmsNormOptions); 2]>,
    /// The cosines and sines, with the positions in use alone.
    tables: Option<[Tensor; 2]>,
}

pub(crate) struct Rotated {
    pub qkv: Tensor,
    /// The queries and keys before their norms, if those were to be saved.
    pub raw: Option<Tensor>,
}

pub(crate) struct QkNormGradients {
    pub qkv: Tensor,
    pub weights: [Option<Tensor>; 2],
}

impl<'a> QkNorm<'a> {
    /// `rotation` has the tables, and how many of a head's columns they turn.
    pub fn new(
        qkv: &Tensor,
        heads: [usize; 2],
        norms: Option<[(&'a Tensor, RmsNormOptions); 2]>,
        rotation: Option<(&[Tensor; 2], usize)>,
    ) -> Result<Self> {
        let in_use = |([cos, sin], size): (&[Tensor; 2], usize)| {
            Rotation::HEADS_LAST.check("xs", &qkv.narrow(3, 0, size)?, cos, sin)
        };
        Ok(Self {
            heads,
            norms,
            tables: rotation.map(in_use).transpose()?,
        })
    }

    pub fn forward(&self, qkv: Tensor, saves: bool) -> Result<Rotated> {
        if self.does_nothing() {
            return Ok(Rotated { qkv, raw: None });
        }
        run_kernel!(qkv, forward(self, &qkv, saves && self.norms.is_some()))
    }

    /// `needs_dweights` is for the two norms.
    pub fn backward(
        &self,
        dqkv: Tensor,
        raw: Option<&Tensor>,
        needs_dweights: [bool; 2],
    ) -> Result<QkNormGradients> {
        if self.does_nothing() {
            return Ok(QkNormGradients {
                qkv: dqkv,
                weights: [None, None],
            });
        }
        run_kernel!(dqkv, backward(self, &dqkv, raw, needs_dweights))
    }

    /// The tables, if there are no norms.
    pub fn rope_alone(&self) -> Option<&[Tensor; 2]> {
        self.tables.as_ref().filter(|_| self.norms.is_none())
    }

    fn does_nothing(&self) -> bool {
        self.norms.is_none() && self.tables.is_none()
    }

    fn pairs(&self) -> usize {
        let width = |[cos, _]: &[Tensor; 2]| cos.dims()[cos.rank() - 1];
        self.tables.as_ref().map_or(0, width)
    }

    /// The norms' weights that need a gradient.
    fn weights(&self, needs_dweights: [bool; 2]) -> [Option<&'a Tensor>; 2] {
        [0, 1].map(|i| Some(self.norms.filter(|_| needs_dweights[i])?[i].0))
    }
}
