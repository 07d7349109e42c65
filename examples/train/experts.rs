//! A mixture of experts, on this crate's layer or as stock candle's models compute it.

use candle_core::{DType, Result, Tensor};
use candle_fused::{Moe, MoeConfig, VarBuilder};

use crate::layers::{Gate, matmul};

pub enum Experts {
    Fused(Moe),
    Stock {
        router: Tensor,
        experts: Vec<[Tensor; 3]>,
        top_k: usize,
    },
}

impl Experts {
    pub fn new(
        width: usize,
        inner: usize,
        count: usize,
        stock: bool,
        vb: VarBuilder,
    ) -> Result<Self> {
        let top_k = count.min(2);
        if !stock {
            return candle_fused::moe(MoeConfig::mixtral(width, inner, count, top_k), vb)
                .map(Self::Fused);
        }
        let weight = |name: &str, inputs, outputs| {
            candle_nn::linear_no_bias(inputs, outputs, vb.pp(name))
                .map(|layer| layer.weight().clone())
        };
        let expert = |i| {
            Ok([
                weight(&format!("experts.{i}.w1"), width, inner)?,
                weight(&format!("experts.{i}.w3"), width, inner)?,
                weight(&format!("experts.{i}.w2"), inner, width)?,
            ])
        };
        Ok(Self::Stock {
            router: weight("gate", width, count)?,
            experts: (0..count).map(expert).collect::<Result<_>>()?,
            top_k,
        })
    }

    /// The output and the load-balancing loss.
    pub fn forward(&self, x: &Tensor) -> Result<(Tensor, Tensor)> {
        match self {
            Self::Fused(layer) => layer
                .forward_with_loss(x)
                .map(|output| (output.y, output.balance_loss)),
            Self::Stock {
                router,
                experts,
                top_k,
            } => in_turn(x, router, experts, *top_k),
        }
    }
}

/// Fetches the choices, then runs one expert after another.
fn in_turn(
    x: &Tensor,
    router: &Tensor,
    experts: &[[Tensor; 3]],
    top_k: usize,
) -> Result<(Tensor, Tensor)> {
    let linear = |x: &Tensor, weight: &Tensor| matmul(x, &weight.t()?);
    let probabilities = candle_nn::ops::softmax(&linear(x, router)?.to_dtype(DType::F32)?, 1)?;
    let chosen = probabilities
        .detach()
        .arg_sort_last_dim(false)?
        .narrow(1, 0, top_k)?
        .contiguous()?;
    let shares = probabilities.gather(&chosen, 1)?;
    let shares = shares
        .broadcast_div(&shares.sum_keepdim(1)?)?
        .to_dtype(x.dtype())?
        .reshape(((), 1))?;
    let chosen = chosen.flatten_all()?.to_vec1::<u32>()?;

    let (mut y, mut loads) = (x.zeros_like()?, Vec::new());
    for (expert, [gate, up, down]) in (0..).zip(experts) {
        let positions: Vec<u32> = (0..)
            .zip(&chosen)
            .filter(|(_, choice)| **choice == expert)
            .map(|(position, _)| position)
            .collect();
        loads.push((experts.len() * positions.len()) as f32 / x.dim(0)? as f32);
        if positions.is_empty() {
            continue;
        }
        let tokens = Tensor::from_iter(
            positions.iter().map(|position| position / top_k as u32),
            x.device(),
        )?;
        let rows = x.index_select(&tokens, 0)?;
        let inner = Gate::StockSilu.forward(&linear(&rows, gate)?, &linear(&rows, up)?)?;
        let shares = shares.index_select(&Tensor::new(positions, x.device())?, 0)?;
        y = y.index_add(&tokens, &linear(&inner, down)?.broadcast_mul(&shares)?, 0)?;
    }
    Ok((
        y,
        (probabilities.mean(0)? * Tensor::new(loads, x.device())?)?.sum_all()?,
    ))
}
