//! Every operator past 2^31 elements, and past 65535 along each axis.
//!
//! A huge input repeats a block of three slices, which no wrapped offset maps onto itself. So its last
//! slices must give what the block gives alone, and the parameters' gradients a multiple of it.

use std::collections::HashMap;

use approx::assert_abs_diff_eq;
use candle_core::{DType, Device, Module, Result, Tensor, Var};
use candle_fused::{AdamW, AdamWOptions, AttentionOptions, MoeConfig, Optimizer, VarBuilder};
use candle_fused::{backward, forward, gradients, moe, ops};
use testkit::records::{self, Operator, Saved};

use crate::attention::case::Spec;
use crate::harness::{Case, for_each};
use crate::optim::store;
use crate::sublayer::case::{self as layers, distance};
use crate::support::{
    KERNEL_DTYPES, assert_error, devices, gpus, hold_all_memory, random, values, variable,
};

const BLOCK: usize = 3;
const HALF: DType = DType::BF16;

fn repeats_for(block: &Tensor) -> usize {
    (1 << 31) / block.elem_count() + 2
}

/// candle's own CUDA kernels index with 32 bits.
fn repeated(block: &Tensor, times: usize) -> Result<Tensor> {
    let whole = block.detach().contiguous()?.unsqueeze(0)?;
    let firsts = Tensor::zeros(times, DType::U8, block.device())?;
    ops::index_select(&whole, &firsts, 0)?.flatten_to(1)
}

/// Two roundings apart in norm: sums of another length may round differently.
#[track_caller]
fn assert_like(what: &str, got: &Tensor, of_block: &Tensor, factor: f64) {
    let last = match got.dims() == of_block.dims() {
        true => got.clone(),
        false => {
            let len = of_block.dim(0).unwrap();
            let last = got.detach().narrow(0, got.dim(0).unwrap() - len, len);
            last.unwrap().force_contiguous().unwrap()
        }
    };
    let expected: Vec<f64> = values(of_block).iter().map(|v| v * factor).collect();
    let error = distance(&values(&last), &expected);
    assert!(error < 2f64.powi(-7), "{what}: {error:e}");
}

fn operators_past_32_bits(
    device: &Device,
    all: impl Iterator<Item = &'static Operator>,
) -> Result<()> {
    // Masks and indices depend on the position: `hard_inputs::offsets_beyond_32_bits` has those.
    for operator in all.filter(|op| !matches!(op.family(), "dropout" | "embedding")) {
        let is_loss = operator.name.contains("cross_entropy");
        let dims: &[usize] = match operator.name {
            name if name.starts_with("rope") => &[BLOCK, 4, 5, 64],
            _ if is_loss => &[BLOCK, 1024],
            _ => &[BLOCK, 4, 256],
        };
        let block = Case::new(operator, dims, HALF, device);
        let (needs_grad, times) = (block.everything(), repeats_for(&block.arguments[0]));
        let (outputs, _, slopes) = block.run(&needs_grad);

        let grow = |tensor: &Tensor| match tensor.dims() {
            [BLOCK, _, ..] => repeated(tensor, times),
            [BLOCK] if is_loss => repeated(tensor, times),
            _ => Ok(tensor.clone()),
        };
        let grown = |tensors: &[Tensor]| tensors.iter().map(grow).collect::<Result<Vec<_>>>();
        let arguments = grown(&block.with_constants(&block.arguments))?;
        let (got, stats) = operator.run_forward(&arguments)?;
        let saved = Saved {
            arguments: &arguments,
            outputs: &got,
            stats: stats.as_ref(),
            dys: &grown(&block.dys)?,
        };
        let got_slopes = (operator.backward)(saved, &needs_grad)?;

        let is_mean = outputs[0].rank() == 0 && !operator.name.ends_with("summed");
        let share = if is_mean { 1.0 / times as f64 } else { 1.0 };
        let pairs = got.iter().zip(&outputs).map(|pair| (pair, 1.0));
        let of_slopes = got_slopes.iter().flatten().zip(slopes.iter().flatten());
        for (i, ((got, alone), per_slice)) in
            pairs.chain(of_slopes.map(|pair| (pair, share))).enumerate()
        {
            let is_total = got.dims() == alone.dims();
            let factor = if is_total {
                share * times as f64
            } else {
                per_slice
            };
            assert_like(
                &format!("{}, result {i}", operator.name),
                got,
                alone,
                factor,
            );
        }
    }
    Ok(())
}

