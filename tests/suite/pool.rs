//! Pooling and resizing: each kernel's tiles and edges, PyTorch's recorded results, and the errors.

use std::cell::Cell;

use candle_core::{DType, Device, Result, Tensor};
use candle_fused::{PoolOptions, ResizeOptions, ops};
use testkit::records::{Operator, images};
use testkit::reference::pool::Pool::{self, Adaptive, Average, Linear, Max, Nearest};
use testkit::reference::pool::Size::{Of, Times};
use testkit::reference::pool::Sliding;

use crate::harness::{Case, check_all};
use crate::support::{
    KERNEL_DTYPES, assert_close, assert_error, devices, everywhere, gradient, random, tensor,
    values, variable,
};

thread_local!(static POOL: Cell<Pool> = const { Cell::new(Adaptive([1, 1])) });

/// A record's functions capture nothing, so this one's windows are those of the thread's last case.
const ANY: Operator = Operator {
    apply: |a| Ok(vec![POOL.get().apply(a[0].rank() - 2, &a[0])?]),
    backward: |s, _| {
        Ok(vec![Some(POOL.get().backward(
            s.dys[0].rank() - 2,
            &s.dys[0],
            &s.arguments[0],
        )?)])
    },
    reference: |given| POOL.get().reference(given),
    ..images::MAX_POOL
};

/// `None` if the output would be empty.
pub fn case(pool: Pool, dims: &[usize], dtype: DType, device: &Device) -> Option<Case> {
    POOL.set(pool);
    Some(Case {
        operator: &ANY,
        dys: vec![random(1, pool.output_dims(dims)?, dtype, device)],
        arguments: vec![random(0, dims, dtype, device)],
        constants: Vec::new(),
    })
}

/// Many planes to a tile, bands of rows, cut rows, and a long sequence.
const SHAPES: [&[usize]; 5] = [
    &[33, 70, 7, 7],
    &[2, 3, 120, 112],
    &[1, 2, 37, 1101],
    &[1, 2, 9, 1104],
    &[2, 3, 9001],
];

fn check<'a>(cases: impl IntoIterator<Item = (Pool, &'a [usize])>) {
    check_all(cases, &KERNEL_DTYPES, |&(pool, dims), dtype, device| {
        case(pool, dims, dtype, device).unwrap().check(&[true]);
    });
}

fn on_every_shape(pools: &[Pool]) {
    check(
        pools
            .iter()
            .flat_map(|&pool| SHAPES.map(|dims| (pool, dims))),
    );
}

const RAGGED: Sliding = Sliding {
    ceil_mode: true,
    count_include_pad: false,
    ..Sliding::new([4, 5], [3, 2], [3, 1])
};

#[test]
fn tiles_of_max_pooling() {
    let windows = [
        (2, 2, 0),
        (3, 2, 1),
        (3, 2, 0),
        (2, 1, 1),
        (3, 1, 1),
        (2, 5, 0),
    ];
    on_every_shape(
        &windows.map(|(kernel, stride, padding)| Max(Sliding::square(kernel, stride, padding))),
    );
    on_every_shape(&[Max(RAGGED)]);
}

#[test]
fn tiles_of_average_pooling() {
    let windows = [(2, 2, 0), (3, 1, 1), (2, 5, 0)];
    on_every_shape(
        &windows.map(|(kernel, stride, padding)| Average(Sliding::square(kernel, stride, padding))),
    );
    on_every_shape(&[Average(RAGGED), Adaptive([5, 6]), Adaptive([1, 1])]);
}

#[test]
fn tiles_of_resizing() {
    on_every_shape(&[
        Nearest(Times([2.0, 2.0])),
        Nearest(Times([0.3, 1.7])),
        Linear(Times([2.0, 2.0]), false),
        Linear(Times([0.4, 3.0]), true),
        Linear(Times([1.3, 0.2]), false),
    ]);
}

#[test]
fn periodic_windows() {
    let sliding = [(2, 2, 0), (3, 2, 1), (3, 1, 1)]
        .map(|(kernel, stride, padding)| Sliding::square(kernel, stride, padding));
    let uncounted = sliding.map(|windows| {
        Average(Sliding {
            count_include_pad: false,
            ..windows
        })
    });
    let doubled = [Nearest(Times([2.0; 2])), Linear(Times([2.0; 2]), false)];
    // Vectors of each size, in rows of one, two and many; and one, two and many rows and strips.
    let shapes: [&[usize]; 9] = [
        &[1, 3, 2, 2],
        &[2, 3, 1, 4],
        &[2, 3, 4, 8],
        &[2, 3, 6, 6],
        &[3, 2, 34, 28],
        &[2, 2, 16, 48],
        &[2, 3, 4],
        &[2, 3, 22],
        &[3, 7, 264],
    ];
    let pools = [sliding.map(Max), sliding.map(Average), uncounted]
        .concat()
        .into_iter()
        .chain(doubled);
    let cases = pools.flat_map(|pool| shapes.map(|dims| (pool, dims)));
    check(cases.filter(|(pool, dims)| pool.output_dims(dims).is_some()));
}

