//! The cross entropies on hard inputs, beyond what their records cover.

use std::f64::consts::LN_2;

use approx::assert_abs_diff_eq;
use candle_core::{DType, Device, Result, Tensor};
use candle_fused::loss::{self, CrossEntropyOptions as Options, Reduction};
use candle_fused::{backward, check_indices, forward, ops};
use testkit::records::training::LINEAR_CROSS_ENTROPIES;

use crate::harness::Case;
use crate::sampling::is_small;
use crate::support::{
    ALL_DTYPES, KERNEL_DTYPES, assert_close, assert_error, devices, everywhere, gradient,
    own_devices, random, tensor, values, variable,
};

fn zeros(dims: (usize, usize), dtype: DType, device: &Device) -> Tensor {
    variable(&Tensor::zeros(dims, dtype, device).unwrap())
}

#[test]
fn the_logits_are_left_alone() -> Result<()> {
    for (device, dtype) in everywhere() {
        let x = zeros((1, 2), dtype, device);
        let p = ops::softmax(&x, 1)?;
        let loss = loss::cross_entropy(&p, &Tensor::new(&[0u32], device)?)?;
        assert_close(&gradient(&loss, &x), &[-0.25, 0.25], 1e-7);
        assert_close(&p, &[0.5, 0.5], 0.0);
        assert_eq!((loss.dtype(), loss.rank()), (dtype, 0));
    }
    Ok(())
}

#[test]
fn ignored_targets() -> Result<()> {
    for (device, dtype) in everywhere() {
        let (x, weight) = (zeros((2, 3), dtype, device), zeros((4, 3), dtype, device));
        let nan = variable(&tensor(&[f32::NAN; 6], (2, 3), dtype, device));
        for targets in [
            Tensor::new(&[-100i64; 2], device)?,
            Tensor::new(&[u32::MAX; 2], device)?,
        ] {
            for (loss, x) in [
                (loss::cross_entropy(&nan, &targets)?, &nan),
                (loss::nll(&nan, &targets)?, &nan),
                (loss::linear_cross_entropy(&x, &weight, &targets)?, &x),
            ] {
                assert_close(&loss, &[0.0], 0.0);
                assert_close(&gradient(&loss, x), &[0.0; 6], 0.0);
            }
        }
        let (x, targets) = (
            zeros((2, 2), dtype, device),
            Tensor::new(&[0u8, 1], device)?,
        );
        let loss = loss::cross_entropy_with(&x, &targets, &Options::new().with_ignore_index(0))?;
        assert_close(&gradient(&loss, &x), &[0., 0., 0.5, -0.5], 1e-7);

        let weights = tensor(
            &[0.2, 0.3],
            2,
            if dtype == DType::F64 {
                dtype
            } else {
                DType::F32
            },
            device,
        );
        let options = Options::new()
            .with_class_weights(weights)
            .with_label_smoothing(0.1)
            .with_f32_output(true);
        let loss = loss::cross_entropy_with(&x, &Tensor::new(&[-100i64, 1], device)?, &options)?;
        assert_close(&loss, &[0.6816], 1e-4);
        assert_close(&gradient(&loss, &x).get(0)?, &[0.0; 2], 0.0);
    }
    Ok(())
}

#[test]
fn an_unreduced_loss_takes_a_gradient_for_each_row() -> Result<()> {
    for (device, dtype) in everywhere() {
        let (x, options) = (
            zeros((2, 2), dtype, device),
            Options::new().with_reduction(Reduction::None),
        );
        let loss = loss::cross_entropy_with(&x, &Tensor::new(&[0u32, 1], device)?, &options)?;
        assert_close(
            &gradient(&(loss * tensor(&[0., 2.], 2, dtype, device))?, &x),
            &[0., 0., 1., -1.],
            1e-7,
        );
    }
    Ok(())
}

