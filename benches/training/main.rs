//! Times the parts of a training step beside stock candle and their floors. An argument picks the
//! workloads whose names have it. benches/python/training_peers.py times PyTorch on the same ones.

mod losses;
mod optimizer;

use candle_core::{DType, Device, Module, Result, Tensor, Var};
use candle_fused::{Lora, backward, forward};
use serde_json::json;
use testkit::records::{Operator, Saved, training};
use testkit::timer::{Contender, Pace, Timer};

/// The timer, and the dtype of its workloads.
struct Bench {
    timer: Timer,
    device: Device,
    dtype: DType,
}

impl Bench {
    /// The GPU's choice, or else the CPU's.
    fn pick<T>(&self, on_gpu: T, on_cpu: T) -> T {
        if self.device.is_cuda() {
            on_gpu
        } else {
            on_cpu
        }
    }

    /// The name of a workload, if it was asked for.
    fn name(&self, kind: &str, dims: &[usize]) -> Option<String> {
        let dims: Vec<String> = dims.iter().map(usize::to_string).collect();
        Some(format!("{kind} {}", dims.join("x"))).filter(|name| self.timer.wants(name))
    }

    fn random(&self, dims: &[usize], std: f32) -> Result<Tensor> {
        Tensor::randn(0f32, std, dims, &self.device)?.to_dtype(self.dtype)
    }
}

fn bytes(tensor: &Tensor) -> usize {
    tensor.elem_count() * tensor.dtype().size_in_bytes()
}

fn variables(tensors: &[Tensor]) -> Result<Vec<Tensor>> {
    tensors
        .iter()
        .map(|tensor| Ok(Var::from_tensor(tensor)?.into_inner()))
        .collect()
}

/// A record's forward, and that with `backward::*`.
fn passes<'a>(operator: &'a Operator, inputs: &'a [Tensor], dy: &'a Tensor) -> Vec<Contender<'a>> {
    let in_turn = move || {
        let (outputs, stats) = operator.run_forward(inputs)?;
        let saved = Saved {
            arguments: inputs,
            outputs: &outputs,
            stats: stats.as_ref(),
            dys: std::slice::from_ref(dy),
        };
        (operator.backward)(saved, &vec![true; operator.arguments.len()])
    };
    vec![
        Contender::new("fused", "forward", || operator.run_forward(inputs)),
        Contender::new("fused", "both", in_turn),
    ]
}

fn main() -> anyhow::Result<()> {
    let timer = testkit::timer!(Pace::Bursts);
    let device = timer.device.clone();
    let dtype = if device.is_cuda() {
        DType::BF16
    } else {
        DType::F32
    };
    let mut bench = Bench {
        timer,
        device,
        dtype,
    };
    let x = bench.random(&[bench.pick(32768, 2048), 4096], 1.0)?;
    bench.timer.measure(
        "copy",
        json!({"bytes": 2 * bytes(&x)}),
        &[Contender::new("stock", "forward", || x.copy())],
    )?;
    drop(x);
    rotations(&mut bench)?;
    losses::cross_entropy(&mut bench)?;
    optimizer::adamw(&mut bench)?;
    linear(&mut bench)?;
    lora(&mut bench)?;
    losses::linear_cross_entropy(&mut bench)?;
    Ok(bench.timer.finish()?)
}

fn rotations(bench: &mut Bench) -> Result<()> {
    use candle_nn::rotary_emb::{rope_i_slow, rope_slow};
    let (batch, positions) = bench.pick((8, 4096), (2, 1024));
    for (kind, operator, heads, width, table_dtype) in [
        ("rope", &training::ROPE, 32, 128, DType::F32),
        ("rope, tables as x", &training::ROPE, 32, 128, bench.dtype),
        ("rope, packed qkv", &training::ROPE, 32, 128, DType::F32),
        ("rope", &training::ROPE, 64, 64, DType::F32),
        ("rope_i", &training::ROPE_I, 32, 128, DType::F32),
        ("rope_thd", &training::ROPE_THD, 32, 128, DType::F32),
    ] {
        let dims = match operator.name {
            "rope_thd" => [batch, positions, heads, width],
            _ => [batch, heads, positions, width],
        };
        let Some(name) = bench.name(kind, &dims) else {
            continue;
        };
        let x = match kind {
            "rope, packed qkv" => bench
                .random(&[batch, positions, heads * 3 / 2, width], 1.0)?
                .narrow(2, 0, heads)?
                .transpose(1, 2)?,
            _ => bench.random(&dims, 1.0)?,
        };
        let table = || {
            bench
                .random(&[positions, width / 2], 0.7)?
                .to_dtype(table_dtype)
        };
        let (inputs, dy) = ([x, table()?, table()?], bench.random(&dims, 1.0)?);
        let (x, cos, sin) = (
            &variables(&inputs[..1])?[0],
            inputs[1].to_dtype(bench.dtype)?,
            inputs[2].to_dtype(bench.dtype)?,
        );
        let mut contenders = passes(operator, &inputs, &dy);
        let tracked = [x.clone(), inputs[1].clone(), inputs[2].clone()];
        contenders.push(Contender::new("fused", "graph", move || {
            (operator.apply)(&tracked)?[0].backward()
        }));
        contenders.push(Contender::new("stock", "graph", || match operator.name {
            "rope" => rope_slow(x, &cos, &sin)?.backward(),
            "rope_i" => rope_i_slow(x, &cos, &sin)?.backward(),
            _ => rope_slow(&x.transpose(1, 2)?, &cos, &sin)?.backward(),
        }));
        bench
            .timer
            .measure(&name, json!({"bytes": 4 * bytes(&dy)}), &contenders)?;
    }
    Ok(())
}

