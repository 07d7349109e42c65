//! An error names the operator, the argument, what was expected and what came.

use candle_core::{DType, Device, Result, Tensor};
use candle_fused::{AttentionOptions, backward, check_indices, forward, ops};

use super::case::Spec;
use super::{ALL, with_every_dtype};
use crate::support::{assert_error, devices, values};

#[test]
fn tensors_that_do_not_fit() -> Result<()> {
    for device in devices() {
        let zeros = |dims: &[usize]| Tensor::zeros(dims, DType::F32, device).unwrap();
        let (q, k) = (zeros(&[2, 3, 4, 8]), zeros(&[2, 5, 2, 8]));
        let refused = |[q, k, v]: [&Tensor; 3], message| {
            assert_error(
                ops::attention(q, k, v, 1.0, true),
                &["attention: ", message],
            )
        };
        refused(
            [&zeros(&[3, 4, 8]), &k, &k],
            "q must have rank 4, got shape [3, 4, 8]",
        );
        refused([&q, &k, &zeros(&[])], "v must have rank 4");
        refused(
            [&q.to_dtype(DType::U32)?, &k, &k],
            "q must have a float dtype, got u32",
        );
        refused(
            [&q, &zeros(&[1, 5, 2, 8]), &k],
            "k must have shape [2, 5, 2, 8], got [1, 5, 2, 8]",
        );
        refused(
            [&q, &zeros(&[2, 5, 2, 16]), &k],
            "k must have shape [2, 5, 2, 8]",
        );
        refused(
            [&q, &k, &zeros(&[2, 6, 2, 8])],
            "v must have shape [2, 5, 2, 8]",
        );
        refused(
            [&q, &k, &k.to_dtype(DType::F16)?],
            "v must have dtype f32, got f16",
        );
        for heads in [0, 3] {
            let k = zeros(&[2, 5, heads, 8]);
            refused(
                [&q, &k, &k],
                "k must have a number of heads that divides q's 4",
            );
        }
        if device.is_cuda() {
            refused(
                [&q, &k.to_device(&Device::Cpu)?, &k],
                "k must be on the device of q",
            );
        }

        let options = AttentionOptions::new(1.0);
        let (y, lse) = forward::attention(&q, &k, &k, &options)?;
        let backward = |dy, y, lse| backward::attention(dy, &q, &k, &k, y, lse, &options, ALL);
        assert_error(backward(&k, &y, &lse), &["dy must have shape [2, 3, 4, 8]"]);
        assert_error(
            backward(&y, &k, &lse),
            &[": y must have shape [2, 3, 4, 8]"],
        );
        assert_error(backward(&y, &y, &y), &["lse must have shape [2, 4, 3]"]);

        let packed = |dims: &[usize], heads, kv_heads| {
            ops::attention_qkv(&zeros(dims), heads, kv_heads, &options)
        };
        for dims in [&[2, 3, 33][..], &[2, 3, 5, 8], &[3, 32]] {
            assert_error(
                packed(dims, 2, 1),
                &["attention_qkv: qkv must have shape [batch, tokens, 4, head size]"],
            );
        }
        for (heads, kv_heads) in [(3, 2), (0, 1), (2, 0)] {
            assert_error(
                packed(&[2, 3, 28], heads, kv_heads),
                &["heads must be a positive multiple of kv_heads"],
            );
        }
        assert_error(
            packed(&[2, 3, 28], usize::MAX, usize::MAX),
            &["qkv must have shape"],
        );
    }
    Ok(())
}

#[test]
fn options_that_do_not_fit() -> Result<()> {
    for device in devices() {
        let zeros = |dims: &[usize], dtype| Tensor::zeros(dims, dtype, device).unwrap();
        let (plain, offsets) = (|| AttentionOptions::new(1.0), || zeros(&[2], DType::U32));
        let wrong = [
            (
                1,
                AttentionOptions::new(f32::NAN),
                "scale must be finite, got NaN",
            ),
            (1, plain().with_soft_cap(0.0), "soft_cap must be between"),
            (
                1,
                plain().with_soft_cap(f64::INFINITY),
                "soft_cap must be between",
            ),
            (
                1,
                plain().with_key_mask(zeros(&[3], DType::U8)),
                "key_mask must have shape [1, 3], got [3]",
            ),
            (
                1,
                plain().with_key_mask(zeros(&[1, 3], DType::F32)),
                "key_mask must have dtype u8, u32 or i64, got f32",
            ),
            (
                2,
                plain().with_offsets(offsets(), offsets()),
                "the batch must be 1 for packed sequences, got 2",
            ),
            (
                1,
                plain().with_offsets(zeros(&[0], DType::U32), offsets()),
                "the queries' offsets must have shape [sequences + 1]",
            ),
            (
                1,
                plain().with_offsets(offsets(), zeros(&[3], DType::U32)),
                "the keys' offsets must have shape [2], got [3]",
            ),
            (
                1,
                plain().with_offsets(zeros(&[2], DType::I64), offsets()),
                "offsets must have dtype u32, got i64",
            ),
            (
                1,
                plain().with_additive_mask(zeros(&[2, 3], DType::F32)),
                "additive_mask must broadcast to [1, 2, 3, 3], got shape [2, 3]",
            ),
            (
                1,
                plain().with_additive_mask(zeros(&[3, 3], DType::U8)),
                "additive_mask must have dtype f32, got u8",
            ),
        ];
        for (batch, options, message) in wrong {
            let q = zeros(&[batch, 3, 2, 8], DType::F32);
            assert_error(
                ops::attention_with(&q, &q, &q, &options),
                &["attention: ", message],
            );
        }
    }
    Ok(())
}

#[test]
fn bad_offsets() -> Result<()> {
    for (dtype, device) in with_every_dtype() {
        let good = vec![0, 50, 100, 150];
        let wrong = [
            (
                [vec![0, 90, 80, 150], good.clone()],
                "the queries' offsets must be in 90..151, got 80 at position 2",
            ),
            (
                [good.clone(), vec![0, 50, 100, u32::MAX]],
                "the keys' offsets must be in 100..151, got 4294967295 at position 3",
            ),
        ];
        for (offsets, message) in wrong {
            let case = Spec {
                offsets: Some(offsets),
                ..Spec::new([1, 150, 150], [2, 1, 16])
            }
            .case(dtype, &device);
            if device.is_cpu() || dtype == DType::F64 {
                let [q, k, v, _] = &case.tensors;
                assert_error(
                    ops::attention_with(q, k, v, &case.options),
                    &["attention: ", message],
                );
            } else {
                let (y, _, gradients) = case.run(ALL);
                assert!(
                    gradients
                        .iter()
                        .flatten()
                        .chain([&y])
                        .flat_map(values)
                        .all(f64::is_nan)
                );
                assert_error(check_indices(&device), &["attention: ", message]);
            }
        }
        Spec {
            offsets: Some([good.clone(), good]),
            ..Spec::new([1, 150, 150], [2, 1, 16])
        }
        .case(dtype, &device)
        .check(ALL);
        check_indices(&device)?;
    }
    Ok(())
}
