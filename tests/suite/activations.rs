//! What the generic checks leave open about activations: their tails, edges and layers.

use candle_core::{D, DType, Result, Tensor};
use candle_fused::{Activation, Module, PReLU, backward, ops, seq};
use half::bf16;
use testkit::records::{elementwise, pointwise};

use crate::harness::{Case, for_each, unit_roundoff};
use crate::support::{
    ALL_DTYPES, assert_close, assert_error, devices, everywhere, gradient, random, tensor, values,
    variable,
};

/// Every finite one, so each tail up to the largest magnitudes; in f32 they pin the formulas' error.
#[test]
fn every_bf16_value() {
    let all = (0..=u16::MAX).map(|bits| bf16::from_bits(bits).to_f32());
    let finite: Vec<f32> = all.filter(|v| v.is_finite()).collect();
    let operators = pointwise::KERNELS
        .iter()
        .filter(|op| op.family() != "dropout" && op.name != "swiglu")
        .chain(elementwise::ACTIVATIONS);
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
        pointwise::KERNELS[..5]
            .iter()
            .chain(elementwise::ACTIVATIONS),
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

/// The right values are PyTorch's.
#[test]
fn gradients_in_the_tails_and_at_kinks() -> Result<()> {
    let selu = |x: &Tensor| ops::selu(x, 1.673_263_2, 1.050_701);
    for (device, dtype) in everywhere() {
        let check = |layer: &dyn Module, points: &[f32], slopes: &[f64]| {
            let x = variable(&tensor(points, points.len(), dtype, device));
            let y = layer.forward(&x).unwrap();
            assert!(values(&y).iter().all(|value| value.is_finite()));
            assert_close(
                &gradient(&y, &x),
                slopes,
                2.0 * unit_roundoff(dtype).max(1e-7),
            );
        };
        check(
            &Activation::Mish,
            &[90., 12., -100., 6e4],
            &[1., 1., 0., 1.],
        );
        check(&selu, &[90., 0., -6e4], &[1.050_701, 1.758_099_3, 0.]);
        check(&Activation::Elu(0.5), &[90., 800., 0.], &[1., 1., 0.5]);
        check(&Activation::LeakyRelu(0.1), &[0., -0., 1.], &[0.1, 0.1, 1.]);
        check(&Activation::Relu2, &[0., 1.], &[0., 2.]);
        check(&Activation::Relu6, &[0., 3., 6.], &[0., 1., 0.]);
        check(&Activation::HardSigmoid, &[-3., 0., 3.], &[0., 1. / 6., 0.]);
        check(&Activation::HardSwish, &[-3., 0., 3.], &[0., 0.5, 1.]);
        check(&ops::softplus, &[-6e4, 0., 6e4], &[0., 0.5, 1.]);
        check(&ops::log_sigmoid, &[-6e4, 0., 6e4], &[1., 0.5, 0.]);
        let slope = tensor(&[0.25], 1, dtype, device);
        check(&PReLU::new(slope, true), &[-1., 0., 1.], &[0.25, 0.25, 1.]);
    }
    Ok(())
}

#[test]
fn prelu_takes_the_weights_that_candle_nn_does() -> Result<()> {
    let cases: [(&[usize], &[usize], bool); 7] = [
        (&[2, 3, 4], &[1], true),
        (&[], &[], true),
        (&[2, 3, 4], &[1, 3, 1], false),
        (&[2, 3, 1, 1], &[3], false),
        (&[2, 3, 4], &[2, 3, 4], false),
        (&[5], &[5], false),
        (&[5], &[1], false),
    ];
    for (device, (dims, weight_dims, is_scalar)) in
        devices().iter().flat_map(|d| cases.map(|c| (d, c)))
    {
        let [x, weight] = [(0, dims), (1, weight_dims)]
            .map(|(seed, dims)| variable(&random(seed, dims, DType::F32, device)));
        let got = PReLU::new(weight.clone(), is_scalar).forward(&x)?;
        let expected = candle_nn::PReLU::new(weight.clone(), is_scalar).forward(&x)?;
        assert_close(&got, &values(&expected), 0.0);
        for leaf in [&x, &weight] {
            assert_close(
                &gradient(&got, leaf),
                &values(&gradient(&expected, leaf)),
                1e-5,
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
    assert_error(
        ops::selu(&x, 1.0, f32::NAN),
        &["selu: gamma must be finite"],
    );
    assert_error(
        ops::leaky_relu(&x, f64::INFINITY),
        &["negative_slope must be finite"],
    );
    Ok(())
}
