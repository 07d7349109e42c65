//! Every cache returns what candle-nn's does, and passes gradients to all its tracked entries.

use candle_core::{DType, Device, Result, Tensor};
use candle_fused::kv_cache::ConcatKvCache;
use candle_fused::no_grad;

use crate::support::{assert_close, devices, gradient, random, values, variable};

/// Appends keys and values, and returns every view that the cache then offers.
type Append = Box<dyn FnMut(&Tensor, &Tensor) -> Result<Vec<Tensor>>>;

/// Each cache of a crate, for `[1, 2, len, 3]` entries and with room for 5 positions.
macro_rules! caches_of {
    ($nn:ident, $device:expr) => {{
        use $nn::kv_cache::*;
        let (mut linear, mut rotating) = (KvCache::new(2, 5), RotatingKvCache::new(2, 5));
        let (mut concat, mut interleaved) = (ConcatKvCache::new(2), InterleavedKvCache::new(3));
        let mut builder = ScatteredCacheBuilder::new(1, 5, DType::F32, $device)?;
        let mut scattered = builder.make_cache(2, 3)?;
        let caches: [Append; 5] = [
            Box::new(move |k, v| {
                let (k, v) = linear.append(k, v)?;
                let whole = linear.k_cache().all_data().clone();
                Ok(vec![k, v, linear.v()?.unwrap(), whole.unwrap()])
            }),
            Box::new(move |k, v| {
                let (k, v) = rotating.append(k, v)?;
                let whole = rotating.k_cache().all_data().clone();
                Ok(vec![k, v, rotating.v()?.unwrap(), whole.unwrap()])
            }),
            Box::new(move |k, v| {
                let (k, v) = concat.append(k, v)?;
                Ok(vec![
                    k,
                    v,
                    concat.k().unwrap().clone(),
                    concat.clone().into_inner().unwrap().1,
                ])
            }),
            Box::new(move |k, v| {
                Ok(vec![
                    interleaved.append(k, v)?,
                    interleaved.kv().unwrap().clone(),
                ])
            }),
            Box::new(move |k, v| {
                let (k, v) =
                    scattered.append(k, v, &builder.indices_and_mask(k.dim(2)?, &[true])?)?;
                Ok(vec![k, v, scattered.k().clone(), scattered.v().clone()])
            }),
        ];
        caches
    }};
}

/// They fill the room exactly, wrap around it, and exceed it.
const LENGTHS: [usize; 7] = [2, 3, 1, 3, 4, 7, 1];

fn entries(step: usize, len: usize, device: &Device) -> [Tensor; 2] {
    [0, 1].map(|i| random(2 * step as u64 + i, (1, 2, len, 3), DType::F32, device))
}

#[test]
fn untracked_entries_behave_as_in_candle_nn() -> Result<()> {
    for device in devices() {
        for (mut ours, mut stock) in caches_of!(candle_fused, device)
            .into_iter()
            .zip(caches_of!(candle_nn, device))
        {
            for (step, len) in LENGTHS.into_iter().enumerate() {
                let [k, v] = entries(step, len, device);
                for (got, expected) in ours(&k, &v)?.iter().zip(stock(&k, &v)?) {
                    assert!(!got.track_op());
                    assert_eq!(
                        (got.dims(), values(got)),
                        (expected.dims(), values(&expected))
                    );
                }
            }
        }
    }
    Ok(())
}

#[test]
fn every_tracked_entry_gets_its_gradient_even_after_later_appends() -> Result<()> {
    // Each append is tracked, is untracked, or is under `no_grad`.
    for (device, kinds) in devices()
        .iter()
        .flat_map(|d| [b"ttttttt", b"tutntut", b"utnuuun"].map(|k| (d, k)))
    {
        for (mut ours, mut stock) in caches_of!(candle_fused, device)
            .into_iter()
            .zip(caches_of!(candle_nn, device))
        {
            let (mut views, mut leaves, mut others) = (Vec::new(), Vec::new(), Vec::new());
            for (step, (len, kind)) in LENGTHS.into_iter().zip(kinds).enumerate() {
                let [k, v] = entries(step, len, device);
                let expected: Vec<_> = stock(&k, &v)?.iter().map(values).collect();
                let tracked = [variable(&k), variable(&v)];
                let got = match kind {
                    b't' => ours(&tracked[0], &tracked[1])?,
                    b'u' => ours(&k, &v)?,
                    _ => no_grad(|| ours(&tracked[0], &tracked[1]))?,
                };
                assert!(got.iter().map(values).eq(expected.clone()));
                if *kind == b'n' {
                    assert!(!got[0].track_op());
                    others.extend(tracked);
                    continue;
                }
                leaves.extend(tracked.into_iter().filter(|_| *kind == b't'));
                views.extend(got.into_iter().zip(expected));
            }
            for (view, expected) in &views {
                // A view without tracked entries is a live buffer, as in candle-nn.
                let holds = |leaf: &&Tensor| values(leaf).iter().any(|v| expected.contains(v));
                if !leaves.iter().any(|leaf| holds(&leaf)) {
                    continue;
                }
                assert_eq!(&values(view), expected);
                // Values are distinct, so half the gradient of the square is the entry itself
                // wherever the view holds it.
                let gradients = (view.sqr()? * 0.5)?.backward()?;
                for leaf in leaves.iter().filter(holds) {
                    let kept = |v: f64| if expected.contains(&v) { v } else { 0.0 };
                    let kept: Vec<_> = values(leaf).into_iter().map(kept).collect();
                    assert_close(gradients.get(leaf).unwrap(), &kept, 0.0);
                }
                assert!(others.iter().all(|other| gradients.get(other).is_none()));
            }
        }
    }
    Ok(())
}

#[test]
fn a_cache_that_is_cut_detached_or_reset_keeps_what_is_left() -> Result<()> {
    let (w, mut cache) = (
        variable(&Tensor::new(&[5f32], &Device::Cpu)?),
        ConcatKvCache::new(0),
    );
    cache.append(&w, &w)?;
    assert_close(&gradient(&cache.append(&w, &w)?.0, &w), &[2.0], 0.0);
    *cache.k_mut().unwrap() = cache.k().unwrap().narrow(0, 0, 1)?;
    *cache.v_mut().unwrap() = cache.v().unwrap().detach();
    let (keys, held_values) = cache.append(&w, &w)?;
    assert_eq!((keys.dims(), held_values.dims()), (&[2][..], &[3][..]));
    assert_close(&gradient(&keys, &w), &[2.0], 0.0);
    assert_close(&gradient(&held_values, &w), &[1.0], 0.0);
    cache.reset();
    assert!(!cache.append(&w.detach(), &w.detach())?.0.track_op());
    Ok(())
}
