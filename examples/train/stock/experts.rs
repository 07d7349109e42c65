//! A mixture of experts, as stock candle's models compute it.

use candle_core::{DType, Result, Tensor};
use candle_nn::VarBuilder;

use super::layers::{GatedMlp, Linear};
use crate::model::{INTERMEDIATE, WIDTH};

pub struct Experts {
    router: Linear,
    experts: Vec<GatedMlp>,
}

impl Experts {
    pub fn new(count: usize, vb: VarBuilder) -> Result<Self> {
        let expert = |i| {
            GatedMlp::new(
                ["w1", "w3", "w2"],
                INTERMEDIATE / 2,
                None,
                vb.pp("experts").pp(i),
            )
        };
        Ok(Self {
            router: Linear::new(WIDTH, count, vb.pp("gate"))?,
            experts: (0..count).map(expert).collect::<Result<_>>()?,
        })
    }

    /// Returns the output and the load-balancing loss. The routing goes to the host, which then runs
    /// one expert after another.
    pub fn forward(&self, x: &Tensor) -> Result<(Tensor, Tensor)> {
        let Self { router, experts } = self;
        let top_k = experts.len().min(2);
        let probabilities = candle_nn::ops::softmax(&router.forward(x)?.to_dtype(DType::F32)?, 1)?;
        let chosen = probabilities
            .detach()
            .arg_sort_last_dim(false)?
            .narrow(1, 0, top_k)?
            .contiguous()?;
        let routing_weights = probabilities.gather(&chosen, 1)?;
        let routing_weights = routing_weights
            .broadcast_div(&routing_weights.sum_keepdim(1)?)?
            .to_dtype(x.dtype())?
            .reshape(((), 1))?;
        let chosen = chosen.flatten_all()?.to_vec1::<u32>()?;

        let (mut y, mut loads) = (x.zeros_like()?, Vec::new());
        for (expert, mlp) in (0..).zip(experts) {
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
            let routing_weights =
                routing_weights.index_select(&Tensor::new(positions, x.device())?, 0)?;
            y = y.index_add(
                &tokens,
                &mlp.forward(&rows)?.broadcast_mul(&routing_weights)?,
                0,
            )?;
        }
        Ok((
            y,
            (probabilities.mean(0)? * Tensor::new(loads, x.device())?)?.sum_all()?,
        ))
    }
}