#[test]
fn the_plain_calls_match_candle_nn() -> Result<()> {
    type Loss = fn(&Tensor, &Tensor) -> Result<Tensor>;
    let pairs: [[Loss; 2]; 2] = [
        [loss::cross_entropy, candle_nn::loss::cross_entropy],
        [loss::nll, candle_nn::loss::nll],
    ];
    for (device, [ours, stock]) in devices()
        .iter()
        .flat_map(|device| pairs.map(|pair| (device, pair)))
    {
        let x = random(0, (3, 300), DType::F32, device);
        // Where the maximum of u8 is no class, it selects nothing, and still counts.
        for (classes, targets) in [
            (300, Tensor::new(&[299u32, 0, 7], device)?),
            (255, Tensor::new(&[254u8, 255, 0], device)?),
        ] {
            let x = x.narrow(1, 0, classes)?.contiguous()?;
            assert_close(&ours(&x, &targets)?, &values(&stock(&x, &targets)?), 1e-6);
        }
        let (x, targets) = (variable(&x), Tensor::new(&[299i64, 0, 7], device)?);
        assert_close(
            &gradient(&ours(&x, &targets)?, &x),
            &values(&gradient(&stock(&x, &targets)?, &x)),
            1e-7,
        );
    }
    Ok(())
}

#[test]
fn hard_rows() -> Result<()> {
    for device in devices() {
        let run = |x: &[f32], target: usize, dtype| {
            let (x, targets) = (
                variable(&tensor(x, (1, x.len()), dtype, device)),
                Tensor::new(&[target as u32], device)?,
            );
            let loss =
                loss::cross_entropy_with(&x, &targets, &Options::new().with_f32_output(true))?;
            Ok::<_, candle_core::Error>((values(&loss)[0], gradient(&loss, &x)))
        };
        let (loss, slopes) = run(&[-1e7; 3], 1, DType::F32)?;
        assert_abs_diff_eq!(loss, 3f64.ln(), epsilon = 1e-6);
        assert_close(&slopes, &[1. / 3., -2. / 3., 1. / 3.], 1e-6);
        for dtype in KERNEL_DTYPES {
            let mut x = vec![f32::NEG_INFINITY; 65_536];
            assert!(run(&x, 0, dtype)?.0.is_nan());
            x[65_535] = 0.0;
            let (loss, slopes) = run(&x, 65_535, dtype)?;
            assert_eq!((loss, values(&slopes)), (0.0, vec![0.0; 65_536]));
            assert_eq!(run(&x, 0, dtype)?.0, f64::INFINITY);
            x[777] = f32::NAN;
            assert!(run(&x, 65_535, dtype)?.0.is_nan());
            assert_abs_diff_eq!(run(&[0.0; 4096], 5, dtype)?.0, 12.0 * LN_2, epsilon = 1e-5);
        }
    }
    Ok(())
}

#[test]
fn bad_targets_are_reported_and_leave_the_device_usable() -> Result<()> {
    type Loss = fn(&Tensor, &Tensor) -> Result<Tensor>;
    let head: Loss = |x, targets| {
        let options = Options::new().with_chunk_rows(2);
        loss::linear_cross_entropy_with(
            x,
            &Tensor::eye(8, x.dtype(), x.device())?,
            targets,
            &options,
        )
    };
    for (device, dtype) in own_devices()
        .iter()
        .flat_map(|device| ALL_DTYPES.map(|dtype| (device, dtype)))
    {
        for (name, function) in [
            ("cross_entropy", loss::cross_entropy as Loss),
            ("nll", loss::nll),
            ("linear_cross_entropy", head),
        ] {
            for bad in [8i64, -1, 1 << 40] {
                let (x, message) = (
                    zeros((3, 8), dtype, device),
                    format!("{name}: targets must be in 0..8, got {bad} at position 2"),
                );
                let outcome = function(&x, &Tensor::new(&[0, 7, bad], device)?);
                if device.is_cpu() {
                    assert_error(outcome, &[&message]);
                    continue;
                }
                let loss = outcome?;
                assert!(values(&loss)[0].is_nan());
                assert_close(&gradient(&loss, &x).get(2)?, &[0.0; 8], 0.0);
                assert_error(check_indices(device), &[&message]);
                assert!(values(&function(&x, &Tensor::new(&[0u8, 7, 1], device)?)?)[0].is_finite());
                check_indices(device)?;
            }
        }
    }
    Ok(())
}