#[test]
fn windows_too_long_for_a_tile() {
    let wide = Sliding::new([20, 300], [7, 90], [3, 100]);
    check([
        (Max(wide), &[2, 2, 40, 500][..]),
        (Average(wide), &[2, 2, 40, 500]),
        (Max(Sliding::square(150, 150, 0)), &[1, 3, 150, 150]),
        (Adaptive([1, 1]), &[1, 3, 301, 299]),
        (Adaptive([2, 3]), &[1, 2, 700, 31]),
        (Adaptive([40, 700]), &[1, 2, 3, 2]),
        (Nearest(Of([300, 400])), &[1, 2, 1, 1]),
        (Linear(Of([9, 1500]), false), &[1, 2, 2, 3]),
        (Linear(Of([1, 1]), true), &[1, 2, 900, 30]),
    ]);
}

#[test]
fn ties_infinities_and_nans_of_max_pooling() {
    let windows = [
        Sliding::square(2, 2, 0),
        Sliding::square(2, 2, 1),
        Sliding::square(3, 2, 1),
        Sliding::square(3, 1, 1),
        RAGGED,
        Sliding::square(17, 4, 8),
    ];
    let special = [0.0, -0.0, 1.0, -1.0, f32::NEG_INFINITY, f32::NAN];
    let cases = windows
        .into_iter()
        .flat_map(|windows| [0..2, 0..4, 4..5, 0..6].map(|kinds| (windows, kinds)));
    check_all(
        cases,
        &crate::support::ALL_DTYPES,
        |(windows, kinds), dtype, device| {
            for dims in [&[2, 2, 18, 19][..], &[2, 2, 18, 24], &[2, 2, 24]] {
                let mut case = case(Max(*windows), dims, dtype, device).unwrap();
                let pick = |value: &f64| {
                    special[kinds.start + (value.abs() * 97.0) as usize % kinds.len()]
                };
                let x = Vec::from_iter(values(&case.arguments[0]).iter().map(pick));
                case.arguments[0] = tensor(&x, dims, dtype, device);
                case.check(&[true]);
            }
        },
    );
}

#[test]
fn what_candle_gets_wrong() -> Result<()> {
    for (device, dtype) in everywhere() {
        let image = |values: &[f32], rows: usize| {
            variable(&tensor(
                values,
                (1, 1, rows, values.len() / rows),
                dtype,
                device,
            ))
        };
        for (x, dx) in [
            ([1.0, 2.0, 3.0, 4.0], [0.0, 0.0, 0.0, 1.0]),
            ([1.0; 4], [1.0, 0.0, 0.0, 0.0]),
        ] {
            let x = image(&x, 2);
            assert_close(
                &gradient(&ops::max_pool2d(&x, PoolOptions::new([2, 2]))?, &x),
                &dx,
                0.0,
            );
        }
        let x = image(&[1.0, 2.0, 3.0], 1);
        assert_close(
            &gradient(&ops::avg_pool2d(&x, PoolOptions::new([1, 2]))?, &x),
            &[0.5, 0.5, 0.0],
            0.0,
        );
        let x = image(&[1.0; 4], 1);
        let y = ops::upsample_nearest2d(&x, ResizeOptions::new([1, 6]))?;
        assert_close(
            &gradient(&(y.sum_all()? + x.sum_all()?)?, &x),
            &[3.0, 2.0, 3.0, 2.0],
            0.0,
        );
    }
    Ok(())
}

