//! The Linear layer and its adapters, beyond what their records cover.

use approx::assert_abs_diff_eq;
use candle_core::{DType, Device, Module, Result, Tensor};
use candle_fused::{Linear, Lora, VarBuilder, VarMap, backward, forward, linear, ops};

use crate::sampling::by_size;
use crate::support::{
    KERNEL_DTYPES, assert_close, assert_error, devices, everywhere, gradient, own_devices, random,
    tensor, values, variable,
};

#[test]
fn a_transposed_batch_is_right_where_candles_matmul_is_not() -> Result<()> {
    for (device, dtype) in everywhere() {
        let x = Tensor::arange(0f32, 12.0, device)?
            .to_dtype(dtype)?
            .reshape((2, 3, 2))?
            .t()?;
        let layer = Linear::new(
            tensor(&[1., 0., 0., 0., 0., 1.], (2, 3), dtype, device),
            None,
        );
        for x in [x.clone(), variable(&x.t()?).t()?] {
            assert_close(
                &layer.forward(&x)?,
                &[0., 4., 1., 5., 6., 10., 7., 11.],
                0.0,
            );
        }
    }
    Ok(())
}

#[test]
fn the_cpu_is_exact_on_a_few_rows_of_small_integers() -> Result<()> {
    // Around the sizes at which it reads the weights another way.
    for (rows, inputs, outputs) in [
        (1, 255, 65),
        (1, 256, 3),
        (2, 1023, 130),
        (4, 1024, 129),
        (5, 1024, 129),
        (3, 2100, 700),
    ] {
        let draw = |seed, dims: &[usize]| random(seed, dims, DType::F64, &Device::Cpu).round();
        let (x, wider) = (draw(0, &[rows, inputs])?, draw(1, &[outputs, inputs + 3])?);
        let expected = x.matmul(&wider.narrow(1, 3, inputs)?.contiguous()?.t()?)?;
        for dtype in KERNEL_DTYPES {
            let weight = wider.to_dtype(dtype)?.narrow(1, 3, inputs)?;
            let y = ops::linear(&x.to_dtype(dtype)?, &weight, None)?;
            assert_close(&y, &values(&expected.to_dtype(dtype)?), 0.0);
        }
    }
    Ok(())
}

#[test]
fn it_is_one_node_at_any_rank() -> Result<()> {
    for device in devices() {
        let draw = |dims: &[usize]| random(0, dims, DType::BF16, device);
        let frozen = Linear::new(draw(&[8, 16]), Some(draw(&[8])));
        let trained = Linear::new(variable(frozen.weight()), frozen.bias().map(variable));
        let adapted = frozen
            .clone()
            .with_lora(Lora::initial(frozen.weight(), 4, 1.0)?)?;
        for dims in [&[16][..], &[3, 16], &[2, 3, 2, 3, 16]] {
            let x = variable(&draw(dims));
            let nodes = |layer: &Linear| layer.forward(&x).map(|y| y.sorted_nodes().len());
            assert_eq!(
                [nodes(&frozen)?, nodes(&trained)?, nodes(&adapted)?],
                [2, 4, 4]
            );
            assert_eq!(adapted.forward(&x)?.backward()?.get_ids().count(), 3);
            assert_eq!(values(&adapted.forward(&x)?), values(&frozen.forward(&x)?));
        }
    }
    Ok(())
}

#[test]
fn sums_are_f32() -> Result<()> {
    for (device, dtype) in devices()
        .iter()
        .flat_map(|device| KERNEL_DTYPES.map(|dtype| (device, dtype)))
    {
        for width in [1, 8] {
            let ones = |dims: &[usize]| Tensor::ones(dims, dtype, device);
            let (x, weight, bias) = (
                ones(&[8192, width])?,
                ones(&[width, width])?,
                ones(&[width])?,
            );
            let [_, dweight, dbias] =
                backward::linear(&x, &x, &weight, Some(&bias), [false, true, true])?;
            assert_close(&dweight.unwrap(), &vec![8192.0; width * width], 0.0);
            assert_close(&dbias.unwrap(), &vec![8192.0; width], 0.0);
        }
    }
    Ok(())
}

#[test]
fn the_bias_is_added_before_the_result_is_rounded() -> Result<()> {
    for device in devices() {
        // 257 is no bf16, so a rounded product would give 0.
        for (rows, inputs, outputs) in [
            (1, 257, 1),
            (5, 257, 3),
            (1, 264, 8),
            (300, 264, 256),
            (4, 8192, 8),
        ] {
            let x = Tensor::arange(0, inputs as u32, device)?
                .lt(257u32)?
                .to_dtype(DType::BF16)?
                .repeat((rows, 1))?;
            let ones = Tensor::ones((outputs, inputs), DType::BF16, device)?;
            let bias = tensor(&vec![-256.0; outputs], outputs, DType::BF16, device);
            assert_close(
                &ops::linear(&x.contiguous()?, &ones, Some(&bias))?,
                &vec![1.0; rows * outputs],
                0.0,
            );
        }
    }
    Ok(())
}

