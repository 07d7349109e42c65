//! What the generic checks leave open about GroupNorm, BatchNorm and weight_norm.

use candle_core::{DType, Device, Result, Tensor};
use candle_fused::{
    BatchNorm, BatchNormConfig, BatchNormOptions, Conv2dConfig, GroupNorm, GroupNormOptions,
    Module, ModuleT, VarBuilder, VarMap, batch_norm, batch_norm_no_running_stats, conv2d,
    conv2d_no_bias, group_norm, ops,
};

use crate::sampling::by_size;
use crate::support::{
    ALL_DTYPES, assert_close, assert_error, devices, gradient, random, tensor, values, variable,
};

fn plain_group_norm(x: &Tensor, groups: usize) -> Result<Tensor> {
    ops::group_norm(x, None, None, GroupNormOptions::new(groups, 1e-5))
}

fn plain_batch_norm(x: &Tensor) -> Result<Tensor> {
    ops::batch_norm(x, None, None, None, BatchNormOptions::new(1e-5, true))
}

fn stored(variables: &VarMap, name: &str) -> Tensor {
    variables.data().lock().unwrap()[name].as_tensor().clone()
}

#[test]
fn known_results() -> Result<()> {
    for device in devices() {
        let x = tensor(
            &[1.0, 2.0, 3.0, 10.0, 20.0, 30.0],
            (1, 6, 1),
            DType::F32,
            device,
        );
        assert_close(
            &plain_group_norm(&x, 2)?,
            &[-1.2247, 0.0, 1.2247].repeat(2),
            1e-4,
        );

        let bias = variable(&Tensor::zeros(2, DType::F32, device)?);
        let x = random(0, (1, 2, 2, 3), DType::F32, device);
        let y = ops::group_norm(&x, None, Some(&bias), GroupNormOptions::new(1, 1e-5))?;
        assert_close(&gradient(&y, &bias), &[6.0, 6.0], 0.0);

        let x = Tensor::new(&[[1f32], [3.0]], device)?;
        assert_close(&plain_batch_norm(&x)?, &[-1.0, 1.0], 1e-5);
        assert_close(&x, &[1.0, 3.0], 0.0);

        let (v, g) = (
            Tensor::new(&[[3f32, 4.0], [0.0, 0.0]], device)?,
            Tensor::new(&[[10f32], [1.0]], device)?,
        );
        let w = ops::weight_norm(&v, &g, 0)?;
        assert_close(&w.get(0)?, &[6.0, 8.0], 1e-6);
        assert!(values(&w.get(1)?).iter().all(|v| v.is_nan()));
    }
    Ok(())
}

#[test]
fn a_large_mean_does_not_cancel_the_variance() -> Result<()> {
    for device in devices() {
        for repeats in [1, 3, 1024, 50_001] {
            let set = [40_000.0, 40_001.0, 40_002.0, 40_003.0].repeat(repeats);
            let expected = [-1.3416, -0.4472, 0.4472, 1.3416].repeat(repeats);
            let x = |dims: &[usize]| tensor(&set, dims, DType::F32, device);
            assert_close(&plain_group_norm(&x(&[1, 4, repeats]), 1)?, &expected, 1e-4);
            assert_close(&plain_batch_norm(&x(&[4, 1, repeats]))?, &expected, 1e-4);
            let columns = plain_batch_norm(&x(&[4 * repeats, 1]).repeat((1, 2))?)?;
            assert_close(&columns.narrow(1, 1, 1)?, &expected, 1e-4);
        }
        let set = (0..400 * 8 * 49).map(|i| 40_000.0 + (i / (8 * 49) % 4) as f32);
        let small_planes = plain_batch_norm(&tensor(
            &Vec::from_iter(set),
            (400, 8, 49),
            DType::F32,
            device,
        ))?;
        let expected = [-1.3416, -0.4472, 0.4472, 1.3416].repeat(100);
        assert_close(
            &small_planes.narrow(1, 5, 1)?.narrow(2, 48, 1)?,
            &expected,
            1e-4,
        );
        // The first elements are no guide to the mean.
        let mut set = vec![0.0; 64];
        set.extend([1000.0, 1000.5].repeat(500_000));
        let x = tensor(&set, (1, 1, set.len()), DType::F32, device);
        let exact = plain_group_norm(&x.to_dtype(DType::F64)?, 1)?.narrow(2, 0, 66)?;
        assert_close(
            &plain_group_norm(&x, 1)?.narrow(2, 0, 66)?,
            &values(&exact),
            1e-4,
        );
    }
    Ok(())
}

