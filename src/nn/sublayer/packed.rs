//! Linear layers that share their input, packed into one GEMM as in a fused QKV projection.
//!
//! The copy is made again for each pass. So it is never stale, and only one exists at a time.

use std::ops::Range;

use candle_core::{Context, D, Result, Tensor};

use crate::kernels::linear::Lora;
use crate::kernels::linear::gemms::{
    GemmInputs, LinearGradInputs, LinearParams, PerParameter, adapter_input_gradient,
};
use crate::kernels::matmul::{Dest, Operand};
use crate::kernels::pack::{Placed, pack};
use crate::nn::linear::Linear;

pub(super) struct Packed<'a> {
    parts: Vec<Part<'a>>,
    whole: Linear,
}

struct Part<'a> {
    params: LinearParams<'a>,
    outputs: Range<usize>,
    /// Its adapter's columns of `x a^T`.
    ranks: Range<usize>,
}

impl<'a> Packed<'a> {
    pub fn new(layers: &'a [Linear]) -> Result<Self> {
        let (mut parts, mut outputs, mut ranks) = (Vec::new(), 0..0, 0..0);
        for layer in layers {
            outputs = outputs.end..outputs.end + layer.weight().dim(0)?;
            ranks = ranks.end..ranks.end + layer.lora().map_or(0, Lora::rank);
            parts.push(Part {
                params: layer.params(),
                outputs: outputs.clone(),
                ranks: ranks.clone(),
            });
        }
        let [inputs, outputs, rank] = [layers[0].weight().dim(1)?, outputs.end, ranks.end];
        let scales: Vec<f64> = layers
            .iter()
            .filter_map(|layer| layer.lora().map(Lora::scale))
            .collect();
        let shares_scale = scales.windows(2).all(|pair| pair[0] == pair[1]);

        let [mut weights, mut biases, mut downs, mut ups] = [const { Vec::new() }; 4];
        let at = |matrix: Tensor, corner| Placed { matrix, corner };
        for part in &parts {
            let (output, rank) = (part.outputs.start, part.ranks.start);
            weights.push(at(part.params.weight.clone(), [output, 0]));
            if let Some(bias) = part.params.bias {
                biases.push(at(bias.detach().unsqueeze(0)?, [0, output]));
            }
            if let Some(lora) = part.params.lora {
                let b = match shares_scale {
                    true => lora.b().clone(),
                    false => (lora.b().detach() * lora.scale())?,
                };
                downs.push(at(lora.a().clone(), [rank, 0]));
                ups.push(at(b, [output, rank]));
            }
        }
        let weight = pack(weights, [outputs, inputs])?.context("there is no layer")?;
        let bias = pack(biases, [1, outputs])?.map(|bias| bias.squeeze(0));
        let mut whole = Linear::new(weight, bias.transpose()?);
        if let Some((a, b)) = pack(downs, [rank, inputs])?.zip(pack(ups, [outputs, rank])?) {
            let scale = if shares_scale { scales[0] } else { 1.0 };
            whole = whole.with_lora(Lora::new(a, b, scale)?)?;
        }
        Ok(Self { parts, whole })
    }

