//! AdamW against f64 loops.

mod guards;
mod momentum;
mod pytorch;
mod small_state;

use approx::{abs_diff_eq, assert_abs_diff_eq};
use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Result, Tensor, Var};
use candle_fused::optim::{AdamWOptions, LossScale, ParamGroup};
use candle_fused::{AdamW, Optimizer, ParamsAdamW, VarMap};

use crate::harness::{arithmetic, unit_roundoff};
use crate::support::{
    ALL_DTYPES, KERNEL_DTYPES, assert_close, assert_error, devices, everywhere, random, tensor,
    values, variable,
};

pub fn var(tensor: &Tensor) -> Var {
    Var::from_tensor(&variable(tensor)).unwrap()
}

pub fn store<'a>(pairs: impl IntoIterator<Item = (&'a Var, Tensor)>) -> GradStore {
    let mut store = GradStore::default();
    pairs
        .into_iter()
        .for_each(|(variable, gradient)| drop(store.insert(variable, gradient)));
    store
}

fn ones<'a>(variables: impl IntoIterator<Item = &'a Var>) -> GradStore {
    let ones = |v: &Var| {
        tensor(
            &vec![1.0; v.elem_count()],
            v.shape(),
            DType::F32,
            &Device::Cpu,
        )
        .to_dtype(v.dtype())
    };
    let on_device = |v: &Var| {
        if v.elem_count() == 0 {
            v.zeros_like()
        } else {
            ones(v)?.to_device(v.device())
        }
    };
    store(variables.into_iter().map(|v| (v, on_device(v).unwrap())))
}

fn one(dtype: DType, device: &Device) -> Var {
    var(&tensor(&[1.0], 1, dtype, device))
}

fn without_decay(lr: f64) -> ParamsAdamW {
    ParamsAdamW {
        lr,
        weight_decay: 0.0,
        ..Default::default()
    }
}

/// One variable, as PyTorch's manual has it.
struct Reference {
    values: Vec<f64>,
    moments: Vec<[f64; 2]>,
    steps: i32,
}

impl Reference {
    fn step(&mut self, gradient: &[f64], p: &ParamsAdamW) {
        self.steps += 1;
        for ((value, [first, second]), g) in
            self.values.iter_mut().zip(&mut self.moments).zip(gradient)
        {
            *first = p.beta1 * *first + (1.0 - p.beta1) * g;
            *second = p.beta2 * *second + (1.0 - p.beta2) * g * g;
            let [first, second] = [
                *first / (1.0 - p.beta1.powi(self.steps)),
                *second / (1.0 - p.beta2.powi(self.steps)),
            ];
            *value =
                *value * (1.0 - p.lr * p.weight_decay) - p.lr * first / (second.sqrt() + p.eps);
        }
    }
}

