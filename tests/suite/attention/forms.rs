//! Other layouts of the same numbers give the same bits.

use candle_core::{DType, Result, Tensor};
use candle_fused::{backward, forward, ops};

use super::case::{Case, Spec};
use super::{ALL, with_every_dtype, with_kernels};
use crate::operators::views;
use crate::sampling::{is_left_out, thinned};
use crate::support::{assert_close, gradient, values, variable};

#[test]
fn any_layout_of_any_tensor() -> Result<()> {
    for (dtype, device) in thinned(with_kernels(), 3) {
        for (tokens, heads) in [([2, 70, 67], [4, 2, 16]), ([1, 1, 1], [1, 1, 72])] {
            let plain = Spec::new(tokens, heads).case(dtype, device);
            for i in 0..4 {
                let one_token = plain.tensors[i]
                    .narrow(1, 0, 1)?
                    .broadcast_as(plain.tensors[i].shape())?;
                for view in views(&plain.tensors[i])?.into_iter().chain([one_token]) {
                    if is_left_out((dtype, i, view.stride())) {
                        continue;
                    }
                    let [mut case, mut copy] = [plain.clone(), plain.clone()];
                    (copy.tensors[i], case.tensors[i]) = (view.force_contiguous()?, view);
                    assert!(
                        case.results() == copy.results(),
                        "{i}: {:?}",
                        case.tensors[i].layout()
                    );
                }
            }
            let ([q, k, v, dy], (y, lse, expected)) = (&plain.tensors, plain.run(ALL));
            let same = |of: &Tensor| {
                views(of)
                    .unwrap()
                    .into_iter()
                    .filter(|view| values(view) == values(of))
                    .collect::<Vec<_>>()
            };
            for (y, lse) in same(&y).iter().zip(same(&lse).iter().cycle()) {
                let got = backward::attention(dy, q, k, v, y, lse, &plain.options, ALL)?;
                assert_eq!(
                    got.map(|g| values(&g.unwrap())),
                    expected.clone().map(|g| values(&g.unwrap()))
                );
            }
        }
    }
    Ok(())
}

#[test]
fn key_masks_of_any_integer_dtype_and_layout() -> Result<()> {
    for (dtype, device) in thinned(with_every_dtype(), 4) {
        let spec = Spec {
            kept: Some([1, 0, 7].repeat(4)),
            ..Spec::new([2, 6, 6], [2, 1, 8])
        };
        let mut case = spec.case(dtype, &device);
        case.check(ALL);
        let expected = case.results();
        let wide = Tensor::new(&[256i64, 0, -1, 1, 0, 1 << 40], &device)?;
        for mask in [
            Tensor::new(&[256u32, 0, 1, 1, 0, 1], &device)?,
            wide.ne(0i64)?,
            wide,
        ] {
            case.options.key_mask = Some(mask.broadcast_as((2, 6))?);
            assert!(case.results() == expected);
        }
    }
    Ok(())
}

/// The output and the gradients. The composed path's bits may depend on the layout.
fn expected_of(case: &Case) -> (Tensor, [Tensor; 3], f64) {
    let (y, _, gradients) = case.run(ALL);
    let tolerance = if y.dtype() == DType::F64 { 1e-13 } else { 0.0 };
    (y, gradients.map(Option::unwrap), tolerance)
}

#[test]
fn a_packed_projection_gets_one_gradient() -> Result<()> {
    for (dtype, device) in thinned(with_every_dtype(), 4) {
        for heads @ [count, kv_count, _] in [[6, 2, 16], [2, 2, 72]] {
            let case = Spec {
                window: Some((40, 0)),
                ..Spec::new([2, 70, 70], heads)
            }
            .case(dtype, &device);
            let (y, gradients, tolerance) = expected_of(&case);
            for last_axis in [2, 3] {
                let shaped = |tensor: &Tensor| tensor.contiguous()?.flatten_from(last_axis);
                let (qkv, dy) = (
                    variable(&shaped(&Tensor::cat(&case.tensors[..3], 2)?)?),
                    shaped(&case.tensors[3])?,
                );
                let (direct, lse) = forward::attention_qkv(&qkv, count, kv_count, &case.options)?;
                let dqkv = backward::attention_qkv(
                    &dy,
                    &qkv,
                    &direct,
                    &lse,
                    count,
                    kv_count,
                    &case.options,
                )?;
                let tracked = ops::attention_qkv(&qkv, count, kv_count, &case.options)?;
                for (got, dqkv) in [
                    (direct, dqkv),
                    (tracked.clone(), gradient(&(tracked * &dy)?, &qkv)),
                ] {
                    assert_eq!((got.dims(), dqkv.dims()), (dy.dims(), qkv.dims()));
                    assert_close(&got, &values(&y), tolerance);
                    assert_close(&dqkv, &values(&Tensor::cat(&gradients, 2)?), tolerance);
                }
            }
        }
    }
    Ok(())
}

#[test]
fn sdpa_has_its_heads_first() -> Result<()> {
    for (dtype, device) in thinned(with_every_dtype(), 4) {
        for (causal, cap, is_masked) in [
            (true, None, false),
            (false, Some(2.0), false),
            (false, None, true),
        ] {
            let mut case = Spec {
                causal,
                cap,
                ..Spec::new([2, 66, 70], [4, 2, 16])
            }
            .case(dtype, &device);
            case.options.additive_mask =
                is_masked.then(|| crate::support::random(7, (66, 70), dtype, &device));
            let (y, gradients, tolerance) = expected_of(&case);
            let [q, k, v, dy] = case
                .tensors
                .each_ref()
                .map(|t| variable(&t.transpose(1, 2).unwrap()));
            let (mask, cap) = (
                case.options.additive_mask.as_ref(),
                cap.unwrap_or(1.0) as f32,
            );
            let sdpa = |q: &Tensor, k: &Tensor, v: &Tensor| {
                ops::sdpa(q, k, v, mask, causal, case.spec.scale, cap)
            };
            let (got, untracked) = (
                sdpa(&q, &k, &v)?,
                sdpa(&q.detach(), &k.detach(), &v.detach())?,
            );
            assert!(got.is_contiguous() && !untracked.track_op());
            let store = (&got * dy.detach())?.backward()?;
            let results = [&q, &k, &v]
                .map(|leaf| store.get(leaf).unwrap())
                .into_iter()
                .chain([&got, &untracked]);
            for (got, expected) in results.zip(gradients.iter().chain([&y, &y])) {
                assert_close(&got.transpose(1, 2)?, &values(expected), tolerance);
            }
        }
    }
    Ok(())
}
