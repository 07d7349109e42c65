//! Where the model's weights come from: a seed, or a saved run.

use candle_core::{DType, Device, Result, Shape, Tensor, Var, bail};
use candle_fused::var_builder::SimpleBackend;
use candle_fused::{Init, LoraConfig, Pretrained, VarBuilder, VarMap};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use rand_distr::StandardNormal;

use crate::model::{CONTEXT, HEAD_DIM, PROJECTIONS, VOCAB_SIZE, WIDTH};
use crate::options::{NormKind, Options};

/// The model is built the same way from each. What is to be trained goes into `variables`.
pub fn builder(
    options: &Options,
    variables: &VarMap,
    device: &Device,
) -> Result<VarBuilder<'static>> {
    // Stock candle's optimizer has no f32 copies, and would lose small updates.
    let dtype = if options.stock {
        DType::F32
    } else {
        options.dtype.into()
    };
    let Some(path) = &options.init else {
        let seeded = Seeded {
            seed: options.seed,
            variables: variables.clone(),
        };
        return Ok(VarBuilder::from_backend(
            Box::new(seeded),
            dtype,
            device.clone(),
        ));
    };
    let weights = match options.lora {
        Some(rank) => {
            Pretrained::open(path)?.with_lora(LoraConfig::new(rank.into(), PROJECTIONS))?
        }
        None => Pretrained::open(path)?.with_trainable(|_| true),
    };
    weights.var_builder(variables, dtype, device)
}

pub fn embedding_table(vb: &VarBuilder) -> Result<Tensor> {
    let spread = Init::Randn {
        mean: 0.0,
        stdev: 0.5,
    };
    vb.get_with_hints((VOCAB_SIZE, WIDTH), "embedding.weight", spread)
}

/// The weight, and LayerNorm's bias.
pub fn norm_parameters(kind: NormKind, vb: VarBuilder) -> Result<(Tensor, Option<Tensor>)> {
    let weight = constant(&vb, "weight", WIDTH, 1.0)?;
    let bias = (kind == NormKind::Layer).then(|| constant(&vb, "bias", WIDTH, 0.0));
    Ok((weight, bias.transpose()?))
}

/// The weight and the bias.
pub fn poly_norm_parameters(vb: VarBuilder) -> Result<[Tensor; 2]> {
    Ok([
        constant(&vb, "weight", 3, 1.0 / 3.0)?,
        constant(&vb, "bias", 1, 0.0)?,
    ])
}

/// Small parameters are f32, whatever the matrices are.
fn constant(vb: &VarBuilder, name: &str, len: usize, value: f64) -> Result<Tensor> {
    vb.get_with_hints_dtype(len, name, Init::Const(value), DType::F32)
}

/// RoPE's cosines and sines, each `[CONTEXT, HEAD_DIM / 2]`.
pub fn rope_tables(dtype: DType, device: &Device) -> Result<[Tensor; 2]> {
    const PAIRS: usize = HEAD_DIM / 2;
    let frequency = |pair: usize| 1000f32.powf(-2.0 * pair as f32 / HEAD_DIM as f32);
    let table = |function: fn(f32) -> f32| {
        let angles = (0..CONTEXT * PAIRS).map(|i| (i / PAIRS) as f32 * frequency(i % PAIRS));
        Tensor::from_iter(angles.map(function), device)?
            .reshape((CONTEXT, PAIRS))?
            .to_dtype(dtype)
    };
    Ok([table(f32::cos)?, table(f32::sin)?])
}

/// FNV-1a, which unlike the standard library's hash is the same in every build.
pub fn fingerprint<'a>(bytes: impl IntoIterator<Item = &'a u8>) -> u64 {
    let mix = |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
    bytes.into_iter().fold(0xcbf2_9ce4_8422_2325, mix)
}

/// Draws each variable from the seed and its name. candle's own CPU generator cannot be seeded.
struct Seeded {
    seed: u64,
    variables: VarMap,
}

impl SimpleBackend for Seeded {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        init: Init,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        let (mean, std) = match init {
            Init::Const(value) => (value, 0.0),
            Init::Randn { mean, stdev } => (mean, stdev),
            _ => (0.0, 0.5 / (shape.dims2()?.1 as f64).sqrt()),
        };
        let mut rng = StdRng::seed_from_u64(self.seed ^ fingerprint(name.as_bytes()));
        let draw = |_| (mean + std * rng.sample::<f64, _>(StandardNormal)) as f32;
        let values = Tensor::from_iter((0..shape.elem_count()).map(draw), device)?;
        let variable = Var::from_tensor(&values.reshape(shape)?.to_dtype(dtype)?)?;
        self.variables
            .data()
            .lock()
            .expect("no other thread has it")
            .insert(name.into(), variable.clone());
        Ok(variable.into_inner())
    }

    fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> Result<Tensor> {
        bail!("{name} needs a shape")
    }

    fn contains_tensor(&self, _: &str) -> bool {
        false
    }
}
