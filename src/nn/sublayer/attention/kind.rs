//! Self-attention as a kind of sublayer: its reference, and its two passes.

use std::sync::Arc;

use candle_core::{D, Module, Result, Tensor};

use super::NAME;
use crate::autograd::node::carries_gradient;
use crate::backend::check::fail;
use crate::backend::fp8::FusedAmax;
use crate::backend::output::Output;
use crate::kernels::attention::options::AttentionOptions;
use crate::kernels::attention::{
    attention_qkv_backward_and_rope, attention_qkv_forward_and_amax, attention_with,
};
use crate::kernels::fp8::operands::{Fp8Operands, input_amax};
use crate::kernels::linear::gemms;
use crate::kernels::nf4::Nf4Weight;
use crate::kernels::qk_norm::{QkNorm, Rotated};
use crate::kernels::rope::rope_thd;
use crate::nn::layer_norm::RmsNorm;
use crate::nn::sublayer::kind::{Backward, Call, SublayerKind, Wanted};
use crate::nn::sublayer::passes::BackwardPass;
use crate::nn::sublayer::projection::Projection;
use crate::nn::sublayer::sequences::Sequences;

#[derive(Clone, Debug)]
pub(in crate::nn::sublayer) struct Attention {
    pub(super) qkv: Projection,
    pub(super) output: Projection,
    /// The queries' and the keys'.
    pub(super) qk_norm: Option<[RmsNorm; 2]>,
    pub(super) heads: Heads,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Heads {
    pub queries: usize,
    pub keys: usize,
    pub size: usize,
    /// How many of a head's first columns RoPE turns, and by which of the sequences' tables.
    pub rotary_size: usize,
    pub tables: usize,
    pub scale: f64,
    pub soft_cap: Option<f64>,
    /// The sliding window: how many earlier tokens a token attends to.
    pub window: Option<usize>,
}

impl Heads {
    /// `inner` is the width of all queries.
    pub fn new(queries: usize, keys: usize, inner: usize) -> Result<Self> {
        if queries == 0 || !queries.is_multiple_of(keys) {
            return fail(
                NAME,
                "heads",
                format!("be a positive multiple of kv_heads, {keys}"),
                queries,
            );
        }
        if !inner.is_multiple_of(queries.saturating_mul(2)) {
            return fail(
                NAME,
                "the head size",
                "be an even number",
                format!("{inner} / {queries}"),
            );
        }
        let size = inner / queries;
        let scale = (size as f64).sqrt().recip();
        Ok(Self {
            queries,
            keys,
            size,
            rotary_size: size,
            tables: 0,
            scale,
            soft_cap: None,
            window: None,
        })
    }

    /// The widths of the q, k and v projections.
    pub fn widths(self) -> [usize; 3] {
        [self.queries, self.keys, self.keys].map(|count| count * self.size)
    }

    fn options(self, sequences: &Sequences) -> AttentionOptions {
        let mut options = AttentionOptions::new(self.scale as f32).with_causal(true);
        options.window = self.window.map(|before| (before, 0));
        options.soft_cap = self.soft_cap;
        options.key_mask = sequences.key_mask.clone();
        options.offsets = sequences.offsets.clone().map(|all| (all.clone(), all));
        options
    }

    fn tables(self, sequences: &Sequences) -> Result<Option<&[Tensor; 2]>> {
        match sequences.tables.get(self.tables) {
            _ if self.rotary_size == 0 => Ok(None),
            None => fail(
                NAME,
                "the sequences",
                format!("have tables number {}", self.tables),
                sequences.tables.len(),
            ),
            tables => Ok(tables),
        }
    }

    /// `[batch, tokens, heads, size]`, from the last two side by side.
    fn split(self, flat: &Tensor) -> Result<Tensor> {
        let (batch, tokens, width) = flat.dims3()?;
        flat.reshape((batch, tokens, width / self.size, self.size))
    }

    /// RoPE in the graph, on tokens that follow so many `earlier` ones.
    fn rotated(self, x: Tensor, sequences: &Sequences, earlier: usize) -> Result<Tensor> {
        let Some([cos, sin]) = self.tables(sequences)? else {
            return Ok(x);
        };
        let tokens = x.dim(1)?;
        let from_here = |table: &Tensor| match table.dim(D::Minus2)? {
            rows if rows >= earlier + tokens => table.narrow(D::Minus2, earlier, tokens),
            rows => fail(
                NAME,
                "the tables",
                format!("have {} positions or more", earlier + tokens),
                rows,
            ),
        };
        let turned = rope_thd(
            &x.narrow(3, 0, self.rotary_size)?,
            &from_here(cos)?,
            &from_here(sin)?,
        )?;
        match self.size - self.rotary_size {
            0 => Ok(turned),
            rest => Tensor::cat(&[turned, x.narrow(3, self.rotary_size, rest)?], 3),
        }
    }
}

impl SublayerKind for Attention {
    fn name(&self) -> &'static str {
        NAME
    }

    fn parameters(&self) -> Vec<(&'static str, &Tensor)> {
        let norms = ["q_norm", "k_norm"].into_iter().zip(self.qk_weights());
        self.qkv
            .parameters()
            .chain(norms)
            .chain(self.output.parameters())
            .collect()
    }

    fn nf4(&self) -> Vec<&Arc<Nf4Weight>> {
        self.qkv.nf4().chain(self.output.nf4()).collect()
    }

    fn for_call(&self) -> Result<Arc<dyn SublayerKind>> {
        Ok(Arc::new(Self {
            qkv: self.qkv.for_call()?,
            output: self.output.for_call()?,
            qk_norm: self.qk_norm.clone(),
            heads: self.heads,
        }))
    }

