//! The `rope` family against f64 loops and their finite differences.

use candle_core::{DType, Result, Tensor};
use candle_fused::backward;
use candle_fused::rotary_emb::{rope, rope_i, rope_thd};

use crate::support::{
    KERNEL_DTYPES, assert_close, assert_error, devices, finite_differences, gradient, random,
    values, variable,
};

/// Checks `operator`, tracked and not, and the gradient of each of its f32 `inputs`.
fn check(
    inputs: &[Tensor],
    operator: impl Fn(&[Tensor]) -> Result<Tensor>,
    reference: impl Fn(&[Vec<f64>]) -> Vec<f64>,
) -> Result<()> {
    let point: Vec<_> = inputs.iter().map(values).collect();
    assert_close(&operator(inputs)?, &reference(&point), 2e-6);
    let dy = random(50, inputs[0].shape(), DType::F32, inputs[0].device());
    for i in 0..inputs.len() {
        let mut leaves = inputs.to_vec();
        leaves[i] = variable(&inputs[i]);
        let y = operator(&leaves)?;
        assert_close(&y, &reference(&point), 2e-6);
        let weights = values(&dy);
        let expected = finite_differences(&point[i], |moved| {
            let mut point = point.clone();
            point[i] = moved.to_vec();
            reference(&point)
                .iter()
                .zip(&weights)
                .map(|(y, dy)| y * dy)
                .sum()
        });
        assert_close(&gradient(&(y * &dy)?, &leaves[i]), &expected, 1e-5);
    }
    Ok(())
}

type Rope = fn(&Tensor, &Tensor, &Tensor) -> Result<Tensor>;

/// Each with its sequence axis, and whether pairs are adjacent.
const ROPES: [(Rope, usize, bool); 3] = [(rope, 2, false), (rope_i, 2, true), (rope_thd, 1, false)];

#[test]
fn rope_keeps_every_gradient_with_long_and_per_batch_tables() -> Result<()> {
    const DIMS: [usize; 4] = [2, 3, 4, 6];
    const POSITIONS: usize = 5;
    for (function, sequence_axis, adjacent) in ROPES {
        for table in [&[POSITIONS, 3][..], &[2, POSITIONS, 3]] {
            let reference = |inputs: &[Vec<f64>]| {
                let (x, cos, sin) = (&inputs[0], &inputs[1], &inputs[2]);
                let mut y = x.clone();
                for (row, pair) in (0..24).flat_map(|row| (0..3).map(move |pair| (row, pair))) {
                    let index = [row / 12, row / 4 % 3, row % 4];
                    let batch = if table.len() == 3 { index[0] } else { 0 };
                    let angle = (batch * POSITIONS + index[sequence_axis]) * 3 + pair;
                    let (a, b) = if adjacent {
                        (2 * pair, 2 * pair + 1)
                    } else {
                        (pair, pair + 3)
                    };
                    let (a, b) = (6 * row + a, 6 * row + b);
                    y[a] = x[a] * cos[angle] - x[b] * sin[angle];
                    y[b] = x[a] * sin[angle] + x[b] * cos[angle];
                }
                y
            };
            for device in devices() {
                let draw = |seed, dims: &[usize]| random(seed, dims, DType::F32, device);
                for x in [draw(0, &DIMS), draw(0, &[2, 4, 3, 6]).transpose(1, 2)?] {
                    let inputs = [x, draw(1, table), draw(2, table)];
                    check(&inputs, |t| function(&t[0], &t[1], &t[2]), reference)?;
                }
            }
        }
    }
    Ok(())
}

#[test]
fn rope_with_a_broadcast_gradient() -> Result<()> {
    for device in devices() {
        for dtype in KERNEL_DTYPES {
            let x = variable(&random(0, (1, 1, 2, 2), dtype, device));
            let sin = Tensor::ones((2, 1), dtype, device)?;
            let total = rope(&x, &sin.zeros_like()?, &sin)?.sum_all()?;
            assert_close(&gradient(&total, &x), &[1.0, -1.0, 1.0, -1.0], 0.0);
            let dy = Tensor::ones((), dtype, device)?.broadcast_as(x.shape())?;
            assert_close(
                &backward::rope(&dy, &sin.zeros_like()?, &sin)?,
                &[1.0, -1.0, 1.0, -1.0],
                0.0,
            );
        }
    }
    Ok(())
}

#[test]
fn tables_of_any_dtype_and_layout_give_the_same() -> Result<()> {
    for (device, dtype) in devices()
        .iter()
        .flat_map(|device| KERNEL_DTYPES.map(|dtype| (device, dtype)))
    {
        let x = random(0, (2, 5, 5, 32), dtype, device);
        let wide = random(1, (2, 6, 40), dtype, device);
        let tables = [
            wide.narrow(2, 8, 16)?,
            wide.narrow(2, 1, 16)?,
            wide.get(1)?.narrow(1, 0, 16)?.broadcast_left(2)?,
            random(2, (16, 7), dtype, device).t()?,
        ];
        for ((function, ..), i) in ROPES
            .into_iter()
            .flat_map(|rope| (0..4).map(move |i| (rope, i)))
        {
            let plain = |table: &Tensor| table.to_dtype(DType::F32)?.force_contiguous();
            let (cos, sin) = (&tables[i], &tables[(i + 2) % 4]);
            let expected = values(&function(&x, &plain(cos)?, &plain(sin)?)?);
            assert_close(&function(&x, cos, sin)?, &expected, 0.0);
            assert_close(&function(&x, &plain(cos)?, sin)?, &expected, 0.0);
        }
    }
    Ok(())
}

#[test]
fn rope_refuses_tables_that_do_not_fit() {
    for device in devices() {
        let draw = |dims: &[usize]| random(0, dims, DType::F32, device);
        let (x, good) = (draw(&[2, 4, 4, 6]), draw(&[4, 3]));
        for (function, ..) in ROPES {
            for wrong in [&[3, 3][..], &[4, 6], &[3, 4, 3], &[3]] {
                let got = format!("got {wrong:?}");
                assert_error(
                    function(&x, &good, &draw(wrong)),
                    &["sin must", "[4 or more, 3]", &got],
                );
            }
            assert_error(function(&good, &good, &good), &["xs must have rank 4"]);
        }
    }
}
