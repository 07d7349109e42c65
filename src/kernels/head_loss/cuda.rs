//! Launches the kernels of cuda/head_loss/head_loss.cu, whose structs these mirror. The logits are
//! contiguous, with rows padded to whole packs, and the gradient takes the place of the first.

use candle_core::{DType, Result, Tensor};

use super::divergence::{DivergenceChunk, Kind};
use super::log_probs::LogProbChunk;
use super::options::Scoring;
use crate::backend::check::fail;
use crate::backend::cuda::{Address, Gpu, PtxModule, WARP, config, ptx_module};
use crate::backend::output::Output;
use crate::kernels::cross_entropy::cuda::Loss;
use crate::kernels::cross_entropy::targets::STATS;

static MODULE: PtxModule = ptx_module!("head_loss", {
    "log_probs" => (Chunk, LogProbs),
    "" => (Chunk, Divergence),
});

/// These constants mirror the kernel's.
const THREADS: usize = 1024;
const IN_FLIGHT: usize = 4;

#[repr(C)]
#[derive(Default)]
struct Logits {
    data: Address,
    cap: f32,
}

#[repr(C)]
struct Chunk {
    heads: [Logits; 2],
    classes: u32,
    stride: u32,
    per_temperature: f32,
    writes_gradient: i32,
}

#[repr(C)]
struct LogProbs {
    loss: Loss,
    results: Address,
    dy: Address,
    rows: usize,
    has_entropy: i32,
    boost: f32,
}

#[repr(C)]
struct Divergence {
    mask: Address,
    stats: Address,
    dy: Address,
    boost: f32,
    beta: f32,
    log_odds: f32,
    log_rest: f32,
}

/// Returns the gradient, if the kernel writes it.
///
/// # Safety
/// `op` must mirror the kernel's second argument, and describe live memory for the logits' rows.
unsafe fn launch<Op>(
    gpu: &Gpu,
    name: &str,
    heads: &[(&Tensor, Scoring)],
    classes: usize,
    writes_gradient: bool,
    op: &Op,
) -> Result<Option<Tensor>> {
    let ((first, scoring), (rows, stride)) = (heads[0], heads[0].0.dims2()?);
    if i32::try_from(stride).is_err() {
        return fail(name, "the number of classes", "be below 2^31", classes);
    }
    let mut chunk = Chunk {
        heads: Default::default(),
        classes: classes as u32,
        stride: stride as u32,
        per_temperature: scoring.temperature.recip() as f32,
        writes_gradient: writes_gradient.into(),
    };
    for (head, (logits, scoring)) in chunk.heads.iter_mut().zip(heads) {
        *head = Logits {
            data: gpu.updated(logits)?,
            cap: scoring.soft_cap.unwrap_or(0.0) as f32,
        };
    }
    let threads = (heads.len() * stride)
        .div_ceil(IN_FLIGHT * gpu.pack())
        .next_multiple_of(WARP);
    // SAFETY: a block takes each row, and the caller vouches for `op`.
    unsafe {
        gpu.launch(
            &MODULE,
            name,
            config(rows, (threads.min(THREADS), 1))?,
            (&chunk, op),
        )?
    };
    Ok(writes_gradient.then(|| first.clone()))
}

fn optional(gpu: &Gpu, tensor: Option<&Tensor>) -> Result<Address> {
    tensor.map_or(Ok(0), |tensor| gpu.contiguous(tensor))
}

pub(super) fn log_probs(call: LogProbChunk, logits: &Tensor) -> Result<Option<Tensor>> {
    let (gpu, classes) = (Gpu::of(logits)?, call.objective.classes);
    let op = LogProbs {
        loss: Loss::new(&gpu, call.objective, call.first_row)?,
        results: call.results.map_or(Ok(0), |results| gpu.updated(results))?,
        dy: optional(&gpu, call.dy)?,
        rows: call.objective.rows(),
        has_entropy: call.has_entropy.into(),
        boost: call.boost,
    };
    // SAFETY: the targets, the results and their gradient have all chunks' rows.
    unsafe {
        launch(
            &gpu,
            "head_log_probs",
            &[(logits, call.scoring)],
            classes,
            call.writes_gradient,
            &op,
        )
    }
}

pub(super) fn divergence(
    call: DivergenceChunk,
    logits: &[Tensor; 2],
) -> Result<(Output, Option<Tensor>)> {
    let gpu = Gpu::of(&logits[0])?;
    let stats = gpu.buffer(&[logits[0].dim(0)?, STATS], DType::F32)?;
    let (name, beta) = match call.kind {
        Kind::ForwardKl => ("head_forward_kl", 0.0),
        Kind::ReverseKl => ("head_reverse_kl", 1.0),
        Kind::JensenShannon(beta) => ("head_jensen_shannon", beta),
    };
    let op = Divergence {
        mask: optional(&gpu, call.mask)?,
        stats: stats.address,
        dy: optional(&gpu, call.dy)?,
        boost: call.boost,
        beta: beta as f32,
        log_odds: (beta / (1.0 - beta)).ln() as f32,
        log_rest: (1.0 - beta).ln() as f32,
    };
    let heads = [0, 1].map(|head| (&logits[head], call.scorings[head]));
    // SAFETY: both models' logits have one shape, and the rest has their rows.
    let gradient = unsafe { launch(&gpu, name, &heads, call.classes, call.writes_gradient, &op)? };
    Ok((stats.finish()?, gradient))
}
