//! Sublayers as single nodes, against the same layers in single operators.

pub mod case;
mod errors;
mod experts;
pub mod keeping;
mod loading;
mod variants;

use candle_core::{DType, Device, Module, Result, Tensor, Var};
use candle_fused::kv_cache::ConcatKvCache;
use candle_fused::sublayer::{Sequences, Stack};
use candle_fused::{Activation, AdamW, Optimizer, gradients, ops};

use crate::sampling::{is_left_out, is_tiny, thinned};
use crate::support::{KERNEL_DTYPES, devices, everywhere, gradient, own_devices, values, variable};
use case::{
    Case, LLAMA, Results, Spec, assert_as_good, assert_as_good_over_draws, distance, rounding,
};

const ALL_PROJECTIONS: &[&str] = &["q", "k", "v", "o", "gate", "up", "down"];
const ALL_ADAPTERS: &[(&str, usize, f64)] = &[
    ("q", 8, 2.0),
    ("k", 8, 2.0),
    ("v", 8, 2.0),
    ("o", 8, 2.0),
    ("gate", 8, 2.0),
    ("up", 8, 2.0),
    ("down", 8, 2.0),
];

fn check(spec: Spec) {
    // A small run takes the first for certain.
    for dtype in [DType::BF16, DType::F16, DType::F32, DType::F64] {
        for device in &own_devices() {
            if is_left_out(format!("{dtype:?} {spec:?}")) {
                continue;
            }
            let what = format!("{dtype:?} on {device:?}: {spec:?}");
            check_bits(Case::new(spec, dtype, dtype, device), &what);
            // Its single operators take racecheck minutes, and have tests of their own.
            if !is_tiny() {
                check_accuracy(spec, dtype, device, &what);
            }
        }
    }
}

/// As a stack and one by one, with and without checkpointing and the engine: all give the same bits.
fn check_bits(mut case: Case, what: &str) {
    let y = case.stacked().unwrap();
    let got = case.results(&y, &gradients(&case.loss(&y)).unwrap());
    if !is_tiny() {
        assert!(case.through_the_engine(Ok(y)) == got, "again; {what}");
        assert!(case.through_the_engine(case.one_by_one()) == got, "{what}");
    }
    case.spec.checkpointing = true;
    assert!(case.through_the_engine(case.stacked()) == got, "{what}");
}

fn check_accuracy(spec: Spec, dtype: DType, device: &Device, what: &str) {
    // A few rows share their rounding errors, which then vary by chance. So those are drawn often.
    let draws = 128usize.div_ceil(spec.dims[0] * spec.dims[1]).min(8);
    let run = |draw| {
        let spec = Spec { draw, ..spec };
        let precise = Case::new(spec, dtype, DType::F64, &Device::Cpu);
        let case = Case::new(spec, dtype, dtype, device);
        let [single, exact] =
            [&case, &precise].map(|c| c.through_the_engine(c.in_single_operators()));
        let y = case.stacked().unwrap();
        let got = case.results(&y, &gradients(&case.loss(&y)).unwrap());
        [got, single, exact]
    };
    let results: Vec<[Results; 3]> = (0..draws).map(run).collect();
    assert_as_good_over_draws(
        &Vec::from_iter(results.iter().map(<[_; 3]>::each_ref)),
        dtype,
        what,
    );
}

#[test]
fn llama() {
    check(LLAMA);
}

#[test]
fn whole_tiles_and_long_rows() {
    check(Spec {
        layers: 1,
        dims: [2, 200, 576],
        heads: [9, 3, 64],
        inner: 384,
        ..LLAMA
    });
}

/// On Hopper more than 128 rows put the gate into the products' epilogues.
#[test]
fn gates_on_many_rows() {
    let many = Spec {
        layers: 1,
        dims: [3, 43, 40],
        heads: [1, 1, 8],
        inner: 8,
        ..LLAMA
    };
    for spec in [
        many,
        Spec {
            activation: Activation::Gelu,
            inner: 136,
            wide: &["up", "down"],
            ..many
        },
        Spec {
            activation: Activation::GeluPytorchTanh,
            dims: [9, 43, 136],
            inner: 264,
            trained: &["x"],
            ..many
        },
        Spec {
            biases: &["up"],
            ..many
        },
        Spec {
            adapters: &[("down", 8, 2.0)],
            ..many
        },
        // Several tiles for each block, and a last band that is not full.
        Spec {
            dims: [100, 27, 8],
            inner: 1800,
            ..many
        },
    ] {
        check(spec);
    }
}

