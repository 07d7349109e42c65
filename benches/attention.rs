//! Times attention. An argument picks the workloads whose names have it.
//! benches/python/attention_peers.py times PyTorch on the same ones.

use candle_core::{DType, Device, Result, Tensor, Var};
use candle_fused::{AttentionOptions, backward, forward, ops};
use serde_json::json;
use testkit::memory;
use testkit::timer::{Contender, Pace, Timer};

/// The mask, then batch, tokens, heads, kv heads and head size.
type Workload = (&'static str, DType, [usize; 5]);

const LARGE: [usize; 5] = [4, 4096, 32, 8, 128];
const SMALL: [usize; 5] = [16, 1024, 9, 3, 64];

const ON_GPU: &[Workload] = &[
    ("causal", DType::BF16, LARGE),
    ("causal", DType::BF16, SMALL),
    ("causal", DType::BF16, [4, 1024, 9, 3, 64]),
    ("causal", DType::BF16, [16, 1024, 32, 8, 128]),
    ("causal", DType::BF16, [1, 32768, 32, 8, 128]),
    ("causal", DType::BF16, [4, 4096, 8, 4, 256]),
    ("full", DType::BF16, [8, 2048, 16, 16, 128]),
    ("full", DType::BF16, [32, 512, 12, 12, 64]),
    ("causal", DType::F16, SMALL),
    ("causal", DType::F32, SMALL),
    ("window", DType::BF16, LARGE),
    ("capped", DType::BF16, LARGE),
    ("padded", DType::BF16, LARGE),
    ("packed", DType::BF16, [1, 16384, 32, 8, 128]),
];
const ON_CPU: &[Workload] = &[
    ("causal", DType::F32, [1, 1024, 9, 9, 64]),
    ("causal", DType::F32, [4, 1024, 9, 3, 64]),
    ("full", DType::F32, [1, 1024, 9, 9, 64]),
    ("causal", DType::BF16, [1, 1024, 9, 9, 64]),
    ("causal", DType::F16, [1, 1024, 9, 9, 64]),
];

/// The options, and how many scores they leave in one head of the whole batch.
fn options_of(
    kind: &str,
    [batch, tokens, .., size]: [usize; 5],
    device: &Device,
) -> Result<(AttentionOptions, usize)> {
    const WINDOW: usize = 1024;
    let causal = AttentionOptions::new((size as f32).powf(-0.5)).with_causal(true);
    let triangle = |side: usize| side * (side + 1) / 2;
    let last_keys = |keys: usize| triangle(tokens) - triangle(tokens - keys);
    Ok(match kind {
        "full" => (causal.with_causal(false), batch * tokens * tokens),
        "window" => (causal.with_window(WINDOW - 1, 0), batch * last_keys(WINDOW)),
        "capped" => (causal.with_soft_cap(50.0), batch * triangle(tokens)),
        "padded" => {
            let lengths = (1..=batch).map(|sample| sample * tokens / batch);
            let kept = lengths
                .clone()
                .flat_map(|length| (0..tokens).map(move |key| u8::from(key < length)));
            let mask = Tensor::from_vec(kept.collect(), (batch, tokens), device)?;
            (causal.with_key_mask(mask), lengths.map(last_keys).sum())
        }
        "packed" => {
            // Sixteen sequences, from 64 tokens to 1984.
            let offsets: Vec<usize> = (0..=16)
                .map(|sequence| sequence * sequence * tokens / 256)
                .collect();
            let scores = offsets
                .windows(2)
                .map(|ends| triangle(ends[1] - ends[0]))
                .sum();
            let offsets = Tensor::from_iter(offsets.iter().map(|&offset| offset as u32), device)?;
            (causal.with_offsets(offsets.clone(), offsets), scores)
        }
        _ => (causal, batch * triangle(tokens)),
    })
}

fn measure(timer: &mut Timer, name: &str, (kind, dtype, dims): Workload) -> Result<()> {
    let device = &timer.device.clone();
    let [batch, tokens, heads, kv_heads, size] = dims;
    let random =
        |heads| Tensor::randn(0f32, 1.0, (batch, tokens, heads, size), device)?.to_dtype(dtype);
    let (q, k, v, dy) = (
        random(heads)?,
        random(kv_heads)?,
        random(kv_heads)?,
        random(heads)?,
    );
    let (options, scores) = options_of(kind, dims, device)?;
    let forward = || forward::attention(&q, &k, &v, &options);
    let both = || {
        let (y, lse) = forward()?;
        backward::attention(&dy, &q, &k, &v, &y, &lse, &options, [true; 3])
    };
    let facts = json!({
        // Two products forward and five backward, of which one makes the scores again.
        "flops": 7 * 2 * scores * heads * size,
        "peak_bytes": memory::peak_bytes(device, both)?,
    });
    let leaves = [
        Var::from_tensor(&q)?,
        Var::from_tensor(&k)?,
        Var::from_tensor(&v)?,
    ];
    let mut both = Contender::new("fused", "both", both);
    if ON_GPU[..2].contains(&(kind, dtype, dims)) {
        both = both.also_sustained("sustained");
    }
    let contenders = [
        Contender::new("fused", "forward", forward),
        both,
        Contender::new("fused", "graph", || {
            ops::attention_with(&leaves[0], &leaves[1], &leaves[2], &options)?.backward()
        }),
    ];
    timer.measure(name, facts, &contenders)
}

fn main() -> anyhow::Result<()> {
    let mut timer = testkit::timer!(Pace::Bursts);
    for &workload @ (kind, dtype, dims) in if timer.device.is_cuda() {
        ON_GPU
    } else {
        ON_CPU
    } {
        let name = format!(
            "{kind} {} {}",
            dtype.as_str(),
            dims.map(|size| size.to_string()).join("x")
        );
        if timer.wants(&name) {
            measure(&mut timer, &name, workload)?;
        }
    }
    Ok(timer.finish()?)
}