fn attention_past_32_bits(device: &Device) -> Result<()> {
    let block = Spec::new([BLOCK, 16, 16], [2, 2, 64]).case(HALF, device);
    let (alone, _, slopes) = block.run([true; 3]);
    let times = repeats_for(&alone);
    let [q, k, v, dy] = block
        .tensors
        .each_ref()
        .map(|t| repeated(t, times).unwrap());
    let (y, lse) = forward::attention(&q, &k, &v, &block.options)?;
    let got = backward::attention(&dy, &q, &k, &v, &y, &lse, &block.options, [true; 3])?;
    assert_like("attention", &y, &alone, 1.0);
    for (got, alone) in got.iter().flatten().zip(slopes.iter().flatten()) {
        assert_like("a gradient of attention", got, alone, 1.0);
    }
    Ok(())
}

/// The output, and the gradient of `weight` for a `dy` that picks the last slices.
fn layer_past_32_bits(
    what: &str,
    (x, times): (&Tensor, usize),
    weight: &Tensor,
    layer: impl Fn(&Tensor) -> Result<Tensor>,
) -> Result<()> {
    let run = |x: &Tensor| {
        let y = layer(x)?;
        let rows = (y.dim(0)? - BLOCK..y.dim(0)?).map(|row| row as u32);
        let last = ops::index_select(&y, &Tensor::from_iter(rows, y.device())?, 0)?;
        Result::Ok((last.detach(), gradients(&last)?.remove(weight).unwrap()))
    };
    let (alone, got) = (run(x)?, run(&repeated(x, times)?)?);
    assert_like(what, &got.0, &alone.0, 1.0);
    assert_like(&format!("a gradient of {what}"), &got.1, &alone.1, 1.0);
    Ok(())
}

/// What lies between a layer's products is huge. Its input and output are not, since candle's engine
/// adds their gradients with 32-bit kernels.
fn layers_past_32_bits(device: &Device) -> Result<()> {
    let spec = layers::Spec {
        layers: 1,
        dims: [BLOCK, 16, 64],
        heads: [16, 16, 64],
        inner: 1024,
        trained: &["."],
        ..layers::LLAMA
    };
    let case = layers::Case::new(spec, HALF, HALF, device);
    let (x, (attention, mlp)) = (
        (case.x(), repeats_for(case.x()) / 16 + 2),
        case.sublayers(0),
    );
    let weight = |name: &str| &case.tensors[name];
    layer_past_32_bits("self_attention", x, weight("0.v.weight"), |x| {
        attention.forward(x, &case.sequences())
    })?;
    layer_past_32_bits("gated_mlp", x, weight("0.up.weight"), |x| mlp.forward(x))?;

    let router = variable(&(random(0, (2, 64), HALF, device) * 0.05)?);
    let mut weights = HashMap::from([("gate.weight".to_string(), router)]);
    for (expert, sources) in [["gate", "up"], ["up", "gate"]].iter().enumerate() {
        for (name, source) in ["w1", "w3", "w2"]
            .iter()
            .zip([sources[0], sources[1], "down"])
        {
            let copy = variable(&weight(&format!("0.{source}.weight")).detach());
            weights.insert(format!("experts.{expert}.{name}.weight"), copy);
        }
    }
    let vb = VarBuilder::from_tensors(weights.clone(), HALF, device);
    let experts = moe(MoeConfig::mixtral(64, 1024, 2, 2), vb)?;
    let x = (x.0, x.1 / 2 + 1);
    layer_past_32_bits("moe", x, &weights["experts.1.w1.weight"], |x| {
        experts.forward(x)
    })
}