#[test]
fn steps_match_f64() -> Result<()> {
    const LENGTHS: [usize; 9] = [1, 3, 4, 33, 2048, 8191, 8193, 16_384, 140_001];
    let base = ParamsAdamW {
        lr: 0.01,
        beta1: 0.8,
        beta2: 0.95,
        eps: 1e-3,
        weight_decay: 0.1,
    };
    let other = ParamsAdamW {
        lr: 0.03,
        beta1: 0.5,
        beta2: 0.9,
        eps: 1e-2,
        weight_decay: 0.0,
    };
    let group = ParamGroup::new()
        .with_lr_scale(3.0)
        .with_betas(0.5, 0.9)
        .with_eps(1e-2)
        .with_weight_decay(0.0);
    for (device, dtypes) in devices()
        .iter()
        .flat_map(|device| [(device, &KERNEL_DTYPES[..]), (device, &ALL_DTYPES)])
    {
        let kinds = LENGTHS
            .iter()
            .flat_map(|&len| dtypes.iter().map(move |&dtype| (len, dtype)));
        let variables: Vec<Var> = kinds
            .map(|(len, dtype)| var(&random(len as u64, len, dtype, device)))
            .collect();
        let mut optimizer = AdamW::new_with(
            variables[..10].to_vec(),
            base.clone(),
            AdamWOptions::new().with_max_grad_norm(100.0),
        )?;
        optimizer.add_group(variables[10..].to_vec(), group)?;
        let start = |v: &Var| Reference {
            values: values(v),
            moments: vec![[0.0; 2]; v.elem_count()],
            steps: 0,
        };
        let mut references: Vec<_> = variables.iter().map(start).collect();
        for (step, size) in [1.0, 0.01, 3.0, 0.1, 1.0].into_iter().enumerate() {
            // Some are missing, f32, misaligned or strided.
            let gradient = |(i, v): (usize, &Var)| {
                let (len, turn) = (v.elem_count(), (i + step) % 5);
                let dtype = if turn == 1 {
                    arithmetic(v.dtype())
                } else {
                    v.dtype()
                };
                let pool =
                    (random((100 * step + i) as u64, (len, 2), dtype, device) * size).unwrap();
                match turn {
                    0 => None,
                    2 => pool
                        .narrow(1, 1, 1)
                        .and_then(|column| column.squeeze(1))
                        .ok(),
                    _ => pool
                        .flatten_all()
                        .and_then(|flat| flat.narrow(0, turn / 4, len))
                        .ok(),
                }
            };
            let gradients: Vec<_> = variables.iter().enumerate().map(gradient).collect();
            let before: Vec<_> = gradients.iter().flatten().map(values).collect();
            optimizer.step(&store(
                variables
                    .iter()
                    .zip(&gradients)
                    .filter_map(|(v, g)| Some((v, g.clone()?))),
            ))?;
            assert!(
                gradients
                    .iter()
                    .flatten()
                    .map(values)
                    .eq(before.iter().cloned())
            );

            let norm = before.iter().flatten().map(|g| g * g).sum::<f64>().sqrt();
            let reported = optimizer.last_step()?.unwrap().grad_norm.unwrap();
            assert_abs_diff_eq!(reported / norm, 1.0, epsilon = 1e-6);
            for (i, (reference, gradient)) in references.iter_mut().zip(&gradients).enumerate() {
                if let Some(gradient) = gradient {
                    let clipped: Vec<_> = values(gradient)
                        .iter()
                        .map(|g| g * (100.0 / (norm + 1e-6)).min(1.0))
                        .collect();
                    reference.step(&clipped, if i < 10 { &base } else { &other });
                }
                let dtype = variables[i].dtype();
                for (got, expected) in values(&variables[i]).iter().zip(&reference.values) {
                    // One rounding of the dtype, and one of f32 in each step.
                    let tolerance =
                        (unit_roundoff(dtype) + 6e-8 * (step + 1) as f64) * (expected.abs() + 0.2);
                    assert!(
                        abs_diff_eq!(got, expected, epsilon = tolerance),
                        "{dtype:?} {i}, step {step}: {got} is not {expected}"
                    );
                }
            }
        }
    }
    Ok(())
}

#[test]
fn it_follows_candle_nn() -> Result<()> {
    for device in devices() {
        let [ours, theirs] = [(); 2].map(|()| var(&random(0, (5, 7), DType::F32, device)));
        let (mut fused, mut stock) = (
            AdamW::new_lr(vec![ours.clone()], 0.05)?,
            candle_nn::AdamW::new_lr(vec![theirs.clone()], 0.05)?,
        );
        for _ in 0..20 {
            fused.backward_step(&ours.sin()?.sum_all()?)?;
            stock.backward_step(&theirs.sin()?.sum_all()?)?;
        }
        assert_close(&ours, &values(&theirs), 1e-5);
    }
    Ok(())
}

#[test]
fn empty_late_repeated_and_integer_variables() -> Result<()> {
    for (device, dtype) in everywhere() {
        let (early, late) = (one(dtype, device), one(dtype, device));
        let (empty, integer) = (Var::zeros(0, dtype, device)?, Var::new(&[1u32], device)?);
        let all = vec![
            empty.clone(),
            early.clone(),
            integer,
            late.clone(),
            early.clone(),
        ];
        let (mut optimizer, tolerance) = (
            AdamW::new(all, without_decay(0.1))?,
            unit_roundoff(dtype) + 2e-7,
        );
        optimizer.step(&ones([&empty, &early]))?;
        assert_close(&early, &[0.9], tolerance);
        optimizer.step(&ones([&empty]))?;
        assert_eq!((optimizer.last_step()?, values(&late)), (None, vec![1.0]));
        optimizer.step(&ones([&early, &late]))?;
        assert_close(&late, &[0.9], tolerance);
        assert_close(&early, &[0.8], tolerance);
        assert_eq!(optimizer.steps(), 3);
    }
    AdamW::empty(ParamsAdamW::default())?.step(&GradStore::default())
}

