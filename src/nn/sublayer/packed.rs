//! Linear layers that share their input, packed into one GEMM as in a fused QKV projection.
//!
//! The copy is made again for each pass. So it is never stale, and only one exists at a time.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{Context, D, Device, Result, Tensor};

use super::passes::Gradients;
use crate::kernels::fp8::operands::Fp8Operands;
use crate::kernels::linear::Lora;
use crate::kernels::linear::gemms::{
    GemmInputs, LinearGradInputs, LinearParams, PerParameter, adapter_input_gradient,
};
use crate::kernels::matmul::{Dest, Operand};
use crate::kernels::nf4::Nf4Weight;
use crate::kernels::pack::{Placed, pack, packed_dtype};
use crate::nn::linear::Linear;

pub(super) struct Packed<'a> {
    pub adapters: Adapters<'a>,
    pub fp8: Option<Fp8Operands>,
    /// All the layers' weights, if all are quantised.
    nf4: Vec<Arc<Nf4Weight>>,
    /// Beside those, or FP8 operands, it has only a shape and a dtype.
    weight: Tensor,
    bias: Option<Tensor>,
}

/// The layers' adapters as one, whose `b` is block diagonal.
pub(super) struct Adapters<'a> {
    parts: Vec<Part<'a>>,
    whole: Option<Lora>,
}

struct Part<'a> {
    params: LinearParams<'a>,
    outputs: Range<usize>,
    /// Its adapter's columns of `x a^T`.
    ranks: Range<usize>,
}

fn at(matrix: Tensor, corner: [usize; 2]) -> Placed {
    Placed { matrix, corner }
}

impl<'a> Adapters<'a> {
    pub fn new(layers: &'a [Linear]) -> Result<Self> {
        let (mut parts, mut outputs, mut ranks) = (Vec::new(), 0..0, 0..0);
        for layer in layers {
            outputs = outputs.end..outputs.end + layer.like_weight().dim(0)?;
            ranks = ranks.end..ranks.end + layer.lora().map_or(0, Lora::rank);
            parts.push(Part {
                params: layer.params(),
                outputs: outputs.clone(),
                ranks: ranks.clone(),
            });
        }
        if layers.len() == 1 || ranks.end == 0 {
            return Ok(Self {
                parts,
                whole: layers[0].lora().cloned(),
            });
        }
        let scales: Vec<f64> = layers
            .iter()
            .filter_map(|layer| layer.lora().map(Lora::scale))
            .collect();
        let shares_scale = scales.windows(2).all(|pair| pair[0] == pair[1]);
        let (mut downs, mut ups) = (Vec::new(), Vec::new());
        for part in &parts {
            let Some(lora) = part.params.lora else {
                continue;
            };
            let b = match shares_scale {
                true => lora.b().clone(),
                false => (lora.b().detach() * lora.scale())?,
            };
            downs.push(at(lora.a().clone(), [part.ranks.start, 0]));
            ups.push(at(b, [part.outputs.start, part.ranks.start]));
        }
        let a = pack(downs, [ranks.end, layers[0].like_weight().dim(1)?])?;
        let scale = if shares_scale { scales[0] } else { 1.0 };
        let whole = a
            .zip(pack(ups, [outputs.end, ranks.end])?)
            .map(|(a, b)| Lora::new(a, b, scale));
        Ok(Self {
            parts,
            whole: whole.transpose()?,
        })
    }

    /// Several adapters each have a dropout mask of their own, and then share no product with the input.
    fn have_masks(&self) -> bool {
        let mut adapters = self.parts.iter().filter_map(|part| part.params.lora);
        self.parts.len() > 1 && adapters.any(Lora::has_mask)
    }

    /// [`LinearParams::lora_hidden`] of the whole.
    pub fn hidden(&self, x: &Tensor) -> Result<Option<Tensor>> {
        if !self.have_masks() {
            return LinearParams {
                lora: self.whole.as_ref(),
                ..self.parts[0].params
            }
            .lora_hidden(x);
        }
        let parts = self.parts.iter().map(|part| part.params.lora_hidden(x));
        let parts = parts
            .filter_map(Result::transpose)
            .collect::<Result<Vec<_>>>()?;
        Tensor::cat(&parts, D::Minus1).map(Some)
    }

