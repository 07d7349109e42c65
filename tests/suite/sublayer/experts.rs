//! The mixture-of-experts sublayer, its balance loss, and the gradient hook.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};

use candle_core::{DType, Device, Module, Result, Tensor};
use candle_fused::sublayer::{MixtureOfExperts, Sequences, Stack};
use candle_fused::{Moe, MoeConfig, PolyNorm, RmsNorm, VarBuilder, gradients};

use super::case::{Case, LLAMA, Spec, distance};
use crate::support::{assert_error, devices, own_devices, random, values, variable};

const DIMS: [usize; 3] = [2, 21, 32];
const EXPERTS: usize = 5;
const INNER: usize = 24;

struct Mixture {
    tensors: BTreeMap<String, Tensor>,
    has_poly_norm: bool,
}

impl Mixture {
    /// Those whose names have one of `trained` are variables.
    fn new(trained: &[&str], has_poly_norm: bool, dtype: DType, device: &Device) -> Self {
        let hidden = DIMS[2];
        let mut shapes = vec![
            ("x".to_string(), DIMS.to_vec()),
            ("norm".into(), vec![hidden]),
            ("gate.weight".into(), vec![EXPERTS, hidden]),
        ];
        if has_poly_norm {
            shapes.extend([
                ("poly.weight".into(), vec![EXPERTS, 3]),
                ("poly.bias".into(), vec![EXPERTS, 1]),
            ]);
        }
        for expert in 0..EXPERTS {
            for (name, dims) in [
                ("w1", [INNER, hidden]),
                ("w3", [INNER, hidden]),
                ("w2", [hidden, INNER]),
            ] {
                shapes.push((format!("experts.{expert}.{name}.weight"), dims.to_vec()));
            }
        }
        let draw = |(seed, (name, dims)): (usize, (String, Vec<usize>))| {
            let scale = if dims.len() == 2 { 0.15 } else { 1.0 };
            let values =
                random(seed as u64, dims, DType::F32, &Device::Cpu).affine(scale, -0.25 * scale);
            let values = values
                .unwrap()
                .to_dtype(dtype)
                .unwrap()
                .to_device(device)
                .unwrap();
            let is_trained = trained.iter().any(|part| name.contains(part));
            (
                name,
                if is_trained {
                    variable(&values)
                } else {
                    values
                },
            )
        };
        Self {
            tensors: shapes.into_iter().enumerate().map(draw).collect(),
            has_poly_norm,
        }
    }

    fn parts(&self) -> Result<(RmsNorm, Moe)> {
        let (x, get) = (&self.tensors["x"], |name: &str| self.tensors[name].clone());
        let vb = VarBuilder::from_tensors(
            HashMap::from_iter(self.tensors.clone()),
            x.dtype(),
            x.device(),
        );
        let mut moe = candle_fused::moe(MoeConfig::mixtral(DIMS[2], INNER, EXPERTS, 2), vb)?;
        if self.has_poly_norm {
            moe = moe.with_poly_norm(PolyNorm::new(get("poly.weight"), get("poly.bias"), 1e-6))?;
        }
        Ok((RmsNorm::new(get("norm"), 1e-5), moe))
    }

    fn stacked(&self, checkpointing: bool) -> Result<(Tensor, Tensor)> {
        let ((norm, moe), x, mut stack) = (self.parts()?, &self.tensors["x"], Stack::new());
        stack.push_moe(MixtureOfExperts::new(norm, moe)?.with_checkpointing(checkpointing));
        stack.forward_with_balance_loss(x, &Sequences::new(x.detach(), x.detach()))
    }

    fn in_single_operators(&self) -> Result<(Tensor, Tensor)> {
        let ((norm, moe), x) = (self.parts()?, &self.tensors["x"]);
        let output = moe.forward_with_loss(&norm.forward(x)?)?;
        Ok(((x + output.y)?, output.balance_loss))
    }

    /// Both outputs, and the gradients of the loss that `uses` each or not.
    fn results(&self, (y, balance): (Tensor, Tensor), uses: [bool; 2]) -> Result<Vec<Vec<f64>>> {
        let of_output = y.sqr()?.sum_all()?.to_dtype(balance.dtype())?;
        let loss = match uses {
            [true, true] => (of_output + (&balance * 30.0)?)?,
            [true, false] => of_output,
            _ => balance.clone(),
        };
        let gradients = gradients(&loss)?;
        let of = |tensor: &Tensor| {
            gradients
                .get(tensor)
                .map_or(vec![0.0; tensor.elem_count()], values)
        };
        let tracked = self.tensors.values().filter(|tensor| tensor.track_op());
        Ok([values(&y), values(&balance)]
            .into_iter()
            .chain(tracked.map(of))
            .collect())
    }
}

