//! candle-nn's attention functions, in terms of ours.

use candle_core::{DType, Result, Tensor};
use candle_nn::attention::AttnMask;

use crate::autograd::dispatch::any_tracked;
use crate::autograd::operator::Operator;
use crate::backend::check::{Check, fail};
use crate::backend::dtype::compute_dtype;
use crate::kernels::attention::call::AttentionOp;
use crate::kernels::attention::layout::QkvLayout;
use crate::kernels::attention::mask::Sequence;
use crate::kernels::attention::options::AttentionOptions;

/// Whether candle-nn's CPU functions would cut a gradient, or cannot run.
pub(in crate::api) fn needs_ours([q, k, v]: [&Tensor; 3], other: Option<&Tensor>) -> bool {
    any_tracked(&[Some(q), Some(k), Some(v), other]) || !q.device().is_cpu()
}

/// With one query, a causal mask and a soft cap, candle-nn adds an ALiBi bias that nobody asked for.
pub(in crate::api) fn is_wrong_in_candle_nn(
    q: &Tensor,
    causal: bool,
    max_bias: Option<f32>,
    softcap: Option<f32>,
) -> bool {
    causal
        && softcap.is_some()
        && max_bias.is_none_or(|most| most <= 0.0)
        && q.dims().get(1) == Some(&1)
}

/// [`attention_with`](crate::ops::attention_with) on `[batch, heads, tokens, head size]`, with
/// candle-nn's arguments: `mask` is additive, and a `softcapping` of 1 is none. Unlike candle-nn's,
/// it runs on every device.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// # use candle_fused::ops;
/// let q = Tensor::zeros((1, 1, 2, 1), DType::F32, &Device::Cpu)?;
/// let v = Tensor::new(&[2f32, 4.], &Device::Cpu)?.reshape(q.shape())?;
/// let y = ops::sdpa(&q, &q, &v, None, true, 1., 1.)?;
/// assert_eq!(y.flatten_all()?.to_vec1::<f32>()?, [2., 3.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn sdpa(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    mask: Option<&Tensor>,
    do_causal: bool,
    scale: f32,
    softcapping: f32,
) -> Result<Tensor> {
    let inputs = [q, k, v];
    if q.device().is_metal() && !any_tracked(&[Some(q), Some(k), Some(v), mask]) {
        return candle_nn::ops::sdpa(q, k, v, mask, do_causal, scale, softcapping);
    }
    let mut options = AttentionOptions::new(scale).with_causal(do_causal);
    options.soft_cap = (softcapping != 1.0).then_some(softcapping.into());
    options.additive_mask = mask.cloned();
    AttentionOp::new("sdpa", QkvLayout::HeadsFirst, &inputs, &options)?.apply()
}

/// candle-nn has other code for a batch of one, whose quirks this keeps: only there does `kv_offset`
/// count, ALiBi scale an explicit mask, and the output become f32.
pub(in crate::api) fn flash_attn(
    name: &'static str,
    inputs: [&Tensor; 3],
    scale: f32,
    mask: &AttnMask,
    max_bias: Option<f32>,
    softcap: Option<f32>,
) -> Result<Tensor> {
    let inputs = with_equal_kv_heads(inputs)?;
    let inputs = inputs.each_ref();
    let mut options = AttentionOptions::new(scale).with_causal(mask.is_causal());
    options.soft_cap = softcap
        .filter(|&cap| cap != 0.0)
        .map(|cap| cap.abs().into());
    let mut call = AttentionOp::new(name, QkvLayout::TokensFirst, &inputs, &options)?;
    let (sizes, q) = (call.sizes, inputs[0]);
    let is_alone = sizes.batch == 1;
    if is_alone && mask.is_causal() && sizes.queries > 1 {
        call.window.after =
            (mask.kv_offset().min(sizes.keys) + sizes.queries) as i64 - sizes.keys as i64;
    }

    let slopes = max_bias.filter(|&most| most > 0.0).map(|most| {
        let slope = |head| (-most * head as f32 / sizes.heads.next_power_of_two() as f32).exp2();
        Tensor::from_iter((1..=sizes.heads).map(slope), q.device())
    });
    call.options.additive_mask = match (mask, slopes.transpose()?) {
        (AttnMask::Mask(mask), slopes) => {
            let count = sizes.queries * sizes.keys;
            if mask.elem_count() < count || (!is_alone && mask.elem_count() > count) {
                let expected = format!("have shape [{}, {}]", sizes.queries, sizes.keys);
                return fail(name, "the mask", expected, format!("{:?}", mask.dims()));
            }
            let mask = mask
                .flatten_all()?
                .narrow(0, 0, count)?
                .reshape((sizes.queries, sizes.keys))?;
            Some(slopes.map_or(Ok(mask.clone()), |slopes| for_each_head(&slopes, &mask))?)
        }
        (_, Some(slopes)) if mask.is_causal() || !is_alone => {
            let ahead = if mask.is_causal() {
                call.window.after
            } else {
                0
            };
            Some(alibi(&call, &slopes, ahead)?)
        }
        _ => None,
    };
    let y = call.apply()?.transpose(1, 2)?.contiguous()?;
    y.to_dtype(if is_alone { DType::F32 } else { q.dtype() })
}

