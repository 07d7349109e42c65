//! A scale that a kernel finds on the way must be the one that a pass of its own finds. No public
//! result shows a scale that is a little too large.

use candle_core::{DType, Device, Result, Tensor};

use super::{Quantised, Request};
use crate::autograd::operator::{AffineInputs, Operator};
use crate::backend::cuda::HAS_FP8;
use crate::backend::fp8::{Fp8Format, FusedAmax};
use crate::kernels::attention::options::AttentionOptions;
use crate::kernels::attention::{attention_qkv_backward_and_rope, attention_qkv_forward_and_amax};
use crate::kernels::norm::op::Norm;
use crate::kernels::norm::options::RmsNormOptions;

/// `None` for a GPU that has no FP8.
fn gpu() -> Result<Option<Device>> {
    HAS_FP8.then(|| Device::new_cuda(0)).transpose()
}

/// Values within 1, but for the `spikes`, which start at an `offset` in their storage.
fn spiked(dims: &[usize], offset: usize, spikes: &[(usize, f32)], like: &Tensor) -> Result<Tensor> {
    let count: usize = dims.iter().product();
    let mut values = Vec::from_iter((0..offset + count).map(|i| (i as f32 * 0.7).sin()));
    for &(place, value) in spikes {
        values[offset + place] = value;
    }
    let all = Tensor::new(values, &Device::Cpu)?.to_dtype(like.dtype())?;
    all.to_device(like.device())?
        .narrow(0, offset, count)?
        .reshape(dims)
}

/// `make` returns the tensor whose amax its kernel has taken.
fn assert_finds(format: Fp8Format, make: impl FnOnce(FusedAmax) -> Result<Tensor>) -> Result<()> {
    let amax = FusedAmax::new(Some(format));
    let made = make(amax.clone())?;
    let request = Request {
        format,
        ..Request::e4m3(false, false)
    };
    let expected = Quantised::new(&[made.to_device(&Device::Cpu)?], request)?.scale;
    let got = amax.scale().expect("the kernel takes the amax");
    assert_eq!(
        got.to_scalar::<f32>()?,
        expected.to_scalar::<f32>()?,
        "{made:?}"
    );
    Ok(())
}

#[test]
fn the_norm_finds_the_scales_of_both_passes() -> Result<()> {
    let Some(device) = gpu()? else { return Ok(()) };
    let cases = [
        [3, 16, 0],
        [301, 48, 1],
        [67, 2048, 0],
        [5, 1040, 3],
        [3, 40000, 0],
    ];
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        for (case, [rows, width, offset]) in cases.into_iter().enumerate() {
            let (like, last) = (Tensor::zeros((), dtype, &device)?, rows * width - 1);
            let place = [0, last, last / 2][case % 3];
            let draw = |spikes: &[_]| spiked(&[rows, width], offset, spikes, &like);
            let weight = spiked(&[width], 0, &[(place % width, 9.0)], &like)?;
            let norm = Norm::rms(RmsNormOptions::new(1e-5)).of(
                &draw(&[(place, -50.0)])?,
                Some(&weight),
                None,
            )?;
            assert_finds(Fp8Format::E4M3, |amax| {
                Ok(norm.clone().with_amax(amax).forward()?.0)
            })?;

            let (dy, stats) = (draw(&[])?, norm.clone().forward()?.1);
            let dsum = draw(&[(place, 900.0), (1, f32::INFINITY), (2, f32::NAN)])?;
            for (weight, format) in [(true, Fp8Format::E4M3), (false, Fp8Format::E5M2)] {
                let needs_grad = AffineInputs {
                    x: true,
                    weight,
                    bias: false,
                };
                assert_finds(format, |amax| {
                    let norm = norm.clone().with_amax(amax);
                    Ok(norm
                        .backward_and_output(&dy, &dsum, &stats, needs_grad, weight)?
                        .0
                        .x
                        .unwrap())
                })?;
            }
        }
    }
    Ok(())
}

#[test]
fn attention_finds_the_scales_of_both_passes() -> Result<()> {
    let Some(device) = gpu()? else { return Ok(()) };
    // The tokens, the heads of queries and of keys, and their size. The second splits its KV heads into
    // parts, and the last accumulates dq.
    let cases = [
        [70, 2, 2, 64],
        [131, 4, 1, 128],
        [33, 3, 3, 48],
        [4096, 5, 5, 128],
    ];
    for (case, [tokens, heads, kv_heads, size]) in cases.into_iter().enumerate() {
        let like = Tensor::zeros((), [DType::BF16, DType::F16][case % 2], &device)?;
        let (counts, dims) = ([heads, kv_heads], [1, tokens, heads + 2 * kv_heads, size]);
        let (options, token) = (AttentionOptions::new(0.1).with_causal(true), dims[2] * size);
        // A large query, key or value makes dk, dq or the output the largest, and a large `dy` dv.
        for (spike, of_dy) in [
            (5 * token, 1.0),
            (heads * size, 1.0),
            (token - 1, 1.0),
            (0, 300.0),
        ] {
            let qkv = spiked(
                &dims,
                0,
                &[(spike, if spike > 0 { 60.0 } else { 0.0 })],
                &like,
            )?;
            let forward = |amax| attention_qkv_forward_and_amax(&qkv, counts, &options, amax);
            assert_finds(Fp8Format::E4M3, |amax| Ok(forward(amax)?.0))?;
            let (y, lse) = forward(FusedAmax::default())?;
            let dy = spiked(y.dims(), 0, &[(3, of_dy)], &like)?;
            assert_finds(Fp8Format::E5M2, |amax| {
                Ok(attention_qkv_backward_and_rope(
                    &dy,
                    &qkv,
                    [&y, &lse],
                    counts,
                    &options,
                    (None, amax),
                )?
                .0)
            })?;
        }
    }
    Ok(())
}
