//! The strided kernels, on seeded random layouts, against loops over the elements.

use candle_core::{DType, Device, Result, Tensor};
use rand::rngs::SmallRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};

use crate::sampling::by_size;
use crate::support::{KERNEL_DTYPES, devices, gpus, hold_all_memory, tensor, values};

/// Sizes around a pack, a tile's shortest side and a tile.
pub fn random_dims(rng: &mut SmallRng) -> Vec<usize> {
    const SIZES: [usize; 14] = [1, 2, 2, 3, 7, 8, 9, 16, 17, 32, 49, 64, 130, 2100];
    let (mut dims, most) = (Vec::new(), *[300, 20_000, 300_000].choose(rng).unwrap());
    for _ in 0..rng.random_range(0..=7) {
        let size = *SIZES.choose(rng).unwrap();
        dims.push(if dims.iter().product::<usize>() * size <= most {
            size
        } else {
            1
        });
    }
    dims
}

/// A view that may be permuted, sliced and broadcast, and its elements in order. They are multiples
/// of a half up to 4, so that short sums and products are exact in any dtype.
pub fn random_view(
    rng: &mut SmallRng,
    dims: &[usize],
    dtype: DType,
    device: &Device,
) -> Result<(Tensor, Vec<f64>)> {
    let mut order = Vec::from_iter(0..dims.len());
    if rng.random_bool(0.4) {
        order.shuffle(rng);
    }
    let mut plan = |&axis: &usize| {
        let len = if rng.random_bool(0.15) { 1 } else { dims[axis] };
        let margin = if len > 7 || dims.len() < 3 {
            [0, 0, 0, 0, 1, 8]
        } else {
            [0, 0, 0, 0, 0, 1]
        };
        (*margin.choose(rng).unwrap(), len)
    };
    let parts = Vec::from_iter(order.iter().map(&mut plan));
    let stored = Vec::from_iter(parts.iter().map(|(start, len)| start + len));
    let data =
        Vec::from_iter((0..stored.iter().product()).map(|_| rng.random_range(-8..=8) as f32 / 2.0));
    let mut view = tensor(&data, stored, DType::F32, &Device::Cpu)
        .to_dtype(DType::F64)?
        .to_dtype(dtype)?
        .to_device(device)?;
    for (axis, &(start, len)) in parts.iter().enumerate() {
        view = view.narrow(axis, start, len)?;
    }
    let back = (0..dims.len()).map(|axis| order.iter().position(|&place| place == axis).unwrap());
    let view = view.permute(Vec::from_iter(back))?.broadcast_as(dims)?;
    let elements = view.strided_index().map(|i| f64::from(data[i])).collect();
    Ok((view, elements))
}

/// Calls `check` with a generator, a dtype and a device.
pub fn for_cases(
    count: u64,
    check: impl Fn(&mut SmallRng, DType, &Device) -> Result<()>,
) -> Result<()> {
    for device in devices() {
        for seed in 0..count / by_size([1, 4, 8]) {
            println!("seed {seed} on {device:?}");
            check(
                &mut SmallRng::seed_from_u64(seed),
                KERNEL_DTYPES[seed as usize % 3],
                device,
            )?;
        }
    }
    Ok(())
}

#[track_caller]
fn assert_each(got: Result<Tensor>, expected: impl Fn(usize) -> f64) {
    let got = got.unwrap();
    assert!(got.is_contiguous());
    for (i, value) in values(&got).into_iter().enumerate() {
        assert_eq!(value, expected(i), "element {i} of {:?}", got.dims());
    }
}

#[test]
fn arithmetic_casts_and_copies_take_any_layout() -> Result<()> {
    for_cases(240, |rng, dtype, device| {
        let dims = random_dims(rng);
        let ((a, x), (b, y)) = (
            random_view(rng, &dims, dtype, device)?,
            random_view(rng, &dims, dtype, device)?,
        );
        assert_each(a.force_contiguous(), |i| x[i]);
        assert_each(a.affine(-2.0, 1.5), |i| 1.5 - 2.0 * x[i]);
        assert_each(&a - &b, |i| x[i] - y[i]);
        assert_each(&a * &b, |i| x[i] * y[i]);
        assert_each(a.minimum(&b), |i| x[i].min(y[i]));
        assert_each(a.floor(), |i| x[i].floor());
        assert_each(a.le(&b), |i| f64::from(x[i] <= y[i]));
        for other in KERNEL_DTYPES.into_iter().filter(|&other| other != dtype) {
            assert_each(a.to_dtype(other), |i| x[i]);
        }
        let (mask, is_set) = random_view(rng, &dims, DType::U8, device)?;
        assert_each(mask.where_cond(&a, &b), |i| {
            if is_set[i] >= 1.0 { x[i] } else { y[i] }
        });
        Ok(())
    })
}