#[test]
fn odd_sizes() {
    for (dims, heads, inner) in [
        ([3, 5, 7], [3, 1, 6], 9),
        ([1, 2, 33], [2, 2, 8], 11),
        ([1, 30, 33], [2, 2, 8], 1),
    ] {
        check(Spec {
            dims,
            heads,
            inner,
            biases: ALL_PROJECTIONS,
            adapters: &[("k", 3, 1.5), ("v", 1, 1.5), ("down", 2, 1.0)],
            ..LLAMA
        });
    }
}

#[test]
fn biases() {
    for biases in [&["q", "k", "v"], &["q", "v", "up"], ALL_PROJECTIONS] {
        check(Spec { biases, ..LLAMA });
    }
}

#[test]
fn adapters() {
    for adapters in [
        ALL_ADAPTERS,
        &[("q", 8, 2.0), ("v", 8, 2.0)],
        &[("k", 4, 1.0), ("v", 16, 0.25), ("up", 8, 3.0)],
    ] {
        check(Spec {
            adapters,
            trained: &["lora"],
            ..LLAMA
        });
    }
}

#[test]
fn any_part_may_be_frozen() {
    for trained in [
        &["x"][..],
        &["norm"],
        &["k.weight", "up.weight", "q.bias"],
        &["1.down"],
        &["1.o.lora_a", "1.down.lora_b"],
        &["0.v.lora_b"],
        &["0.q.lora_a", "1.gate.lora_a"],
    ] {
        check(Spec {
            dims: [2, 9, 48],
            biases: ALL_PROJECTIONS,
            adapters: ALL_ADAPTERS,
            trained,
            ..LLAMA
        });
    }
}

#[test]
fn f32_parameters_under_half_precision() {
    for wide in [&[".", "cos", "sin"][..], &["k.", "gate.weight", "q.lora_a"]] {
        check(Spec {
            biases: ALL_PROJECTIONS,
            adapters: ALL_ADAPTERS,
            wide,
            ..LLAMA
        });
    }
}

#[test]
fn windows_padding_packing_and_gelu() {
    check(Spec {
        window: Some(5),
        padded: true,
        activation: Activation::GeluPytorchTanh,
        ..LLAMA
    });
    check(Spec {
        dims: [1, 37, 48],
        offsets: Some(&[0, 11, 12, 37]),
        activation: Activation::Gelu,
        ..LLAMA
    });
}

#[test]
fn trained_tables_get_their_gradients() {
    for device in own_devices() {
        let spec = Spec {
            trained: &["cos", "sin", "x"],
            ..LLAMA
        };
        let case = Case::new(spec, DType::F32, DType::F32, &device);
        let precise = Case::new(spec, DType::F32, DType::F64, &Device::Cpu);
        let [single, exact] =
            [&case, &precise].map(|c| c.through_the_engine(c.in_single_operators()));
        let got = case.through_the_engine(case.stacked());
        assert_as_good(&got, &single, &exact, DType::F32, "trained tables");
    }
}

