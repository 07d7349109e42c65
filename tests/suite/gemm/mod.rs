//! The grouped product against f64 loops: every layout, epilogue and kernel.

pub mod case;
mod errors;
#[cfg(feature = "cuda")]
mod kernels;
mod linear;

use candle_core::{DType, Device, Result, Tensor};
use candle_fused::GeluOptions;
use candle_fused::gemm::{GemmLayout, GroupedGemmOptions, grouped_gemm};
use rayon::ThreadPoolBuilder;

use crate::sampling::{by_size, is_tiny, thinned};
use crate::support::{
    ALL_DTYPES, KERNEL_DTYPES, assert_close, devices, own_devices, random, values,
};
use case::{Destination, Epilogue, Form, LAYOUTS, Product, ends_of};

fn for_each(dtypes: &[DType], test: impl Fn(GemmLayout, DType, &Device)) {
    for device in &own_devices() {
        for &dtype in dtypes {
            LAYOUTS
                .into_iter()
                .for_each(|layout| test(layout, dtype, device));
        }
    }
}

/// Each that `layout` has, the fullest last.
fn epilogues(layout: GemmLayout) -> Vec<Epilogue> {
    let with = |bias, gelu, differentiates, bias_gradient| Epilogue {
        bias,
        gelu,
        differentiates,
        bias_gradient,
        ..Epilogue::default()
    };
    let (plain, tanh, erf) = (Epilogue::default(), Some(false), Some(true));
    match layout {
        GemmLayout::Forward => vec![
            plain,
            with(true, None, false, false),
            with(false, erf, false, false),
            with(false, tanh, true, true),
            with(true, erf, false, false),
            with(true, tanh, false, false),
        ],
        GemmLayout::InputGradient => vec![
            plain,
            with(false, None, false, true),
            with(true, tanh, false, false),
            with(false, erf, true, false),
            with(false, erf, true, true),
            with(false, tanh, true, true),
        ],
        _ => vec![plain, with(false, None, false, true)],
    }
}

/// Plain, and with all that the layout can fuse, rounded at once and accumulated in f32.
fn check_main_epilogues(product: &Product, form: Form) {
    let fullest = epilogues(product.layout).pop().unwrap();
    let destination = Destination::Given {
        listed: false,
        accumulate: true,
    };
    let dtype = (product.a.dtype() != DType::F64).then_some(DType::F32);
    for epilogue in [
        Epilogue::default(),
        fullest,
        Epilogue {
            dtype,
            destination,
            ..fullest
        },
    ] {
        product.check(form, epilogue);
    }
}

#[test]
fn every_layout_epilogue_and_destination() {
    let given = |listed, accumulate| Destination::Given { listed, accumulate };
    let destinations = [
        Destination::New,
        Destination::NewPerGroup,
        given(false, false),
        given(false, true),
        given(true, false),
        given(true, true),
    ];
    for_each(&ALL_DTYPES, |layout, dtype, device| {
        let sizes = [0, 19, 0, 67, 1];
        let [whole, with_rows_past] =
            [0, 5].map(|past| Product::random(layout, &sizes, past, [24, 40], dtype, device));
        let dtypes = if dtype == DType::F64 {
            &ALL_DTYPES[3..]
        } else {
            &KERNEL_DTYPES[..]
        };
        for epilogue in epilogues(layout) {
            for (&dtype, destination) in dtypes
                .iter()
                .flat_map(|dtype| destinations.map(|destination| (dtype, destination)))
            {
                let epilogue = Epilogue {
                    dtype: Some(dtype),
                    destination,
                    ..epilogue
                };
                whole.check(Form::Sizes, epilogue);
                whole.check(Form::Lists, epilogue);
                let is_packed = matches!(
                    destination,
                    Destination::New | Destination::Given { listed: false, .. }
                );
                if is_packed || layout == GemmLayout::WeightGradient {
                    with_rows_past.check(Form::Ends, epilogue);
                }
            }
        }
    });
}

