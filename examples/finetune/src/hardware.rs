//! Chooses the device, and a precision that it has.

use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Device};
use candle_fused::World;
use candle_fused::decoder::DecoderConfig;

use crate::options::{DeviceKind, Options, Precision};

/// GPUs before Ampere, such as the T4, have no bf16 arithmetic.
const FIRST_CAPABILITY_WITH_BF16: i32 = 8;

pub fn world(options: &Options) -> Result<World> {
    World::join_on(|ordinal| device(options, ordinal))
}

fn device(options: &Options, ordinal: usize) -> Result<Device> {
    let is_built = cfg!(feature = "cuda");
    if !options
        .device
        .map_or(is_built, |kind| kind == DeviceKind::Cuda)
    {
        return Ok(Device::Cpu);
    }
    ensure!(is_built, "--device cuda needs `--features cuda`");
    Device::new_cuda(ordinal).context("cannot open the GPU; --device cpu trains without one")
}

pub fn dtype(options: &Options, device: &Device) -> Result<DType> {
    let capability = match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(gpu) => Some(gpu.cuda_stream().context().compute_capability()?.0),
        _ => None,
    };
    choose(options.dtype, capability)
}

/// Fails if `--fp8` would change nothing for batches of so many `tokens`.
pub fn check_fp8(options: &Options, model: &DecoderConfig, tokens: usize) -> Result<()> {
    let Some(fp8) = options.fp8() else {
        return Ok(());
    };
    let width = model.attention.hidden_size;
    ensure!(
        fp8.applies(tokens, width, width),
        "--fp8 needs batches of {} tokens or more, and a hidden size from {} on that is a multiple of 16, \
         but this run has {tokens} and {width}",
        fp8.min_rows,
        fp8.min_width
    );
    Ok(())
}

/// `capability` is the GPU's major compute capability, or `None` for the CPU.
fn choose(given: Option<Precision>, capability: Option<i32>) -> Result<DType> {
    let has_bf16 = capability.is_none_or(|major| major >= FIRST_CAPABILITY_WITH_BF16);
    Ok(match given {
        Some(Precision::Bf16) if !has_bf16 => {
            bail!("this GPU has no bf16: pass --dtype f16 or f32")
        }
        Some(Precision::Bf16) => DType::BF16,
        Some(Precision::F16) => DType::F16,
        Some(Precision::F32) => DType::F32,
        None if capability.is_none() => DType::F32,
        None if has_bf16 => DType::BF16,
        None => DType::F16,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_dtype_fits_the_gpu() {
        let defaults = [None, Some(7), Some(8), Some(9)].map(|major| choose(None, major).unwrap());
        assert_eq!(defaults, [DType::F32, DType::F16, DType::BF16, DType::BF16]);
        let error = choose(Some(Precision::Bf16), Some(7)).unwrap_err();
        assert!(error.to_string().contains("--dtype f16"));
        assert_eq!(choose(Some(Precision::Bf16), None).unwrap(), DType::BF16);
    }
}
