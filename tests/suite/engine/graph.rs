//! What the graph keeps, and what a backward pass allocates.

use candle_core::{DType, Device, Result, Tensor};
use candle_fused::ops;
use rayon::ThreadPoolBuilder;

use crate::memory::{live_bytes, with_peak_bytes};
use crate::support::{assert_close, gradient, own_devices, random, tensor, variable};

const SIDE: usize = 256;
const BYTES: usize = SIDE * SIDE * 4;

fn matrix(seed: u64) -> Tensor {
    random(seed, (SIDE, SIDE), DType::F32, &Device::Cpu)
}

/// On a pool of one thread, so that this thread counts every allocation.
fn alone(test: impl FnOnce() -> Result<()> + Send) -> Result<()> {
    ThreadPoolBuilder::new()
        .num_threads(1)
        .build()
        .unwrap()
        .install(test)
}

#[test]
fn only_values_that_a_derivative_reads_are_kept() -> Result<()> {
    type Chain = fn(&Tensor, &Tensor) -> Result<Tensor>;
    let chains: [(usize, Chain); 9] = [
        (0, |x, c| {
            ((x + c)? * 2.0)?
                .t()?
                .contiguous()?
                .to_dtype(DType::BF16)?
                .neg()
        }),
        (0, |x, c| {
            Tensor::cat(&[x, c], 1)?
                .narrow(1, 3, SIDE)?
                .reshape((SIDE * SIDE, 1))
        }),
        (0, |x, c| (x * c)?.matmul(c)?.div(c)),
        (0, |x, c| ops::dropout(&ops::linear(x, c, None)?, 0.5)),
        (0, |x, _| {
            x.reshape((1, 1, SIDE, SIDE))?
                .avg_pool2d(2)?
                .upsample_nearest2d(SIDE, SIDE)
        }),
        (1, |x, c| {
            ops::softmax_last_dim(&((x * 0.5)? + c)?)?.matmul(c)
        }),
        (1, |x, _| x.relu()?.sqr()),
        (1, |x, _| x.exp()),
        (2, |x, _| x.sin()?.log()),
    ];
    alone(|| {
        let (x, constant) = (variable(&matrix(0)), matrix(1));
        for (i, (kept, chain)) in chains.into_iter().enumerate() {
            let loss = || chain(&x.copy()?, &constant)?.sum_all();
            // The first call grows the thread's scratch memory.
            loss()?.backward()?;
            let (before, loss) = (live_bytes(), loss()?);
            assert_eq!(
                (live_bytes() - before + BYTES / 8) / (BYTES / 4),
                4 * kept,
                "chain {i}"
            );
            assert!(loss.backward()?.get(&x).is_some());
        }
        Ok(())
    })
}

#[test]
fn gradients_are_neither_copied_nor_held() -> Result<()> {
    alone(|| {
        let (x, frozen) = (variable(&matrix(0)), matrix(1));
        let views = (&x + &frozen)?.t()?.unsqueeze(0)?.copy()?.squeeze(0)?.t()?;
        let products = (0..20).try_fold(x.clone(), |y, _| y * &frozen)?;
        for (y, matrices) in [(views, 1), (products, 2)] {
            assert_eq!(y.backward()?.get_ids().count(), 1);
            assert_eq!(
                with_peak_bytes(|| y.backward()).1 / (BYTES / 2),
                2 * matrices
            );
        }
        Ok(())
    })
}

#[test]
fn a_deep_graph_is_walked_and_dropped_on_a_small_stack() {
    for device in own_devices() {
        let run = move || -> Result<()> {
            let steps = if device.is_cpu() { 30_000 } else { 3000 };
            let inputs = variable(&Tensor::ones((steps, 1), DType::F32, &device)?);
            let step = |state: Tensor, t| ops::relu(&(state + inputs.get(t)?)?);
            let last = (0..steps).try_fold(tensor(&[0.0], 1, DType::F32, &device), step)?;
            assert_eq!(last.sorted_nodes().len(), 4 * steps + 1);
            assert_close(&gradient(&last, &inputs), &vec![1.0; steps], 0.0);
            Ok(())
        };
        let thread = std::thread::Builder::new().stack_size(256 << 10).spawn(run);
        thread.unwrap().join().unwrap().unwrap();
    }
}

#[test]
fn an_empty_tensor_has_an_empty_gradient() -> Result<()> {
    for device in &own_devices() {
        let (empty, x) = (
            Tensor::zeros((0, 3), DType::F32, device)?,
            random(0, (3, 3), DType::F32, device),
        );
        let (empty, x) = (variable(&empty), variable(&x));
        let store = Tensor::cat(&[&empty.matmul(&x)?, &x], 0)?
            .sum_all()?
            .backward()?;
        assert_eq!(store.get(&empty).unwrap().dims(), [0, 3]);
        assert_close(store.get(&x).unwrap(), &[1.0; 9], 0.0);
        assert_close(&gradient(&empty.matmul(&x)?, &x), &[0.0; 9], 0.0);
    }
    Ok(())
}