#[test]
fn sizes_around_each_tile() {
    let sizes = [1, 63, 64, 65, 0, 128, 129, 257];
    for_each(&KERNEL_DTYPES, |layout, dtype, device| {
        for widths in [[8, 8], [72, 264], [520, 136], [1, 1], [33, 131], [64, 7]] {
            check_main_epilogues(
                &Product::random(layout, &sizes, 130, widths, dtype, device),
                Form::Ends,
            );
        }
    });
}

#[test]
fn more_work_than_the_gpu_holds_at_once() {
    let many: Vec<usize> = (0..1024).map(|group| group * 7 % 5 * (group % 3)).collect();
    // The long groups are reordered, and one is taller than a band of tiles.
    let skewed = [8, 0, 300, 2500, 40, 0, 700];
    for_each(&[DType::BF16], |layout, dtype, device| {
        let product = Product::random(layout, &many, 0, [16, 24], dtype, device);
        [Form::Ends, Form::Lists]
            .into_iter()
            .for_each(|form| check_main_epilogues(&product, form));
        product.check(
            Form::Lists,
            Epilogue {
                destination: Destination::Given {
                    listed: true,
                    accumulate: true,
                },
                ..Epilogue::default()
            },
        );
        check_main_epilogues(
            &Product::random(layout, &skewed, 9, [328, 272], dtype, device),
            Form::Ends,
        );
    });
}

/// Whole numbers make every sum exact, so stock candle's f32 product is an oracle, and fast enough.
#[test]
fn large_products_are_exact() -> Result<()> {
    for device in devices() {
        let scale = if device.is_cpu() || is_tiny() { 1 } else { 4 };
        let (sizes, k, n) = (
            [700, 0, 3, 1100, 130, 256].map(|size| size * scale),
            264 * scale,
            536 * scale,
        );
        let whole = |seed, dims: &[usize]| random(seed, dims, DType::F32, &Device::Cpu).round();
        let rows = sizes.iter().sum();
        let (x, dy, weight) = (
            whole(1, &[rows, k])?,
            whole(2, &[rows, n])?,
            whole(3, &[sizes.len(), n, k])?,
        );
        for (layout, a, b) in [
            (LAYOUTS[0], &x, &weight),
            (LAYOUTS[1], &dy, &weight),
            (LAYOUTS[2], &dy, &x),
        ] {
            let (mut start, mut parts) = (0, Vec::new());
            for (group, size) in sizes.into_iter().enumerate() {
                let a = a.narrow(0, start, size)?;
                parts.push(match layout {
                    _ if size == 0 && b.rank() == 3 => continue,
                    _ if size == 0 => weight.get(0)?.zeros_like()?,
                    GemmLayout::Forward => a.matmul(&b.get(group)?.t()?)?,
                    GemmLayout::InputGradient => a.matmul(&b.get(group)?)?,
                    _ => a.t()?.matmul(&b.narrow(0, start, size)?)?,
                });
                start += size;
            }
            let expected = Tensor::cat(&parts, 0)?.flatten_all()?;
            let dtypes = [
                (DType::BF16, DType::BF16),
                (DType::F16, DType::F32),
                (DType::F32, DType::F32),
            ];
            for (dtype, result) in thinned(dtypes, 3) {
                let (a, b) = (
                    a.to_dtype(dtype)?.to_device(device)?,
                    b.to_dtype(dtype)?.to_device(device)?,
                );
                let options = GroupedGemmOptions::new()
                    .with_sizes(&sizes)
                    .with_output_dtype(result);
                let got =
                    grouped_gemm(layout, &a, &b, options)?.product[0].to_device(&Device::Cpu)?;
                let wrong = got
                    .flatten_all()?
                    .ne(&expected.to_dtype(result)?)?
                    .to_dtype(DType::U32)?;
                assert_eq!(
                    wrong.sum_all()?.to_scalar::<u32>()?,
                    0,
                    "{layout:?}, {dtype:?}, {device:?}"
                );
            }
        }
    }
    Ok(())
}

