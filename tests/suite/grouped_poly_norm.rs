//! PolyNorm with a weight and bias for each group, against that of each group alone in f64.

use candle_core::{DType, Device, Result, Tensor};
use candle_fused::{backward, check_indices, forward, ops};

use crate::sublayer::case::{distance, rounding};
use crate::support::{ALL_DTYPES, assert_error, own_devices, random, values, variable};

const EPS: f32 = 1e-5;

/// The gate, up, the weight, the bias and `dy`.
fn arguments(
    [rows, width]: [usize; 2],
    groups: usize,
    dtype: DType,
    device: &Device,
) -> [Tensor; 5] {
    let shapes = [
        (rows, width),
        (rows, width),
        (groups, 3),
        (groups, 1),
        (rows, width),
    ];
    std::array::from_fn(|i| random(i as u64, shapes[i], dtype, device))
}

/// The output, and the four gradients.
fn group_by_group(arguments: &[Tensor; 5], ends: &[u32]) -> Result<Vec<Vec<f64>>> {
    let wide = |t: &Tensor| {
        variable(
            &t.to_device(&Device::Cpu)
                .unwrap()
                .to_dtype(DType::F64)
                .unwrap(),
        )
    };
    let [gate, up, weight, bias, dy] = arguments.each_ref().map(wide);
    let (mut start, mut parts) = (0, Vec::new());
    for (group, &end) in ends.iter().enumerate() {
        let rows = |all: &Tensor| all.narrow(0, start, end as usize - start);
        if end as usize > start {
            parts.push(ops::poly_norm_mul(
                &rows(&gate)?,
                &rows(&up)?,
                &weight.get(group)?,
                &bias.get(group)?,
                EPS,
            )?);
        }
        start = end as usize;
    }
    let y = Tensor::cat(&parts, 0)?.pad_with_zeros(0, 0, gate.dim(0)? - start)?;
    let gradients = (&y * dy)?.backward()?;
    let of_inputs = [gate, up, weight, bias].map(|input| values(gradients.get(&input).unwrap()));
    Ok([values(&y)].into_iter().chain(of_inputs).collect())
}

#[test]
fn each_group_has_its_own_coefficients() -> Result<()> {
    let many: Vec<u32> = (1..=130).map(|group| group * group / 60).collect();
    for device in &own_devices() {
        for (dims, ends) in [
            ([9, 64], &[0, 4, 4, 9][..]),
            ([40, 8], &[7, 8, 33]),
            ([12, 77], &[12]),
            ([285, 768], &many),
            ([700, 24], &[1, 700, 700]),
            ([5, 2600], &[2, 4]),
        ] {
            for dtype in ALL_DTYPES {
                let all = arguments(dims, ends.len(), dtype, device);
                let exact = group_by_group(&all, ends)?;
                let ([gate, up, weight, bias, dy], ends) =
                    (all.each_ref().map(variable), Tensor::new(ends, device)?);
                let y = ops::grouped_poly_norm_mul(&gate, &up, &weight, &bias, &ends, EPS)?;
                let gradients = (&y * &dy)?.backward()?;
                let stats =
                    forward::grouped_poly_norm_mul(&gate, &up, &weight, &bias, &ends, EPS)?.1;
                let by_hand = backward::grouped_poly_norm_mul(
                    &dy, &gate, &up, &weight, &bias, &ends, &stats, EPS, [true; 4],
                )?;
                let in_graph =
                    [&gate, &up, &weight, &bias].map(|input| gradients.get(input).unwrap());
                let got = [&y]
                    .into_iter()
                    .chain(in_graph)
                    .chain(by_hand.iter().flatten());
                for (index, (got, exact)) in got.zip(exact.iter().chain(&exact[1..])).enumerate() {
                    let (error, most) = (distance(&values(got), exact), rounding(dtype) + 1e-5);
                    assert!(
                        error < most,
                        "{index}: {error}; {dims:?} {dtype:?} {device:?}"
                    );
                }
            }
        }
    }
    Ok(())
}

#[test]
fn rows_in_no_group_give_zeros_whatever_they_hold() -> Result<()> {
    for device in &own_devices() {
        for dtype in ALL_DTYPES {
            let [gate, _, weight, bias, _] = arguments([3, 16], 2, dtype, device);
            let inputs = [&(gate * f64::NAN)?, &weight, &bias].map(variable);
            let ([gate, weight, bias], ends) = (&inputs, Tensor::new(&[0u32, 0], device)?);
            let y = ops::grouped_poly_norm_mul(gate, gate, weight, bias, &ends, EPS)?;
            let gradients = y.backward()?;
            for result in inputs
                .iter()
                .map(|input| gradients.get(input).unwrap())
                .chain([&y])
            {
                assert!(
                    values(result).iter().all(|&value| value == 0.0),
                    "{dtype:?}"
                );
            }
        }
    }
    Ok(())
}

#[test]
fn bad_ends_and_shapes_are_named() -> Result<()> {
    for device in &own_devices() {
        let [gate, up, weight, bias, _] = arguments([6, 16], 3, DType::F32, device);
        let call = |weight: &Tensor, ends: &Tensor| {
            ops::grouped_poly_norm_mul(&gate, &up, weight, &bias, ends, EPS)
        };
        for (ends, expected) in [
            ([4u32, 2, 9], "got 2 at position 1"),
            ([1, 2, 7], "got 7 at position 2"),
        ] {
            let outcome = call(&weight, &Tensor::new(&ends, device)?).and_then(|y| {
                assert!(values(&y).iter().all(|value| value.is_nan()));
                check_indices(device)
            });
            assert_error(outcome, &["grouped_poly_norm_mul", "ends", expected]);
        }
        assert_error(
            call(&weight, &Tensor::new(&[1i64, 2, 6], device)?),
            &["ends", "u32"],
        );
        assert_error(
            call(&weight, &Tensor::new(&[1u32, 6], device)?),
            &["weight", "[2, 3]", "[3, 3]"],
        );
    }
    Ok(())
}
