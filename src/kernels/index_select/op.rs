//! Checks and dispatch of index_select and embedding.

use candle_core::shape::Dim;
use candle_core::{Result, Tensor};

#[cfg(feature = "cuda")]
use super::cuda;
use super::options::EmbeddingOptions;
use super::{cpu, reference};
use crate::autograd::dispatch::{has_kernel, run_kernel};
use crate::autograd::mode::is_tracked;
use crate::autograd::operator::{Operator, per_input};
use crate::backend::check::{Check, fail};
use crate::backend::output::Output;

/// The gradient sums the rows of `dy` that share an index. So that no thread has many to add however
/// the indices are skewed, the rows, sorted by index, are level 0 of a tree: a node of the next level
/// is the sum of this many neighbours, and is computed if they all share an index.
pub(super) const FAN_IN: usize = 32;

per_input!(IndexSelectInputs { x, ids });

/// `x` is `[outer, size, width]`, and the result `[outer, count, width]`.
#[derive(Clone)]
pub(super) struct IndexSelectOp {
    pub name: &'static str,
    pub x_name: &'static str,
    pub x: Tensor,
    pub ids: Tensor,
    pub axis: usize,
    pub options: EmbeddingOptions,
}

impl IndexSelectOp {
    pub fn along(x: &Tensor, ids: &Tensor, dim: impl Dim) -> Result<Self> {
        let (name, x_name, options) = ("index_select", "x", EmbeddingOptions::new());
        if x.rank() == 0 {
            return fail(name, x_name, "have rank 1 or more", "shape []");
        }
        let axis = dim.to_index(x.shape(), name)?;
        Self {
            name,
            x_name,
            x: x.clone(),
            ids: ids.clone(),
            axis,
            options,
        }
        .checked()
    }

    pub fn embedding(x: &Tensor, ids: &Tensor, options: EmbeddingOptions) -> Result<Self> {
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
            x: x.clone(),
            ids: ids.clone(),
            axis: 0,
            options,
        }
        .checked()
    }

    fn checked(self) -> Result<Self> {
        let check = Check::any(self.name, self.x_name, &self.x);
        check.integers("ids", &self.ids)?;
        check.device("ids", &self.ids)?;
        Ok(self)
    }

    pub fn backward(&self, dy: &Tensor) -> Result<Tensor> {
        let check = Check::float(self.name, self.x_name, &self.x)?;
        check.like_x_but_shaped("dy", dy, &self.result_dims())?;
        let needs_grad = IndexSelectInputs {
            x: true,
            ids: false,
        };
        let gradients = self.dispatch_backward(dy, needs_grad, |_| {
            for (name, len) in [(self.x_name, self.size()), ("ids", self.count())] {
                if len >= u32::MAX as usize {
                    return check.fail(
                        name,
                        "have fewer than 2^32 - 1 entries for a gradient",
                        len,
                    );
                }
            }
            let x = Some(run_kernel!(self.x, backward(self, dy))?);
            Ok(IndexSelectInputs { x, ids: None })
        })?;
        gradients.x.map_or_else(|| self.x.zeros_like(), Ok)
    }

    pub fn result_dims(&self) -> Vec<usize> {
        let dims = self.x.dims();
        [&dims[..self.axis], self.ids.dims(), &dims[self.axis + 1..]].concat()
    }

    pub fn outer(&self) -> usize {
        self.x.dims()[..self.axis].iter().product()
    }

    pub fn size(&self) -> usize {
        self.x.dims()[self.axis]
    }

    pub fn count(&self) -> usize {
        self.ids.elem_count()
    }

    /// The trailing axes that make a row.
    pub fn axes(&self) -> usize {
        self.x.rank() - self.axis - 1
    }

    pub fn width(&self) -> usize {
        self.x.dims()[self.axis + 1..].iter().product()
    }

    /// How many nodes each level of the tree has, from level 1.
    pub fn levels(&self) -> Vec<usize> {
        let above = |&terms: &usize| (terms > 2 * FAN_IN).then_some(terms / FAN_IN);
        std::iter::successors(above(&self.count()), above).collect()
    }
}

impl Operator<2> for IndexSelectOp {
    type PerInput<T> = IndexSelectInputs<T>;
    type Saved = ();

    fn name(&self) -> &'static str {
        self.name
    }

    fn inputs(&mut self) -> IndexSelectInputs<Option<&mut Tensor>> {
        IndexSelectInputs {
            x: Some(&mut self.x),
            ids: Some(&mut self.ids),
        }
    }

    fn needs_reference(&self) -> bool {
        !has_kernel(&self.x) && !self.result_dims().contains(&0)
    }

    fn reference(&self) -> Result<(Tensor, ())> {
        let y = if self.x.device().is_metal() && !is_tracked(&self.x) && self.size() > 0 {
            reference::unchecked(self)
        } else {
            reference::forward(self)
        };
        Ok((y?, ()))
    }

    fn launch(&self, _: bool) -> Result<(Output, ())> {
        let (x, dims) = (&self.x, self.result_dims());
        let y = match dims.contains(&0) {
            true => Output::zeros(&dims, x.dtype(), x.device())?,
            false => run_kernel!(x, forward(self))?,
        };
        Ok((y, ()))
    }

    fn unread_inputs(&self, _: IndexSelectInputs<bool>) -> IndexSelectInputs<bool> {
        IndexSelectInputs {
            x: true,
            ids: false,
        }
    }

    fn gradients(
        &self,
        dy: &Tensor,
        _: &Tensor,
        _: &(),
        _: IndexSelectInputs<bool>,
    ) -> Result<IndexSelectInputs<Option<Tensor>>> {
        Ok(IndexSelectInputs {
            x: Some(self.backward(dy)?),
            ids: None,
        })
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
            let select = IndexSelectOp::embedding(&table, &ids, EmbeddingOptions::new())?;
            let expected = select.clone().apply()?.to_vec3::<f32>()?;
            assert_eq!(reference::unchecked(&select)?.to_vec3::<f32>()?, expected);
        }
        Ok(())
    }
}