#[test]
fn a_constant_set_normalises_to_exactly_zero() -> Result<()> {
    for device in devices() {
        for (value, dims) in [
            (0.1, [7, 2, 1]),
            (12_345.678, [3, 2, 576]),
            (-3e20, [50, 2, 1001]),
            (12_345.678, [300, 8, 49]),
        ] {
            let len = dims.iter().product();
            let x = tensor(&vec![value; len], &dims, DType::F32, device);
            assert_close(&plain_batch_norm(&x)?, &vec![0.0; len], 0.0);
            assert_close(&plain_group_norm(&x, 1)?, &vec![0.0; len], 0.0);
        }
    }
    Ok(())
}

/// On a GPU these launches have blocks that wait for one another, on several streams at once.
#[test]
fn threads_share_a_device() -> Result<()> {
    for device in devices() {
        let x = random(0, (100, 8, 4096), DType::BF16, device);
        let last = || {
            (0..by_size([10, 10, 0])).try_for_each(|_| plain_batch_norm(&x).map(drop))?;
            plain_batch_norm(&x)?.get(99).map(|y| values(&y))
        };
        let expected = last()?;
        std::thread::scope(|scope| {
            for _ in 0..by_size([8, 8, 2]) {
                scope.spawn(|| assert!(last().unwrap() == expected));
            }
        });
    }
    Ok(())
}

#[test]
fn running_statistics_move_in_the_var_map() -> Result<()> {
    for (device, dtype) in devices()
        .iter()
        .flat_map(|d| ALL_DTYPES.map(|dtype| (d, dtype)))
    {
        let variables = VarMap::new();
        let config = BatchNormConfig {
            momentum: 0.25,
            ..Default::default()
        };
        let layer = batch_norm(
            2,
            config,
            VarBuilder::from_varmap(&variables, dtype, device),
        )?;
        let [mean, variance] = ["running_mean", "running_var"].map(|name| stored(&variables, name));
        assert_eq!(
            mean.dtype(),
            if dtype == DType::F64 {
                dtype
            } else {
                DType::F32
            }
        );
        // Means 3 and -4; unbiased variances 4 and 16.
        let x = variable(&tensor(
            &[1.0, 0.0, 3.0, -4.0, 5.0, -8.0],
            (3, 2),
            dtype,
            device,
        ));

        let y = layer.forward_train(&x)?;
        let gradients = y.backward()?;
        assert!(
            gradients.get(&mean).is_none()
                && gradients.get(&stored(&variables, "weight")).is_some()
        );
        layer.forward_t(&x, false)?;
        assert_close(&mean, &[0.75, -1.0], 1e-6);
        assert_close(&variance, &[1.75, 4.75], 1e-6);

        // An evaluation keeps the statistics that it used, whatever happens before its backward.
        let evaluated = layer.forward_t(&x, false)?;
        layer.clone().forward_t(&x.unsqueeze(2)?, true)?;
        assert_close(layer.running_mean(), &[1.3125, -1.75], 1e-6);
        assert_close(&gradient(&evaluated, &x), &[0.7559, 0.4588].repeat(3), 4e-3);
    }
    Ok(())
}

#[test]
fn small_updates_survive_half_precision() -> Result<()> {
    for device in devices() {
        let config = BatchNormConfig {
            momentum: 0.001,
            ..Default::default()
        };
        let layer = batch_norm(
            1,
            config,
            VarBuilder::from_varmap(&VarMap::new(), DType::BF16, device),
        )?;
        let x = tensor(&[0.0, 2.0], (2, 1), DType::BF16, device);
        (0..100).try_for_each(|_| layer.forward_train(&x).map(drop))?;
        assert_close(layer.running_var(), &[2.0 - 0.999f64.powi(100)], 1e-5);
    }
    Ok(())
}

#[test]
fn running_statistics_of_either_dtype_at_an_offset() -> Result<()> {
    for device in devices() {
        let x = tensor(&[1.0, 3.0, 5.0], (3, 1), DType::BF16, device);
        let whole =
            [DType::BF16, DType::F32].map(|dtype| tensor(&[7.0, 1.0, 7.0], 3, dtype, device));
        let (mean, variance) = (whole[0].narrow(0, 1, 1)?, whole[1].narrow(0, 1, 1)?);
        let options = BatchNormOptions::new(1e-5, true).with_momentum(0.5);
        // The variance doubles as the weight, which is read before it is updated.
        let y = ops::batch_norm(&x, Some((&mean, &variance)), Some(&variance), None, options)?;
        assert_close(&y, &[-1.2247, 0.0, 1.2247], 4e-3);
        assert_close(&whole[0], &[7.0, 2.0, 7.0], 0.0);
        assert_close(&whole[1], &[7.0, 2.5, 7.0], 1e-6);
    }
    Ok(())
}

