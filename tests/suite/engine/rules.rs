//! Each of candle's ops gives the values and gradients that PyTorch recorded, ties and kinks included.

use std::collections::BTreeMap;

use candle_core::{DType, Device, IndexOp, Result, Shape, Tensor};
use serde::Deserialize;

use crate::support::{
    ALL_DTYPES, KERNEL_DTYPES, assert_close, gradient, own_devices, tensor, values, variable,
};

type Case = (&'static str, fn(&Tensor, &Tensor) -> Result<Tensor>);

fn picks(like: &Tensor) -> Result<Tensor> {
    Tensor::new(&[3u32, 0, 3, 1], like.device())
}

fn spread(like: &Tensor) -> Result<Tensor> {
    Tensor::new(
        &[[1i64, 1, 0, 3], [2, 0, 0, 0], [3, 2, 1, 1]],
        like.device(),
    )
}

const MATRICES: &[Case] = &[
    ("add", |a, b| a + b),
    ("sub", |a, b| a - b),
    ("mul", |a, b| a * b),
    ("square by mul", |a, _| a * a),
    ("div", |a, b| a / (b + 4.0)?),
    ("maximum", |a, b| a.maximum(b)),
    ("minimum", |a, b| a.minimum(b)),
    ("clamp", |a, _| a.clamp(-0.5, 0.5)),
    ("exp", |a, _| a.exp()),
    ("log", |a, _| (a + 2.0)?.log()),
    ("sin", |a, _| a.sin()),
    ("cos", |a, _| a.cos()),
    ("abs", |a, _| a.abs()),
    ("neg", |a, _| a.neg()),
    ("recip", |a, _| (a + 2.0)?.recip()),
    ("sqr", |a, _| a.sqr()),
    ("sqrt", |a, _| (a + 2.0)?.sqrt()),
    ("gelu", |a, _| a.gelu()),
    ("gelu_erf", |a, _| a.gelu_erf()),
    ("erf", |a, _| a.erf()),
    ("relu", |a, _| a.relu()),
    ("silu", |a, _| a.silu()),
    ("tanh", |a, _| a.tanh()),
    ("floor", |a, _| a.floor()),
    ("ceil", |a, _| a.ceil()),
    ("round", |a, _| (a + 0.25)?.round()),
    ("sign", |a, _| a.sign()),
    ("elu", |a, _| a.elu(0.5)),
    ("powf", |a, _| a.powf(3.0)),
    ("powf of 0", |a, _| a.powf(0.0)),
    ("affine", |a, _| a.affine(-3.0, 1.0)),
    ("affine of 0", |a, _| a.affine(0.0, 1.0)),
    ("cmp", |a, b| a.ge(b)?.to_dtype(a.dtype())? * a),
    ("where_cond", |a, b| a.lt(b)?.where_cond(a, b)),
    ("sum", |a, _| a.sum(0)),
    ("sum_all", |a, _| a.sum_all()),
    ("mean", |a, _| a.mean_keepdim(1)),
    ("max", |a, _| a.max(1)),
    ("min", |a, _| a.min_keepdim(0)),
    ("argmax", |a, _| {
        let ramp = tensor(&[0.0, 0.0625, 0.125, 0.1875], 4, a.dtype(), a.device());
        a.gather(&a.broadcast_add(&ramp)?.argmax_keepdim(1)?, 1)
    }),
    ("matmul", |a, b| a.matmul(&b.t()?)? * 0.125),
    ("matmul of a broadcast", |a, b| {
        a.reshape((2, 2, 3))?
            .t()?
            .matmul(&b.i(..2)?.broadcast_left(2)?)
    }),
    ("gather", |a, _| a.gather(&spread(a)?, 1)),
    ("gather of a part", |a, _| {
        a.reshape((2, 3, 2))?
            .gather(&Tensor::new(&[[[1u8], [1]], [[0], [0]]], a.device())?, 2)
    }),
    ("scatter", |a, b| {
        let distinct = Tensor::new(&[[1u32, 3], [2, 0], [0, 1]], a.device())?;
        a.scatter(&distinct, &b.i((.., ..2))?.contiguous()?, 1)
    }),
    ("scatter_add", |a, b| a.scatter_add(&spread(a)?, b, 1)),
    ("index_select", |a, _| a.index_select(&picks(a)?, 1)),
    ("index_add", |a, b| a.index_add(&picks(a)?, b, 1)),
    ("cat", |a, b| Tensor::cat(&[a, &b.i((.., ..1))?, a], 1)),
    ("to_dtype", |a, b| {
        a.to_dtype(DType::F16)?
            .to_dtype(DType::F64)?
            .to_dtype(a.dtype())?
            * b
    }),
    ("to_device", |a, b| {
        a.to_device(&Device::Cpu)?.to_device(a.device())? * b
    }),
    ("copy", |a, _| a.t()?.copy()?.contiguous()),
    ("broadcast", |a, b| {
        a.unsqueeze(1)?.broadcast_mul(&b.i((.., ..1))?)
    }),
    ("narrow", |a, _| {
        let halves = ((a.i((.., ..2))? * 2.0)? + a.i((.., 2..))?)?;
        (halves + a.i((.., 1..3))?)?.broadcast_add(&a.i((1..2, ..2))?)
    }),
    ("slice_scatter", |a, b| {
        a.slice_scatter(&b.i((.., ..2))?, 1, 1)
    }),
    ("reshape", |a, _| (a.t()? * 0.5)?.reshape((2, 6))),
    ("permute", |a, _| a.reshape((3, 2, 2))?.permute((2, 0, 1))),
    ("unfold", |a, _| a.unfold(0, 2, 1)),
    ("nine uses", |a, b| {
        (0..9).try_fold(a.zeros_like()?, |sum, i| sum + ((a * b)? * f64::from(i))?)
    }),
];

const IMAGES: &[Case] = &[
    ("conv1d", |x, w| {
        x.i((.., .., 0))?.conv1d(&w.i((.., .., 0))?, 1, 2, 1, 2)
    }),
    ("conv2d", |x, w| x.conv2d(w, 1, 2, 1, 2)),
    ("conv_transpose1d", |x, w| {
        x.i((.., .., 0))?
            .conv_transpose1d(&w.i((.., .., 0))?, 1, 1, 2, 1, 2)
    }),
    ("conv_transpose2d", |x, w| x.conv_transpose2d(w, 2, 1, 2, 1)),
    ("avg_pool2d", |x, _| x.avg_pool2d((1, 2))),
    ("avg_pool2d that overlaps", |x, _| {
        x.avg_pool2d_with_stride(3, 2)
    }),
    ("max_pool2d", |x, _| x.max_pool2d(2)),
    ("max_pool2d that overlaps", |x, _| {
        x.max_pool2d_with_stride(3, 2)
    }),
    ("upsample_nearest1d", |x, _| {
        x.i((.., .., .., 0))?.upsample_nearest1d(6)
    }),
    ("upsample_nearest2d", |x, _| {
        x.upsample_nearest2d(6, 10)?
            .broadcast_add(&x.i((.., .., ..1, ..1))?)
    }),
    ("upsample_bilinear2d", |x, _| {
        x.upsample_bilinear2d(3, 7, true)
    }),
    ("upsample_bilinear2d by scale", |x, _| {
        x.upsample_bilinear2d_with_scale(0.8, 1.5, false)
    }),
];

#[derive(Deserialize)]
struct Recorded {
    dims: Vec<usize>,
    y: Vec<f64>,
    gradients: [Option<Vec<f64>>; 2],
}

/// As in tests/fixtures/engine/make.py.
fn pattern(dims: &[usize], step: usize, dtype: DType, device: &Device) -> Tensor {
    let at = |i: usize| (((i * i * step + i / 3) % 7) as f32 - 3.0) / 2.0;
    tensor(
        &Vec::from_iter((0..Shape::from(dims).elem_count()).map(at)),
        dims,
        dtype,
        device,
    )
}

fn assert_recorded(got: &Tensor, expected: &[f64], label: &str) {
    let unit = match got.dtype() {
        DType::F64 => 1e-11,
        DType::F32 => 1e-6,
        DType::F16 => 2e-3,
        _ => 1.6e-2,
    };
    let (got, size) = (
        values(got),
        expected.iter().fold(0.0, |most: f64, v| most.max(v.abs())),
    );
    let is_close = got.len() == expected.len()
        && got
            .iter()
            .zip(expected)
            .all(|(g, e)| (g - e).abs() <= unit * size);
    assert!(is_close, "{label}: {got:?} is not {expected:?}");
}

#[test]
fn every_op_agrees_with_pytorch() -> Result<()> {
    let recorded: BTreeMap<String, Recorded> =
        serde_json::from_str(include_str!("../../fixtures/engine/rules.json")).unwrap();
    assert_eq!(recorded.len(), MATRICES.len() + IMAGES.len());
    let matrices = MATRICES.iter().map(|case| (case, [&[3, 4][..], &[3, 4]]));
    let images = IMAGES
        .iter()
        .map(|case| (case, [&[2, 4, 4, 5][..], &[4, 2, 3, 3]]));
    let devices = own_devices();
    for ((name, function), dims) in matrices.chain(images) {
        for (device, dtype) in devices
            .iter()
            .flat_map(|device| ALL_DTYPES.map(|dtype| (device, dtype)))
        {
            // A frozen input is an activation too, whose values the graph may drop.
            for tracked in [[true, true], [true, false], [false, true]] {
                let (expected, label) = (
                    &recorded[*name],
                    format!("{name} {dtype:?} {device:?} {tracked:?}"),
                );
                let leaf = |i: usize| {
                    let values = pattern(dims[i], 1 + 2 * i, dtype, device);
                    if tracked[i] {
                        variable(&values)
                    } else {
                        values
                    }
                };
                let leaves = [leaf(0), leaf(1)];
                let y = function(&leaves[0].copy()?, &leaves[1].copy()?).expect(&label);
                assert_eq!(
                    (y.dims(), y.dtype()),
                    (&expected.dims[..], dtype),
                    "{label}"
                );
                assert_recorded(&y, &expected.y, &label);
                let dy = (pattern(y.dims(), 2, dtype, device) + 0.25)?;
                let store = (y * dy)?.backward().expect(&label);
                for (i, leaf) in leaves.iter().enumerate() {
                    match (
                        store.get(leaf),
                        expected.gradients[i].as_ref().filter(|_| tracked[i]),
                    ) {
                        (Some(got), Some(expected)) => assert_recorded(got, expected, &label),
                        (got, expected) => assert!(got.is_none() && expected.is_none(), "{label}"),
                    }
                }
            }
        }
    }
    Ok(())
}

#[test]
fn many_terms_are_summed_in_f32() -> Result<()> {
    for device in &own_devices() {
        let x = variable(&tensor(&[1.0], (1, 1), DType::BF16, device));
        let (activation, ids) = (x.copy()?, Tensor::zeros(4096, DType::U32, device)?);
        let uses = (0..4096)
            .map(|_| activation.copy())
            .collect::<Result<Vec<_>>>()?;
        let slices = vec![x.broadcast_as((2, 1))?.copy()?.narrow(0, 1, 1)?; 4096];
        for y in [
            x.index_select(&ids, 0)?,
            x.gather(&ids.unsqueeze(0)?, 1)?,
            x.broadcast_as((4096, 1))?,
            Tensor::cat(&uses, 0)?,
            Tensor::cat(&slices, 0)?,
        ] {
            assert_close(&gradient(&y, &x), &[4096.0], 0.0);
        }
        let (zero, ones) = (
            x.zeros_like()?,
            Tensor::ones((4096, 1), DType::BF16, device)?,
        );
        assert_close(&zero.index_add(&ids, &ones, 0)?, &[4096.0], 0.0);
        assert_close(
            &zero.scatter_add(&ids.unsqueeze(1)?, &ones, 0)?,
            &[4096.0],
            0.0,
        );
    }
    Ok(())
}

#[test]
fn half_precision_overflows_only_where_the_result_does() -> Result<()> {
    for device in &own_devices() {
        let x = variable(&tensor(&[50.0, -50.0], 2, DType::F16, device));
        for y in [x.gelu()?, x.gelu_erf()?, x.silu()?] {
            assert_close(&gradient(&y, &x), &[1.0, 0.0], 0.0);
        }
        assert_close(&x.abs()?.broadcast_as((4096, 2))?.mean_all()?, &[50.0], 0.0);
        // The scale comes first in the backward pass: 0.01 * 100 * 1000 fits, where 100 * 1000 does not.
        let large = |value| tensor(&[value; 2], 2, DType::F16, device);
        let y = (((&x * large(1000.0))? * 0.01)? * large(100.0))?;
        assert_close(&gradient(&y, &x), &[1000.0; 2], 1.0);
    }
    Ok(())
}

#[test]
fn products_take_any_layout() -> Result<()> {
    for device in &own_devices() {
        for dtype in KERNEL_DTYPES {
            let base = pattern(&[2, 3, 2, 4, 4], 1, dtype, device);
            let layouts = [
                base.clone(),
                base.permute((2, 1, 0, 4, 3))?,
                base.i((0, 0, 0))?.broadcast_as(base.shape())?,
                base.i((.., .., .., ..1))?.broadcast_as(base.shape())?,
            ];
            for (a, b) in layouts
                .iter()
                .flat_map(|a| layouts.iter().map(move |b| (a, b)))
            {
                let terms = a.unsqueeze(5)?.broadcast_mul(&b.unsqueeze(3)?)?;
                assert_close(&a.matmul(b)?, &values(&terms.sum(4)?), 0.0);
            }
        }
    }
    Ok(())
}

#[test]
fn products_of_unaligned_rows_are_exact() -> Result<()> {
    for device in &own_devices() {
        for (i, [rows, columns, k]) in [
            [197usize, 197, 64],
            [70, 64, 197],
            [65, 131, 17],
            [16, 17, 1],
            [131, 24, 150],
        ]
        .into_iter()
        .enumerate()
        {
            let dtype = [DType::BF16, DType::F16][i % 2];
            let batch = 128usize.div_ceil(rows.div_ceil(64) * columns.div_ceil(64));
            let layouts = |rows, columns, step| {
                let stored = pattern(&[batch * rows * columns + 3], step, dtype, device);
                let from = |start| stored.narrow(0, start, batch * rows * columns);
                let by_rows = from(0)?.reshape((batch, rows, columns))?;
                let by_columns = from(0)?.reshape((batch, columns, rows))?.t()?;
                let shifted = from(3)?
                    .reshape(by_rows.shape())?
                    .get(0)?
                    .broadcast_left(batch)?;
                Result::Ok([by_rows, by_columns, shifted])
            };
            for (a, right) in layouts(rows, k, 1)?
                .into_iter()
                .zip(std::iter::repeat(layouts(k, columns, 3)?))
            {
                for b in right {
                    // The sums are exact in f32, so rounding them once gives one right answer.
                    let exact = a.to_dtype(DType::F32)?.matmul(&b.to_dtype(DType::F32)?)?;
                    assert_close(&a.matmul(&b)?, &values(&exact.to_dtype(dtype)?), 0.0);
                }
            }
        }
    }
    Ok(())
}

#[test]
fn an_index_out_of_range_is_named() -> Result<()> {
    for device in &own_devices() {
        let x = pattern(&[2, 3], 1, DType::F32, device);
        let outcome = x.gather(&Tensor::new(&[[3u32], [0]], device)?, 1);
        let outcome = outcome.and_then(|_| candle_fused::check_indices(device));
        crate::support::assert_error(outcome, &["gather", "0..3", "got 3 at position 0"]);
        assert_close(
            &x.gather(&Tensor::new(&[[u32::MAX], [1]], device)?, 1)?,
            &[0.0, 0.0],
            0.0,
        );
    }
    Ok(())
}
