//! The sublayers in FP8.

use candle_core::{DType, Device, Module, Result};
use candle_fused::{Activation, fp8_autocast};

use super::{FORMATS, at_any_size, on_kernels};
use crate::sampling::is_left_out;
use crate::sublayer::case::{Case, LLAMA, Results, Spec, distance};
use crate::support::variable;

/// More rows than a tile has, and no multiple of 16.
const LAYER: Spec = Spec {
    layers: 1,
    dims: [2, 75, 48],
    inner: 80,
    ..LLAMA
};
const ADAPTERS: &[(&str, usize, f64)] = &[
    ("q", 4, 0.5),
    ("v", 8, 0.5),
    ("o", 4, 1.0),
    ("up", 8, 0.5),
    ("down", 8, 0.5),
];

fn distances(got: &Results, expected: &Results) -> Vec<f64> {
    assert!(got.keys().eq(expected.keys()));
    got.iter()
        .map(|(name, got)| distance(got, &expected[name]))
        .collect()
}

/// A rounding that falls the other way is as large as FP8's error itself, so a whole layer can only be
/// held to that error's size.
#[test]
fn a_layer_is_as_good_as_its_linear_layers() {
    let specs = [
        LAYER,
        Spec {
            fused: true,
            activation: Activation::Gelu,
            post_norms: true,
            ..LAYER
        },
        Spec {
            biases: &["q", "v", "o", "up", "down"],
            wide: &["weight"],
            ..LAYER
        },
        Spec {
            adapters: ADAPTERS,
            trained: &["lora"],
            ..LAYER
        },
        Spec {
            adapters: ADAPTERS,
            ..LAYER
        },
        Spec {
            trained: &["k.weight", "up.weight"],
            wide: &["up.weight"],
            ..LAYER
        },
        Spec {
            trained: &["down"],
            ..LAYER
        },
        Spec {
            trained: &["x"],
            ..LAYER
        },
        Spec {
            poly_norm: true,
            trained: &["x", "gate", "up", "down"],
            ..LAYER
        },
    ];
    for (i, spec) in specs.into_iter().enumerate() {
        for (device, dtype) in on_kernels().filter(|(_, dtype)| !is_left_out((i, *dtype))) {
            let options = at_any_size().with_gradient_format(FORMATS[i % 2]);
            let [exact, case] = [(DType::F64, &Device::Cpu), (dtype, device)]
                .map(|(own, device)| Case::new(spec, dtype, own, device));
            let exact = exact.through_the_engine(exact.in_single_operators());
            let got = case.through_the_engine(fp8_autocast(options, || case.stacked()));
            let single =
                case.through_the_engine(fp8_autocast(options, || case.in_single_operators()));
            let what = format!("spec {i} in {dtype:?} on {device:?}");
            for ((ours, theirs), name) in distances(&got, &exact)
                .into_iter()
                .zip(distances(&single, &exact))
                .zip(exact.keys())
            {
                let is_alike = ours < 2.0 * theirs + 0.004 && ours > 0.5 * theirs - 0.004;
                assert!(
                    is_alike && ours < 0.25,
                    "{name}: {ours} and {theirs}; {what}"
                );
            }
            if dtype == DType::F32 && device.is_cpu() {
                let apart = distances(&got, &single);
                assert!(apart.iter().all(|&apart| apart < 0.02), "{apart:?}; {what}");
            }

            let recomputing = Case::new(
                Spec {
                    checkpointing: true,
                    ..spec
                },
                dtype,
                dtype,
                device,
            );
            assert!(
                recomputing.through_the_engine(fp8_autocast(options, || recomputing.stacked()))
                    == got,
                "{what}"
            );
        }
    }
}

/// A bias makes the MLP store the gate's results, and convert those. One of zeros changes nothing else.
#[test]
fn the_gate_inside_the_conversion_rounds_as_one_before_it() -> Result<()> {
    let activations = [
        Activation::Silu,
        Activation::GeluPytorchTanh,
        Activation::Gelu,
    ];
    for (i, activation) in activations.into_iter().enumerate() {
        for (device, dtype) in on_kernels().filter(|(_, dtype)| !is_left_out((i, *dtype))) {
            let options = at_any_size().with_gradient_format(FORMATS[i % 2]);
            let [inside, before] = [&[][..], &["down"]].map(|biases| {
                let spec = Spec {
                    activation,
                    biases,
                    trained: &["x", "second", "gate", "up", "down"],
                    ..LAYER
                };
                let mut case = Case::new(spec, dtype, dtype, device);
                if let Some(bias) = case.tensors.get_mut("0.down.bias") {
                    *bias = variable(&bias.zeros_like().unwrap());
                }
                let mut results = case.through_the_engine(fp8_autocast(options, || {
                    case.sublayers(0).1.forward(case.x())
                }));
                results.remove("0.down.bias");
                results
            });
            let apart = distances(&inside, &before);
            assert!(
                apart.iter().all(|&apart| apart < 0.004),
                "{apart:?}; {activation:?} in {dtype:?} on {device:?}"
            );
        }
    }
    Ok(())
}

#[test]
fn adapters_with_masks_of_their_own_keep_the_weights_term() {
    for (device, dtype) in on_kernels() {
        let spec = Spec {
            adapters: ADAPTERS,
            dropout: 1e-9,
            ..LAYER
        };
        let [with, without] = [
            spec,
            Spec {
                dropout: 0.0,
                ..spec
            },
        ]
        .map(|spec| {
            let case = Case::new(spec, dtype, dtype, device);
            case.through_the_engine(fp8_autocast(at_any_size(), || case.stacked()))
        });
        assert!(
            distances(&with, &without).iter().all(|&apart| apart < 0.1),
            "{dtype:?} on {device:?}"
        );
    }
}