#[test]
fn experts_agree_with_the_layer_in_f64() -> Result<()> {
    let all: &[&str] = &[""];
    for device in &own_devices() {
        for (trained, has_poly_norm, uses) in [
            (all, false, [true, true]),
            (all, true, [true, true]),
            (all, false, [true, false]),
            (all, false, [false, true]),
            (&["x"], true, [true, true]),
            (&["gate"], false, [true, true]),
            (&["norm", "3.w2"], false, [true, true]),
            (&["poly.bias"], true, [true, false]),
        ] {
            let precise = Mixture::new(trained, has_poly_norm, DType::F64, &Device::Cpu);
            let exact = precise.results(precise.in_single_operators()?, uses)?;
            for (dtype, most) in [(DType::F32, 1e-4), (DType::F16, 2e-2), (DType::F64, 1e-10)] {
                let case = Mixture::new(trained, has_poly_norm, dtype, device);
                let got = case.results(case.stacked(false)?, uses)?;
                assert!(case.results(case.stacked(true)?, uses)? == got);
                for (index, (got, exact)) in got.iter().zip(&exact).enumerate() {
                    let error = if got == exact {
                        0.0
                    } else {
                        distance(got, exact)
                    };
                    assert!(
                        error < most,
                        "{index}: {error}; {trained:?} {uses:?} {dtype:?} {device:?}"
                    );
                }
            }
        }
    }
    Ok(())
}

#[test]
fn what_does_not_fit_experts_is_refused() -> Result<()> {
    let vb = || VarBuilder::zeros(DType::F32, &Device::Cpu);
    let (config, norm) = (
        MoeConfig::qwen(8, 8, 4, 2),
        candle_fused::rms_norm(8, 1e-5, vb())?,
    );
    let shared = candle_fused::moe(config.with_shared_expert(8), vb())?;
    assert_error(
        MixtureOfExperts::new(norm.clone(), shared),
        &["shared expert"],
    );
    let ungrouped = candle_fused::moe(config, vb())?.with_poly_norm(candle_fused::poly_norm(vb())?);
    assert_error(ungrouped, &["weight", "[4, 3]", "[3]"]);

    let (mut stack, x) = (Stack::new(), random(0, (3, 8), DType::F32, &Device::Cpu));
    let sequences = Sequences::new(x.clone(), x.clone());
    assert_eq!(
        values(&stack.forward_with_balance_loss(&x, &sequences)?.1),
        [0.0]
    );
    for experts in [4, 6] {
        let moe = candle_fused::moe(MoeConfig::qwen(8, 8, experts, 2), vb())?;
        stack.push_moe(MixtureOfExperts::new(norm.clone(), moe)?);
    }
    assert_error(
        stack.forward_with_balance_loss(&x, &sequences),
        &["4 and 6"],
    );
    Ok(())
}

#[test]
fn a_hook_gets_each_sublayers_gradients_from_the_last() -> Result<()> {
    for device in devices() {
        let spec = Spec {
            trained: &["norm", "down"],
            ..LLAMA
        };
        let case = Case::new(spec, DType::F32, DType::F32, device);
        let (mut stack, offers) = (case.stack(), Arc::new(Mutex::new(Vec::new())));
        let seen = Arc::clone(&offers);
        stack.set_gradient_hook(move |pairs| {
            seen.lock().unwrap().push(pairs.to_vec());
            Ok(())
        });
        let name = |parameter: &Tensor| {
            case.tensors
                .iter()
                .find(|(_, own)| own.id() == parameter.id())
                .unwrap()
                .0
        };
        // A rank without tokens must still take part in every reduction.
        for x in [case.x().clone(), case.x().narrow(1, 0, 0)?] {
            let y = stack.forward(&x, &case.sequences())?;
            let gradients = match x.elem_count() {
                0 if device.is_cuda() && !cfg!(patched) => continue,
                _ => gradients(&y)?,
            };
            let mut names = Vec::new();
            for offer in offers.lock().unwrap().drain(..) {
                for (parameter, gradient) in &offer {
                    assert_eq!(values(gradient), values(gradients.get(parameter).unwrap()));
                }
                let mut own = Vec::from_iter(offer.iter().map(|pair| name(&pair.0).as_str()));
                own.sort_unstable();
                names.push(own.join(" "));
            }
            assert_eq!(
                names,
                [
                    "1.down.weight 1.second_norm",
                    "1.first_norm",
                    "0.down.weight 0.second_norm",
                    "0.first_norm"
                ]
            );
        }
        assert_error(
            stack.forward_cached(case.x(), &case.sequences(), &mut Vec::new()),
            &["gradient hook"],
        );
        stack.set_gradient_hook(|_| candle_core::bail!("a rank has died"));
        assert_error(
            stack.forward(case.x(), &case.sequences())?.backward(),
            &["a rank has died"],
        );
    }
    Ok(())
}
