//! NF4 weights: those of bitsandbytes' checkpoints, and those that are quantised as they are read.

use std::collections::{BTreeMap, BTreeSet};

use candle_core::{DType, Device, Result, Tensor};
use safetensors::Dtype;
use serde::Deserialize;

use super::shards::Shards;
use super::{NAME, ends_in};
use crate::backend::check::fail;
use crate::kernels::nf4::format::{BLOCK, GROUP, LEVELS, Parts, Scales};
use crate::kernels::nf4::{Nf4Weight, dequantise};

/// What follows a weight's name in those of its other tensors. The format's name ends the first.
const STATE: &str = ".quant_state.bitsandbytes__";
const ABSMAX: &str = ".absmax";
const QUANT_MAP: &str = ".quant_map";
const NESTED_ABSMAX: &str = ".nested_absmax";
const NESTED_QUANT_MAP: &str = ".nested_quant_map";

/// Options for [`Pretrained::with_nf4`](super::Pretrained::with_nf4).
///
/// ```
/// # use candle_fused::Nf4Options;
/// let options = Nf4Options::new().with_double_quantisation(false).with_skipped(["classifier"]);
/// assert_eq!(options.skipped, ["classifier"]);
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Nf4Options {
    /// Whether the blocks' scales are quantised too, which makes 4.13 bits a weight of 4.5.
    pub double_quantisation: bool,
    /// The layers whose names are one of these, or end in one after a dot, keep their precision.
    pub skipped: Vec<String>,
}

impl Default for Nf4Options {
    fn default() -> Self {
        Self {
            double_quantisation: true,
            skipped: vec!["lm_head".into()],
        }
    }
}

impl Nf4Options {
    /// QLoRA's: with double quantisation, and without `lm_head`.
    pub fn new() -> Self {
        Self::default()
    }

    /// transformers calls it `bnb_4bit_use_double_quant`.
    #[must_use]
    pub fn with_double_quantisation(mut self, double: bool) -> Self {
        self.double_quantisation = double;
        self
    }

    /// Replaces the list, as transformers' `llm_int8_skip_modules` does.
    #[must_use]
    pub fn with_skipped(mut self, layers: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.skipped = layers.into_iter().map(Into::into).collect();
        self
    }

    pub(super) fn skips(&self, layer: &str) -> bool {
        self.skipped.iter().any(|skipped| ends_in(layer, skipped))
    }

    /// The allocation for the weight `name`, whose values are first rounded to `dtype`, as in transformers.
    pub(super) fn quantise(&self, shards: &Shards, name: &str, dtype: DType) -> Result<Vec<u8>> {
        let weight = shards.read(name, &Device::Cpu)?.flatten_all()?;
        let read = |first: usize, values: &mut [f32]| {
            let piece = weight.narrow(0, first, values.len())?.to_dtype(dtype)?;
            values.copy_from_slice(&piece.to_dtype(DType::F32)?.to_vec1()?);
            Ok(())
        };
        match Parts::quantise(weight.elem_count(), self.double_quantisation, read)? {
            Some(parts) => Ok(parts.into_bytes()),
            None => fail(
                NAME,
                name,
                format!("be finite in {} to be quantised", dtype.as_str()),
                "a value that is not",
            ),
        }
    }
}

/// The f32 values of an allocation.
pub(super) fn values(bytes: Vec<u8>, is_double: bool, dims: [usize; 2]) -> Result<Tensor> {
    let weight = Nf4Weight::new(
        Tensor::new(bytes, &Device::Cpu)?,
        is_double,
        dims,
        DType::F32,
    )?;
    dequantise(&[weight], DType::F32)
}

/// The JSON text in a weight's state tensor.
#[derive(Clone, Deserialize)]
pub(super) struct Stored {
    quant_type: String,
    blocksize: usize,
    pub shape: [usize; 2],
    nested_blocksize: Option<usize>,
    nested_offset: Option<f32>,
}

#[derive(Clone, Default)]
pub(super) struct Nf4Weights {
    pub weights: BTreeMap<String, Stored>,
    /// Their scales, levels and states.
    pub spent: BTreeSet<String>,
}