/// tests/fixtures/pool.py recorded them, for inputs and gradients that are waves.
#[test]
fn results_are_pytorchs() -> Result<()> {
    let recorded: Vec<serde_json::Value> =
        serde_json::from_str(include_str!("../fixtures/pool.json")).unwrap();
    let wave = |dims: &[usize], frequency: f64, device: &Device| {
        let values =
            (0..dims.iter().product::<usize>()).map(|i| (i as f64 * frequency).sin() as f32);
        tensor(&Vec::from_iter(values), dims, DType::F32, device)
    };
    for (row, device) in recorded
        .iter()
        .flat_map(|row| devices().iter().map(move |d| (row, d)))
    {
        let numbers = |key: &str| {
            Vec::from_iter(
                row[key]
                    .as_array()
                    .unwrap()
                    .iter()
                    .map(|v| v.as_f64().unwrap()),
            )
        };
        let pair = |key: &str| [numbers(key)[0], *numbers(key).last().unwrap()];
        let sizes = |key: &str| pair(key).map(|size| size as usize);
        let sliding = || Sliding {
            ceil_mode: row["ceil_mode"] == true,
            count_include_pad: row["count_include_pad"] != false,
            ..Sliding::new(sizes("kernel_size"), sizes("stride"), sizes("padding"))
        };
        let size = || {
            row.get("size")
                .map_or_else(|| Times(pair("scale_factor")), |_| Of(sizes("size")))
        };
        let pool = match row["operator"].as_str().unwrap() {
            "max_pool" => Max(sliding()),
            "avg_pool" => Average(sliding()),
            "adaptive_avg_pool" => Adaptive(sizes("output_size")),
            "nearest" => Nearest(size()),
            _ => Linear(size(), row["align_corners"] == true),
        };
        let dims = Vec::from_iter(numbers("shape").iter().map(|&size| size as usize));
        let x = wave(&dims, 1.7, device);
        let y = pool.apply(dims.len() - 2, &x)?;
        assert_close(&y, &numbers("y"), 2e-5);
        assert_close(
            &pool.backward(dims.len() - 2, &wave(y.dims(), 2.3, device), &x)?,
            &numbers("dx"),
            2e-5,
        );
    }
    Ok(())
}

#[test]
fn integers_are_those_of_candle() -> Result<()> {
    for (device, dtype) in devices()
        .iter()
        .flat_map(|d| [(d, DType::U8), (d, DType::U32)])
    {
        let x = Tensor::from_iter((0..24u32).map(|i| i * 37 % 256), device)?
            .reshape((1, 1, 4, 6))?
            .to_dtype(dtype)?;
        let host = x.to_device(&Device::Cpu)?;
        for (got, expected) in [
            (
                ops::max_pool2d(&x, PoolOptions::new([2, 3]))?,
                host.max_pool2d((2, 3))?,
            ),
            (
                ops::upsample_nearest2d(&x, ResizeOptions::new([4, 9]))?,
                host.upsample_nearest2d(4, 9)?,
            ),
            (
                ops::upsample_bilinear2d(&x, ResizeOptions::new([8, 3]))?,
                host.upsample_bilinear2d(8, 3, false)?,
            ),
        ] {
            assert_eq!((got.dtype(), values(&got)), (dtype, values(&expected)));
        }
    }
    Ok(())
}

#[test]
fn bad_arguments() -> Result<()> {
    let (x, two) = (
        Tensor::zeros((1, 2, 5), DType::F32, &Device::Cpu)?,
        PoolOptions::new([2]),
    );
    for (result, message) in [
        (
            ops::max_pool1d(&x, PoolOptions::new([0])),
            "max_pool1d: kernel must be from 1",
        ),
        (
            ops::max_pool1d(&x, two.with_stride([0])),
            "stride must be from 1",
        ),
        (
            ops::avg_pool1d(&x, two.with_padding([2])),
            "padding must be from 0 to 1, got 2",
        ),
        (
            ops::avg_pool1d(&x, PoolOptions::new([6])),
            "x must span the kernel's 6 with its padding, got 5",
        ),
        (
            ops::max_pool2d(&x, PoolOptions::new([1, 1])),
            "x must have rank 4",
        ),
        (ops::adaptive_avg_pool1d(&x, [0]), "size must be from 1"),
        (
            ops::upsample_linear1d(&x, ResizeOptions::from_scale_factor([0.1])),
            "scale_factor must turn a size of 5",
        ),
        (
            ops::upsample_linear1d(&x, ResizeOptions::from_scale_factor([f64::NAN])),
            "got NaN",
        ),
        (
            ops::upsample_nearest1d(&x, ResizeOptions::new([3]).with_align_corners(true)),
            "align_corners must be false",
        ),
        (
            ops::upsample_nearest2d(&x.unsqueeze(0)?, ResizeOptions::new([1 << 20; 2])),
            "at most 2^29 elements",
        ),
    ] {
        assert_error(result, &[message]);
    }
    Ok(())
}
