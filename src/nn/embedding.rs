//! The Embedding layer: candle-nn's, with fused kernels and options for its gradient.

use candle_core::{Module, Result, Tensor};
use candle_nn::{Init, VarBuilder};

use crate::backend::check::fail;
use crate::kernels::index_select;
use crate::kernels::index_select::options::EmbeddingOptions;

/// Looks up a row of a table for each index; see [`ops::embedding`](crate::ops::embedding).
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{Embedding, Module};
/// let layer = Embedding::new(Tensor::new(&[[10f32], [20.]], &Device::Cpu)?, 1);
/// let ids = Tensor::new(&[1u32, 0], &Device::Cpu)?;
/// assert_eq!(layer.forward(&ids)?.to_vec2::<f32>()?, [[20.], [10.]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Embedding {
    embeddings: Tensor,
    hidden_size: usize,
    options: EmbeddingOptions,
}

impl Embedding {
    /// A layer from its `[vocab_size, hidden_size]` table.
    pub fn new(embeddings: Tensor, hidden_size: usize) -> Self {
        Self {
            embeddings,
            hidden_size,
            options: EmbeddingOptions::new(),
        }
    }

    /// The same layer with other options.
    #[must_use]
    pub fn with_options(self, options: EmbeddingOptions) -> Self {
        Self { options, ..self }
    }

    /// The table.
    pub fn embeddings(&self) -> &Tensor {
        &self.embeddings
    }

    /// The length of a row.
    pub fn hidden_size(&self) -> usize {
        self.hidden_size
    }
}

impl Module for Embedding {
    fn forward(&self, indexes: &Tensor) -> Result<Tensor> {
        let (table, width) = (&self.embeddings, self.hidden_size);
        // candle-nn takes a table of any rank whose rows have that many elements.
        match *table.dims() {
            [_, columns] if columns == width => {
                index_select::embedding(table, indexes, self.options)
            }
            [vocab_size, ref row @ ..] if row.iter().product::<usize>() == width => {
                index_select::embedding(&table.reshape((vocab_size, width))?, indexes, self.options)
            }
            _ => fail(
                "embedding",
                "weight",
                format!("have rows of {width} elements"),
                format!("shape {:?}", table.dims()),
            ),
        }
    }
}

/// Loads `weight`, `[in_size, out_size]`, initially standard normal.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// # use candle_fused::{VarBuilder, VarMap, Module};
/// let variables = VarMap::new();
/// let vb = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
/// let layer = candle_fused::embedding(100, 8, vb)?;
/// let ids = Tensor::new(&[[5u32, 7, 5]], &Device::Cpu)?;
/// assert_eq!(layer.forward(&ids)?.dims(), [1, 3, 8]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn embedding(in_size: usize, out_size: usize, vb: VarBuilder) -> Result<Embedding> {
    embedding_with(in_size, out_size, EmbeddingOptions::new(), vb)
}

/// [`embedding`] with options. In a new table the padding row starts as zeros.
///
/// ```
/// # use candle_core::{DType, Device};
/// # use candle_fused::{EmbeddingOptions, VarBuilder, VarMap};
/// let variables = VarMap::new();
/// let vb = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
/// let layer =
///     candle_fused::embedding_with(100, 2, EmbeddingOptions::new().with_padding_idx(0), vb)?;
/// assert_eq!(layer.embeddings().get(0)?.to_vec1::<f32>()?, [0., 0.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn embedding_with(
    in_size: usize,
    out_size: usize,
    options: EmbeddingOptions,
    vb: VarBuilder,
) -> Result<Embedding> {
    options.check(in_size)?;
    let is_new = options.padding_idx.is_some() && !vb.contains_tensor("weight");
    let normal = Init::Randn {
        mean: 0.0,
        stdev: 1.0,
    };
    let table = vb.get_with_hints((in_size, out_size), "weight", normal)?;
    if let Some(padding) = options
        .padding_idx
        .filter(|_| is_new && table.is_variable())
    {
        let zeros = Tensor::zeros((1, out_size), table.dtype(), table.device())?;
        table.slice_set(&zeros, 0, padding)?;
    }
    Ok(Embedding::new(table, out_size).with_options(options))
}