#[test]
fn cat_joins_any_layouts() -> Result<()> {
    for_cases(120, |rng, dtype, device| {
        let mut dims = [vec![2], random_dims(rng)].concat();
        let axis = rng.random_range(0..dims.len());
        let mut part = |len| {
            dims[axis] = len;
            random_view(rng, &dims, dtype, device)
        };
        let parts = [part(1)?, part(16)?, part(3)?];
        let mut tensors = Vec::from_iter(parts.iter().map(|(tensor, _)| tensor.clone()));
        tensors.insert(1, tensors[0].narrow(axis, 0, 0)?);
        let outer: usize = dims[..axis].iter().product();
        let line = |i: usize| {
            parts
                .iter()
                .flat_map(move |(_, x)| x.chunks(x.len() / outer).nth(i).unwrap())
        };
        let expected = Vec::from_iter((0..outer).flat_map(line));
        assert_each(Tensor::cat(&tensors, axis), |i| *expected[i]);
        let (last, x) = &parts[2];
        let repeated = Vec::from_iter(x.chunks(x.len() / outer).flat_map(|line| line.repeat(3)));
        assert_each(Tensor::cat(&[last; 3], axis), |i| repeated[i]);
        Ok(())
    })
}

#[test]
fn gradients_of_any_layouts_are_summed() -> Result<()> {
    for_cases(60, |rng, dtype, device| {
        let (dims, count) = (random_dims(rng), rng.random_range(3..=6));
        let (x, mut terms) = (
            crate::support::variable(&Tensor::zeros(&dims[..], dtype, device)?),
            Vec::new(),
        );
        let mut loss = Tensor::zeros((), dtype, device)?;
        for _ in 0..count {
            // A sum's gradient is a broadcast, and a product's is dense.
            let (factor, elements) = random_view(rng, &dims, dtype, device)?;
            let is_plain = rng.random_bool(0.3);
            loss = (loss + if is_plain { x.clone() } else { (&x * factor)? }.sum_all()?)?;
            terms.push(if is_plain {
                vec![1.0; elements.len()]
            } else {
                elements
            });
        }
        assert_each(Ok(crate::support::gradient(&loss, &x)), |i| {
            terms.iter().map(|term| term[i]).sum()
        });
        Ok(())
    })
}

#[test]
fn edge_values_are_pytorchs() -> Result<()> {
    let (nan, infinity) = (f32::NAN, f32::INFINITY);
    for device in devices() {
        let new = |values: &[f32]| tensor(values, values.len(), DType::F32, device);
        let shown = |result: Result<Tensor>| format!("{:?}", values(&result.unwrap()));
        let (a, b) = (
            new(&[nan, 1.0, -infinity, -0.0]),
            new(&[1.0, nan, -infinity, 2.0]),
        );
        assert_eq!(shown(a.force_contiguous()), "[NaN, 1.0, -inf, -0.0]");
        assert_eq!(shown(a.neg()), "[NaN, -1.0, inf, 0.0]");
        assert_eq!(shown(a.maximum(&b)), "[NaN, NaN, -inf, 2.0]");
        assert_eq!(shown(a.minimum(&b)), "[NaN, NaN, -inf, -0.0]");
        assert_eq!(shown(a.ne(&b)), "[1.0, 1.0, 0.0, 1.0]");
        assert_eq!(shown(a.ge(&b)), "[0.0, 0.0, 1.0, 0.0]");
        assert_eq!(shown(a.exp()?.round()), "[NaN, 3.0, 0.0, 1.0]");
        assert_eq!(
            shown(Tensor::stack(&[b.max(0)?, b.min(0)?], 0)),
            "[NaN, NaN]"
        );
        assert_eq!(
            shown(
                new(&[88.5, -95.0, 89.0])
                    .exp()?
                    .log()?
                    .affine(2.0, 0.0)?
                    .round()
            ),
            "[177.0, -190.0, inf]"
        );
    }
    Ok(())
}

#[test]
fn offsets_pass_32_bits() -> Result<()> {
    for device in gpus() {
        let _turn = hold_all_memory();
        let (rows, width) = (5, (1 << 30) + 24);
        let column = tensor(&[1.0, 2.0, 3.0, 4.0, 5.0], (rows, 1), DType::BF16, device);
        let x = (column.broadcast_as((rows, width))? * 2.0)?;
        assert_eq!(
            values(&x.narrow(1, width - 1, 1)?.contiguous()?),
            [2.0, 4.0, 6.0, 8.0, 10.0]
        );
        assert_eq!(values(&x.mean(1)?), [2.0, 4.0, 6.0, 8.0, 10.0]);
        let far_apart = x.flatten_all()?.unfold(0, 1, 4 * width)?;
        assert_eq!(values(&far_apart.neg()?), [-2.0, -10.0]);
    }
    Ok(())
}