/// `lengths` are the queries' and the keys'.
pub(in crate::api) fn varlen(
    name: &'static str,
    inputs: [&Tensor; 3],
    alibi_slopes: Option<&Tensor>,
    lengths: [&Tensor; 2],
    options: AttentionOptions,
    window: [Option<usize>; 2],
) -> Result<Tensor> {
    let ([q, k, v], check) = (inputs, Check::any(name, "q", inputs[0]));
    let offsets = |argument: &str, lengths: &Tensor, tokens: usize| {
        let mut offsets = vec![0u32];
        for length in lengths.to_vec1::<u32>()? {
            offsets.push(offsets[offsets.len() - 1].saturating_add(length));
        }
        match offsets[offsets.len() - 1] as usize {
            total if total == tokens => Tensor::new(offsets, q.device()),
            total => check.fail(argument, format!("add up to {tokens}"), total),
        }
    };
    let mut options = options.with_offsets(
        offsets("seqlens_q", lengths[0], q.dims3()?.0)?,
        offsets("seqlens_k", lengths[1], k.dims3()?.0)?,
    );
    options.window = match window {
        [None, Some(right)] => return check.fail("window_right", "come with window_left", right),
        [left, right] => left.map(|left| (left, right.unwrap_or(0))),
    };
    let inputs = with_equal_kv_heads([&q.unsqueeze(0)?, &k.unsqueeze(0)?, &v.unsqueeze(0)?])?;
    let inputs = inputs.each_ref();
    let mut call = AttentionOp::new(name, QkvLayout::TokensFirst, &inputs, &options)?;
    if let Some(slopes) = alibi_slopes {
        let slopes = slopes.to_device(q.device())?;
        check.tensor(
            "alibi_slopes",
            Some(&slopes),
            &[call.sizes.heads],
            [DType::F32; 2],
        )?;
        call.options.additive_mask = Some(alibi(&call, &slopes, 0)?);
    }
    call.apply()?.squeeze(0)
}

/// candle-nn lets k and v have different numbers of heads.
fn with_equal_kv_heads([q, k, v]: [&Tensor; 3]) -> Result<[Tensor; 3]> {
    let repeated = |tensor: &Tensor| match (q.dims(), tensor.dims()) {
        (&[_, _, heads, _], &[batch, tokens, own @ (1..), size])
            if k.dims().get(2) != v.dims().get(2) && heads.is_multiple_of(own) =>
        {
            let copies =
                tensor
                    .unsqueeze(3)?
                    .broadcast_as((batch, tokens, own, heads / own, size))?;
            copies.reshape((batch, tokens, heads, size))
        }
        _ => Ok(tensor.clone()),
    };
    Ok([q.clone(), repeated(k)?, repeated(v)?])
}

/// Minus each head's slope times a key's distance from the one `ahead` of the aligned one.
fn alibi(call: &AttentionOp, slopes: &Tensor, ahead: i64) -> Result<Tensor> {
    let aligned = |Sequence { queries, keys }| {
        queries
            .clone()
            .map(move |query| keys.end as i64 - (queries.end - query) as i64 + ahead)
    };
    let centres = Tensor::from_iter(
        call.sequences()?.into_iter().flat_map(aligned),
        slopes.device(),
    )?;
    let keys = Tensor::arange(0, call.sizes.keys as i64, slopes.device())?;
    let distances = keys
        .broadcast_sub(&centres.unsqueeze(1)?)?
        .to_dtype(DType::F32)?
        .abs()?;
    for_each_head(slopes, &distances.neg()?)
}

fn for_each_head(slopes: &Tensor, mask: &Tensor) -> Result<Tensor> {
    let dtype = compute_dtype(mask.dtype());
    slopes
        .to_dtype(dtype)?
        .reshape(((), 1, 1))?
        .broadcast_mul(&mask.to_dtype(dtype)?)
}
