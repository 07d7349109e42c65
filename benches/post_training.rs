//! Times the losses of post-training, and grouped PolyNorm. An argument picks the workloads whose names
//! have it. benches/python/post_training_peers.py times Liger-Kernel on the same losses.

use candle_core::{DType, Device, Result, Tensor, Var};
use candle_fused::loss::{self, DivergenceOptions, LogProbOptions};
use candle_fused::{backward, forward, gradients};
use serde_json::json;
use testkit::memory::peak_bytes;
use testkit::timer::{Contender, Pace, Timer};

fn main() -> anyhow::Result<()> {
    let mut timer = testkit::timer!(Pace::Steady);
    grouped_poly_norm(&mut timer)?;
    timer.pace = Pace::Bursts;
    head_losses(&mut timer)?;
    Ok(timer.finish()?)
}

fn random(dims: [usize; 2], std: f32, device: &Device) -> Result<Tensor> {
    Tensor::randn(0f32, std, &dims, device)?.to_dtype(device.bf16_default_to_f32())
}

fn bytes(tensor: &Tensor) -> usize {
    tensor.elem_count() * tensor.dtype().size_in_bytes()
}

fn head_losses(timer: &mut Timer) -> Result<()> {
    let device = &timer.device.clone();
    let [rows, width, vocab_size] = if device.is_cuda() {
        [16384, 2048, 128_256]
    } else {
        [512, 256, 16384]
    };
    for kind in [
        "log_probs",
        "log_probs_frozen_head",
        "log_probs_entropy",
        "kl",
        "reverse_kl",
        "jensen_shannon",
    ] {
        let name = format!("linear_{kind} {rows}x{width}x{vocab_size}");
        if !timer.wants(&name) {
            continue;
        }
        let head = || {
            Result::Ok([
                random([rows, width], 1.0, device)?,
                random([vocab_size, width], 0.02, device)?,
            ])
        };
        let ([hidden, mut weight], teacher) = (head()?, head()?);
        if kind != "log_probs_frozen_head" {
            weight = Var::from_tensor(&weight)?.into_inner();
        }
        let student = [&Var::from_tensor(&hidden)?.into_inner(), &weight];
        let targets = Tensor::from_iter(
            (0..rows).map(|row| (row * 7919 % vocab_size) as u32),
            device,
        )?;
        let divergence = |options| loss::linear_divergence(student, teacher.each_ref(), &options);
        let both = || {
            gradients(&match kind {
                "kl" => divergence(DivergenceOptions::kl())?,
                "reverse_kl" => divergence(DivergenceOptions::reverse_kl())?,
                "jensen_shannon" => divergence(DivergenceOptions::jensen_shannon(0.5))?,
                _ => {
                    let options = LogProbOptions::new().with_entropy(kind == "log_probs_entropy");
                    let output =
                        loss::linear_log_probs_with(student[0], student[1], &targets, options)?;
                    output
                        .entropy
                        .iter()
                        .try_fold(output.log_probs, |sum, entropy| sum + entropy)?
                        .mean_all()?
                }
            })
        };
        let of_gradients: usize = student
            .into_iter()
            .filter(|input| input.track_op())
            .map(bytes)
            .sum();
        let facts =
            json!({ "extra_bytes": peak_bytes(device, both)?.map(|peak| peak - of_gradients) });
        println!("{name:<36} {facts}");
        timer.measure(&name, facts, &[Contender::new("fused", "graph", both)])?;
    }
    Ok(())
}

fn grouped_poly_norm(timer: &mut Timer) -> Result<()> {
    let device = &timer.device.clone();
    let on_gpu = [[65536, 768, 128], [65536, 1280, 384], [16384, 14336, 8]];
    for &[rows, width, groups] in if device.is_cuda() {
        &on_gpu[..]
    } else {
        &[[2048, 768, 128]]
    } {
        let name = format!("grouped_poly_norm_mul {rows}x{width}x{groups}");
        if !timer.wants(&name) {
            continue;
        }
        let [gate, up, dy] = [(); 3].map(|()| random([rows, width], 1.0, device));
        let [weight, bias] =
            [3, 1].map(|columns| random([groups, columns], 1.0, device)?.to_dtype(DType::F32));
        let (gate, up, dy, weight, bias) = (&gate?, &up?, &dy?, &weight?, &bias?);
        // The groups grow in size, as a router's differ.
        let ends = (1..=groups).map(|group| (rows * group * group / (groups * groups)) as u32);
        let ends = &Tensor::from_iter(ends, device)?;
        let forward = || forward::grouped_poly_norm_mul(gate, up, weight, bias, ends, 1e-6);
        let stats = &forward()?.1;
        let backward = || {
            backward::grouped_poly_norm_mul(
                dy, gate, up, weight, bias, ends, stats, 1e-6, [true; 4],
            )
        };
        let all = Tensor::cat(&[gate, up], 0)?;
        for (tensors, contender) in [
            (3, Contender::new("fused", "forward", forward)),
            (5, Contender::new("fused", "backward", backward)),
            (4, Contender::new("copy", "forward", || all.copy())),
        ] {
            timer.measure(
                &name,
                json!({ "bytes": tensors * bytes(gate) }),
                &[contender],
            )?;
        }
    }
    Ok(())
}
