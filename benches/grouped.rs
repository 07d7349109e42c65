//! Times the grouped product beside a loop of candle's matmuls, which on the GPU is cuBLAS, and one
//! dense matmul of the same work. An argument picks the workloads whose names have it.

use anyhow::Result;
use candle_core::{DType, Device, Tensor, Var};
use candle_fused::gemm::{GemmLayout, GroupedGemmOptions, grouped_gemm};
use candle_fused::{
    GeluOptions, GroupedLinearOptions, Module, MoeConfig, VarBuilder, VarMap, backward, forward,
    ops,
};
use serde_json::json;
use testkit::timer::{Contender, Pace, Timer};

struct Workload {
    name: &'static str,
    sizes: Vec<usize>,
    k: usize,
    n: usize,
}

fn workloads(on_gpu: bool) -> Vec<Workload> {
    let workload = |name, sizes, k, n| Workload { name, sizes, k, n };
    // Sizes are multiples of 8, which PyTorch's weight gradient needs.
    let scattered = |mean: usize| {
        (0..128)
            .map(|g| (mean / 2 + g * 37 % 129 * mean / 128) / 8 * 8)
            .collect()
    };
    let zipf = |rows: f64| {
        let size = |rank: usize| {
            if rank < 48 {
                (rows / 4.459 / (rank + 1) as f64 / 8.0).round() as usize * 8
            } else {
                0
            }
        };
        (0..64).map(|g| size((g * 27 + 13) % 64)).collect()
    };
    if !on_gpu {
        return vec![
            workload("256 or 768 rows", [256, 768].repeat(4), 2048, 1024),
            workload("large", vec![512; 8], 1024, 1024),
            workload("small", scattered(128), 512, 256),
            workload("skewed", zipf(8192.0), 1024, 512),
        ];
    }
    vec![
        workload("256 or 768 rows", [256, 768].repeat(32), 2048, 1024),
        workload("large", vec![4096; 8], 2048, 1024),
        workload("Mixtral", vec![2048; 8], 4096, 14336),
        workload("small", scattered(128), 2048, 768),
        workload("skewed", zipf(32768.0), 2048, 1024),
    ]
}

fn main() -> Result<()> {
    let mut timer = testkit::timer!(Pace::Bursts);
    let device = timer.device.clone();
    let dtypes: &[DType] = if device.is_cuda() {
        &[DType::BF16]
    } else {
        &[DType::F32, DType::BF16]
    };
    for workload in &workloads(device.is_cuda()) {
        if !timer.wants(workload.name) {
            continue;
        }
        let wide = Operands::new(workload, &device)?;
        let operands = dtypes
            .iter()
            .map(|&dtype| wide.to_dtype(dtype))
            .collect::<Result<Vec<_>>>()?;
        let mut contenders = Vec::new();
        for operands in &operands {
            contenders.extend(ours(operands, workload.name == "256 or 768 rows")?);
        }
        // On the CPU this is f32, because candle's matmul lacks bf16 there.
        contenders.extend(matmuls(&operands[0], &workload.sizes)?);
        let facts = json!({"k": workload.k, "n": workload.n, "sizes": workload.sizes});
        timer.measure(workload.name, facts, &contenders)?;
    }
    if device.is_cuda() && timer.wants("layer") {
        measure_layer(&mut timer)?;
    }
    Ok(timer.finish()?)
}

/// One of Qwen3-30B-A3B's layers, on 4096 tokens.
fn measure_layer(timer: &mut Timer) -> Result<()> {
    let device = &timer.device.clone();
    let (variables, config) = (
        VarMap::new(),
        MoeConfig::qwen(2048, 768, 128, 8).with_norm_topk_prob(true),
    );
    drop(candle_fused::moe(
        config,
        VarBuilder::from_varmap(&variables, DType::F32, device),
    )?);
    let layer = |hold: fn(&Tensor) -> candle_core::Result<Tensor>| {
        let named = variables.data().lock().expect("no other thread has it");
        let weights = named.iter().map(|(name, weight)| {
            Ok((
                name.clone(),
                hold(&weight.as_detached_tensor().to_dtype(DType::BF16)?)?,
            ))
        });
        candle_fused::moe(
            config,
            VarBuilder::from_tensors(
                weights.collect::<candle_core::Result<_>>()?,
                DType::BF16,
                device,
            ),
        )
    };
    let (frozen, trained) = (
        layer(|t| Ok(t.clone()))?,
        layer(|t| Ok(Var::from_tensor(t)?.into_inner()))?,
    );
    let x =
        Var::from_tensor(&Tensor::randn(0f32, 1.0, (4096, 2048), device)?.to_dtype(DType::BF16)?)?;
    let contenders = [
        Contender::new("bf16", "inference", || {
            frozen.forward(&x.as_detached_tensor())
        }),
        Contender::new("bf16", "forward", || trained.forward(&x)),
        Contender::new("bf16", "frozen weights", || frozen.forward(&x)?.backward()),
        Contender::new("bf16", "every gradient", || trained.forward(&x)?.backward()),
    ];
    Ok(timer.measure("layer", json!({}), &contenders)?)
}

