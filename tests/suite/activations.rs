//! What the generic checks leave open about activations: their tails, edges and layers.

use candle_core::{D, DType, Result, Tensor};
use candle_fused::{Activation, Module, backward, ops, seq};
use half::bf16;

use crate::harness::{Case, for_each};
use crate::records::pointwise;
use crate::support::{
    ALL_DTYPES, assert_close, assert_error, devices, gradient, random, tensor, values, variable,
};

/// Every finite one, so each tail up to the largest magnitudes; in f32 they pin the formulas' error.
#[test]
fn every_bf16_value() {
    let all = (0..=u16::MAX).map(|bits| bf16::from_bits(bits).to_f32());
    let finite: Vec<f32> = all.filter(|v| v.is_finite()).collect();
    let operators = pointwise::KERNELS
        .iter()
        .filter(|op| op.family() != "dropout" && op.name != "swiglu");
    for_each(
        operators,
        &[DType::F32, DType::BF16],
        |operator, dtype, device| {
            let mut case = Case::new(operator, &[finite.len()], dtype, device);
            // Factors below 1 would make the rounding of subnormal terms count, and above overflow.
            case.tensors().for_each(|t| *t = t.ones_like().unwrap());
            case.arguments[0] = tensor(&finite, finite.len(), dtype, device);
            case.check(&case.everything());
        },
    );
}

#[test]
fn a_dense_sweep_of_the_curved_part() {
    let sweep: Vec<f32> = (-100_000..=100_000).map(|i| i as f32 * 1.37e-4).collect();
    for_each(
        &pointwise::KERNELS[..5],
        &[DType::F32],
        |operator, dtype, device| {
            let mut case = Case::new(operator, &[sweep.len()], dtype, device);
            case.arguments[0] = tensor(&sweep, sweep.len(), dtype, device);
            case.check(&case.everything());
        },
    );
}

#[test]
fn saturation_and_edges() -> Result<()> {
    for device in devices() {
        for dtype in ALL_DTYPES {
            let at = |points: &[f32]| variable(&tensor(points, points.len(), dtype, device));
            for gelu in [ops::gelu, ops::gelu_erf] {
                let x = at(&[10.5, 15.0, 60_000.0, -60_000.0]);
                assert_close(&gelu(&x)?, &[10.5, 15.0, values(&x)[2], 0.0], 1e-30);
                assert_close(&gradient(&gelu(&x)?, &x), &[1.0, 1.0, 1.0, 0.0], 1e-15);
            }
            let x = at(&[0.0, -100.0]);
            assert_close(&gradient(&ops::silu(&x)?, &x), &[0.5, 0.0], 1e-40);
            let x = at(&[0.0, -0.0, 1.0]);
            assert_close(&gradient(&ops::relu(&x)?, &x), &[0.0, 0.0, 1.0], 0.0);
            let y = ops::threshold(&x, 1.0, 7.0)?;
            assert_close(&y, &[7.0; 3], 0.0);
            assert_close(&gradient(&y, &x), &[0.0; 3], 0.0);

            let infinite = at(&[f32::INFINITY, f32::NEG_INFINITY]);
            assert_close(&ops::sigmoid(&infinite)?, &[1.0, 0.0], 0.0);
            assert_close(&ops::tanh(&infinite)?, &[1.0, -1.0], 0.0);
            assert_eq!(values(&ops::relu(&infinite)?), [f64::INFINITY, 0.0]);
            assert_eq!(values(&ops::silu(&infinite)?)[0], f64::INFINITY);
            // What relu cuts off stays out, even an infinite gradient.
            assert_close(
                &backward::relu(&infinite, &at(&[-1.0, 0.0]))?,
                &[0.0; 2],
                0.0,
            );
        }
    }
    Ok(())
}

#[test]
fn one_tensor_as_gate_and_up() -> Result<()> {
    for device in devices() {
        let x = variable(&Tensor::new(&[1f32], device)?);
        assert_close(
            &gradient(&ops::silu_mul(&x, &x)?, &x),
            &[0.927_670_5 + 0.731_058_6],
            1e-6,
        );
    }
    Ok(())
}

const NAMES: &str = r#"["gelu", "gelu_new", "newgelu", "relu", "relu2", "relu6", "silu", "sigmoid",
    "hardsigmoid", "swiglu", "swish", "mish", "hardswish", {"elu": 0.5}, {"leakyrelu": 0.1},
    "gelu_pytorch_tanh", "gelupytorchtanh"]"#;

#[test]
fn every_activation_means_what_it_does_in_candle_nn() -> anyhow::Result<()> {
    let ours: Vec<Activation> = serde_json::from_str(NAMES)?;
    let stock: Vec<candle_nn::Activation> = serde_json::from_str(NAMES)?;
    assert_eq!(
        serde_json::to_string(&ours)?,
        serde_json::to_string(&stock)?
    );
    assert_eq!(
        Activation::default(),
        candle_nn::Activation::default().into()
    );
    for device in devices() {
        let x = variable(&random(0, (3, 10), DType::F32, device));
        for (ours, stock) in ours.iter().zip(&stock) {
            assert_eq!(*ours, Activation::from(*stock));
            let (got, expected) = (seq().add(*ours).forward(&x)?, stock.forward(&x)?);
            assert_close(&got, &values(&expected), 2e-6);
            assert_close(&gradient(&got, &x), &values(&gradient(&expected, &x)), 1e-5);
        }
    }
    let integers = Tensor::new(&[-2i64, 3], &candle_core::Device::Cpu)?;
    assert_eq!(
        values(&Activation::Relu.forward(&integers)?),
        values(&candle_nn::Activation::Relu.forward(&integers)?)
    );
    Ok(())
}

/// candle-nn's would give 1 for relu at 0.
#[test]
fn the_layers_use_the_fused_gradients() -> Result<()> {
    for device in devices() {
        let x = variable(&tensor(&[0.0, -30.0], 2, DType::F16, device));
        for (layer, at_zero) in [
            (Activation::Relu, 0.0),
            (Activation::Swish, 0.5),
            (Activation::NewGelu, 0.5),
        ] {
            assert_close(
                &gradient(&seq().add(layer).forward(&x)?, &x),
                &[at_zero, 0.0],
                0.0,
            );
        }
    }
    Ok(())
}

#[test]
fn bad_arguments() -> Result<()> {
    let x = random(0, (2, 5), DType::F32, &devices()[0]);
    let odd = ["swiglu: x must have a last axis of even size, got shape [2, 5]"];
    assert_error(ops::swiglu(&x), &odd);
    assert_error(backward::swiglu(&x.narrow(D::Minus1, 0, 2)?, &x), &odd);
    assert_error(
        ops::threshold(&x, f64::NAN, 0.0),
        &["threshold: threshold must be a number, got NaN"],
    );
    Ok(())
}