/// Rows, inputs and outputs.
fn linear(bench: &mut Bench) -> Result<()> {
    let (with, without) = (&training::LINEAR, &training::LINEAR_WITHOUT_BIAS);
    let on_gpu = [
        (without, [16384, 4096, 4096]),
        (with, [16384, 4096, 4096]),
        (without, [16384, 2048, 8192]),
        (without, [32768, 576, 1536]),
        (with, [8192, 768, 3072]),
        (without, [4096, 576, 576]),
    ];
    let on_cpu = [
        (with, [2048, 1024, 1024]),
        (without, [1024, 576, 1536]),
        (without, [1, 4096, 4096]),
    ];
    for &(operator, [rows, inputs, outputs]) in bench.pick(&on_gpu[..], &on_cpu) {
        let Some(name) = bench.name(operator.name, &[rows, inputs, outputs]) else {
            continue;
        };
        let arguments = [
            bench.random(&[rows, inputs], 1.0)?,
            bench.random(&[outputs, inputs], 0.02)?,
            bench.random(&[outputs], 1.0)?,
        ];
        let (arguments, dy) = (
            &arguments[..operator.arguments.len()],
            bench.random(&[rows, outputs], 1.0)?,
        );
        let tracked = variables(arguments)?;
        let stock =
            |a: &[Tensor]| candle_nn::Linear::new(a[1].clone(), a.get(2).cloned()).forward(&a[0]);
        let mut contenders = passes(operator, arguments, &dy);
        contenders.push(Contender::new("fused", "graph", || {
            (operator.apply)(&tracked)?[0].backward()
        }));
        contenders.push(Contender::new("stock", "forward", || stock(arguments)));
        contenders.push(Contender::new("stock", "graph", || {
            stock(&tracked)?.backward()
        }));
        bench.timer.measure(&name, json!({}), &contenders)?;
    }
    Ok(())
}

/// An f32 adapter on a frozen weight: rows, inputs, outputs and rank.
fn lora(bench: &mut Bench) -> Result<()> {
    let dims @ [rows, inputs, outputs, rank] =
        bench.pick([16384, 4096, 4096, 16], [2048, 1024, 1024, 16]);
    let Some(name) = bench.name("lora_linear", &dims) else {
        return Ok(());
    };
    let (x, weight, dy) = (
        bench.random(&[rows, inputs], 1.0)?,
        bench.random(&[outputs, inputs], 0.02)?,
        bench.random(&[rows, outputs], 1.0)?,
    );
    let matrix = |dims: [usize; 2]| bench.random(&dims, 0.02)?.to_dtype(DType::F32);
    let lora = Lora::new(matrix([rank, inputs])?, matrix([outputs, rank])?, 2.0)?;
    let forward = || forward::lora_linear(&x, &weight, None, &lora);
    let contenders = [
        Contender::new("fused", "forward", forward),
        Contender::new("fused", "both", || {
            backward::lora_linear(
                &dy,
                &x,
                &weight,
                None,
                &lora,
                &forward()?.1,
                [true, false, false, true, true],
            )
        }),
        Contender::new("bare", "both", || {
            candle_fused::ops::linear(&x, &weight, None)?;
            backward::linear(&dy, &x, &weight, None, [true, false, false])
        }),
    ];
    bench.timer.measure(&name, json!({}), &contenders)
}
