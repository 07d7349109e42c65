//! Three stages that halve the image, each with another kind of normalisation: a convolution with
//! max pooling, a depthwise-separable convolution, and a strided one.

use candle_core::{Result, Tensor};
use candle_fused::{
    BatchNorm, Conv2d, Conv2dConfig, Dropout, GroupNorm, Init, Linear, Module, ModuleT,
    PoolOptions, VarBuilder, batch_norm, conv2d_no_bias, group_norm, linear, ops,
};

use crate::images::{SHAPES, SIDE};

const CHANNELS: [usize; 3] = [16, 32, 48];
const GROUPS: usize = 4;
const EPS: f64 = 1e-5;

/// For a 3 x 3 kernel, which then changes the size by its stride alone.
fn padded(stride: usize, groups: usize) -> Conv2dConfig {
    Conv2dConfig {
        padding: 1,
        stride,
        groups,
        ..Default::default()
    }
}

#[derive(Clone)]
pub struct Classifier {
    first: Conv2d,
    /// Gone once `first` has absorbed it.
    first_norm: Option<BatchNorm>,
    depthwise: Conv2d,
    pointwise: Conv2d,
    second_norm: GroupNorm,
    third_direction: Tensor,
    third_length: Tensor,
    dropout: Dropout,
    head: Linear,
}

impl Classifier {
    pub fn new(dropout: f32, vb: VarBuilder) -> Result<Self> {
        let [narrow, middle, wide] = CHANNELS;
        let direction = conv2d_no_bias(middle, wide, 3, padded(2, 1), vb.pp("third"))?;
        Ok(Self {
            first: conv2d_no_bias(1, narrow, 3, padded(1, 1), vb.pp("first"))?,
            first_norm: Some(batch_norm(narrow, EPS, vb.pp("first_norm"))?),
            depthwise: conv2d_no_bias(narrow, narrow, 3, padded(2, narrow), vb.pp("depthwise"))?,
            pointwise: conv2d_no_bias(narrow, middle, 1, Default::default(), vb.pp("pointwise"))?,
            second_norm: group_norm(GROUPS, middle, EPS, vb.pp("second_norm"))?,
            third_direction: direction.weight().clone(),
            third_length: vb.get_with_hints((wide, 1, 1, 1), "third.length", Init::Const(1.0))?,
            dropout: Dropout::new(dropout),
            head: linear(wide * (SIDE / 8).pow(2), SHAPES.len(), vb.pp("head"))?,
        })
    }

    /// The same model for evaluation, with the batch norm folded into its convolution.
    pub fn folded(&self) -> Result<Self> {
        let mut folded = self.clone();
        if let Some(norm) = folded.first_norm.take() {
            folded.first = self.first.absorb_bn(&norm)?;
        }
        Ok(folded)
    }
}

impl ModuleT for Classifier {
    fn forward_t(&self, images: &Tensor, train: bool) -> Result<Tensor> {
        let mut x = self.first.forward(images)?;
        if let Some(norm) = &self.first_norm {
            x = norm.forward_t(&x, train)?;
        }
        let x = ops::max_pool2d(&ops::relu(&x)?, PoolOptions::new([2, 2]))?;
        let x = self.pointwise.forward(&self.depthwise.forward(&x)?)?;
        let x = ops::silu(&self.second_norm.forward(&x)?)?;
        let weight = ops::weight_norm(&self.third_direction, &self.third_length, 0)?;
        let x = ops::gelu(&Conv2d::new(weight, None, padded(2, 1)).forward(&x)?)?;
        self.head
            .forward(&self.dropout.forward(&x.flatten_from(1)?, train)?)
    }
}