#[test]
fn the_layers_agree_with_candle_nn() -> Result<()> {
    for device in devices() {
        let x = variable(&random(0, (3, 6, 4, 5), DType::F32, device));
        let names = ["weight", "bias", "running_mean", "running_var"];
        let draw = |(seed, name): (u64, &str)| {
            Ok((name.to_string(), random(seed, 6, DType::F32, device).abs()?))
        };
        let vb = VarBuilder::from_tensors(
            (1..).zip(names).map(draw).collect::<Result<_>>()?,
            DType::F32,
            device,
        );
        let agree = |ours: Tensor, stock: Tensor| {
            assert_close(&ours, &values(&stock), 1e-5);
            let [ours, stock] = [ours, stock].map(|y| gradient(&y.sin().unwrap(), &x));
            assert_close(&ours, &values(&stock), 1e-4);
        };
        agree(
            group_norm(3, 6, 1e-3, vb.clone())?.forward(&x)?,
            candle_nn::group_norm(3, 6, 1e-3, vb.clone())?.forward(&x)?,
        );
        for (remove_mean, affine) in [(true, true), (true, false), (false, true)] {
            let config = BatchNormConfig {
                eps: 1e-3,
                remove_mean,
                affine,
                momentum: 0.3,
            };
            let (ours, stock) = (
                batch_norm(6, config, vb.clone())?,
                candle_nn::batch_norm(6, config, vb.clone())?,
            );
            for train in [false, true, true, false] {
                agree(ours.forward_t(&x, train)?, stock.forward_t(&x, train)?);
                assert_close(ours.running_mean(), &values(stock.running_mean()), 1e-6);
                assert_close(ours.running_var(), &values(stock.running_var()), 1e-6);
            }
        }
        let (weight, bias) = (
            vb.get(6, "weight")?.reshape((1, 6, 1, 1))?,
            vb.get(6, "bias")?,
        );
        agree(
            GroupNorm::new(weight.clone(), bias.clone(), 6, 6, 1e-5)?.forward(&x)?,
            candle_nn::GroupNorm::new(weight, bias, 6, 6, 1e-5)?.forward(&x)?,
        );
        let half = batch_norm(6, 1e-5, vb.to_dtype(DType::BF16))?;
        assert_eq!(half.running_var().dtype(), DType::BF16);
    }
    Ok(())
}

#[test]
fn layers_without_running_statistics_or_parameters() -> Result<()> {
    for device in devices() {
        let (variables, x) = (VarMap::new(), random(0, (4, 3, 5), DType::F32, device));
        let layer = batch_norm_no_running_stats(
            3,
            1e-5,
            VarBuilder::from_varmap(&variables, DType::F32, device),
        )?;
        assert_eq!(variables.all_vars().len(), 2);
        for train in [true, false] {
            assert_close(
                &layer.forward_t(&x, train)?,
                &values(&plain_batch_norm(&x)?),
                0.0,
            );
        }
        assert_close(layer.running_mean(), &[0.0; 3], 0.0);

        let instance = GroupNorm::new_no_affine(3, 3, 1e-5)?.forward(&x)?;
        let by_rows = ops::layer_norm_with(&x, None, None, ops::LayerNormOptions::new(1e-5))?;
        assert_close(&instance, &values(&by_rows), 1e-6);
    }
    Ok(())
}

