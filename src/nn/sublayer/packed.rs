//! Linear layers that share their input, as one whose output has theirs side by side.
//!
//! The copy is made again for each pass. So it is never stale, and only one exists at a time.

use std::ops::Range;

use candle_core::{Context, D, Result, Tensor};

use crate::kernels::linear::Lora;
use crate::kernels::linear::gemms::{Map, Passed, adapter_input_gradient};
use crate::kernels::matmul::{Factor, Place};
use crate::kernels::pack::{Placed, join};
use crate::nn::linear::Linear;

/// One value for each of a layer's parameters, as [`Map::parameters`] orders them.
pub(super) type PerParameter<T> = [T; 4];

pub(super) struct Packed<'a> {
    parts: Vec<Part<'a>>,
    whole: Linear,
}

struct Part<'a> {
    map: Map<'a>,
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
                map: layer.map(),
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
            weights.push(at(part.map.weight.clone(), [output, 0]));
            if let Some(bias) = part.map.bias {
                biases.push(at(bias.detach().unsqueeze(0)?, [0, output]));
            }
            if let Some(lora) = part.map.lora {
                let b = match shares_scale {
                    true => lora.b().clone(),
                    false => (lora.b().detach() * lora.scale())?,
                };
                downs.push(at(lora.a().clone(), [rank, 0]));
                ups.push(at(b, [output, rank]));
            }
        }
        let weight = join(weights, [outputs, inputs])?.context("there is no layer")?;
        let bias = join(biases, [1, outputs])?.map(|bias| bias.squeeze(0));
        let mut whole = Linear::new(weight, bias.transpose()?);
        if let Some((a, b)) = join(downs, [rank, inputs])?.zip(join(ups, [outputs, rank])?) {
            let scale = if shares_scale { scales[0] } else { 1.0 };
            whole = whole.with_lora(Lora::new(a, b, scale)?)?;
        }
        Ok(Self { parts, whole })
    }

    pub fn map(&self) -> Map<'_> {
        self.whole.map()
    }

    /// Each adapter has a dropout mask of its own, so they then share no product with the input.
    fn has_masks(&self) -> bool {
        let mut adapters = self.parts.iter().filter_map(|part| part.map.lora);
        adapters.any(Lora::has_mask)
    }

    /// [`Map::reduce`] of the whole.
    pub fn reduce(&self, x: &Tensor) -> Result<Option<Tensor>> {
        if !self.has_masks() {
            return self.map().reduce(x);
        }
        let parts = self.parts.iter().map(|part| part.map.reduce(x));
        let parts = parts
            .filter_map(Result::transpose)
            .collect::<Result<Vec<_>>>()?;
        Tensor::cat(&parts, D::Minus1).map(Some)
    }

    /// [`Map::input_gradients`] of the whole.
    pub fn input_gradients(
        &self,
        dy: &Factor,
        like: &Tensor,
        wanted @ [wants_dx, _]: [bool; 2],
    ) -> Result<[Option<Tensor>; 2]> {
        let whole = self.map();
        if !wants_dx || !self.has_masks() {
            return whole.input_gradients(dy, like, wanted);
        }
        let [_, dreduced] = whole.input_gradients(dy, like, [false, true])?;
        let dreduced = dreduced.context("there is no adapter")?;
        let mut terms: Option<Tensor> = None;
        for Part { map, ranks, .. } in &self.parts {
            let Some(lora) = map.lora else { continue };
            let own = dreduced.narrow(D::Minus1, ranks.start, ranks.len())?;
            let term = adapter_input_gradient(lora, &own)?;
            terms = Some(terms.map_or(Ok(term.clone()), |earlier| earlier + term)?);
        }
        let onto_terms = Place::Over(terms.context("there is no adapter")?);
        let dx = dy
            .times(&Factor::new(whole.weight, like.dtype())?)
            .run(onto_terms)?;
        Ok([Some(dx.into_tensor()), Some(dreduced)])
    }

    /// For each layer. Those that all layers want are slices of one product.
    pub fn parameter_gradients(
        &self,
        passed: Passed,
        wanted: &[PerParameter<bool>],
    ) -> Result<Vec<PerParameter<Option<Tensor>>>> {
        // The whole's `b` is mostly zeros that are no parameter.
        let together = std::array::from_fn(|kind| {
            let mut owners = (self.parts.iter().zip(wanted))
                .filter(|(part, _)| part.map.parameters()[kind].is_some());
            kind < 3 - usize::from(self.has_masks()) && owners.all(|(_, wanted)| wanted[kind])
        });
        let whole = self.map().parameter_gradients(passed, together)?;
        let of_part = |(part, wanted): (&Part, &PerParameter<bool>)| {
            let alone = std::array::from_fn(|kind| wanted[kind] && !together[kind]);
            let mut gradients = match alone.contains(&true) {
                true => part.parameter_gradients(passed, alone)?,
                false => [const { None }; 4],
            };
            for (kind, rows) in [&part.outputs, &part.outputs, &part.ranks]
                .into_iter()
                .enumerate()
            {
                if let Some((all, own)) = whole[kind].as_ref().zip(part.map.parameters()[kind]) {
                    let slice = all.narrow(0, rows.start, rows.len())?;
                    gradients[kind] = Some(slice.to_dtype(own.dtype())?);
                }
            }
            Ok(gradients)
        };
        self.parts.iter().zip(wanted).map(of_part).collect()
    }
}

impl Part<'_> {
    fn parameter_gradients(
        &self,
        passed: Passed,
        wanted: PerParameter<bool>,
    ) -> Result<PerParameter<Option<Tensor>>> {
        let columns =
            |whole: &Tensor, own: &Range<usize>| whole.narrow(D::Minus1, own.start, own.len());
        let ranks = |whole: Option<&Tensor>| whole.map(|t| columns(t, &self.ranks)).transpose();
        let dy = columns(passed.dy.tensor(), &self.outputs)?;
        let (reduced, dreduced) = (ranks(passed.reduced)?, ranks(passed.dreduced)?);
        let own = Passed {
            dy: &Factor::new(&dy, dy.dtype())?,
            x: passed.x,
            reduced: reduced.as_ref(),
            dreduced: dreduced.as_ref(),
        };
        self.map.parameter_gradients(own, wanted)
    }
}
