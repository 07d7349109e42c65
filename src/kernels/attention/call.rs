//! Attention's arguments, checked.

use candle_core::{DType, Result, Tensor};

use super::layout::{OutputView, QkvLayout};
use super::mask::{OFFSETS_NAMES, Sequence, SlidingWindow};
use super::options::AttentionOptions;
use crate::autograd::dispatch::has_kernel;
use crate::backend::check::Check;
use crate::backend::fp8::FusedAmax;

#[derive(Clone, Copy)]
pub(crate) struct Sizes {
    pub batch: usize,
    pub queries: usize,
    pub keys: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub value_size: usize,
}

impl Sizes {
    /// The query heads that share one KV head (GQA).
    pub fn group(self) -> usize {
        self.heads / self.kv_heads
    }

    pub fn output(self) -> [usize; 4] {
        [self.batch, self.queries, self.heads, self.value_size]
    }

    pub fn lse(self) -> [usize; 3] {
        [self.batch, self.heads, self.queries]
    }
}

#[derive(Clone)]
pub(crate) struct AttentionOp {
    pub(crate) name: &'static str,
    pub(crate) layout: QkvLayout,
    /// q, k and v, or the packed tensor alone.
    pub(crate) inputs: Vec<Tensor>,
    /// q, k and v, detached, as `[batch, tokens, heads, head size]`.
    pub(crate) views: [Tensor; 3],
    pub(crate) sizes: Sizes,
    /// The options, with the key mask converted to u8.
    pub(crate) options: AttentionOptions,
    pub(crate) window: SlidingWindow,
    /// Tables by which the CUDA kernels turn dq and dk back, as [`Self::can_turn_back`] accepts.
    pub(crate) rope: Option<[Tensor; 2]>,
    /// Of the output, or in a backward pass of all the gradients.
    pub(crate) amax: FusedAmax,
}

/// What a kernel's backward pass reads beside the inputs. `dy` and `y` are views.
pub(crate) struct Saved<'a> {
    pub dy: Tensor,
    pub y: Tensor,
    pub lse: &'a Tensor,
}

impl AttentionOp {
    /// Whether the backward pass can do RoPE's too, with checked tables of the positions in use.
    pub(crate) fn can_turn_back(&self, tables: &[Tensor; 2]) -> bool {
        let (size, [cos, sin]) = (self.sizes.head_size, tables);
        let is_plain = |table: &Tensor| {
            table.dtype() == DType::F32
                && table.dims().last() == Some(&(size / 2))
                && table.stride().ends_with(&[size / 2, 1])
                && (table.stride()[0] | table.layout().start_offset()).is_multiple_of(2)
        };
        cos.device().is_cuda()
            && [64, 128].contains(&size)
            && self.has_kernel()
            && cos.stride() == sin.stride()
            && tables.iter().all(is_plain)
    }

    pub fn new(
        name: &'static str,
        layout: QkvLayout,
        inputs: &[&Tensor],
        options: &AttentionOptions,
    ) -> Result<Self> {
        let inputs: Vec<Tensor> = inputs.iter().copied().cloned().collect();
        layout.check(name, &inputs)?;
        let views = layout.views(&inputs.iter().map(Tensor::detach).collect::<Vec<_>>())?;
        let (batch, queries, heads, head_size) = views[0].dims4()?;
        let (_, keys, kv_heads, _) = views[1].dims4()?;
        let mut call = Self {
            rope: None,
            amax: FusedAmax::default(),
            name,
            layout,
            sizes: Sizes {
                batch,
                queries,
                keys,
                heads,
                kv_heads,
                head_size,
                value_size: views[2].dim(3)?,
            },
            inputs,
            views,
            options: options.clone(),
            window: SlidingWindow::of(options),
        };
        call.check_inputs()?;
        call.check_options()?;
        if let Some(mask) = call.options.key_mask.as_mut()
            && mask.dtype() != DType::U8
            && mask.elem_count() > 0
        {
            *mask = mask.ne(&mask.zeros_like()?)?;
        }
        Ok(call)
    }