struct Operands {
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    dy: Tensor,
    ends: Tensor,
}

impl Operands {
    fn new(Workload { sizes, k, n, .. }: &Workload, device: &Device) -> Result<Self> {
        let (groups, rows) = (sizes.len(), sizes.iter().sum::<usize>());
        let ends = (1..=groups).map(|count| sizes[..count].iter().sum::<usize>() as u32);
        Ok(Self {
            x: Tensor::randn(0f32, 1.0, (rows, *k), device)?,
            weight: Tensor::randn(0f32, 0.02, (groups, *n, *k), device)?,
            bias: Tensor::randn(0f32, 1.0, (groups, *n), device)?,
            dy: Tensor::randn(0f32, 1.0, (rows, *n), device)?,
            ends: Tensor::from_iter(ends, device)?,
        })
    }

    fn to_dtype(&self, dtype: DType) -> Result<Self> {
        Ok(Self {
            x: self.x.to_dtype(dtype)?,
            weight: self.weight.to_dtype(dtype)?,
            bias: self.bias.to_dtype(dtype)?,
            dy: self.dy.to_dtype(dtype)?,
            ends: self.ends.clone(),
        })
    }
}

fn ours(operands: &Operands, every_epilogue: bool) -> Result<Vec<Contender<'_>>> {
    use GemmLayout::{Forward, InputGradient, WeightGradient};

    let Operands {
        x,
        weight,
        bias,
        dy,
        ends,
    } = operands;
    let (by, linear, tanh) = (
        x.dtype().as_str(),
        GroupedLinearOptions::new(),
        GeluOptions::new(),
    );
    let plain = GroupedGemmOptions::new().with_ends(ends);
    let product = |pass, layout, a, b, options| {
        Contender::new(by, pass, move || grouped_gemm(layout, a, b, options))
    };
    let mut contenders = vec![
        product("forward", Forward, x, weight, plain),
        product(
            "bias and gelu",
            Forward,
            x,
            weight,
            plain.with_bias(bias).with_gelu(tanh),
        ),
        product(
            "bias and gelu_erf",
            Forward,
            x,
            weight,
            plain.with_bias(bias).with_gelu(tanh.with_erf(true)),
        ),
        Contender::new(by, "both", move || {
            let y = forward::grouped_linear(x, weight, None, ends, linear)?;
            Ok((
                y,
                backward::grouped_linear(dy, x, weight, None, ends, None, linear, [true; 3])?,
            ))
        })
        .also_sustained("sustained"),
    ];
    for (pass, form) in [
        ("bias and gelu, not saved", tanh),
        ("bias and gelu_erf, not saved", tanh.with_erf(true)),
    ] {
        let run =
            move || ops::grouped_linear_with(x, weight, Some(bias), ends, linear.with_gelu(form));
        contenders.push(Contender::new(by, pass, run));
    }
    if every_epilogue {
        let (with_sums, total) = (
            plain.with_bias_gradient(true),
            weight.to_dtype(DType::F32)?.zeros_like()?,
        );
        contenders.extend([
            product("input gradient", InputGradient, dy, weight, plain),
            product(
                "gelu' and bias gradient",
                InputGradient,
                dy,
                weight,
                with_sums.with_gelu_gradient(tanh, x),
            ),
            product("weight gradient", WeightGradient, dy, x, plain),
            product("weight and bias gradient", WeightGradient, dy, x, with_sums),
            Contender::new(by, "accumulated in f32", move || {
                grouped_gemm(
                    WeightGradient,
                    dy,
                    x,
                    plain.with_output(&total).with_accumulate(true),
                )
            }),
        ]);
    }
    Ok(contenders)
}

fn matmuls(operands: &Operands, sizes: &[usize]) -> Result<Vec<Contender<'static>>> {
    type Group = [Tensor; 3];
    fn each(
        groups: &[Group],
        product: fn(&Group) -> candle_core::Result<Tensor>,
    ) -> candle_core::Result<Vec<Tensor>> {
        groups.iter().map(product).collect()
    }
    let forward = |groups: &[Group]| each(groups, |[x, weight, _]| x.matmul(&weight.t()?));

    let Operands { x, weight, dy, .. } = operands;
    let (mut start, mut groups) = (0, Vec::new());
    for (group, &size) in sizes.iter().enumerate().filter(|(_, size)| **size > 0) {
        groups.push([
            x.narrow(0, start, size)?,
            weight.get(group)?,
            dy.narrow(0, start, size)?,
        ]);
        start += size;
    }
    let dense = vec![[x.clone(), weight.get(0)?, dy.clone()]];
    let passes = |(by, groups): (_, Vec<Group>)| {
        let again = groups.clone();
        [
            Contender::new(by, "forward", move || forward(&again)),
            Contender::new(by, "both", move || {
                Ok([
                    forward(&groups)?,
                    each(&groups, |[_, weight, dy]| dy.matmul(weight))?,
                    each(&groups, |[x, _, dy]| dy.t()?.matmul(x))?,
                ])
            })
            .also_sustained("sustained"),
        ]
    };
    Ok([("loop", groups), ("dense", dense)]
        .into_iter()
        .flat_map(passes)
        .collect())
}
