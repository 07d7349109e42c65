//! index_select, and embedding, which is index_select on a table with options for its gradient.

use candle_core::shape::Dim;
use candle_core::{Result, Tensor};

#[cfg(feature = "cuda")]
use super::cuda;
use super::options::EmbeddingOptions;
use super::{cpu, reference};
use crate::autograd::dispatch::{composed_gradients, has_kernel, run_kernel, wants_second_order};
use crate::autograd::mode::{detach_under_no_grad, is_tracked};
use crate::autograd::node::attach;
use crate::backend::check::{Check, fail};
use crate::backend::output::Output;

/// The gradient sums the rows of `dy` that share an index. So that no thread has many to add however
/// the indices are skewed, the rows, sorted by index, are level 0 of a tree: a node of the next level
/// is the sum of this many neighbours, and is computed if they all share an index.
pub(super) const FAN_IN: usize = 32;

/// Checked arguments. `x` is `[outer, size, width]`, and the result `[outer, count, width]`.
#[derive(Clone, Copy)]
pub(crate) struct Select<'a> {
    pub name: &'static str,
    pub x_name: &'static str,
    pub x: &'a Tensor,
    pub ids: &'a Tensor,
    pub axis: usize,
    pub options: EmbeddingOptions,
}

impl<'a> Select<'a> {
    pub fn along(x: &'a Tensor, ids: &'a Tensor, dim: impl Dim) -> Result<Self> {
        let (name, x_name, options) = ("index_select", "x", EmbeddingOptions::new());
        if x.rank() == 0 {
            return fail(name, x_name, "have rank 1 or more", "shape []");
        }
        let axis = dim.to_index(x.shape(), name)?;
        Self {
            name,
            x_name,
            x,
            ids,
            axis,
            options,
        }
        .checked()
    }

    pub fn embedding(x: &'a Tensor, ids: &'a Tensor, options: EmbeddingOptions) -> Result<Self> {
        let (name, x_name) = ("embedding", "weight");
        if x.rank() < 2 {
            return fail(
                name,
                x_name,
                "have rank 2 or more",
                format!("shape {:?}", x.dims()),
            );
        }
        options.check(x.dims()[0])?;
        Self {
            name,
            x_name,
            x,
            ids,
            axis: 0,
            options,
        }
        .checked()
    }

    pub(super) fn check(self) -> Check<'a> {
        Check::any(self.name, self.x_name, self.x)
    }

    pub(super) fn checked(self) -> Result<Self> {
        self.check().integers("ids", self.ids)?;
        self.check().device("ids", self.ids)?;
        Ok(self)
    }

    /// The forward pass, in the graph.
    pub fn apply(self) -> Result<Tensor> {
        let (x, dims) = (self.x, self.result_dims());
        let y = if dims.contains(&0) {
            Output::zeros(&dims, x.dtype(), x.device())?
        } else if x.device().is_metal() && !is_tracked(x) && self.size() > 0 {
            return reference::unchecked(self);
        } else if !has_kernel(x) || wants_second_order(&[Some(x)]) {
            return reference::forward(self).map(detach_under_no_grad);
        } else {
            run_kernel!(x, forward(self))?
        };
        let Self {
            name,
            x_name,
            axis,
            options,
            ..
        } = self;
        let saved = [x, self.ids].map(Tensor::detach);
        attach(name, y, [Some(x)], move |dy, _| {
            let [x, ids] = &saved;
            Ok([Some(
                Select {
                    name,
                    x_name,
                    x,
                    ids,
                    axis,
                    options,
                }
                .backward(dy)?,
            )])
        })
    }

    pub fn backward(self, dy: &Tensor) -> Result<Tensor> {
        let x = self.x;
        let check = Check::float(self.name, self.x_name, x)?;
        check.like_x_but_shaped("dy", dy, &self.result_dims())?;
        if x.elem_count() == 0 || dy.elem_count() == 0 {
            return x.zeros_like();
        }
        if !has_kernel(x) {
            let [dx] = composed_gradients(dy, [Some(x)], [true], |[leaf]| {
                reference::forward(Select {
                    x: leaf.unwrap_or(x),
                    ..self
                })
            })?;
            return dx.map_or_else(|| x.zeros_like(), Ok);
        }
        for (name, len) in [(self.x_name, self.size()), ("ids", self.count())] {
            if len >= u32::MAX as usize {
                return check.fail(name, "have fewer than 2^32 - 1 entries for a gradient", len);
            }
        }
        Ok(run_kernel!(x, backward(self, dy))?.into_tensor())
    }

    pub(super) fn result_dims(self) -> Vec<usize> {
        let dims = self.x.dims();
        [&dims[..self.axis], self.ids.dims(), &dims[self.axis + 1..]].concat()
    }

    pub(super) fn outer(self) -> usize {
        self.x.dims()[..self.axis].iter().product()
    }

    pub(super) fn size(self) -> usize {
        self.x.dims()[self.axis]
    }

    pub(super) fn count(self) -> usize {
        self.ids.elem_count()
    }

    /// The trailing axes that make a row.
    pub(super) fn axes(self) -> usize {
        self.x.rank() - self.axis - 1
    }

    pub(super) fn width(self) -> usize {
        self.x.dims()[self.axis + 1..].iter().product()
    }

    /// How many nodes each level of the tree has, from level 1.
    pub(super) fn levels(self) -> Vec<usize> {
        let above = |&terms: &usize| (terms > 2 * FAN_IN).then_some(terms / FAN_IN);
        std::iter::successors(above(&self.count()), above).collect()
    }
}

#[cfg(test)]
mod tests {
    use candle_core::Device;

    use super::*;

    #[test]
    fn the_path_for_metal_selects_what_the_kernels_do() -> Result<()> {
        let ids = Tensor::new(&[[255u8, 0], [3, 3]], &Device::Cpu)?.t()?;
        for rows in [4, 256] {
            let table =
                Tensor::arange(0f32, 2.0 * rows as f32, &Device::Cpu)?.reshape((rows, 2))?;
            let select = Select::embedding(&table, &ids, EmbeddingOptions::new())?;
            let expected = select.apply()?.to_vec3::<f32>()?;
            assert_eq!(reference::unchecked(select)?.to_vec3::<f32>()?, expected);
        }
        Ok(())
    }
}
