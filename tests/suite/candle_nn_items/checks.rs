//! f64 loops for what is candle-nn's own code, or is built from candle's ops.

use candle_core::{DType, Device, Module, ModuleT, Result, Tensor};
use candle_fused::{self as nn, RNN, VarBuilder, VarMap, init, ops};

use crate::support::{
    assert_close, assert_error, devices, everywhere, finite_differences, gradient, own_devices,
    random, values, variable,
};

fn draw(seed: u64, dims: &[usize], device: &Device) -> Tensor {
    variable(&random(seed, dims, DType::F32, device))
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// Holds `y` to `expected` of the `leaves`' values, and its gradients to finite differences of that.
#[track_caller]
fn check(y: &Tensor, leaves: &[&Tensor], expected: impl Fn(&[Vec<f64>]) -> Vec<f64>) {
    let point: Vec<_> = leaves.iter().map(|leaf| values(leaf)).collect();
    assert_close(y, &expected(&point), 2e-5);
    let dy = random(99, y.shape(), DType::F32, y.device());
    let (gradients, dy) = ((y * &dy).unwrap().backward().unwrap(), values(&dy));
    for (i, leaf) in leaves.iter().enumerate() {
        let slopes = finite_differences(&point[i], |moved| {
            let mut point = point.clone();
            point[i] = moved.to_vec();
            dot(&expected(&point), &dy)
        });
        assert_close(gradients.get(leaf).unwrap(), &slopes, 1e-4);
    }
}

pub fn pixels_are_moved() -> Result<()> {
    // From a pixel of `[2, 4, 6]` to its place in `[8, 2, 3]`.
    let source = |i: usize| {
        let (channel, row, column) = (i / 24, i / 6 % 4, i % 6);
        ((channel * 4 + row % 2 * 2 + column % 2) * 2 + row / 2) * 3 + column / 2
    };
    for device in devices() {
        let (deep, wide) = (
            draw(0, &[1, 8, 2, 3], device),
            draw(1, &[1, 2, 4, 6], device),
        );
        check(&ops::pixel_shuffle(&deep, 2)?, &[&deep], |a| {
            (0..48).map(|i| a[0][source(i)]).collect()
        });
        check(&ops::pixel_unshuffle(&wide, 2)?, &[&wide], |a| {
            let mut y = vec![0.0; 48];
            (0..48).for_each(|i| y[source(i)] = a[0][i]);
            y
        });
    }
    Ok(())
}

/// Rows of 4, with a row of angles for each.
fn rotate(x: &[f64], angles: &[f64], interleaved: bool) -> Vec<f64> {
    let element = |i: usize| {
        let (pair, is_second, other) = match interleaved {
            true => (i % 4 / 2, i % 2 == 1, i ^ 1),
            false => (i % 2, i % 4 >= 2, i ^ 2),
        };
        let (sin, cos) = angles[(i / 4 * 2 + pair) % angles.len()].sin_cos();
        x[i] * cos + x[other] * if is_second { sin } else { -sin }
    };
    (0..x.len()).map(element).collect()
}

pub fn slow_rotations() -> Result<()> {
    for device in devices() {
        let (x, angles) = (draw(0, &[2, 2, 3, 4], device), draw(1, &[3, 2], device));
        let (cos, sin) = (angles.cos()?, angles.sin()?);
        let leaves = [&x, &angles];
        check(&nn::rotary_emb::rope_slow(&x, &cos, &sin)?, &leaves, |a| {
            rotate(&a[0], &a[1], false)
        });
        check(
            &nn::rotary_emb::rope_i_slow(&x, &cos, &sin)?,
            &leaves,
            |a| rotate(&a[0], &a[1], true),
        );
    }
    Ok(())
}

/// One query of two heads, on three keys of one head.
pub fn decoding_on_slices() -> Result<()> {
    let [q, k, v, angles] = [(0, 8), (1, 12), (2, 12), (3, 2)]
        .map(|(seed, len)| values(&draw(seed, &[len], &Device::Cpu)));
    let narrow =
        |wide: &[f64], f: fn(f64) -> f64| wide.iter().map(|&v| f(v) as f32).collect::<Vec<_>>();
    let mut rotated = narrow(&q, |v| v);
    nn::kv_cache::rope_i_inplace(
        &mut rotated,
        &narrow(&angles, f64::cos),
        &narrow(&angles, f64::sin),
        2,
        4,
    );
    let mut cache = nn::kv_cache::RawInterleavedKvCache::new(1, 4, 2);
    cache.write_kv_batch(&narrow(&k, |v| v), &narrow(&v, |v| v), 3);
    let decode = nn::attention::cpu_flash::causal::causal_decode_f32_interleaved;
    let y = decode(&rotated, cache.data(), 2, 1, 4, cache.len(), 0.5)?;

    let q = rotate(&q, &angles, true);
    let element = |i: usize| {
        let weights: Vec<_> = k
            .chunks(4)
            .map(|key| (0.5 * dot(key, &q[i / 4 * 4..])).exp())
            .collect();
        (0..3)
            .map(|key| weights[key] * v[4 * key + i % 4])
            .sum::<f64>()
            / weights.iter().sum::<f64>()
    };
    assert_close(&y, &(0..8).map(element).collect::<Vec<_>>(), 1e-5);
    Ok(())
}

pub fn containers_pass_gradients() -> Result<()> {
    let x = draw(0, &[5], &Device::Cpu);
    let chain = nn::seq()
        .add(ops::Identity::new())
        .add(nn::func(|x| x.sin()))
        .add_fn(|x| x.sqr());
    let y = nn::func_t(|x, train| x * if train { 2.0 } else { 1.0 })
        .forward_t(&chain.forward(&x)?, true)?;
    check(&y, &[&x], |a| {
        a[0].iter().map(|x| 2.0 * x.sin().powi(2)).collect()
    });
    Ok(())
}

/// candle draws without a seed, so the bounds are seven standard deviations.
pub fn one_hot_and_samples() -> Result<()> {
    const DRAWS: usize = 20_000;
    let logits = Tensor::new(&[0f32, 1.0, -1.0], &Device::Cpu)?
        .broadcast_as((DRAWS, 3))?
        .contiguous()?;
    for temperature in [1.0, 0.5] {
        let samples = nn::sampling::gumbel_softmax(&logits, temperature, 1)?;
        let shares = nn::encoding::one_hot(samples, 3, 1f64, 0.0)?.mean(0)?;
        let odds = [0.0, 1.0, -1.0].map(|logit: f64| (logit / temperature).exp());
        assert_close(
            &shares,
            &odds.map(|odd| odd / odds.iter().sum::<f64>()),
            0.025,
        );
    }
    Ok(())
}

/// The same bounds.
pub fn initial_values() -> Result<()> {
    let (dist, fan, non_linearity) = (
        init::NormalOrUniform::Normal,
        init::FanInOut::FanOut,
        init::NonLinearity::Tanh,
    );
    for (init, mean, variance) in [
        (init::ZERO, 0.0, 0.0),
        (init::ONE, 1.0, 0.0),
        (init::Init::Uniform { lo: 1.0, up: 4.0 }, 2.5, 0.75),
        (
            init::Init::Randn {
                mean: -1.0,
                stdev: 2.0,
            },
            -1.0,
            4.0,
        ),
        (init::DEFAULT_KAIMING_NORMAL, 0.0, 2.0 / 200.0),
        (init::DEFAULT_KAIMING_UNIFORM, 0.0, 2.0 / 200.0),
        (
            init::Init::Kaiming {
                dist,
                fan,
                non_linearity,
            },
            0.0,
            25.0 / 9.0 / 400.0,
        ),
    ] {
        let centred = (init
            .var((100, 50, 4), DType::F64, &Device::Cpu)?
            .as_tensor()
            - mean)?;
        assert_close(&centred.mean_all()?, &[0.0], 0.05 * f64::sqrt(variance));
        assert_close(&centred.sqr()?.mean_all()?, &[variance], 0.07 * variance);
    }
    Ok(())
}

#[test]
fn replication_pads_by_any_width() -> Result<()> {
    for device in devices() {
        let x = draw(0, &[1, 2, 2, 3], device);
        for pad in [0, 1, 4] {
            let [height, width] = [2, 3].map(|side| side + 2 * pad);
            let inside = |at: usize, side: usize| at.saturating_sub(pad).min(side - 1);
            let source = |i: usize| {
                i / (height * width) * 6 + inside(i / width % height, 2) * 3 + inside(i % width, 3)
            };
            let y = ops::replication_pad2d(&x, pad)?;
            assert_eq!(y.dims(), [1, 2, height, width]);
            check(&y, &[&x], |a| {
                (0..2 * height * width).map(|i| a[0][source(i)]).collect()
            });
        }
        assert_error(
            ops::replication_pad2d(&x.get(0)?, 1),
            &["xs must have shape", "got [2, 2, 3]"],
        );
        assert_error(ops::replication_pad2d(&x, usize::MAX), &["pad must"]);
    }
    Ok(())
}

/// In bf16 a sum of ones stops at 256.
#[test]
fn composed_operators_sum_their_gradients_in_f32() -> Result<()> {
    for (device, dtype) in everywhere() {
        let one = variable(&Tensor::ones((1, 1, 1, 1), dtype, device)?);
        let padded = ops::replication_pad2d(&one, 22)?;
        assert_close(&gradient(&padded, &one), &[2025.0], 1.0);
        let (x, weight) = (
            Tensor::ones((4096, 2), dtype, device)?,
            variable(&Tensor::ones(2, dtype, device)?),
        );
        for y in [
            ops::rms_norm_slow(&x, &weight, 0.0)?,
            ops::layer_norm_slow(&x, &weight, &weight, 1.0)?,
        ] {
            assert_close(&gradient(&y, &weight), &[4096.0; 2], 0.0);
        }
    }
    Ok(())
}

#[test]
fn recurrent_layers_are_candle_nns() -> Result<()> {
    for device in &own_devices() {
        let (variables, x) = (VarMap::new(), draw(0, &[2, 5, 3], device));
        let vb = VarBuilder::from_varmap(&variables, DType::F32, device);
        let reversed = nn::LSTMConfig {
            layer_idx: 1,
            direction: nn::rnn::Direction::Backward,
            ..nn::LSTMConfig::default_no_bias()
        };
        macro_rules! outputs {
            ($nn:ident) => {{
                let lstms = [
                    $nn::lstm(3, 4, Default::default(), vb.pp("a"))?,
                    $nn::lstm(3, 4, reversed, vb.pp("a"))?,
                ];
                let gru = $nn::gru(3, 4, Default::default(), vb.pp("b"))?;
                let [first, second] =
                    lstms.map(|lstm| lstm.states_to_tensor(&lstm.seq(&x)?)?.flatten_from(1));
                Tensor::cat(&[first?, second?, gru.states_to_tensor(&gru.seq(&x)?)?], 1)?.sqr()?
            }};
        }
        outputs!(candle_nn);
        for (seed, leaf) in (1..).zip(variables.all_vars()) {
            leaf.set(&(random(seed, leaf.shape(), DType::F32, device) * 0.5)?)?;
        }
        let (got, expected) = (outputs!(nn), outputs!(candle_nn));
        assert_close(&got, &values(&expected), 1e-5);
        assert_eq!(variables.all_vars().len(), 10);
        for leaf in variables.all_vars() {
            assert_close(
                &gradient(&got, &leaf),
                &values(&gradient(&expected, &leaf)),
                1e-4,
            );
        }
    }
    Ok(())
}