#[test]
fn bad_options() -> Result<()> {
    let (x, targets) = (
        zeros((2, 3), DType::F32, &Device::Cpu),
        Tensor::new(&[0u32, 1], &Device::Cpu)?,
    );
    for (options, message) in [
        (
            Options::new().with_label_smoothing(1.5),
            "label_smoothing must be between 0 and 1, got 1.5",
        ),
        (
            Options::new().with_z_loss(-1.0),
            "z_loss must be finite and not negative, got -1",
        ),
        (
            Options::new().with_soft_cap(0.0),
            "soft_cap must be finite and positive, got 0",
        ),
        (
            Options::new().with_chunk_rows(0),
            "chunk_rows must be at least 1",
        ),
        (
            Options::new().with_class_weights(x.get(0)?),
            "class_weights must be detached",
        ),
        (
            Options::new().with_class_weights(x.detach()),
            "class_weights must have shape [3], got [2, 3]",
        ),
    ] {
        assert_error(
            loss::cross_entropy_with(&x, &targets, &options),
            &["cross_entropy: ", message],
        );
    }
    assert_error(
        loss::cross_entropy(&x, &targets.narrow(0, 0, 1)?),
        &["targets must have shape [2], got [1]"],
    );
    assert_error(
        loss::cross_entropy(&x, &targets.to_dtype(DType::F32)?),
        &["targets must have dtype u8, u32 or i64"],
    );
    assert_error(
        loss::cross_entropy(&x.narrow(1, 0, 0)?, &targets),
        &["classes must be at least 1"],
    );

    let (_, saved) = forward::linear_cross_entropy(&x, &x, &targets, &Options::new(), [true; 2])?;
    let (dy, wider) = (
        Tensor::new(1f32, &Device::Cpu)?,
        zeros((5, 3), DType::F32, &Device::Cpu),
    );
    let outcome = backward::linear_cross_entropy(
        &dy,
        &x,
        &wider,
        &targets,
        &saved,
        &Options::new(),
        [true; 2],
    );
    assert_error(outcome, &["saved must be from inputs of these shapes"]);
    Ok(())
}

/// With more words than a record has.
fn head_case(
    kind: usize,
    [rows, width, words]: [usize; 3],
    spread: f64,
    dtype: DType,
    device: &Device,
) -> Case {
    let mut case = Case::new(&LINEAR_CROSS_ENTROPIES[kind], &[rows, width], dtype, device);
    case.arguments[1] = (random(9, (words, width), dtype, device) * spread).unwrap();
    let targets = (0..rows).map(|i| {
        if i % 5 == 3 {
            -100
        } else {
            ((words - 1 + i * i * 97) % words) as i64
        }
    });
    case.constants[0] = Tensor::from_iter(targets, device).unwrap();
    if let Some(weights) = case.constants.get_mut(1) {
        *weights = random(8, words, DType::F32, device).abs().unwrap();
    }
    case
}

/// Several tiles both ways with ragged ends, odd vocabularies, and rows that outgrow shared memory.
#[test]
fn large_vocabularies() {
    for (device, dtype) in devices()
        .iter()
        .flat_map(|device| KERNEL_DTYPES.map(|dtype| (device, dtype)))
    {
        for (kind, dims) in [
            (0, [300, 72, 776]),
            (3, [400, 8, 520]),
            (1, [40, 8, 1001]),
            (0, [7, 8, 50_257]),
            (0, [7, 8, 128_256]),
            (2, [7, 8, 128_256]),
        ] {
            head_case(kind, dims, 0.25, dtype, device).check(&[true; 2]);
        }
    }
}

/// Hopper takes powers relative to the target's logit, and must notice where those overflow.
#[test]
fn targets_that_are_very_unlikely() -> Result<()> {
    for (device, gap) in devices()
        .iter()
        .flat_map(|device| [40f32, 54., 60., 90., 200., 30_208.].map(|gap| (device, gap)))
    {
        for reduction in [Reduction::Sum, Reduction::None] {
            // The second chunk's second row has logits of 0, but `gap` for class 0.
            let mut hidden = vec![0.0; 32];
            (hidden[1], hidden[24]) = (1.0, gap);
            let hidden = variable(&tensor(&hidden, (4, 8), DType::BF16, device));
            let weight = variable(&Tensor::eye(8, DType::BF16, device)?);
            let (targets, options) = (
                Tensor::new(&[1u32, 2, 3, 4], device)?,
                Options::new().with_chunk_rows(2).with_reduction(reduction),
            );
            let loss =
                loss::linear_cross_entropy_with(&hidden, &weight, &targets, &options)?.sum_all()?;
            let others = (7.0 + 1f64.exp()).ln() - 1.0 + 6.0 * LN_2;
            assert_close(&loss, &[f64::from(gap) + others], 1e-6 * f64::from(gap));
            let gradients = loss.backward()?;
            let (dhidden, dweight) = (
                gradients.get(&hidden).unwrap(),
                gradients.get(&weight).unwrap(),
            );
            assert_close(
                &dhidden.get(3)?,
                &[1., 0., 0., 0., -1., 0., 0., 0.],
                2f64.powi(-7),
            );
            assert_close(
                &dhidden.get(2)?,
                &[0.125, 0.125, 0.125, -0.875, 0.125, 0.125, 0.125, 0.125],
                0.0,
            );
            let column = dweight
                .narrow(1, 0, 1)?
                .to_dtype(DType::F32)?
                .affine(1.0 / f64::from(gap), 0.0)?;
            assert_close(&column, &[1., 0., 0., 0., -1., 0., 0., 0.], 2f64.powi(-6));
        }
    }
    Ok(())
}