#[test]
fn nothing_along_an_axis() {
    for_each(&ALL_DTYPES, |layout, dtype, device| {
        for (sizes, past, widths) in [
            ([0, 0], 0, [8, 16]),
            ([0, 0], 3, [8, 16]),
            ([2, 1], 1, [0, 8]),
            ([2, 1], 1, [8, 0]),
            ([2, 1], 0, [0, 0]),
        ] {
            check_main_epilogues(
                &Product::random(layout, &sizes, past, widths, dtype, device),
                Form::Ends,
            );
        }
    });
}

#[test]
fn any_strides_and_offset() {
    type View = fn(&Tensor) -> Result<Tensor>;
    let views: [View; 6] = [
        |t| t.t()?.contiguous()?.t(),
        |t| {
            t.pad_with_zeros(t.rank() - 1, 8, 16)?
                .narrow(t.rank() - 1, 8, t.dims()[t.rank() - 1])
        },
        |t| {
            t.pad_with_zeros(t.rank() - 1, 1, 2)?
                .narrow(t.rank() - 1, 1, t.dims()[t.rank() - 1])
        },
        |t| {
            t.flatten_all()?
                .pad_with_zeros(0, 1, 0)?
                .narrow(0, 1, t.elem_count())?
                .reshape(t.shape())
        },
        |t| t.get(1)?.broadcast_as(t.shape()),
        |t| t.flatten_all()?.get(1)?.broadcast_as(t.shape()),
    ];
    let sizes = [70, 1, 9];
    for_each(&[DType::F32, DType::BF16], |layout, dtype, device| {
        let Product { a, b, .. } = Product::random(layout, &sizes, 0, [72, 24], dtype, device);
        for view in views {
            for (a, b) in [
                (view(&a).unwrap(), b.clone()),
                (a.clone(), view(&b).unwrap()),
            ] {
                let product = Product::new(layout, a, b, &sizes);
                [Form::Ends, Form::Lists]
                    .into_iter()
                    .for_each(|form| check_main_epilogues(&product, form));
            }
        }
    });
}

#[test]
fn listed_groups_may_differ_in_strides_and_widths() -> Result<()> {
    for device in devices() {
        for widths in [[[16, 8], [16, 8], [16, 8]], [[16, 8], [5, 24], [32, 3]]] {
            let matrix = |seed: usize, rows, columns| {
                random(seed as u64, (rows, columns + 8 * seed), DType::BF16, device)
                    .narrow(1, 0, columns)
            };
            let list = |dims: &dyn Fn(usize) -> [usize; 2]| {
                (0..3)
                    .map(|g| matrix(g, dims(g)[0], dims(g)[1]))
                    .collect::<Result<Vec<_>>>()
            };
            let (x, dy) = (
                list(&|g| [3 * g, widths[g][0]])?,
                list(&|g| [3 * g, widths[g][1]])?,
            );
            let weight = list(&|g| [widths[g][1], widths[g][0]])?;
            for (layout, a, b) in [
                (LAYOUTS[0], &x, &weight),
                (LAYOUTS[1], &dy, &weight),
                (LAYOUTS[2], &dy, &x),
            ] {
                let sums = layout != GemmLayout::Forward;
                let got = grouped_gemm(
                    layout,
                    a,
                    b,
                    GroupedGemmOptions::new()
                        .with_one_per_group(true)
                        .with_bias_gradient(sums),
                )?;
                for g in 0..3 {
                    let stacked = if layout == GemmLayout::WeightGradient {
                        b[g].clone()
                    } else {
                        b[g].unsqueeze(0)?
                    };
                    let alone = Product::new(layout, a[g].clone(), stacked, &[3 * g]);
                    alone.compare("product", &got.product[g..=g], alone.exact());
                    if sums {
                        let expected =
                            alone.column_sums(&crate::harness::exact(&a[g]), widths[g][1]);
                        alone.compare("bias gradient", &got.bias_gradient[g..=g], &expected);
                    }
                }
            }
        }
    }
    Ok(())
}