    /// The whole's `b` times its scale, rounded once.
    #[cfg(hopper)]
    pub fn scaled_b(&self, dtype: candle_core::DType) -> Result<Option<Tensor>> {
        let scaled = |lora: &Lora| {
            (lora.b().detach().to_dtype(candle_core::DType::F32)? * lora.scale())?.to_dtype(dtype)
        };
        self.whole.as_ref().map(scaled).transpose()
    }
}

impl<'a> Packed<'a> {
    pub fn new(layers: &'a [Linear], fp8: Option<Fp8Operands>) -> Result<Self> {
        let adapters = Adapters::new(layers)?;
        let nf4 = layers.iter().map(|layer| layer.nf4().cloned());
        let nf4 = nf4.collect::<Option<Vec<_>>>().unwrap_or_default();
        if let [only] = layers {
            return Ok(Self {
                adapters,
                fp8,
                nf4,
                weight: only.like_weight().clone(),
                bias: only.bias().cloned(),
            });
        }
        let (mut biases, mut outputs) = (Vec::new(), 0);
        for part in &adapters.parts {
            if let Some(bias) = part.params.bias {
                biases.push(at(bias.detach().unsqueeze(0)?, [0, part.outputs.start]));
            }
            outputs = part.outputs.end;
        }
        let shape = [outputs, layers[0].like_weight().dim(1)?];
        let dtype = packed_dtype(layers.iter().map(Linear::like_weight));
        let weight = if fp8.is_some() || !nf4.is_empty() {
            Tensor::zeros((), dtype, &Device::Cpu)?.broadcast_as(&shape)?
        } else {
            let place = |part: &Part| {
                Ok(at(
                    part.params.weight_values(dtype)?,
                    [part.outputs.start, 0],
                ))
            };
            pack(
                adapters.parts.iter().map(place).collect::<Result<_>>()?,
                shape,
            )?
            .context("there is no layer")?
        };
        let bias = pack(biases, [1, outputs])?.map(|bias| bias.squeeze(0));
        Ok(Self {
            adapters,
            fp8,
            nf4,
            weight,
            bias: bias.transpose()?,
        })
    }

    pub fn params(&self) -> LinearParams<'_> {
        LinearParams {
            weight: &self.weight,
            bias: self.bias.as_ref(),
            lora: self.adapters.whole.as_ref(),
            fp8: self.fp8.as_ref(),
            nf4: &self.nf4,
        }
    }

    /// [`LinearParams::input_gradients`] of the whole.
    pub fn input_gradients(
        &self,
        dy: &Operand,
        like: &Tensor,
        needs_grad: GemmInputs<bool>,
    ) -> Result<GemmInputs<Option<Tensor>>> {
        let whole = self.params();
        if !needs_grad.x || !self.adapters.have_masks() {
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
        for Part { params, ranks, .. } in &self.adapters.parts {
            let Some(lora) = params.lora else { continue };
            let own = dlora_hidden.narrow(D::Minus1, ranks.start, ranks.len())?;
            let term = adapter_input_gradient(lora, &own)?;
            terms = Some(terms.map_or(Ok(term.clone()), |earlier| earlier + term)?);
        }
        let onto_terms = Dest::AddResidual(terms.context("there is no adapter")?);
        let dx = whole.times_weight(dy, onto_terms)?;
        Ok(GemmInputs {
            x: Some(dx.into_tensor()),
            lora_hidden: Some(dlora_hidden),
        })
    }

    /// Each layer's gradients. Those that all layers need are slices of one GEMM.
    pub fn parameter_gradients(
        &self,
        passed: LinearGradInputs,
        found: &mut Gradients,
    ) -> Result<()> {
        let all_params = || self.adapters.parts.iter().map(|part| part.params);
        let together = PerParameter {
            // The FP8 copy of `dy` is not sliced.
            weight: match self.fp8 {
                Some(_) => all_params().any(|params| params.needs_grad().weight),
                None => all_params().all(|params| params.needs_grad().weight),
            },
            bias: all_params().all(|params| params.bias.is_none() || params.needs_grad().bias),
            lora_a: !self.adapters.have_masks()
                && all_params().all(|params| params.lora.is_none() || params.needs_grad().lora_a),
            // The packed `b` is mostly zeros that are no parameter.
            lora_b: false,
        };
        let whole = self.params().parameter_gradients(passed, together)?;
        for part in &self.adapters.parts {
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
            for (parameter, gradient) in <[_; 4]>::from(own)
                .into_iter()
                .zip(<[_; 4]>::from(gradients))
            {
                if let Some(parameter) = parameter {
                    found.give(parameter, gradient);
                }
            }
        }
        Ok(())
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
