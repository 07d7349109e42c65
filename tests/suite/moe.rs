//! The mixture-of-experts layer against f64 loops.

use std::collections::{BTreeMap, HashMap};

use approx::abs_diff_eq;
use candle_core::{DType, Device, Result, Tensor};
use candle_fused::{Module, Moe, MoeConfig, Optimizer, SGD, VarBuilder, VarMap, moe};
use testkit::reference::moe::{self as reference, Named};

use crate::environment::rerun;
use crate::harness::unit_roundoff;
use crate::sampling::{by_size, is_left_out, is_tiny, thinned};
use crate::support::{
    ALL_DTYPES, assert_close, assert_error, finite_differences, gradient, own_devices, random,
    values, variable,
};

const QWEN: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];
const MIXTRAL: [&str; 3] = ["w1", "w3", "w2"];

/// The input as "x", and the weights.
type Tensors = BTreeMap<String, Tensor>;

/// Every dtype holds these values, and the router's products, exactly. So all choose alike, ties too.
fn tensors(config: MoeConfig, names: [&str; 3], tokens: usize) -> Tensors {
    let hidden = config.hidden_size;
    let mut shapes = vec![
        ("x".to_string(), (tokens, hidden)),
        ("gate.weight".to_string(), (config.experts, hidden)),
    ];
    let mut experts: Vec<_> = (0..config.experts)
        .map(|e| (format!("experts.{e}"), config.intermediate_size))
        .collect();
    if let Some(size) = config.shared_expert_size {
        experts.push(("shared_expert".to_string(), size));
        shapes.push(("shared_expert_gate.weight".to_string(), (1, hidden)));
    }
    for (prefix, inner) in experts {
        let projections =
            names
                .into_iter()
                .zip([(inner, hidden), (inner, hidden), (hidden, inner)]);
        shapes.extend(projections.map(|(name, shape)| (format!("{prefix}.{name}.weight"), shape)));
    }
    let draw = |(seed, (name, shape)): (u64, (String, (usize, usize)))| {
        let step = if seed == 0 {
            1.0
        } else {
            0.5 / (shape.1.next_power_of_two().ilog2() as f64 / 2.0)
                .floor()
                .exp2()
        };
        let whole = (random(seed, shape, DType::F64, &Device::Cpu) - 0.25)
            .unwrap()
            .affine(1.5, 0.0)
            .unwrap()
            .round()
            .unwrap();
        (name, (whole * step).unwrap())
    };
    (0..).zip(shapes).map(draw).collect()
}

fn named(tensors: &Tensors) -> Named {
    tensors
        .iter()
        .map(|(name, t)| (name.clone(), values(t)))
        .collect()
}

/// `dtypes` are the input's and the weights'.
fn leaves(
    tensors: &Tensors,
    dtypes: [DType; 2],
    device: &Device,
    tracked: impl Fn(&str) -> bool,
) -> Tensors {
    let leaf = |(name, t): (&String, &Tensor)| {
        let t = t
            .to_dtype(dtypes[usize::from(name != "x")])
            .unwrap()
            .to_device(device)
            .unwrap();
        (name.clone(), if tracked(name) { variable(&t) } else { t })
    };
    tensors.iter().map(leaf).collect()
}

fn layer(config: MoeConfig, tensors: &Tensors) -> Moe {
    let (router, all) = (&tensors["gate.weight"], HashMap::from_iter(tensors.clone()));
    moe(
        config,
        VarBuilder::from_tensors(all, router.dtype(), router.device()),
    )
    .unwrap()
}

/// A result passes through six roundings to `dtype` or fewer, and through f32 sums of up to 700
/// terms, whose roundings add up as a random walk. Each is relative to the largest of its `kind`.
#[track_caller]
fn assert_near(got: &Tensor, expected: &[f64], kind: &[f64], dtype: DType, what: &str) {
    let roundoff = 6.0 * unit_roundoff(dtype) + 700f64.sqrt() * unit_roundoff(DType::F32);
    let largest = kind.iter().fold(0.0, |largest, v| v.abs().max(largest));
    assert_eq!(got.elem_count(), expected.len());
    for (got, expected) in values(got).into_iter().zip(expected) {
        assert!(
            abs_diff_eq!(got, expected, epsilon = roundoff * largest),
            "{what}, {dtype:?}: {got} is not {expected}, of {largest}"
        );
    }
}

fn every_dtype() -> impl Iterator<Item = [DType; 2]> {
    ALL_DTYPES
        .into_iter()
        .map(|dtype| [dtype; 2])
        .chain([[DType::BF16, DType::F32]])
}