impl Nf4Weights {
    /// Fails unless every 4-bit weight of the files is whole, and in NF4 with the usual blocks.
    pub fn find(shards: &Shards) -> Result<Self> {
        let mut found = Self::default();
        for (state, (name, format)) in shards
            .names()
            .filter_map(|state| Some((state, state.split_once(STATE)?)))
        {
            let (file, _) = shards.locate(state)?;
            let stored: Stored = serde_json::from_slice(&file.bytes(state, 0..usize::MAX)?)
                .or_else(|error| {
                    file.fail(format!("is damaged: {state} is not as expected: {error}"))
                })?;
            let unsupported = match (format, &*stored.quant_type, stored.nested_blocksize) {
                ("nf4", "nf4", _) if stored.blocksize != BLOCK => {
                    Some(format!("NF4 with blocks of {}", stored.blocksize))
                }
                ("nf4", "nf4", None | Some(GROUP)) => None,
                ("nf4", "nf4", Some(other)) => Some(format!("NF4 with nested blocks of {other}")),
                ("nf4", other, _) | (other, ..) => Some(other.into()),
            };
            if let Some(other) = unsupported {
                return file.fail(format!(
                    "has {name} in {other}, and only NF4 with blocks of {BLOCK} is supported"
                ));
            }
            if let Some(fault) = stored.fault(shards, name)? {
                return file.fail(format!(
                    "is damaged: for {name} of shape {:?} in NF4, {fault}",
                    stored.shape
                ));
            }
            let others = [ABSMAX, QUANT_MAP, NESTED_ABSMAX, NESTED_QUANT_MAP]
                .map(|part| [name, part].concat());
            found.spent.extend(others.into_iter().chain([state.into()]));
            found.weights.insert(name.into(), stored);
        }
        let mut mapped = shards
            .names()
            .filter_map(|map| Some((map, map.strip_suffix(QUANT_MAP)?)));
        match mapped.find(|(_, name)| !found.weights.contains_key(*name)) {
            Some((map, name)) => shards
                .locate(map)?
                .0
                .fail(format!("is damaged: it has {map}, but no {name}{STATE}nf4")),
            None => Ok(found),
        }
    }
}

fn floats(shards: &Shards, name: &str, part: &str) -> Result<Vec<f32>> {
    shards
        .read_stored(&[name, part].concat(), &Device::Cpu)?
        .to_dtype(DType::F32)?
        .flatten_all()?
        .to_vec1()
}

fn bytes(shards: &Shards, name: &str, count: usize) -> Result<Vec<u8>> {
    shards.locate(name)?.0.bytes(name, 0..count)
}

impl Stored {
    pub fn is_double(&self) -> bool {
        self.nested_blocksize.is_some()
    }

    /// What does not fit among the tensors of the weight `name`.
    fn fault(&self, shards: &Shards, name: &str) -> Result<Option<String>> {
        let Some(count @ 1..) = self.shape[0].checked_mul(self.shape[1]) else {
            return Ok(Some("that shape is impossible".into()));
        };
        let (blocks, is_double) = (count.div_ceil(BLOCK), self.is_double());
        if self.nested_offset.is_some_and(f32::is_finite) != is_double {
            return Ok(Some("nested_offset does not fit".into()));
        }
        // For FSDP, bitsandbytes stores the codes' bytes as a wider dtype.
        let width = shards
            .dtype(name)
            .map_or(1, |dtype| dtype.bitsize().div_ceil(8));
        let expected = [
            ("", count.div_ceil(2).div_ceil(width)),
            (ABSMAX, blocks),
            (QUANT_MAP, LEVELS.len()),
            (
                NESTED_ABSMAX,
                if is_double { blocks.div_ceil(GROUP) } else { 0 },
            ),
            (NESTED_QUANT_MAP, if is_double { 256 } else { 0 }),
        ];
        for (part, expected) in expected {
            let own = [name, part].concat();
            let are_codes = part == ABSMAX && is_double;
            let fault = match (
                shards.dims(&own).map_or(0, |dims| dims.iter().product()),
                shards.dtype(&own),
            ) {
                (_, None) if expected > 0 => "is missing".into(),
                (got, _) if got != expected => format!("has {got} elements, not {expected}"),
                (_, Some(dtype)) if !part.is_empty() && (dtype == Dtype::U8) != are_codes => {
                    format!("is {dtype}")
                }
                _ => continue,
            };
            return Ok(Some(format!("{own} {fault}")));
        }
        // Some loaders have rounded the levels to bf16.
        let mut levels = floats(shards, name, QUANT_MAP)?.into_iter().zip(LEVELS);
        let are_usual =
            levels.all(|(got, expected)| (got - expected).abs() <= expected.abs() / 256.0);
        Ok((!are_usual).then(|| format!("{name}{QUANT_MAP} has other levels")))
    }

    /// The allocation for the weight `name`.
    pub fn read(&self, shards: &Shards, name: &str) -> Result<Vec<u8>> {
        let finite = |part: &str| match floats(shards, name, part)? {
            values if values.iter().all(|value| value.is_finite()) => Ok(values),
            _ => shards
                .locate(name)?
                .0
                .fail(format!("is damaged: {name}{part} is not finite")),
        };
        let scales = match self.nested_offset {
            None => Scales::Plain(finite(ABSMAX)?),
            Some(offset) => Scales::Double {
                codes: bytes(shards, &[name, ABSMAX].concat(), usize::MAX)?,
                levels: finite(NESTED_QUANT_MAP)?,
                of_groups: finite(NESTED_ABSMAX)?,
                offset,
            },
        };
        let codes = bytes(shards, name, (self.shape[0] * self.shape[1]).div_ceil(2))?;
        Ok(Parts { codes, scales }.into_bytes())
    }
}