#[test]
fn no_inputs_give_the_bias_and_millions_of_rows_work() -> Result<()> {
    for (device, dtype) in everywhere() {
        let zeros = |dims: &[usize]| Tensor::zeros(dims, dtype, device);
        let bias = variable(&tensor(&[1., 2.], 2, dtype, device));
        let y = ops::linear(&zeros(&[3, 0])?, &zeros(&[2, 0])?, Some(&bias))?;
        assert_close(&y, &[1., 2.].repeat(3), 0.0);
        assert_close(&gradient(&y, &bias), &[3., 3.], 0.0);

        let rows = by_size([2_200_000, 2200, 2200]);
        let x = Tensor::ones((rows, 8), dtype, device)?;
        let y = ops::linear(&x, &x.narrow(0, 0, 2)?, Some(&bias))?;
        assert_close(&y.get(rows - 1)?, &[9., 10.], 0.0);
    }
    Ok(())
}

#[test]
fn what_candle_nn_accepts_keeps_its_meaning() -> Result<()> {
    for device in &own_devices() {
        let draw = |seed, dims: &[usize]| random(seed, dims, DType::F32, device);
        for (x, weight, bias) in [
            (&[2, 3, 4][..], &[5, 4][..], &[1, 1, 5][..]),
            (&[3, 4], &[5, 4], &[]),
            (&[2, 1, 3, 4], &[5, 4], &[3, 1]),
        ] {
            let (x, weight, bias) = (draw(0, x), draw(1, weight), Some(draw(2, bias)));
            let expected = candle_nn::Linear::new(weight.clone(), bias.clone()).forward(&x)?;
            assert_close(
                &Linear::new(weight, bias).forward(&x)?,
                &values(&expected),
                1e-5,
            );
        }
    }
    let variables = VarMap::new();
    let layer = linear(
        4,
        5,
        VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu).pp("fc"),
    )?;
    let named = variables.data().lock().unwrap();
    assert_eq!(
        (
            named.len(),
            named["fc.weight"].id(),
            named["fc.bias"].dims()
        ),
        (2, layer.weight().id(), &[5][..])
    );
    assert!(
        linear(4, 5, VarBuilder::zeros(DType::F32, &Device::Cpu))?
            .lora()
            .is_none()
    );
    Ok(())
}

#[test]
fn a_merged_layer_gives_what_the_adapter_did() -> Result<()> {
    for device in &own_devices() {
        let matrix =
            |values: &[f32], dims: (usize, usize), dtype| tensor(values, dims, dtype, device);
        let base = Linear::new(
            matrix(&[1., 2., 3., 4.], (2, 2), DType::BF16),
            Some(tensor(&[1., 0.], 2, DType::BF16, device)),
        );
        let (a, b) = (
            matrix(&[1., -1.], (1, 2), DType::F32),
            matrix(&[2., 4.], (2, 1), DType::F32),
        );
        let adapted = base.with_lora(Lora::new(variable(&a), variable(&b), 0.5)?)?;
        let (merged, x) = (adapted.merged()?, matrix(&[3., 1.], (1, 2), DType::BF16));
        assert_close(merged.weight(), &[2., 1., 5., 2.], 0.0);
        assert_close(adapted.weight(), &[1., 2., 3., 4.], 0.0);
        assert_close(&adapted.forward(&x)?, &[8., 17.], 0.0);
        assert_close(&merged.forward(&x)?, &[8., 17.], 0.0);
        assert!(merged.lora().is_none() && !merged.forward(&x)?.track_op());
    }
    Ok(())
}

#[test]
fn a_new_adapter_is_uniform_and_zero() -> Result<()> {
    let lora = Lora::initial(&Tensor::zeros((3, 400), DType::F16, &Device::Cpu)?, 50, 1.0)?;
    let a = values(lora.a());
    let moment = |power| a.iter().map(|v| (v * 20.0).powi(power)).sum::<f64>() / a.len() as f64;
    assert!(a.iter().all(|v| v.abs() <= 0.050_000_01));
    assert_abs_diff_eq!(moment(1), 0.0, epsilon = 0.03);
    assert_abs_diff_eq!(moment(2), 1.0 / 3.0, epsilon = 0.02);
    assert_eq!(
        (lora.a().dtype(), values(lora.b())),
        (DType::F32, vec![0.0; 150])
    );
    Ok(())
}

#[test]
fn adapters_that_do_not_fit() -> Result<()> {
    let draw = |dims: &[usize]| random(0, dims, DType::F32, &Device::Cpu);
    let (x, weight, lora) = (
        draw(&[2, 4]),
        draw(&[5, 4]),
        Lora::new(draw(&[2, 4]), draw(&[5, 2]), 1.0)?,
    );
    assert_error(
        Lora::new(draw(&[4]), draw(&[5, 2]), 1.0),
        &["lora: a must have rank 2"],
    );
    assert_error(
        Lora::new(draw(&[2, 4]), draw(&[5, 2]), f64::NAN),
        &["scale must be finite"],
    );
    assert_error(Lora::initial(&weight, 0, 1.0), &["rank must be at least 1"]);
    assert_error(
        Linear::new(draw(&[6, 4]), None).with_lora(lora.clone()),
        &["b must have shape [6, 2], got [5, 2]"],
    );
    assert_error(
        ops::linear(&x, &draw(&[4]), None),
        &["linear: weight must have shape [outputs, 4], got [4]"],
    );
    let (y, _) = forward::lora_linear(&x, &weight, None, &lora)?;
    assert_error(
        backward::lora_linear(&y, &x, &weight, None, &lora, &y, [true; 5]),
        &["reduced must have shape [2, 2]"],
    );
    Ok(())
}
