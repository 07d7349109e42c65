//! What the generic checks leave open about index_select and Embedding: the indices.

use candle_core::{DType, Device, Result, Tensor};
use candle_fused::{
    Embedding, EmbeddingOptions, Module, VarBuilder, VarMap, backward, check_indices, embedding,
    embedding_with, ops,
};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rand_distr::Zipf;

use crate::sampling::is_left_out;
use crate::support::{
    ALL_DTYPES, KERNEL_DTYPES, assert_close, assert_error, devices, gradient, own_devices, random,
    tensor, values, variable,
};

/// Small whole numbers, whose sums are exact in any order. `dims` is `[outer, size, width]`.
fn check_gradient(
    ids: &[u32],
    [outer, size, width]: [usize; 3],
    dtype: DType,
    device: &Device,
) -> Result<()> {
    let dy: Vec<f32> = (0..outer * ids.len() * width)
        .map(|i| (i * 7 % 11) as f32 - 4.0)
        .collect();
    let mut expected = vec![0.0; outer * size * width];
    for (i, term) in dy.iter().enumerate() {
        let (row, column) = (i / width, i % width);
        let index = ids[row % ids.len()];
        if index != u32::MAX {
            expected[(row / ids.len() * size + index as usize) * width + column] += term;
        }
    }
    let x = Tensor::zeros((outer, size, width), dtype, device)?;
    let dy = tensor(&dy, (outer, ids.len(), width), dtype, device);
    let dx = backward::index_select(&dy, &x, &Tensor::new(ids, device)?, 1)?;
    let expected = tensor(&expected, x.shape(), dtype, device);
    assert!(
        values(&dx) == values(&expected),
        "{} ids of {size}, {dtype:?}, {device:?}",
        ids.len()
    );
    Ok(())
}

/// Counts around each level of the tree of sums and each batch of the GPU's sort, and sizes around
/// each of its passes.
#[test]
fn duplicates_however_skewed() -> Result<()> {
    let mut rng = SmallRng::seed_from_u64(0);
    let shapes = [
        (1, [1, 1, 8]),
        (64, [2, 255, 3]),
        (65, [1, 256, 520]),
        (1025, [3, 257, 16]),
        (2081, [1, 50, 2056]),
        (5000, [2, 65_535, 1]),
        (70_000, [1, 65_536, 8]),
        (140_001, [1, 300, 5]),
    ];
    for (count, dims) in shapes {
        let size = dims[1] as u32;
        let zipf = Zipf::new(f64::from(size), 1.1).unwrap();
        let uniform = (0..count).map(|_| rng.random_range(0..size)).collect();
        let skewed = (0..count).map(|_| size - rng.sample(zipf) as u32).collect();
        let mostly_one = (0..count)
            .map(|i| [size / 2, 0, u32::MAX][(i % 97usize).saturating_sub(94)])
            .collect();
        let all: [Vec<u32>; 4] = [uniform, skewed, mostly_one, vec![size - 1; count]];
        for (ids, device) in all
            .iter()
            .flat_map(|ids| devices().iter().map(move |d| (ids, d)))
        {
            KERNEL_DTYPES
                .into_iter()
                .filter(|dtype| !is_left_out((ids, dtype)))
                .try_for_each(|dtype| check_gradient(ids, dims, dtype, device))?;
        }
    }
    Ok(())
}

#[test]
fn duplicates_accumulate_in_f32_and_in_one_order() -> Result<()> {
    let mut results = Vec::new();
    for device in devices() {
        let table = variable(&Tensor::zeros((2, 1), DType::BF16, device)?);
        let y =
            Embedding::new(table.clone(), 1).forward(&Tensor::zeros(4096, DType::U32, device)?)?;
        assert_close(&gradient(&y, &table), &[4096.0, 0.0], 0.0);

        let ids = Tensor::from_iter((0..20_000u32).map(|i| i.trailing_zeros().min(9)), device)?;
        let (x, dy) = (
            random(0, (10, 24), DType::F32, device),
            random(1, (20_000, 24), DType::F32, device),
        );
        for _ in 0..3 {
            results.push(values(&backward::index_select(&dy, &x, &ids, 0)?));
        }
    }
    assert!(results.iter().all(|result| *result == results[0]));
    Ok(())
}

