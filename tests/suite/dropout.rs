//! What the generic checks leave open about dropout: its seed, masks and rates.

use approx::assert_abs_diff_eq;
use candle_core::{DType, Result, Tensor};
use candle_fused::{Dropout, ModuleT, RandomKey, backward, forward, ops, set_seed};
use testkit::reference::pointwise::{keeps, philox};

use crate::environment::rerun;
use crate::support::{
    ALL_DTYPES, assert_close, assert_error, devices, gradient, random, tensor, values, variable,
};

/// The known answers that come with Random123, the authors' implementation.
#[test]
fn the_reference_is_philox() {
    assert_eq!(
        philox([0; 4], [0; 2]),
        [0x6627_e8d5, 0xe169_c58d, 0xbc57_ac4c, 0x9b00_dbd8]
    );
    assert_eq!(
        philox(
            [0x243f_6a88, 0x85a3_08d3, 0x1319_8a2e, 0x0370_7344],
            [0xa409_3822, 0x299f_31d0]
        ),
        [0xd16c_fe09, 0x94fd_cceb, 0x5001_e420, 0x2412_6ea1]
    );
}

#[test]
fn one_seed_for_every_device() {
    rerun(&["dropout::calls_take_its_streams_in_turn"], &[]);
}

#[test]
#[ignore = "run alone by one_seed_for_every_device, because the seed is the process's"]
fn calls_take_its_streams_in_turn() -> Result<()> {
    const LEN: usize = 3 * 1001;
    let expected = |stream| {
        (0..LEN)
            .map(|i| f64::from(keeps(i, 0.5, [42, stream])))
            .collect::<Vec<_>>()
    };
    assert_ne!(expected(0), expected(1));
    for (device, dtype) in devices()
        .iter()
        .flat_map(|d| ALL_DTYPES.map(|dtype| (d, dtype)))
    {
        let x = variable(&tensor(&[0.5; LEN], (3, 1001), dtype, device));
        set_seed(42);
        assert!(ops::dropout(&x, 2.0).is_err());
        assert_close(&ops::dropout(&x, 0.5)?, &expected(0), 0.0);
        assert_close(&Dropout::new(0.5).forward_t(&x, true)?, &expected(1), 0.0);

        let (y, mask) = ops::dropout_with_mask(&x, 0.5)?;
        assert_eq!((mask.dims(), mask.dtype()), (x.dims(), DType::U8));
        let dx = (gradient(&y, &x) * 0.5)?;
        for result in [
            &y,
            &mask,
            &dx,
            &backward::dropout_with_mask(&x, &mask, 0.5)?,
        ] {
            assert_close(result, &expected(2), 0.0);
        }

        let (y, key) = forward::dropout(&x, 0.5)?;
        assert!(key == RandomKey::new(42, 3) && !y.track_op());
        assert_close(&y, &expected(3), 0.0);
        assert_close(&backward::dropout(&x, key, 0.5)?, &expected(3), 0.0);
    }
    Ok(())
}

#[test]
fn the_share_dropped_is_p() -> Result<()> {
    const LEN: usize = 1 << 22;
    for device in devices() {
        let x = Tensor::ones(LEN, DType::F32, device)?;
        for p in [1e-5, 0.1, 0.5, 0.999] {
            let y = ops::dropout_with_key(&x, p, RandomKey::new(1, 2))?.to_vec1::<f32>()?;
            let (dropped, p) = (y.iter().filter(|&&v| v == 0.0).count() as f64, f64::from(p));
            let deviation = (LEN as f64 * p * (1.0 - p)).sqrt();
            assert_abs_diff_eq!(dropped, LEN as f64 * p, epsilon = 4.0 * deviation);
        }
    }
    Ok(())
}

#[test]
fn masks_of_any_layout_and_size() -> Result<()> {
    for (device, dtype) in devices()
        .iter()
        .flat_map(|d| ALL_DTYPES.map(|dtype| (d, dtype)))
    {
        for dims in [[2, 3, 16], [3, 5, 7]] {
            let x = random(0, &dims, dtype, device);
            let (y, mask) = ops::dropout_with_mask(&x, 0.3)?;
            let after_one = Tensor::cat(&[&Tensor::new(&[9u8], device)?, &mask.flatten_all()?], 0)?;
            let masks = [
                after_one.narrow(0, 1, mask.elem_count())?.reshape(&dims)?,
                mask.t()?.contiguous()?.t()?,
            ];
            for mask in masks {
                assert_eq!(
                    values(&backward::dropout_with_mask(&x, &mask, 0.3)?),
                    values(&y)
                );
            }
        }
    }
    Ok(())
}

#[test]
fn the_ends_of_the_range() -> Result<()> {
    for (device, dtype) in devices()
        .iter()
        .flat_map(|d| ALL_DTYPES.map(|dtype| (d, dtype)))
    {
        let x = variable(&tensor(&[1.0, f32::INFINITY, -2.0], 3, dtype, device));
        for same in [
            ops::dropout(&x, 0.0)?,
            Dropout::new(0.9).forward(&x, false)?,
        ] {
            assert_eq!(same.id(), x.id());
        }
        assert_close(&ops::dropout_with_mask(&x, 0.0)?.1, &[1.0; 3], 0.0);
        let (y, mask) = ops::dropout_with_mask(&x, 1.0)?;
        for zeros in [
            &y,
            &mask,
            &gradient(&y, &x),
            &backward::dropout_with_mask(&x, &mask, 1.0)?,
        ] {
            assert_close(zeros, &[0.0; 3], 0.0);
        }
    }
    Ok(())
}

#[test]
fn bad_arguments() -> Result<()> {
    let x = random(0, (2, 5), DType::F32, &devices()[0]);
    for p in [-0.1, 1.5, f32::NAN] {
        let message = format!("dropout: p must be between 0 and 1, got {p}");
        assert_error(Dropout::new(p).forward(&x, true), &[&message]);
        assert_error(backward::dropout(&x, RandomKey::new(0, 0), p), &[&message]);
    }
    assert_error(
        backward::dropout_with_mask(&x, &x, 0.5),
        &["dropout: mask must have dtype u8, got f32"],
    );
    let turned = x.t()?.to_dtype(DType::U8)?;
    assert_error(
        backward::dropout_with_mask(&x, &turned, 0.5),
        &["mask must have shape [2, 5], got [5, 2]"],
    );
    Ok(())
}
