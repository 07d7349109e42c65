//! Options of embedding.

use candle_core::Result;

use crate::backend::check::fail;

/// Options for [`embedding`](crate::ops::embedding). They change only its gradient.
///
/// ```
/// # use candle_core::{Device, Tensor, Var};
/// # use candle_fused::{ops, EmbeddingOptions};
/// let table = Var::new(&[[10f32], [20.]], &Device::Cpu)?;
/// let ids = Tensor::new(&[0u32, 1, 1], &Device::Cpu)?;
/// let y = ops::embedding(&table, &ids, EmbeddingOptions::new().with_padding_idx(0))?;
/// assert_eq!(y.to_vec2::<f32>()?, [[10.], [20.], [20.]]);
/// assert_eq!(y.backward()?.get(&table).unwrap().to_vec2::<f32>()?, [[0.], [2.]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct EmbeddingOptions {
    /// A row that gets no gradient.
    pub padding_idx: Option<usize>,
    /// Whether a row's gradient is divided by the number of times that it was selected.
    pub scale_grad_by_freq: bool,
}

impl EmbeddingOptions {
    /// Every row gets the sum of its gradients.
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives row `padding_idx` no gradient.
    #[must_use]
    pub fn with_padding_idx(mut self, padding_idx: usize) -> Self {
        self.padding_idx = Some(padding_idx);
        self
    }

    /// Averages each row's gradients instead of summing them.
    #[must_use]
    pub fn with_scale_grad_by_freq(mut self, scale_grad_by_freq: bool) -> Self {
        self.scale_grad_by_freq = scale_grad_by_freq;
        self
    }
}

impl EmbeddingOptions {
    pub(crate) fn check(self, rows: usize) -> Result<()> {
        match self.padding_idx {
            Some(index) if index >= rows => fail(
                "embedding",
                "padding_idx",
                format!("be in 0..{rows}"),
                index,
            ),
            _ => Ok(()),
        }
    }
}