    pub fn params(&self) -> LinearParams<'_> {
        self.whole.params()
    }

    /// Each adapter has a dropout mask of its own, so they then share no product with the input.
    fn has_masks(&self) -> bool {
        let mut adapters = self.parts.iter().filter_map(|part| part.params.lora);
        adapters.any(Lora::has_mask)
    }

    /// [`LinearParams::lora_hidden`] of the whole.
    pub fn lora_hidden(&self, x: &Tensor) -> Result<Option<Tensor>> {
        if !self.has_masks() {
            return self.params().lora_hidden(x);
        }
        let parts = self.parts.iter().map(|part| part.params.lora_hidden(x));
        let parts = parts
            .filter_map(Result::transpose)
            .collect::<Result<Vec<_>>>()?;
        Tensor::cat(&parts, D::Minus1).map(Some)
    }

    /// [`LinearParams::input_gradients`] of the whole.
    pub fn input_gradients(
        &self,
        dy: &Operand,
        like: &Tensor,
        needs_grad: GemmInputs<bool>,
    ) -> Result<GemmInputs<Option<Tensor>>> {
        let whole = self.params();
        if !needs_grad.x || !self.has_masks() {
            return whole.input_gradients(dy, like, needs_grad);
        }
        let gradients = whole.input_gradients(
            dy,
            like,
            GemmInputs {
                x: false,
                lora_hidden: true,
            },
        )?;
        let dlora_hidden = gradients.lora_hidden.context("there is no adapter")?;
        let mut terms: Option<Tensor> = None;
        for Part { params, ranks, .. } in &self.parts {
            let Some(lora) = params.lora else { continue };
            let own = dlora_hidden.narrow(D::Minus1, ranks.start, ranks.len())?;
            let term = adapter_input_gradient(lora, &own)?;
            terms = Some(terms.map_or(Ok(term.clone()), |earlier| earlier + term)?);
        }
        let onto_terms = Dest::AddResidual(terms.context("there is no adapter")?);
        let dx = dy
            .times(&Operand::new(whole.weight, like.dtype())?)
            .run(onto_terms)?;
        Ok(GemmInputs {
            x: Some(dx.into_tensor()),
            lora_hidden: Some(dlora_hidden),
        })
    }

    /// Each layer's gradients. Those that all layers need are slices of one GEMM.
    pub fn parameter_gradients(
        &self,
        passed: LinearGradInputs,
    ) -> Result<Vec<PerParameter<Option<Tensor>>>> {
        let all_params = || self.parts.iter().map(|part| part.params);
        let together = PerParameter {
            weight: all_params().all(|params| params.needs_grad().weight),
            bias: all_params().all(|params| params.bias.is_none() || params.needs_grad().bias),
            lora_a: !self.has_masks()
                && all_params().all(|params| params.lora.is_none() || params.needs_grad().lora_a),
            // The packed `b` is mostly zeros that are no parameter.
            lora_b: false,
        };
        let whole = self.params().parameter_gradients(passed, together)?;
        let of_part = |part: &Part| {
            let (needs_grad, own) = (part.params.needs_grad(), part.params.parameters());
            let alone = PerParameter {
                weight: needs_grad.weight && !together.weight,
                bias: needs_grad.bias && !together.bias,
                lora_a: needs_grad.lora_a && !together.lora_a,
                lora_b: needs_grad.lora_b,
            };
            let mut gradients = match alone == PerParameter::default() {
                true => PerParameter::default(),
                false => part.parameter_gradients(passed, alone)?,
            };
            for (gradient, all, own, rows) in [
                (
                    &mut gradients.weight,
                    &whole.weight,
                    own.weight,
                    &part.outputs,
                ),
                (&mut gradients.bias, &whole.bias, own.bias, &part.outputs),
                (
                    &mut gradients.lora_a,
                    &whole.lora_a,
                    own.lora_a,
                    &part.ranks,
                ),
            ] {
                if let Some((all, own)) = all.as_ref().zip(own) {
                    *gradient = Some(
                        all.narrow(0, rows.start, rows.len())?
                            .to_dtype(own.dtype())?,
                    );
                }
            }
            Ok(gradients)
        };
        self.parts.iter().map(of_part).collect()
    }
}

impl Part<'_> {
    fn parameter_gradients(
        &self,
        passed: LinearGradInputs,
        needs_grad: PerParameter<bool>,
    ) -> Result<PerParameter<Option<Tensor>>> {
        let columns =
            |whole: &Tensor, own: &Range<usize>| whole.narrow(D::Minus1, own.start, own.len());
        let ranks = |whole: Option<&Tensor>| whole.map(|t| columns(t, &self.ranks)).transpose();
        let dy = columns(passed.dy.tensor(), &self.outputs)?;
        let (lora_hidden, dlora_hidden) = (ranks(passed.lora_hidden)?, ranks(passed.dlora_hidden)?);
        let own = LinearGradInputs {
            dy: &Operand::new(&dy, dy.dtype())?,
            x: passed.x,
            lora_hidden: lora_hidden.as_ref(),
            dlora_hidden: dlora_hidden.as_ref(),
        };
        self.params.parameter_gradients(own, needs_grad)
    }
}