    fn attends(&self) -> bool {
        true
    }

    fn reference(&self, normed: &Tensor, call: &mut Call) -> Result<Tensor> {
        let (heads, sequences) = (self.heads, call.sequences()?);
        let earlier = match &call.cache {
            Some(cache) if cache.dim() != 1 => {
                return fail(NAME, "the cache", "append along axis 1", cache.dim());
            }
            Some(cache) => cache.current_seq_len(),
            None => 0,
        };
        let prepare = |flat: &Tensor, which: usize| {
            let mut x = heads.split(flat)?;
            if let Some(norms) = &self.qk_norm {
                x = norms[which].forward(&x)?;
            }
            heads.rotated(x, sequences, earlier)
        };
        let [q, k, v] = self.qkv.reference(normed, heads.widths())?;
        let (shape, q, mut k, mut v) = (
            q.shape().clone(),
            prepare(&q, 0)?,
            prepare(&k, 1)?,
            heads.split(&v)?,
        );
        // A call that fails leaves the cache as it was.
        let mut longer = call.cache.as_deref().cloned();
        if let Some(longer) = &mut longer {
            (k, v) = longer.append(&k, &v)?;
        }
        let attended = attention_with(&q, &k, &v, &heads.options(sequences))?;
        let [y] = self
            .output
            .reference(&attended.reshape(shape)?, [normed.dim(2)?])?;
        if let Some((cache, longer)) = call.cache.as_deref_mut().zip(longer) {
            *cache = longer;
        }
        Ok(y)
    }

    fn forward(
        self: Arc<Self>,
        normed: Tensor,
        wanted: Wanted,
        call: &mut Call,
    ) -> Result<(Option<Output>, Backward)> {
        let (heads, sequences) = (self.heads, call.sequences()?);
        let (qkv, of_qkv) = self.qkv.forward(&normed, call.normed_scale.clone())?;
        drop(normed);
        let qkv = heads.split(&qkv)?;
        let rotated = self.qk_norm(&qkv, sequences)?.forward(qkv, call.saves)?;
        let options = heads.options(sequences);
        let (amax, counts) = (input_amax(), [heads.queries, heads.keys]);
        let (attended, lse) =
            attention_qkv_forward_and_amax(&rotated.qkv, counts, &options, amax.clone())?;
        let (y, of_output) =
            self.output
                .forward_last(&attended.flatten_from(2)?, amax.scale(), wanted)?;
        let sequences = sequences.clone();
        let saved = Saved {
            sequences,
            of_qkv,
            rotated,
            attended,
            lse,
            of_output,
        };
        Ok((y, Box::new(move |dy, pass| self.backward(dy, saved, pass))))
    }
}

struct Saved {
    sequences: Sequences,
    of_qkv: gemms::Saved,
    rotated: Rotated,
    attended: Tensor,
    lse: Tensor,
    of_output: gemms::Saved,
}

impl Attention {
    fn backward(&self, dy: &Tensor, saved: Saved, pass: &mut BackwardPass) -> Result<()> {
        let Saved {
            sequences,
            of_qkv,
            rotated,
            attended,
            lse,
            of_output,
        } = saved;
        let needs_dnorms = [0, 1].map(|i| self.qk_weights().nth(i).is_some_and(carries_gradient));
        let needs_dqkv =
            pass.needs_dnormed() || self.qkv.is_trained() || needs_dnorms.contains(&true);

        let of_output = of_output.with_gradient_scale(pass.doutput_scale.take());
        let (dattended, rest) = self.output.backward(dy, of_output, needs_dqkv)?;
        rest.finish(Some(&attended.flatten_from(2)?), &mut pass.gradients)?;
        let Some(dattended) = dattended else {
            return Ok(());
        };

        let (heads, options) = (self.heads, self.heads.options(&sequences));
        let dattended = heads.split(&dattended)?;
        let (qk_norm, counts) = (
            self.qk_norm(&rotated.qkv, &sequences)?,
            [heads.queries, heads.keys],
        );
        let amax = of_qkv
            .fp8
            .as_ref()
            .map_or_else(FusedAmax::default, Fp8Operands::gradient_amax);
        let (mut dqkv, is_turned_back) = attention_qkv_backward_and_rope(
            &dattended,
            &rotated.qkv,
            [&attended, &lse],
            counts,
            &options,
            (qk_norm.rope_alone(), amax.clone()),
        )?;
        drop((dattended, attended, rotated.qkv));

        if !is_turned_back {
            let of_norms = qk_norm.backward(dqkv, rotated.raw.as_ref(), needs_dnorms)?;
            for (weight, gradient) in self.qk_weights().zip(of_norms.weights) {
                pass.gradients.give(weight, gradient);
            }
            dqkv = of_norms.qkv;
        }
        drop(rotated.raw);
        let of_qkv = of_qkv.with_gradient_scale(amax.scale().filter(|_| is_turned_back));
        pass.through_input(&self.qkv, &dqkv.flatten_from(2)?, of_qkv)
    }

    fn qk_weights(&self) -> impl Iterator<Item = &Tensor> {
        self.qk_norm.iter().flatten().map(RmsNorm::weight)
    }

    fn qk_norm(&self, qkv: &Tensor, sequences: &Sequences) -> Result<QkNorm<'_>> {
        let heads = self.heads;
        let norms = self
            .qk_norm
            .as_ref()
            .map(|norms| norms.each_ref().map(|norm| (norm.weight(), norm.options())));
        let rotation = heads
            .tables(sequences)?
            .map(|tables| (tables, heads.rotary_size));
        QkNorm::new(qkv, [heads.queries, heads.keys], norms, rotation)
    }
}