#[test]
fn a_convolution_absorbs_the_layer() -> Result<()> {
    for device in devices() {
        for (dtype, tolerance) in [(DType::F32, 1e-5), (DType::F16, 2e-2)] {
            for (make, affine) in [conv2d, conv2d_no_bias].into_iter().zip([true, false]) {
                let mut variables = VarMap::new();
                let vb = VarBuilder::from_varmap(&variables, dtype, device);
                let conv = make(
                    2,
                    3,
                    3,
                    Conv2dConfig {
                        stride: 2,
                        ..Default::default()
                    },
                    vb.pp("conv"),
                )?;
                let config = BatchNormConfig {
                    affine,
                    momentum: 0.9,
                    ..Default::default()
                };
                let norm = batch_norm(3, config, vb.pp("norm"))?;
                variables.set_one("conv.weight", random(1, (3, 2, 3, 3), dtype, device))?;
                if affine {
                    variables.set_one("norm.weight", random(2, 3, dtype, device))?;
                    variables.set_one("norm.bias", random(3, 3, dtype, device))?;
                }
                let x = random(0, (4, 2, 7, 7), dtype, device);
                norm.forward_train(&conv.forward(&x)?)?;
                let expected = norm.forward_t(&conv.forward(&x)?, false)?;
                assert_close(
                    &conv.absorb_bn(&norm)?.forward(&x)?,
                    &values(&expected),
                    tolerance,
                );

                let untracked = batch_norm_no_running_stats(3, 1e-5, vb.pp("norm"))?;
                assert_error(
                    conv.absorb_bn(&untracked),
                    &["absorb_bn: bn must have running statistics"],
                );
                let narrow = batch_norm(2, 1e-5, vb.pp("narrow"))?;
                assert_error(
                    conv.absorb_bn(&narrow),
                    &["absorb_bn: bn must have 3 channels, got 2"],
                );
            }
        }
    }
    Ok(())
}

#[test]
fn bad_batches_leave_the_running_statistics_alone() -> Result<()> {
    for (device, dtype) in devices()
        .iter()
        .flat_map(|d| [(d, DType::F32), (d, DType::F64)])
    {
        let layer = batch_norm(
            3,
            1e-5,
            VarBuilder::from_varmap(&VarMap::new(), dtype, device),
        )?;
        let lone = random(0, (1, 3, 1), dtype, device);
        let message = "batch_norm: x must have more than one value per channel in training, got shape [1, 3, 1]";
        assert_error(layer.forward_train(&lone), &[message]);
        assert_eq!(layer.forward_t(&lone, false)?.dims(), [1, 3, 1]);
        let message = "batch_norm: x must have 3 channels on axis 1, got shape [2, 4]";
        assert_error(
            layer.forward_train(&random(0, (2, 4), dtype, device)),
            &[message],
        );
        layer.forward_train(&Tensor::zeros((0, 3), dtype, device)?)?;

        let (x, mean) = (random(0, (2, 3), dtype, device), layer.running_mean());
        let train = |running| {
            ops::batch_norm(
                &x,
                Some(running),
                None,
                None,
                BatchNormOptions::new(1e-5, true),
            )
        };
        assert_error(
            train((mean, mean)),
            &["batch_norm", "must not share storage"],
        );
        let (short, spread) = (
            random(0, 2, dtype, device),
            random(0, 1, dtype, device).broadcast_as(3)?,
        );
        assert_error(
            train((mean, &short)),
            &["batch_norm: running_var must have shape [3], got [2]"],
        );
        assert_error(
            train((mean, &spread)),
            &["batch_norm: running_var must be contiguous"],
        );
        assert_close(mean, &[0.0; 3], 0.0);
        assert_close(layer.running_var(), &[1.0; 3], 0.0);
    }
    Ok(())
}

#[test]
fn bad_options() {
    let ones = |dims: &[usize]| random(0, dims, DType::F32, &Device::Cpu);
    let x = ones(&[2, 6]);
    for groups in [0, 4] {
        let message = format!("group_norm: groups must divide the 6 channels, got {groups}");
        assert_error(plain_group_norm(&x, groups), &[&message]);
        assert_error(GroupNorm::new_no_affine(6, groups, 1e-5), &[&message]);
    }
    assert_error(
        GroupNorm::new_no_affine(6, 2, -1.0),
        &["group_norm: eps must"],
    );
    assert_error(
        GroupNorm::new_no_affine(4, 2, 0.0).unwrap().forward(&x),
        &["must have 4 channels"],
    );

    let run = |options| ops::batch_norm(&x, None, None, None, options);
    assert_error(
        run(BatchNormOptions::new(1e-5, false)),
        &["batch_norm: running must be given in evaluation"],
    );
    assert_error(
        run(BatchNormOptions::new(f64::NAN, true)),
        &["batch_norm: eps must"],
    );
    let new = |variance, momentum| {
        BatchNorm::new_no_bias_with_momentum(6, ones(&[6]), ones(&[variance]), 1e-5, momentum)
    };
    assert_error(
        new(6, 1.5),
        &["batch_norm: momentum must be between 0 and 1, got 1.5"],
    );
    assert_error(
        new(5, 0.5),
        &["batch_norm: running_var must have shape [6], got [5]"],
    );
    assert_error(
        ops::weight_norm(&x, &ones(&[2, 1]), 2),
        &["weight_norm", "2", "[2, 6]"],
    );
}