fn adamw_past_32_bits(device: &Device) -> Result<()> {
    let gradient = random(0, (BLOCK, 1024), HALF, device);
    let step = |gradient: &Tensor| {
        let variable = Var::zeros(gradient.shape(), HALF, device)?;
        let options = AdamWOptions::new().with_max_grad_norm(f64::INFINITY);
        let mut optimizer = AdamW::new_with(vec![variable.clone()], Default::default(), options)?;
        optimizer.step(&store([(&variable, gradient.clone())]))?;
        Result::Ok((variable, optimizer.last_step()?.unwrap().grad_norm.unwrap()))
    };
    let times = repeats_for(&gradient);
    let (alone, got) = (step(&gradient)?, step(&repeated(&gradient, times)?)?);
    assert_like("adamw", &got.0, &alone.0, 1.0);
    assert_abs_diff_eq!(got.1 / alone.1 / (times as f64).sqrt(), 1.0, epsilon = 1e-5);
    Ok(())
}

fn everything_past_32_bits(device: &Device) -> Result<()> {
    let _turn = hold_all_memory();
    operators_past_32_bits(device, records::kernels().chain(records::training::all()))?;
    attention_past_32_bits(device)?;
    adamw_past_32_bits(device)?;
    layers_past_32_bits(device)
}

#[test]
fn offsets_past_32_bits_on_the_gpu() -> Result<()> {
    gpus().try_for_each(everything_past_32_bits)
}

#[test]
fn images_past_32_bits() -> Result<()> {
    let _turn = hold_all_memory();
    gpus().try_for_each(|device| operators_past_32_bits(device, records::images::ALL.iter()))
}

#[test]
fn only_candles_engine_refuses_a_gradient_past_32_bits() -> Result<()> {
    for device in gpus() {
        let _turn = hold_all_memory();
        let row = variable(&random(0, 1024, HALF, device));
        let table = row.broadcast_as((1 << 22, 1024))?;
        let first = ops::index_select(&table, &Tensor::new(&[0u32], device)?, 0)?;
        match cfg!(patched) {
            true => crate::support::assert_close(
                first.backward()?.get(&row).unwrap(),
                &[1.0; 1024],
                0.0,
            ),
            false => assert_error(first.backward(), &["fewer than 2^32 elements"]),
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs 50 GB of memory"]
fn offsets_past_32_bits_on_the_cpu() -> Result<()> {
    everything_past_32_bits(&Device::Cpu)?;
    operators_past_32_bits(&Device::Cpu, records::images::ALL.iter())
}

#[test]
fn any_axis_may_outgrow_a_grids() {
    for_each(records::all(), &[DType::F32], |operator, dtype, device| {
        for dims in [[65_537, 2, 1, 2], [2, 65_538, 1, 2], [1, 2, 65_537, 2]] {
            let case = Case::new(operator, &dims, dtype, device);
            case.check(&case.everything());
        }
    });
}

#[test]
fn attention_on_more_samples_and_heads_than_a_grid_takes() -> Result<()> {
    for (device, dtype) in devices().iter().flat_map(|d| KERNEL_DTYPES.map(|t| (d, t))) {
        for (batch, heads, kv_heads) in [(65_537, 1, 1), (1, 65_537, 65_537), (1, 65_538, 2)] {
            let spec = Spec::new([batch, 2, 2], [heads, kv_heads, 8]);
            spec.case(dtype, device).check([true; 3]);
        }
        // With one key, every query gets its value.
        let (q, v) = (
            random(0, (1, 70_000, 1, 8), dtype, device),
            random(1, (1, 1, 1, 8), dtype, device),
        );
        let y = ops::attention_with(&q, &v, &v, &AttentionOptions::new(1.0))?;
        assert!(values(&y) == values(&v).repeat(70_000));
    }
    Ok(())
}
