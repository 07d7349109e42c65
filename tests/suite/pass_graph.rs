//! Replayed passes give the bits of ordinary ones, and what cannot be replayed is not.

use candle_core::{DType, Device, Result, Tensor, Var};
use candle_fused::optim::LossScale;
use candle_fused::{AdamW, AdamWOptions, Optimizer, PassGraph, gradients, no_grad, ops};

use crate::decoder::family;
use crate::support::{random, values, variable};

/// Another test's wait for the whole GPU would spoil a capture, so these get a process of their own.
#[cfg(feature = "cuda")]
#[test]
fn on_a_gpu() {
    let tests = [
        "pass_graph::replays_train_as_ordinary_passes_do",
        "pass_graph::random_numbers_and_modes_are_not_frozen",
        "pass_graph::fp8_replays_take_new_scales_and_weights",
        "fp8::reused_weights_give_the_same_bits_through_steps_and_replays",
        "sublayer::keeping::a_pass_that_offloads_runs_beside_a_graph",
    ];
    crate::environment::rerun(&tests, &[("RUST_TEST_THREADS", "1")]);
}

#[test]
#[cfg_attr(feature = "cuda", ignore = "run by on_a_gpu")]
fn replays_train_as_ordinary_passes_do() -> Result<()> {
    let device = &Device::cuda_if_available(0)?;
    for (name, dtype) in [
        ("qwen3", DType::F16),
        ("gemma3_text", DType::BF16),
        ("phi3", DType::F32),
        ("mixtral", DType::BF16),
    ] {
        let [own, other] = [(); 2].map(|()| family(name).case(dtype, device));
        let mut optimizers = [&own, &other].map(|case| {
            let mut names = Vec::from_iter(case.weights.keys());
            names.sort();
            let variables = names
                .iter()
                .map(|name| Var::from_tensor(&case.weights[*name]).unwrap());
            let mut options = AdamWOptions::new();
            options.loss_scale = (dtype == DType::F16).then(LossScale::dynamic);
            AdamW::new_with(variables.collect(), Default::default(), options).unwrap()
        });
        let mut graph = PassGraph::new(|(inputs, targets)| own.model.loss(inputs, targets));
        // One batch has another shape.
        for (step, tokens) in [12, 12, 12, 12, 7, 12, 12].into_iter().enumerate() {
            let ids = |shift| {
                Tensor::from_iter((0..tokens).map(|i| (i * 7 + shift) % 40), device)?.unsqueeze(0)
            };
            let (ids, targets, offsets) =
                (ids(step as u32)?, ids(3)?, [0, step as u32 + 1, tokens]);
            let batch = (own.model.packed_inputs(&ids, &offsets)?, targets);
            let passes = graph.run_scaled(&batch, &optimizers[0])?;
            optimizers[0].step(&passes.gradients)?;
            let loss = other
                .model
                .loss(&other.model.packed_inputs(&ids, &offsets)?, &batch.1)?;
            optimizers[1].step(&gradients(&optimizers[1].scale_loss(&loss)?)?)?;
            assert_eq!(values(&passes.loss), values(&loss), "{name}, step {step}");
        }
        assert!(
            own.weights
                .iter()
                .all(|(name, weight)| values(weight) == values(&other.weights[name]))
        );
        assert_eq!(
            graph.is_recorded(),
            device.is_cuda() && name != "mixtral",
            "{name}"
        );
    }
    Ok(())
}

#[test]
#[cfg_attr(feature = "cuda", ignore = "run by on_a_gpu")]
fn random_numbers_and_modes_are_not_frozen() -> Result<()> {
    let device = &Device::cuda_if_available(0)?;
    let (x, weight) = (
        random(0, (4, 64), DType::F32, device),
        variable(&random(1, (4, 64), DType::F32, device)),
    );
    let loss = |y: Tensor| candle_fused::loss::mse(&y, &weight);
    let mut dropped = PassGraph::new(|x: &Tensor| loss(ops::dropout(x, 0.5)?));
    let mut noisy = PassGraph::new(|x: &Tensor| loss(x.randn_like(0.0, 1.0)?));
    for graph in [&mut dropped, &mut noisy] {
        let losses = (0..6)
            .map(|_| Ok(values(&graph.run(&x)?.loss)))
            .collect::<Result<Vec<_>>>()?;
        assert!(
            losses.windows(2).all(|pair| pair[0] != pair[1]),
            "{losses:?}"
        );
    }

    let mut graph = PassGraph::new(|x: &Tensor| loss(x.clone()));
    (0..3).try_for_each(|_| graph.run(&x).map(drop))?;
    assert_eq!(graph.is_recorded(), device.is_cuda());
    assert!(no_grad(|| graph.run(&x))?.gradients.get(&weight).is_none());
    let tracked = variable(&x);
    assert!(graph.run(&tracked)?.gradients.get(&tracked).is_some());
    Ok(())
}

#[test]
#[cfg_attr(feature = "cuda", ignore = "run by on_a_gpu")]
fn fp8_replays_take_new_scales_and_weights() -> Result<()> {
    use crate::sublayer::case::{Case, LLAMA, Spec};

    let device = &Device::cuda_if_available(0)?;
    if !crate::fp8::has_fp8(device) {
        return Ok(());
    }
    let case = Case::new(
        Spec {
            inner: 80,
            trained: &["."],
            ..LLAMA
        },
        DType::BF16,
        DType::BF16,
        device,
    );
    let (stack, sequences, weight) = (case.stack(), case.sequences(), &case.tensors["0.up.weight"]);
    let loss = |x: &Tensor| candle_fused::loss::mse(&stack.forward(x, &sequences)?, &case.dy);
    let (mut graph, mut optimizer) = (
        PassGraph::new(loss),
        AdamW::new_lr(vec![Var::from_tensor(weight)?], 0.1)?,
    );
    // The last batch is outside the scope, and so is not replayed.
    for step in 0..6 {
        let (x, options) = (
            (case.x() * 4f64.powi(step))?,
            (step < 5).then(crate::fp8::at_any_size),
        );
        let (passes, plain) =
            candle_fused::fp8_autocast(options, || Result::Ok((graph.run(&x)?, loss(&x)?)))?;
        assert_eq!(values(&passes.loss), values(&plain), "step {step}");
        assert!(
            values(passes.gradients.get(weight).unwrap())
                == values(gradients(&plain)?.get(weight).unwrap())
        );
        optimizer.step(&passes.gradients)?;
    }
    assert_eq!(graph.is_recorded(), device.is_cuda());
    Ok(())
}