#[test]
fn a_tied_weight_gets_both_gradients_in_every_backward_call() -> Result<()> {
    for device in devices() {
        let table = variable(&random(0, (24, 16), DType::F32, device));
        let (ids, targets) = (
            Tensor::new(&[3u32, 3, 9], device)?,
            Tensor::new(&[9u32, 3, 0], device)?,
        );
        let hidden = ops::index_select(&table, &ids, 0)?.affine(0.25, 0.0)?;
        let apart = loss::cross_entropy(&ops::linear(&hidden, &table, None)?, &targets)?;
        let fused = loss::linear_cross_entropy(&hidden, &table, &targets)?;
        for factor in [1.0, -3.0] {
            let [apart, fused] =
                [&apart, &fused].map(|loss| gradient(&(loss * factor).unwrap(), &table));
            assert_close(&fused, &values(&apart), 1e-5);
        }
    }
    Ok(())
}

#[test]
fn small_probabilities_and_many_chunks_lose_nothing_in_half_precision() -> Result<()> {
    for (device, dtype) in devices()
        .iter()
        .flat_map(|device| [(device, DType::F16), (device, DType::BF16)])
    {
        // 600 equal terms, of which bf16 would keep 256.
        let rows = if is_small() { 8 } else { 600 };
        let (hidden, weight) = (
            Tensor::ones((rows, 8), dtype, device)?,
            zeros((8, 8), dtype, device),
        );
        let options = Options::new()
            .with_chunk_rows(1)
            .with_reduction(Reduction::Sum);
        let loss = loss::linear_cross_entropy_with(
            &hidden,
            &weight,
            &Tensor::zeros(rows, DType::U32, device)?,
            &options,
        )?;
        let expected = [rows as f64 / 8.0; 8];
        assert_close(&gradient(&loss, &weight).get(1)?, &expected, 0.0);

        // A probability of e^-18 is zero in f16.
        let (hidden, weight) = (
            tensor(&[1.0], (1, 1), dtype, device),
            variable(&tensor(&[18., 0.], (2, 1), dtype, device)),
        );
        let loss = loss::linear_cross_entropy(&hidden, &weight, &Tensor::new(&[0u32], device)?)?;
        assert_close(
            &gradient(&(loss * 65536.0)?, &weight).get(1)?,
            &[65536.0 * (-18f64).exp()],
            1e-5,
        );
    }
    Ok(())
}

#[cfg(feature = "cuda")]
#[test]
fn offsets_past_32_bits() -> Result<()> {
    const ROWS: usize = (1 << 16) + 2;
    let Some(device) = crate::support::gpus().next() else {
        return Ok(());
    };
    let _turn = crate::support::hold_all_memory();
    let x = Tensor::zeros((ROWS, 1 << 16), DType::BF16, device)?;
    let (targets, options) = (
        Tensor::ones(ROWS, DType::U32, device)?,
        Options::new().with_reduction(Reduction::Sum),
    );
    let (loss, stats) = forward::cross_entropy(&x, &targets, &options)?;
    let last = backward::cross_entropy(&loss.ones_like()?, &x, &targets, &stats, &options)?
        .get(ROWS - 1)?;
    assert_close(
        &last.narrow(0, 0, 2)?.force_contiguous()?,
        &[2f64.powi(-16), -1.0],
        0.0,
    );
    Ok(())
}