#[test]
fn views_give_the_bits_of_copies_and_stay_as_they_were() -> Result<()> {
    for (device, dtype) in devices().iter().flat_map(|d| KERNEL_DTYPES.map(|t| (d, t))) {
        let spec = Spec {
            dims: [2, 70, 48],
            trained: &["x"],
            ..LLAMA
        };
        let mut case = Case::new(spec, dtype, dtype, device);
        let (x, before) = (case.x().clone(), case.through_the_engine(case.stacked()));
        for (name, tensor) in &mut case.tensors {
            // Not the last projections, for whose other strides cuBLAS may choose another kernel.
            if ["q.weight", "up.weight", "cos"]
                .iter()
                .any(|n| name.ends_with(n))
            {
                *tensor = tensor.t()?.contiguous()?.t()?;
            } else if name.ends_with("k.weight") || name.ends_with("gate.weight") {
                let longer = tensor.flatten_all()?.pad_with_zeros(0, 1, 0)?;
                *tensor = (longer.narrow(0, 1, tensor.elem_count())?).reshape(tensor.shape())?;
            }
        }
        let stored: Vec<_> = case.tensors.values().map(values).collect();
        let view = x.transpose(0, 2)?.contiguous()?.transpose(0, 2)?;
        let y = case.stack().forward(&view, &case.sequences());
        assert!(
            case.through_the_engine(y) == before,
            "{dtype:?} on {device:?}"
        );
        assert!(case.tensors.values().map(values).eq(stored));
    }
    Ok(())
}

#[test]
fn training_follows_the_single_operators() -> Result<()> {
    /// The layers are built once, so a copy of a weight in them would go stale.
    fn train(case: &Case, forward: impl Fn() -> Result<Tensor>) -> Result<Results> {
        let variables = case.tensors.values().filter(|tensor| tensor.is_variable());
        let variables = variables.map(Var::from_tensor).collect::<Result<_>>()?;
        let mut optimizer = AdamW::new_lr(variables, 0.01)?;
        let outputs = (0..6).map(|step| {
            let y = forward()?;
            // Small enough for the gradients to fit in f16.
            optimizer.backward_step(&((&y - &case.dy)? / 16.0)?.sqr()?)?;
            Ok((format!("y at step {step}"), values(&y)))
        });
        outputs.collect()
    }

    for (adapters, trained) in thinned([(&[][..], &["."]), (ALL_ADAPTERS, &["lora"])], 2) {
        let everywhere = devices().iter().flat_map(|d| KERNEL_DTYPES.map(|t| (d, t)));
        for (device, dtype) in thinned(everywhere, 3) {
            let spec = Spec {
                adapters,
                trained,
                biases: &["q", "v"],
                ..LLAMA
            };
            let precise = Case::new(spec, dtype, DType::F64, &Device::Cpu);
            let [case, twin] = [(); 2].map(|_| Case::new(spec, dtype, dtype, device));
            let (stack, sequences) = (case.stack(), case.sequences());
            let got = train(&case, || stack.forward(case.x(), &sequences))?;
            let single = train(&twin, || twin.in_single_operators())?;
            let exact = train(&precise, || precise.in_single_operators())?;
            assert!(distance(&exact["y at step 5"], &exact["y at step 0"]) > 0.5);
            assert_as_good(
                &got,
                &single,
                &exact,
                dtype,
                &format!("{dtype:?} {device:?}"),
            );
        }
    }
    Ok(())
}

#[test]
fn a_stack_is_one_node_and_frozen_it_is_none() -> Result<()> {
    for device in devices() {
        let frozen = |trained| Case::new(Spec { trained, ..LLAMA }, DType::F32, DType::F32, device);
        assert!(!frozen(&[]).stacked()?.track_op());
        let case = frozen(LLAMA.trained);
        let activations = |y: Tensor| {
            let nodes = y.sorted_nodes().into_iter();
            nodes
                .filter(|n| !n.is_variable() && n.elem_count() > 0)
                .count()
        };
        assert_eq!(activations(case.stacked()?), 1);
        assert_eq!(activations(case.one_by_one()?), 2 * LLAMA.layers);
        let same = Stack::new().forward(case.x(), &case.sequences())?;
        assert_eq!(same.id(), case.x().id());
    }
    Ok(())
}

#[test]
fn an_mlp_takes_any_rank() -> Result<()> {
    for device in devices() {
        let case = Case::new(LLAMA, DType::F32, DType::F32, device);
        let mlp = case.sublayers(0).1;
        let (whole, row) = (mlp.forward(case.x())?, variable(&case.x().get(1)?.get(2)?));
        let y = mlp.forward(&row)?;
        assert!(distance(&values(&y), &values(&whole.get(1)?.get(2)?)) < 1e-6);
        let expected = gradient(&whole, case.x()).get(1)?.get(2)?;
        assert!(distance(&values(&gradient(&y, &row)), &values(&expected)) < 1e-6);
    }
    Ok(())
}