#[test]
fn a_nan_stays_in_its_group() {
    for_each(&KERNEL_DTYPES, |layout, dtype, device| {
        let clean = Product::random(layout, &[5, 70, 0, 3], 2, [24, 16], dtype, device);
        let spoiled = |t: &Tensor| {
            let bad: &[usize] = if t.rank() == 3 {
                &[1, 2]
            } else {
                &[5, 74, 78, 79]
            };
            let terms = (0..t.dims()[0]).map(|i| if bad.contains(&i) { f32::NAN } else { 0.0 });
            let terms = Tensor::from_iter(terms, device)?.to_dtype(dtype)?;
            t.broadcast_add(&terms.reshape(&[t.dims()[0], 1, 1][..t.rank()])?)
        };
        let ends = ends_of(&[5, 70, 0, 3], device);
        let (a, b) = (spoiled(&clean.a).unwrap(), spoiled(&clean.b).unwrap());
        let [got, expected] = [(&a, &b), (&clean.a, &clean.b)].map(|(a, b)| {
            grouped_gemm(layout, a, b, GroupedGemmOptions::new().with_ends(&ends))
                .unwrap()
                .product
                .remove(0)
        });
        let spoils = if got.rank() == 3 { 1..2 } else { 5..75 };
        for line in 0..got.dims()[0] {
            let [got, expected] = [&got, &expected].map(|t| values(&t.get(line).unwrap()));
            assert!(
                if spoils.contains(&line) {
                    got.iter().all(|v| v.is_nan())
                } else {
                    got == expected
                },
                "{layout:?}, {line}"
            );
        }
    });
}

#[test]
fn accumulation_leaves_an_empty_groups_bits() -> Result<()> {
    for device in devices() {
        for dtype in KERNEL_DTYPES {
            let dy = Tensor::ones((4096, 8), dtype, device)?;
            let negative_zeros = |dims: &[usize]| Tensor::full(-0f32, dims, device)?.contiguous();
            let (dweight, dbias) = (negative_zeros(&[2, 8, 8])?, negative_zeros(&[2, 8])?);
            let options = GroupedGemmOptions::new()
                .with_sizes(&[0, 4096])
                .with_output(&dweight)
                .with_accumulate(true);
            let first = grouped_gemm(
                GemmLayout::WeightGradient,
                &dy,
                &dy,
                options.with_bias_gradient(true),
            )?;
            assert_close(
                &first.bias_gradient[0],
                &[[0.0; 8], [4096.0; 8]].concat(),
                0.0,
            );
            grouped_gemm(
                GemmLayout::WeightGradient,
                &dy,
                &dy,
                options.with_bias_gradient_output(&dbias),
            )?;
            for (result, total) in [(dweight, 8192.0), (dbias, 4096.0)] {
                assert!(
                    values(&result.get(0)?)
                        .iter()
                        .all(|v| *v == 0.0 && v.is_sign_negative())
                );
                assert!(values(&result.get(1)?).iter().all(|v| *v == total));
            }
        }
    }
    Ok(())
}

#[test]
fn the_same_bits_with_any_threads_and_every_time() {
    let sizes = [300, 0, 77, by_size([1500, 1500, 0])];
    let rows = sizes.iter().sum();
    for_each(&[DType::F32, DType::BF16], |layout, dtype, device| {
        let random = |seed, dims: &[usize]| random(seed, dims, dtype, device);
        let (a, saved) = (random(1, &[rows, 264]), random(3, &[rows, 264]));
        let mut options = GroupedGemmOptions::new()
            .with_sizes(&sizes)
            .with_bias_gradient(true)
            .with_output_dtype(DType::F32);
        let mut b = saved.clone();
        if layout != GemmLayout::WeightGradient {
            (b, options) = (
                random(2, &[4, 264, 264]),
                options.with_gelu_gradient(GeluOptions::new(), &saved),
            );
        }
        let run = || {
            let got = grouped_gemm(layout, &a, &b, options).unwrap();
            [values(&got.product[0]), values(&got.bias_gradient[0])]
        };
        let [one, five] = [1, 5].map(|threads| {
            let pool = ThreadPoolBuilder::new()
                .num_threads(threads)
                .build()
                .unwrap();
            if device.is_cpu() {
                pool.install(run)
            } else {
                run()
            }
        });
        assert!(one == five, "{layout:?}");
    });
}