    pub(crate) fn check(&self) -> Check<'_> {
        let x_name = if self.inputs.len() == 1 { "qkv" } else { "q" };
        Check::any(self.name, x_name, &self.inputs[0])
    }

    fn check_inputs(&self) -> Result<()> {
        let (check, sizes) = (self.check(), self.sizes);
        let others = [("k", sizes.head_size), ("v", sizes.value_size)];
        for (input, (name, size)) in self.inputs[1..].iter().zip(others) {
            let dims = self
                .layout
                .dims(4, [sizes.batch, sizes.keys, sizes.kv_heads, size]);
            check.like_x_but_shaped(name, input, &dims)?;
        }
        if !sizes.heads.is_multiple_of(sizes.kv_heads) {
            let expected = format!("have a number of heads that divides q's {}", sizes.heads);
            return check.fail("k", expected, sizes.kv_heads);
        }
        Ok(())
    }

    fn check_options(&self) -> Result<()> {
        let (check, sizes, options) = (self.check(), self.sizes, &self.options);
        if !options.scale.is_finite() {
            return check.fail("scale", "be finite", options.scale);
        }
        if let Some(cap) = options.soft_cap
            && !(1e-30..=1e30).contains(&cap)
        {
            return check.fail("soft_cap", "be between 1e-30 and 1e30", cap);
        }
        if let Some(mask) = &options.key_mask {
            check.integers("key_mask", mask)?;
            let dims = [sizes.batch, sizes.keys];
            check.tensor("key_mask", Some(mask), &dims, [mask.dtype(); 2])?;
        }
        if let Some((queries, keys)) = &options.offsets {
            if sizes.batch != 1 {
                return check.fail("the batch", "be 1 for packed sequences", sizes.batch);
            }
            let &[count @ (1..)] = queries.dims() else {
                let got = format!("{:?}", queries.dims());
                return check.fail(OFFSETS_NAMES[0], "have shape [sequences + 1]", got);
            };
            for (name, offsets) in OFFSETS_NAMES.into_iter().zip([queries, keys]) {
                check.tensor(name, Some(offsets), &[count], [DType::U32; 2])?;
            }
        }
        if let Some(mask) = &options.additive_mask {
            let scores = [sizes.batch, sizes.heads, sizes.queries, sizes.keys];
            if mask.layout().broadcast_as(&scores).is_err() {
                let got = format!("shape {:?}", mask.dims());
                return check.fail("additive_mask", format!("broadcast to {scores:?}"), got);
            }
            check.parameter("additive_mask", Some(mask), mask.dims())?;
        }
        Ok(())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.views.iter().any(|view| view.elem_count() == 0)
    }

    pub(crate) fn has_kernel(&self) -> bool {
        let (q, size) = (&self.views[0], self.sizes.head_size);
        has_kernel(q)
            && self.options.additive_mask.is_none()
            && self.sizes.value_size == size
            && (q.device().is_cpu() || (size <= 256 && size.is_multiple_of(8)))
    }

    /// Reads the offsets, and so waits for a GPU.
    pub(crate) fn sequences(&self) -> Result<Vec<Sequence>> {
        let tokens = [self.sizes.queries, self.sizes.keys];
        Sequence::all(self.name, tokens, self.options.offsets.as_ref())
    }

    pub(crate) fn output_place(&self) -> Result<OutputView> {
        self.layout
            .place(self.inputs[0].rank(), self.sizes.output())
    }

    /// For the gradient of q, k or v: the input that it belongs to, and its place in that.
    pub(crate) fn gradient_place(&self, view: usize) -> Result<(usize, OutputView)> {
        let dims = self.views[view].dims4()?.into();
        let place = self
            .layout
            .gradient_place(self.inputs[0].rank(), view, dims)?;
        Ok((self.layout.input_of(view), place))
    }
}
