//! Checkpointing of whole layers, offloading, and an MLP in chunks.

use candle_core::{DType, Device, Module, Result, Tensor};
use candle_fused::sublayer::Stack;
use candle_fused::{PassGraph, gradients, no_grad};

use super::case::{Case, LLAMA, Spec, assert_as_good, distance};
use crate::sampling::is_left_out;
use crate::support::{KERNEL_DTYPES, devices, gpus, values};

const ADAPTERS: &[(&str, usize, f64)] = &[("q", 4, 0.5), ("up", 8, 0.5), ("down", 8, 0.5)];
const SPECS: [Spec; 4] = [
    Spec { layers: 3, ..LLAMA },
    Spec {
        adapters: ADAPTERS,
        trained: &["lora"],
        padded: true,
        ..LLAMA
    },
    Spec {
        post_norms: true,
        qk_norm: true,
        biases: &["up", "down"],
        ..LLAMA
    },
    // The first sublayer that a gradient reaches is an MLP.
    Spec {
        trained: &["0.down", "1."],
        ..LLAMA
    },
];

fn cases() -> impl Iterator<Item = (Spec, DType, &'static Device)> {
    let all = (0..SPECS.len()).flat_map(|i| KERNEL_DTYPES.map(|dtype| (i, dtype)));
    all.filter(|&case| !is_left_out(case))
        .flat_map(|(i, dtype)| {
            devices()
                .iter()
                .map(move |device| (SPECS[i], dtype, device))
        })
}

fn checkpointed(mut stack: Stack, offloads: bool) -> Stack {
    stack.set_layer_checkpointing(true);
    stack.set_offload(offloads);
    stack
}

pub fn in_chunks(case: &Case, tokens: usize, offloads: bool) -> Stack {
    let mut stack = Stack::new();
    for (attention, mlp) in (0..case.spec.layers).map(|layer| case.sublayers(layer)) {
        stack.push_attention(attention);
        stack.push_mlp(mlp.with_chunk_tokens(tokens));
    }
    checkpointed(stack, offloads)
}

#[test]
fn whole_layers_have_the_same_bits_wherever_their_inputs_wait() -> Result<()> {
    for (spec, dtype, device) in cases() {
        let case = Case::new(spec, dtype, dtype, device);
        let expected = case.through_the_engine(case.stacked());
        for offloads in [false, true] {
            let stack = checkpointed(case.stack(), offloads);
            let forward = |x: &Tensor| stack.forward(x, &case.sequences());
            // A shorter pass leaves buffers that are too small, and a later one must not take this one's.
            if !spec.padded {
                forward(&case.x().narrow(0, 0, 1)?)?;
            }
            let (y, _later) = (forward(case.x())?, forward(&(case.x() * 2.0)?)?);
            for _ in 0..2 {
                assert!(
                    case.through_the_engine(Ok(y.clone())) == expected,
                    "{spec:?}, {dtype:?} on {device:?}"
                );
            }
        }
    }
    Ok(())
}

#[test]
fn an_mlp_in_chunks_is_as_good_as_a_whole_one() -> Result<()> {
    for (spec, dtype, device) in cases() {
        let [exact, case] = [(DType::F64, &Device::Cpu), (dtype, device)]
            .map(|(own, device)| Case::new(spec, dtype, own, device));
        let forward = || in_chunks(&case, 23, true).forward(case.x(), &case.sequences());
        let got = case.through_the_engine(forward());
        let whole = case.through_the_engine(case.stacked());
        let exact = exact.through_the_engine(exact.in_single_operators());
        assert_as_good(
            &got,
            &whole,
            &exact,
            dtype,
            &format!("{spec:?} on {device:?}"),
        );
        assert_eq!(values(&no_grad(forward)?), got["y"]);
    }
    Ok(())
}

/// The output is linear in the down projection's `b`, so its gradient shows whether both passes agree.
#[test]
fn each_chunk_has_a_dropout_mask_of_its_own_in_both_passes() -> Result<()> {
    for device in devices() {
        let spec = Spec {
            adapters: &[("down", 8, 2.0)],
            dropout: 0.5,
            ..LLAMA
        };
        let case = Case::new(spec, DType::F32, DType::F32, device);
        let (mlp, row) = (
            case.sublayers(0)
                .1
                .with_chunk_tokens(1)
                .with_checkpointing(true),
            case.x().get(0)?.get(0)?,
        );
        let x = Tensor::stack(&[&row, &row], 0)?.detach();
        let y = mlp.forward(&x)?;
        assert!(distance(&values(&y.get(0)?), &values(&y.get(1)?)) > 0.01);
        let b = &case.tensors["0.down.lora_b"];
        let through_b = (gradients(&y)?.get(b).unwrap() * b)?.sum_all()?;
        let change = (&y - candle_fused::without_adapters(|| mlp.forward(&x))?)?.sum_all()?;
        assert!(distance(&values(&through_b), &values(&change)) < 1e-4);
    }
    Ok(())
}

#[test]
#[cfg_attr(feature = "cuda", ignore = "run by pass_graph::on_a_gpu")]
fn a_pass_that_offloads_runs_beside_a_graph() -> Result<()> {
    for device in gpus() {
        let case = Case::new(
            Spec {
                trained: &["."],
                ..LLAMA
            },
            DType::F32,
            DType::F32,
            device,
        );
        let (stack, sequences) = (checkpointed(case.stack(), true), case.sequences());
        let loss = |x: &Tensor| candle_fused::loss::mse(&stack.forward(x, &sequences)?, &case.dy);
        let (mut graph, weight) = (PassGraph::new(loss), &case.tensors["1.q.weight"]);
        for batch in 1..6 {
            let x = (case.x() * f64::from(batch))?;
            let got = values(graph.run(&x)?.gradients.get(weight).unwrap());
            assert_eq!(got, values(gradients(&loss(&x)?)?.get(weight).unwrap()));
        }
    }
    Ok(())
}