#[test]
fn no_tokens_give_zero_gradients() -> Result<()> {
    for (device, dtype) in everywhere() {
        let case = Case::new(LLAMA, dtype, dtype, device);
        let x = Tensor::zeros((2, 0, 48), dtype, device)?;
        let y = case.stack().forward(&x, &case.sequences())?;
        assert_eq!(y.dims(), x.dims());
        // candle cannot start a backward pass from an empty CUDA tensor.
        let weight = Tensor::zeros((3, 48), dtype, device)?;
        let targets = Tensor::zeros(0, DType::U32, device)?;
        let loss =
            candle_fused::loss::linear_cross_entropy(&y.reshape((0, 48))?, &weight, &targets)?;
        let got = gradient(&loss, &case.tensors["0.k.weight"]);
        assert_eq!(values(&got), [0.0; 32 * 48]);
    }
    Ok(())
}

#[test]
fn cached_tokens_continue_a_sequence() -> Result<()> {
    for device in own_devices() {
        for (dtype, window) in [(DType::F32, None), (DType::BF16, Some(4))] {
            let spec = Spec {
                window,
                biases: &["q", "k", "v"],
                ..LLAMA
            };
            let case = Case::new(spec, dtype, dtype, &device);
            let (stack, sequences, mut caches) = (case.stack(), case.sequences(), Vec::new());
            let mut pieces = Vec::new();
            for (start, tokens) in [(0, 30), (30, 1), (31, 6)] {
                let x = case.x().narrow(1, start, tokens)?;
                pieces.push(stack.forward_cached(&x, &sequences, &mut caches)?);
            }
            let error = distance(
                &values(&Tensor::cat(&pieces, 1)?),
                &values(&case.stacked()?),
            );
            assert!(error < 8.0 * rounding(dtype), "{error}");

            let (attention, mut cache) = (case.sublayers(0).0, ConcatKvCache::new(1));
            attention.forward_cached(&case.x().narrow(1, 0, 30)?, &sequences, &mut cache)?;
            let expected = caches[0].k().unwrap().narrow(1, 0, 30)?;
            assert_eq!(values(cache.k().unwrap()), values(&expected));
        }
    }
    Ok(())
}

#[test]
fn tables_may_differ_within_a_batch() -> Result<()> {
    for device in devices() {
        let case = Case::new(LLAMA, DType::F32, DType::F32, device);
        let from = |start| ["cos", "sin"].map(|n| case.tensors[n].narrow(0, start, 37).unwrap());
        let [cos, sin] = [0, 1].map(|i| Tensor::stack(&[&from(0)[i], &from(3)[i]], 0));
        let both = case
            .stack()
            .forward(case.x(), &Sequences::new(cos?, sin?))?;
        let [cos, sin] = from(3);
        let second =
            (case.stack()).forward(&case.x().narrow(0, 1, 1)?, &Sequences::new(cos, sin))?;
        assert!(distance(&values(&both.get(1)?), &values(&second)) < 1e-6);
        let [got, expected] = [both, second].map(|y| gradient(&y, case.x()).get(1).unwrap());
        assert!(distance(&values(&got), &values(&expected)) < 1e-5);
    }
    Ok(())
}

#[test]
#[ignore = "run by environment::second_order_gradients"]
fn second_order_gradients() -> Result<()> {
    let spec = Spec {
        layers: 1,
        dims: [1, 4, 8],
        ..LLAMA
    };
    let case = Case::new(spec, DType::F32, DType::F32, &Device::Cpu);
    let curvature = |y: Tensor| {
        let penalty = gradient(&ops::tanh(&y)?, case.x()).sqr()?;
        Result::Ok(values(&gradient(&penalty, &case.tensors["0.k.weight"])))
    };
    let expected = curvature(case.in_single_operators()?)?;
    assert!(distance(&curvature(case.stacked()?)?, &expected) < 1e-4);
    Ok(())
}