#[test]
fn indices_of_any_dtype_and_layout() -> Result<()> {
    for (device, dtype) in devices()
        .iter()
        .flat_map(|d| ALL_DTYPES.map(|dtype| (d, dtype)))
    {
        let x = variable(&tensor(
            &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0],
            (2, 3),
            dtype,
            device,
        ));
        let all_ids = [
            Tensor::new(&[[9, 2, u8::MAX], [9, 0, 2]], device)?,
            Tensor::new(&[[9, 2, u32::MAX], [9, 0, 2]], device)?,
            Tensor::new(&[[-9, 2, i64::MAX], [9, 0, 2]], device)?,
        ];
        for ids in all_ids {
            let y = ops::index_select(&x, &ids.narrow(1, 1, 2)?.t()?, 1)?;
            assert_eq!(y.dims(), [2, 2, 2]);
            assert_close(&y, &[3.0, 1.0, 0.0, 3.0, 6.0, 4.0, 0.0, 6.0], 0.0);
            assert_close(&gradient(&y, &x), &[1.0, 0.0, 2.0].repeat(2), 0.0);

            let one = ids.get(1)?.get(1)?;
            assert_eq!(ops::index_select(&x, &one, 0)?.dims(), [3]);
            let y = ops::index_select(&x, &one.broadcast_as(5)?, 0)?;
            assert_close(&gradient(&y, &x), &[5.0, 5.0, 5.0, 0.0, 0.0, 0.0], 0.0);
        }
        // Indices computed from a variable count as tracked.
        let y = ops::index_select(&x, &x.argmax(1)?, 1)?;
        assert_close(&gradient(&y, &x), &[0.0, 0.0, 2.0].repeat(2), 0.0);
        let none = ops::index_select(&x, &Tensor::zeros(0, DType::U32, device)?, 0)?;
        assert_close(&gradient(&none.sum_all()?, &x), &[0.0; 6], 0.0);
    }
    Ok(())
}

#[test]
fn the_padding_row_and_scaling_by_frequency() -> Result<()> {
    for (device, dtype) in devices()
        .iter()
        .flat_map(|d| ALL_DTYPES.map(|dtype| (d, dtype)))
    {
        let table = variable(&random(0, (10, 8), dtype, device));
        let padded = EmbeddingOptions::new().with_padding_idx(3);
        let y = ops::embedding(&table, &Tensor::new(&[3u32; 769], device)?, padded)?;
        assert_close(&y, &values(&table.get(3)?).repeat(769), 0.0);
        assert_close(&gradient(&y, &table), &[0.0; 80], 0.0);

        let table = variable(&tensor(
            &[1.0, 2.0, 3.0, f32::NEG_INFINITY],
            (4, 1),
            dtype,
            device,
        ));
        let ids = Tensor::new(&[[0, 3, 1], [1, u32::MAX, 3]], device)?;
        let dy = tensor(&[1.0, 2.0, 4.0, 8.0, 16.0, 32.0], (2, 3, 1), dtype, device);
        let scaled = EmbeddingOptions::new().with_scale_grad_by_freq(true);
        for (options, expected) in [
            (padded, [1.0, 12.0, 0.0, 0.0]),
            (scaled, [1.0, 6.0, 0.0, 17.0]),
            (scaled.with_padding_idx(1), [1.0, 0.0, 0.0, 17.0]),
        ] {
            let y = Embedding::new(table.clone(), 1)
                .with_options(options)
                .forward(&ids)?;
            assert_eq!(
                values(&y),
                [1.0, f64::NEG_INFINITY, 2.0, 2.0, 0.0, f64::NEG_INFINITY]
            );
            assert_close(&gradient(&(y * &dy)?, &table), &expected, 0.0);
            assert_close(
                &backward::embedding(&dy, &table, &ids, options)?,
                &expected,
                0.0,
            );
        }
    }
    Ok(())
}

#[test]
fn the_layer_loads_as_candle_nns_does() -> Result<()> {
    for device in devices() {
        let variables = VarMap::new();
        let vb = VarBuilder::from_varmap(&variables, DType::F32, device);
        let (ours, stock) = (
            embedding(5, 4, vb.clone())?,
            candle_nn::embedding(5, 4, vb.clone())?,
        );
        let ids = Tensor::new(&[[4u32, 0], [1, 4]], device)?;
        assert_eq!((ours.hidden_size(), variables.all_vars().len()), (4, 1));
        assert_eq!(
            ours.forward(&ids)?.to_vec3::<f32>()?,
            stock.forward(&ids)?.to_vec3::<f32>()?
        );
        let folded = Embedding::new(ours.embeddings().reshape((5, 2, 2))?, 4);
        assert_eq!(
            folded.forward(&ids)?.to_vec3::<f32>()?,
            stock.forward(&ids)?.to_vec3::<f32>()?
        );
        let integers = Embedding::new(Tensor::arange(0u32, 5, device)?, 1);
        assert_close(&integers.forward(&ids)?, &[4.0, 0.0, 1.0, 4.0], 0.0);

        // Only a new table gets a row of zeros.
        let padded = EmbeddingOptions::new().with_padding_idx(2);
        let zeros = |layer: Embedding| {
            values(layer.embeddings())
                .iter()
                .map(|&v| v == 0.0)
                .collect::<Vec<_>>()
        };
        assert_eq!(
            zeros(embedding_with(5, 4, padded, vb.clone())?),
            [false; 20]
        );
        assert_eq!(
            zeros(embedding_with(4, 1, padded, vb.pp("new"))?),
            [false, false, true, false]
        );
    }
    Ok(())
}