fn small_layers() -> [(MoeConfig, [&'static str; 3]); 4] {
    [
        (MoeConfig::mixtral(8, 16, 4, 2), MIXTRAL),
        (MoeConfig::qwen(5, 3, 7, 1), QWEN),
        (MoeConfig::qwen(8, 8, 3, 3).with_shared_expert(6), QWEN),
        (
            MoeConfig::qwen(7, 2, 40, 35).with_norm_topk_prob(true),
            QWEN,
        ),
    ]
}

#[test]
fn outputs_match_f64() -> Result<()> {
    let large = [
        (MoeConfig::mixtral(264, 72, 8, 2), MIXTRAL, 300),
        (MoeConfig::qwen(16, 8, 1024, 8), QWEN, 200),
        (MoeConfig::qwen(9, 4, 1, 1), QWEN, 1),
    ];
    let devices = own_devices();
    for (config, names, tokens) in small_layers()
        .map(|(config, names)| (config, names, 6))
        .into_iter()
        .chain(large)
    {
        let tensors = tensors(config, names, tokens);
        let expected = reference::forward(config, names, &named(&tensors));
        for (device, dtypes) in devices
            .iter()
            .flat_map(|device| every_dtype().map(move |dtypes| (device, dtypes)))
        {
            if is_tiny() && is_left_out((tokens, dtypes)) {
                continue;
            }
            let leaves = leaves(&tensors, dtypes, device, |_| false);
            let (layer, x) = (layer(config, &leaves), leaves["x"].unsqueeze(0)?);
            let got = layer.forward_with_loss(&x)?;
            assert_eq!(
                (got.y.dims(), got.y.dtype(), got.y.track_op()),
                (x.dims(), dtypes[0], false)
            );
            assert_close(&got.tokens_per_expert, &expected.counts, 0.0);
            assert_near(&got.y, &expected.y, &expected.y, dtypes[0], "y");
            assert_close(
                &got.balance_loss,
                &[expected.balance_loss],
                1e-5 * expected.balance_loss,
            );
            assert_eq!(
                values(&layer.forward(&leaves["x"].t()?.contiguous()?.t()?)?),
                values(&got.y)
            );
        }
    }
    Ok(())
}

fn loss(config: MoeConfig, leaves: &Tensors, dy: &[f64]) -> Result<Tensor> {
    let output = layer(config, leaves).forward_with_loss(&leaves["x"])?;
    let dy = Tensor::from_slice(dy, output.y.shape(), output.y.device())?
        .to_dtype(output.balance_loss.dtype())?;
    (output.y.to_dtype(dy.dtype())? * dy)?.sum_all()? + output.balance_loss
}

/// Without ties, which a finite difference would break.
fn untied(config: MoeConfig, names: [&str; 3], tokens: usize) -> Tensors {
    let mut tensors = tensors(config, names, tokens);
    let x = values(&tensors["x"]);
    let router = values(&tensors["gate.weight"]);
    let has_no_tie = |x: &&[f64]| {
        let mut logits: Vec<f64> = router
            .chunks(x.len())
            .map(|row| row.iter().zip(*x).map(|(w, x)| w * x).sum())
            .collect();
        logits.sort_by(|a, b| b.total_cmp(a));
        logits.get(config.top_k) != Some(&logits[config.top_k - 1])
    };
    let kept = x
        .chunks(config.hidden_size)
        .filter(has_no_tie)
        .collect::<Vec<_>>();
    assert!(kept.len() >= 3);
    tensors.insert(
        "x".to_string(),
        Tensor::from_vec(
            kept.concat(),
            (kept.len(), config.hidden_size),
            &Device::Cpu,
        )
        .unwrap(),
    );
    tensors
}

fn incoming(tensors: &Tensors) -> Vec<f64> {
    values(
        &random(99, tensors["x"].shape(), DType::F32, &Device::Cpu)
            .round()
            .unwrap(),
    )
}

#[test]
fn gradients_match_finite_differences() -> Result<()> {
    let devices = own_devices();
    for (config, names) in small_layers() {
        let tensors = untied(config, names, 8);
        let (point, dy) = (named(&tensors), incoming(&tensors));
        let by_differences = |(name, at): (&String, &Vec<f64>)| {
            let moved_loss = |moved: &[f64]| {
                let mut point = point.clone();
                point.insert(name.clone(), moved.to_vec());
                let outcome = reference::forward(config, names, &point);
                outcome.y.iter().zip(&dy).map(|(y, dy)| y * dy).sum::<f64>() + outcome.balance_loss
            };
            (name.clone(), finite_differences(at, moved_loss))
        };
        let expected: Named = point.iter().map(by_differences).collect();
        for (device, dtypes) in devices
            .iter()
            .flat_map(|device| every_dtype().map(move |dtypes| (device, dtypes)))
        {
            for tracked in [
                "",
                "x",
                "gate.weight",
                "experts.1.",
                names[0],
                names[1],
                names[2],
            ] {
                if is_left_out((format!("{config:?}"), dtypes, tracked)) {
                    continue;
                }
                let is_tracked = |name: &str| {
                    if tracked.len() == 1 {
                        name == tracked
                    } else {
                        name.contains(tracked)
                    }
                };
                let leaves = leaves(&tensors, dtypes, device, is_tracked);
                let store = loss(config, &leaves, &dy)?.backward()?;
                for (name, leaf) in leaves.iter().filter(|(name, _)| is_tracked(name)) {
                    let got = store.get(leaf).expect("the gradient was cut");
                    assert_eq!((got.dims(), got.dtype()), (leaf.dims(), leaf.dtype()));
                    let is_expert = |name: &String| name.contains("expert");
                    let kind: Vec<f64> = expected
                        .iter()
                        .filter(|(other, _)| {
                            *other == name || (is_expert(name) && is_expert(other))
                        })
                        .flat_map(|(_, v)| v.clone())
                        .collect();
                    assert_near(got, &expected[name], &kind, dtypes[0], name);
                }
            }
        }
    }
    Ok(())
}

/// The f64 path, which the finite differences hold, is the reference where they would take too long.
#[test]
fn large_gradients_match_f64_and_repeat_exactly() -> Result<()> {
    for (config, tokens) in [
        (MoeConfig::qwen(264, 72, 8, 2), by_size([700, 700, 70])),
        (
            MoeConfig::qwen(16, 8, by_size([1024, 40, 40]), 4).with_norm_topk_prob(true),
            100,
        ),
    ] {
        let tensors = tensors(config, QWEN, tokens);
        let dy = incoming(&tensors);
        let gradients = |dtype, device: &Device| -> Result<Vec<Tensor>> {
            let leaves = leaves(&tensors, [dtype; 2], device, |_| true);
            let store = loss(config, &leaves, &dy)?.backward()?;
            let of = |part: &str| {
                leaves
                    .iter()
                    .filter(|(name, _)| name.starts_with(part))
                    .map(|(_, leaf)| store.get(leaf).unwrap().flatten_all())
                    .collect::<Result<Vec<_>>>()
            };
            ["x", "gate", "experts"]
                .into_iter()
                .map(|part| Tensor::cat(&of(part)?, 0))
                .collect()
        };
        let expected: Vec<_> = gradients(DType::F64, &Device::Cpu)?
            .iter()
            .map(values)
            .collect();
        for device in &own_devices() {
            for dtype in thinned([DType::F32, DType::BF16], 2) {
                let (first, second) = (gradients(dtype, device)?, gradients(dtype, device)?);
                for ((first, second), expected) in first.iter().zip(&second).zip(&expected) {
                    assert_near(first, expected, expected, dtype, "a gradient");
                    assert_eq!(values(first), values(second));
                }
            }
        }
    }
    Ok(())
}

#[test]
fn second_order_gradients() {
    rerun(
        &["moe::second_order"],
        &[("CANDLE_GRAD_DO_NOT_DETACH", "1")],
    );
}

#[test]
#[ignore = "run by second_order_gradients"]
fn second_order() -> Result<()> {
    let config = MoeConfig::mixtral(4, 3, 3, 2);
    let tensors = untied(config, MIXTRAL, 6);
    let penalty = |x: Tensor, dtype, device: &Device| -> Result<(Tensor, Tensor)> {
        let mut moved = tensors.clone();
        moved.insert("x".to_string(), x);
        let leaves = leaves(&moved, [dtype; 2], device, |name| name == "x");
        let dx = gradient(&loss(config, &leaves, &incoming(&tensors))?, &leaves["x"]);
        Ok((dx.sqr()?.sum_all()?, leaves["x"].clone()))
    };
    let expected = finite_differences(&values(&tensors["x"]), |moved| {
        let x = Tensor::from_slice(moved, tensors["x"].shape(), &Device::Cpu).unwrap();
        values(&penalty(x, DType::F64, &Device::Cpu).unwrap().0)[0]
    });
    let largest = expected.iter().fold(0.0, |largest, v| v.abs().max(largest));
    for device in &own_devices() {
        let (penalty, x) = penalty(tensors["x"].clone(), DType::F32, device)?;
        assert_close(&gradient(&penalty, &x), &expected, 1e-5 * largest);
    }
    Ok(())
}

#[test]
fn checkpoints_keep_their_names_and_steps_change_the_output() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("model.safetensors");
    for device in &own_devices() {
        for (config, names) in small_layers() {
            let tensors = leaves(&tensors(config, names, 12), [DType::F32; 2], device, |_| {
                false
            });
            let (x, mut variables) = (&tensors["x"], VarMap::new());
            let layer = moe(
                config,
                VarBuilder::from_varmap(&variables, DType::F32, device),
            )?;
            let weights = tensors.clone().into_iter().filter(|(name, _)| name != "x");
            candle_core::safetensors::save(&weights.collect(), &path)?;
            variables.load(&path)?;
            let before = layer.forward(x)?;
            let expected = reference::forward(config, names, &named(&tensors)).y;
            assert_near(&before, &expected, &expected, DType::F32, "after loading");

            // The router stays, so any change is the experts'.
            let all = variables.data().lock().unwrap().clone();
            let experts = all
                .into_iter()
                .filter(|(name, _)| name.starts_with("experts"))
                .map(|(_, variable)| variable);
            SGD::new(experts.collect(), 0.05)?.backward_step(&before.sqr()?.mean_all()?)?;
            let after = layer.forward(x)?;
            let size = |y: &Tensor| values(y).iter().map(|v| v * v).sum::<f64>();
            assert!(size(&after) < 0.999 * size(&before));

            variables.save(&path)?;
            let mut saved = Tensors::from_iter(candle_core::safetensors::load(&path, device)?);
            saved.insert("x".to_string(), x.clone());
            assert!(saved.keys().eq(tensors.keys()));
            let expected = reference::forward(config, names, &named(&saved)).y;
            assert_near(&after, &expected, &expected, DType::F32, "after a step");
        }
    }
    Ok(())
}

#[test]
fn crowded_experts_drop_no_token_and_a_nan_stays_in_its_own() -> Result<()> {
    let config = MoeConfig::mixtral(8, 8, 16, 2);
    let mut tensors = tensors(config, MIXTRAL, 500);
    tensors.insert(
        "gate.weight".to_string(),
        tensors["gate.weight"].zeros_like()?,
    );
    let expected = reference::forward(config, MIXTRAL, &named(&tensors));
    assert_eq!(expected.counts[..3], [500.0, 500.0, 0.0]);
    for device in &own_devices() {
        let leaves = leaves(&tensors, [DType::BF16; 2], device, |_| false);
        let nan = Tensor::full(f32::NAN, (1, 8), device)?.to_dtype(DType::BF16)?;
        let y = layer(config, &leaves).forward(&Tensor::cat(&[&nan, &leaves["x"]], 0)?)?;
        assert!(values(&y.get(0)?).iter().all(|v| v.is_nan()));
        assert_near(
            &y.narrow(0, 1, 500)?,
            &expected.y,
            &expected.y,
            DType::BF16,
            "y",
        );
        candle_fused::check_indices(device)?;
    }
    Ok(())
}

#[test]
fn no_tokens_and_bad_arguments() -> Result<()> {
    let (config, names) = small_layers()[2];
    for device in &own_devices() {
        let leaves = leaves(
            &tensors(config, names, 1),
            [DType::F32; 2],
            device,
            |name| name != "x",
        );
        let layer = layer(config, &leaves);
        let output = layer.forward_with_loss(&Tensor::zeros((2, 0, 8), DType::F32, device)?)?;
        assert_eq!(
            (output.y.dims(), values(&output.balance_loss)),
            (&[2, 0, 8][..], vec![0.0])
        );
        assert_close(
            &gradient(&output.balance_loss, &leaves["experts.2.up_proj.weight"]),
            &[0.0; 64],
            0.0,
        );
        assert_error(
            layer.forward(&leaves["x"].narrow(1, 0, 7)?),
            &["moe: xs must have a last axis of 8, got shape [1, 7]"],
        );
        assert_error(
            layer.forward(&leaves["x"].to_dtype(DType::F64)?),
            &["the weights must have dtype f64, got f32"],
        );
    }
    let new = |config| moe(config, VarBuilder::zeros(DType::F32, &Device::Cpu));
    assert_error(
        new(MoeConfig::qwen(8, 8, 4, 5)),
        &["moe: top_k must be in 1..=4, got 5"],
    );
    assert_error(
        new(MoeConfig::qwen(8, 8, 1025, 1)),
        &["experts must be in 1..=1024"],
    );
    assert_error(
        new(MoeConfig::qwen(8, 0, 2, 1)),
        &["intermediate_size must be at least 1"],
    );
    let mixtral = HashMap::from_iter(tensors(MoeConfig::mixtral(8, 8, 2, 1), MIXTRAL, 1));
    assert_error(
        moe(
            MoeConfig::qwen(8, 8, 2, 1),
            VarBuilder::from_tensors(mixtral, DType::F32, &Device::Cpu),
        ),
        &["experts.0.gate_proj.weight"],
    );
    Ok(())
}
