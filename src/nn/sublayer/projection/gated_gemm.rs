//! A projection on Hopper's kernels that have the gate in their epilogue. Both passes give `None` where
//! those do not apply.

use candle_core::{Result, Tensor};

use super::{Gated, Projection, UnfinishedBackward};
use crate::kernels::activation::op::{Gate, PackedGateGradient};
use crate::kernels::gated_gemm;
use crate::kernels::linear::gemms::{GemmInputs, Saved};
use crate::kernels::matmul::Operand;
use crate::nn::linear::Linear;
use crate::nn::sublayer::packed::{Adapters, Packed};

impl Projection {
    pub(super) fn gate_in_epilogue(&self, gate: Gate, x: &Tensor) -> Result<Option<Gated>> {
        let outputs = self
            .layers
            .iter()
            .map(|layer| layer.like_weight().dims()[0]);
        let rank = self
            .layers
            .iter()
            .filter_map(|layer| Some(layer.lora()?.rank()))
            .sum();
        let has_bias = self.layers.iter().any(|layer| layer.bias().is_some());
        if has_bias
            || self.fp8_for(x)?.is_some()
            || !gated_gemm::applies(x, outputs.sum::<usize>() / 2, rank)?
        {
            return Ok(None);
        }
        let values = |layer: &Linear| layer.params().weight_values(x.dtype());
        let weights = match &self.layers[..] {
            [fused] => values(fused)?.detach().chunk(2, 0)?,
            apart => apart.iter().map(values).collect::<Result<_>>()?,
        };
        let adapters = Adapters::new(&self.layers)?;
        let (lora_hidden, ups) = (adapters.hidden(x)?, adapters.scaled_b(x.dtype())?);
        let ups = ups.map(|b| b.chunk(2, 0)).transpose()?;
        let (gate_up, inner) = gated_gemm::forward(
            gate,
            (x, &weights),
            lora_hidden.as_ref().zip(ups.as_deref()),
        )?;
        Ok(Some(Gated {
            gate_up,
            inner,
            saved: Saved {
                lora_hidden,
                fp8: None,
            },
        }))
    }

    /// A dropout mask lies between an adapter's product and the sum, so it rules the kernel out.
    pub(super) fn gate_gradient_in_epilogue(
        &self,
        gate: Gate,
        dy: &Tensor,
        gate_up: &Tensor,
        saved: &Saved,
    ) -> Result<Option<(PackedGateGradient, UnfinishedBackward<'_>)>> {
        let (weight, lora) = (self.layers[0].like_weight(), self.layers[0].lora());
        let rank = lora.map_or(0, |lora| lora.rank());
        if saved.fp8.is_some()
            || lora.is_some_and(|lora| lora.has_mask())
            || !gated_gemm::applies(dy, weight.dim(1)?, rank)?
        {
            return Ok(None);
        }
        let (packed, operand) = (
            Packed::new(&self.layers, None)?,
            Operand::new(dy, dy.dtype())?,
        );
        let only_adapter = GemmInputs {
            x: false,
            lora_hidden: true,
        };
        let dlora_hidden = packed
            .input_gradients(&operand, dy, only_adapter)?
            .lora_hidden;
        let adapter = dlora_hidden
            .as_ref()
            .zip(lora.map(|lora| std::slice::from_ref(lora.a())));
        let values = [self.layers[0].params().weight_values(dy.dtype())?];
        let layer = (dy, &values[..]);
        let gradient = gated_gemm::backward(gate, layer, adapter, gate_up, self.reads_input())?;
        let lora_hidden = saved.lora_hidden.clone();
        Ok(Some((
            gradient,
            UnfinishedBackward {
                packed,
                dy: operand,
                lora_hidden,
                dlora_hidden,
            },
        )))
    }
}