#[test]
fn an_index_out_of_range() -> Result<()> {
    // A fault belongs to its device, and other tests must not see this one.
    for (shared, device) in devices().iter().zip(&own_devices()) {
        for (dtype, width) in ALL_DTYPES
            .into_iter()
            .flat_map(|dtype| [(dtype, 1), (dtype, 8)])
        {
            let x = Tensor::ones((3, width), dtype, device)?;
            let all_ids = [
                (Tensor::new(&[0u8, 3, 2], device)?, "3"),
                (Tensor::new(&[0, u32::MAX - 1, 2], device)?, "4294967294"),
                (Tensor::new(&[0i64, -1, 2], device)?, "-1"),
                (Tensor::new(&[0i64, 1 << 32, 2], device)?, "4294967296"),
            ];
            for (ids, index) in all_ids {
                let message =
                    |name| format!("{name}: ids must be in 0..3, got {index} at position 1");
                let expect = |name, result: Result<Tensor>, middle: f64| {
                    if device.is_cpu() {
                        return assert_error(result, &[&message(name)]);
                    }
                    let rows = [1.0, middle, 1.0].map(|value| vec![value; width]).concat();
                    assert_eq!(
                        format!("{:?}", values(&result.unwrap())),
                        format!("{rows:?}")
                    );
                    check_indices(shared).unwrap();
                    assert_error(check_indices(device), &[&message(name)]);
                };
                expect("index_select", ops::index_select(&x, &ids, 0), f64::NAN);
                expect(
                    "embedding",
                    Embedding::new(x.clone(), width).forward(&ids),
                    f64::NAN,
                );
                expect("index_select", backward::index_select(&x, &x, &ids, 0), 0.0);
                check_indices(device)?;
            }
            let (nothing, first) = (
                Tensor::zeros((0, width), dtype, device)?,
                Tensor::new(&[0u32], device)?,
            );
            let result = ops::index_select(&nothing, &first, 0).and_then(|_| check_indices(device));
            assert_error(result, &["ids must be in 0..0, got 0 at position 0"]);
        }
    }
    Ok(())
}

#[test]
fn bad_arguments() -> Result<()> {
    let x = random(0, (3, 2), DType::F32, &Device::Cpu);
    let ids = Tensor::new(&[0u32], &Device::Cpu)?;
    assert_error(
        ops::index_select(&x, &x, 0),
        &["index_select: ids must have dtype u8, u32 or i64, got f32"],
    );
    assert_error(
        ops::index_select(&x, &ids, 2),
        &["index_select", "2", "[3, 2]"],
    );
    let beyond = EmbeddingOptions::new().with_padding_idx(3);
    assert_error(
        ops::embedding(&x, &ids, beyond),
        &["embedding: padding_idx must be in 0..3, got 3"],
    );
    let message = "embedding: weight must have rows of 5 elements, got shape [3, 2]";
    assert_error(Embedding::new(x.clone(), 5).forward(&ids), &[message]);
    for gpu in crate::support::gpus() {
        assert_error(
            ops::index_select(&x.to_device(gpu)?, &ids, 0),
            &["ids must be on the device of x"],
        );
    }
    Ok(())
}

#[test]
fn a_table_without_rows_still_gets_its_gradient() -> Result<()> {
    for device in devices() {
        for dtype in ALL_DTYPES {
            let table = variable(&Tensor::zeros((0, 3), dtype, device)?);
            let y = ops::index_select(&table, &Tensor::new(&[u32::MAX; 2], device)?, 0)?;
            assert_close(&y, &[0.0; 6], 0.0);
            assert_eq!(gradient(&y, &table).dims(), [0, 3]);
        }
    }
    Ok(())
}