#[test]
fn small_updates_add_up_and_a_set_value_is_kept() -> Result<()> {
    for device in devices() {
        let (weight, mut variables) = (one(DType::BF16, device), VarMap::new());
        variables
            .data()
            .lock()
            .unwrap()
            .insert("w".into(), weight.clone());
        let file = tempfile::NamedTempFile::new()?;
        variables.save(file.path())?;
        let (mut optimizer, gradients) = (
            AdamW::new(vec![weight.clone()], without_decay(1e-4))?,
            ones([&weight]),
        );
        let mut steps = |count| (0..count).try_for_each(|_| optimizer.step(&gradients));
        steps(1000)?;
        assert_close(&weight, &[0.9], 2f64.powi(-9));
        weight.set(&tensor(&[-0.5], 1, DType::BF16, device))?;
        steps(1)?;
        assert_close(&weight, &[-0.5], 0.0);
        variables.load(file.path())?;
        steps(500)?;
        assert_close(&weight, &[0.95], 2f64.powi(-9));
    }
    Ok(())
}

#[test]
fn variables_on_several_devices_and_gradients_that_are_variables() -> Result<()> {
    let variables: Vec<Var> = devices()
        .iter()
        .flat_map(|device| [(); 2].map(|()| one(DType::F32, device)))
        .collect();
    let mut optimizer = AdamW::new(
        variables.clone(),
        ParamsAdamW {
            eps: 1.0,
            ..without_decay(1.0)
        },
    )?;
    optimizer.step(&store(
        (0..variables.len()).map(|i| (&variables[i], variables[i / 2 * 2].as_tensor().clone())),
    ))?;
    variables
        .iter()
        .for_each(|variable| assert_close(variable, &[0.5], 1e-6));
    if devices().len() > 1 {
        let clipped = AdamW::new_with(
            variables,
            ParamsAdamW::default(),
            AdamWOptions::new().with_max_grad_norm(1.0),
        );
        assert_error(clipped, &["must be on one device for clipping"]);
    }
    Ok(())
}

#[test]
fn bad_arguments_change_nothing() -> Result<()> {
    for device in devices() {
        let [good, other] = [(); 2].map(|()| one(DType::F32, device));
        let mut optimizer = AdamW::new(vec![good.clone(), other.clone()], without_decay(0.1))?;
        for (wrong, message) in [
            (
                tensor(&[1.0; 2], 2, DType::F32, device),
                "have shape [1], got [2]",
            ),
            (
                tensor(&[1.0], 1, DType::F16, device),
                "have dtype f32, got f16",
            ),
        ] {
            let gradients = store([(&good, good.ones_like()?), (&other, wrong)]);
            assert_error(
                optimizer.step(&gradients),
                &["AdamW: a gradient must", message],
            );
            assert_error(optimizer.accumulate(&gradients, 1.0), &[message]);
        }
        assert_error(
            optimizer.accumulate(&ones([&good]), f64::NAN),
            &["weight must be finite"],
        );
        assert_error(
            optimizer.add_group(vec![good.clone()], ParamGroup::new()),
            &["in one group only"],
        );
        assert_error(
            optimizer.add_group(vec![], ParamGroup::new().with_betas(0.9, 1.0)),
            &["beta2 must be at least 0 and below 1"],
        );
        optimizer.set_learning_rate(f64::NAN);
        assert_error(
            optimizer.step(&ones([&good])),
            &["lr must be finite, got NaN"],
        );
        optimizer.set_learning_rate(0.1);
        optimizer.step(&ones([&other]))?;
        assert_close(&Tensor::cat(&[&*good, &*other], 0)?, &[1.0, 0.9], 1e-6);
    }
    for (options, message) in [
        (
            AdamWOptions::new().with_max_grad_norm(0.0),
            "max_grad_norm must be positive",
        ),
        (
            AdamWOptions::new().with_loss_scale(LossScale::fixed(-1.0)),
            "loss scale must be finite and positive",
        ),
        (
            AdamWOptions::new().with_loss_scale(LossScale::dynamic().with_growth_interval(0)),
            "growth_interval must be",
        ),
    ] {
        assert_error(
            AdamW::new_with(vec![], ParamsAdamW::default(), options),
            &[message],
        );
    }
    Ok(())
}
