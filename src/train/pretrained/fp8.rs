//! FP8 checkpoints, whose weights are codes with a scale for the whole, for each row or for each block.

use std::collections::{BTreeMap, BTreeSet};

use candle_core::{DType, Device, Result, Tensor};
use safetensors::Dtype;
use serde_json::Value;

use super::layer_of;
use super::shards::Shards;
use crate::backend::fp8::Fp8Format;

/// What follows a weight's name in its scale's. Despite its name, the second multiplies too.
const SUFFIXES: [&str; 2] = ["_scale", "_scale_inv"];
/// These are for the layer's input, which is not rounded here.
const OF_INPUTS: [&str; 3] = ["input_scale", "input_scale_ub", "activation_scale"];

#[derive(Clone, Default)]
pub(super) struct Fp8Weights {
    /// Each weight's format, and the name of its scale.
    scales: BTreeMap<String, (Fp8Format, String)>,
    /// The tensors that are of no use beside the weights' values.
    pub spent: BTreeSet<String>,
    block: [usize; 2],
}

impl Fp8Weights {
    pub fn find(shards: &Shards, config: Option<&Value>) -> Self {
        let mut found = Self {
            block: config.and_then(block_in).unwrap_or([128; 2]),
            ..Self::default()
        };
        for name in shards.names() {
            let format = match shards.dtype(name) {
                Some(Dtype::F8_E4M3) => Fp8Format::E4M3,
                Some(Dtype::F8_E5M2) => Fp8Format::E5M2,
                _ => continue,
            };
            let is_float = |scale: &String| {
                matches!(
                    shards.dtype(scale),
                    Some(Dtype::F32 | Dtype::BF16 | Dtype::F16)
                )
            };
            let mut scales = SUFFIXES
                .iter()
                .map(|suffix| format!("{name}{suffix}"))
                .filter(is_float);
            if let (Some(scale), None) = (scales.next(), scales.next())
                && !shards.has(&format!("{name}_zero_point"))
            {
                found
                    .spent
                    .extend(OF_INPUTS.map(|own| format!("{}.{own}", layer_of(name))));
                found.spent.insert(scale.clone());
                found.scales.insert(name.into(), (format, scale));
            }
        }
        found
    }

    pub fn scale_of(&self, weight: &str) -> Option<&str> {
        Some(&self.scales.get(weight)?.1)
    }

    /// The values of the weight `name`, in f32 on the host. `None` if it is no such weight.
    pub fn dequantise(&self, shards: &Shards, name: &str) -> Result<Option<Tensor>> {
        let Some((format, scale_name)) = self.scales.get(name) else {
            return Ok(None);
        };
        let (file, _) = shards.locate(name)?;
        let (dims, scales) = (
            file.dims(name).unwrap_or_default(),
            shards.read_stored(scale_name, &Device::Cpu)?,
        );
        let codes = file.bytes(name, 0..usize::MAX)?;
        let (shape, counts) = match (dims, scales.dims()) {
            _ if scales.elem_count() == 1 => (Some([1, codes.len()]), [1, 1]),
            (&[rows, columns], &[down]) => (Some([rows, columns]), [down, 1]),
            (&[rows, columns], &[down, across]) => (Some([rows, columns]), [down, across]),
            _ => (None, [0; 2]),
        };
        // How many rows, and how many columns, share a scale.
        let span = |axis: usize| {
            let (length, count) = (shape?[axis], counts[axis]);
            let mut spans = [length, 1, self.block[axis]].into_iter();
            spans.find(|&span| span > 0 && length.div_ceil(span) == count)
        };
        let (Some([_, columns]), Some(height), Some(width)) = (shape, span(0), span(1)) else {
            return file.fail(format!(
                "has {name} of shape {dims:?} in FP8, but {scale_name} has shape {:?}, which fits \
                 neither the whole, its rows nor blocks of {:?}",
                scales.dims(),
                self.block
            ));
        };
        let scales = scales
            .flatten_all()?
            .to_dtype(DType::F32)?
            .to_vec1::<f32>()?;
        let (table, mut values) = (format.values(), Vec::with_capacity(codes.len()));
        for (row, codes) in codes.chunks(columns).enumerate() {
            for (codes, scale) in codes.chunks(width).zip(&scales[row / height * counts[1]..]) {
                values.extend(codes.iter().map(|&code| table[usize::from(code)] * scale));
            }
        }
        Tensor::from_vec(values, dims, &Device::Cpu).map(Some)
    }
}

/// The size of a block, as transformers or compressed-tensors states it.
fn block_in(config: &Value) -> Option<[usize; 2]> {
    let config = &config["quantization_config"];
    let pair = |value: &Value| serde_json::from_value(value.clone()).ok();
    let of_group = |group: &Value| {
        let weights = &group["weights"];
        pair(&weights["block_structure"])
            .or_else(|| Some([1, weights["group_size"].as_u64()? as usize]))
    };
    pair(&config["weight_block_size"]).or_else(|| {
        config["config_groups"]
            .as_object()?
            .values()
            .find_map(of_group)
    })
}
