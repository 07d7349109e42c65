//! Checkpointing against the same functions without it.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use candle_core::{DType, Device, Module, ModuleT, Result, Tensor};
use candle_fused::kv_cache::KvCache;
use candle_fused::{
    Checkpointed, CheckpointedT, Linear, VarBuilder, VarMap, batch_norm, check_indices, checkpoint,
    checkpoint_many, ops, set_seed,
};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::environment::rerun;
use crate::sampling::by_size;
use crate::sublayer::case::distance;
use crate::support::{
    ALL_DTYPES, KERNEL_DTYPES, assert_close, assert_error, devices, gradient, own_devices, random,
    tensor, values, variable,
};

type Function = Arc<dyn Fn(&Tensor) -> Result<Tensor> + Send + Sync>;

fn wrapped(function: Function) -> Function {
    Arc::new(move |x| {
        let function = Arc::clone(&function);
        checkpoint(x, move |x| function(x))
    })
}

#[test]
fn dropout_replays_its_masks() {
    rerun(&["checkpoint::nested_blocks_give_the_same_bits"], &[]);
}

#[test]
#[ignore = "run by dropout_replays_its_masks, because it sets the seed"]
fn nested_blocks_give_the_same_bits() -> Result<()> {
    for (device, dtype) in devices()
        .iter()
        .flat_map(|device| KERNEL_DTYPES.map(|dtype| (device, dtype)))
    {
        let draw =
            |seed, dims: &[usize]| variable(&(random(seed, dims, dtype, device) * 0.3).unwrap());
        let leaves: Vec<_> = (0..7)
            .map(|i| draw(i, if i % 2 == 0 { &[16, 16] } else { &[16] }))
            .collect();
        let run = |wrap: fn(Function) -> Function, x: &Tensor| {
            let block = |i: usize| {
                let layer = Linear::new(leaves[2 * i].clone(), Some(leaves[2 * i + 1].clone()));
                wrap(Arc::new(move |x| {
                    ops::dropout(&ops::gelu(&layer.forward(x)?)?, 0.4)
                }))
            };
            let (first, second, third) = (block(0), block(1), block(2));
            let outer = wrap(Arc::new(move |x| second(&ops::dropout(&first(x)?, 0.2)?)));
            set_seed(3);
            let y = third(&outer(x)?)?;
            // Neither a draw in between nor the replay may move the other's masks.
            let between = ops::dropout(&y, 0.5)?;
            let gradients = y.sqr()?.backward()?;
            let found = leaves.iter().filter_map(|leaf| gradients.get(leaf));
            let after = ops::dropout(&y, 0.5)?;
            Ok::<_, candle_core::Error>(
                [&y, &between, &after]
                    .into_iter()
                    .chain(found)
                    .map(values)
                    .collect::<Vec<_>>(),
            )
        };
        for (x, count) in [(leaves[6].clone(), 10), (leaves[6].detach(), 9)] {
            let plain = run(|function| function, &x)?;
            assert!(plain.len() == count && run(wrapped, &x)? == plain);
        }
    }
    Ok(())
}

#[test]
fn activations_are_not_kept_and_the_function_runs_twice() -> Result<()> {
    /// Goes into the graph, and counts its copies there.
    struct Witness(#[expect(dead_code)] Arc<()>);

    impl candle_core::CustomOp1 for Witness {
        fn name(&self) -> &'static str {
            "witness"
        }

        fn cpu_fwd(
            &self,
            x: &candle_core::CpuStorage,
            layout: &candle_core::Layout,
        ) -> Result<(candle_core::CpuStorage, candle_core::Shape)> {
            Ok((x.clone(), layout.shape().clone()))
        }

        fn bwd(&self, _: &Tensor, _: &Tensor, dy: &Tensor) -> Result<Option<Tensor>> {
            Ok(Some(dy.clone()))
        }
    }

    let (alive, calls, x) = (
        Arc::new(()),
        Arc::new(AtomicUsize::new(0)),
        variable(&Tensor::new(&[3f32], &Device::Cpu)?),
    );
    let (weak, counter, weight) = (
        Arc::downgrade(&alive),
        Arc::clone(&calls),
        variable(&x.detach()),
    );
    let captured = weight.clone();
    let layer = Checkpointed::new(move |x: &Tensor| {
        counter.fetch_add(1, Relaxed);
        x.apply_op1(Witness(weak.upgrade().unwrap()))?
            .mul(&captured)?
            .sqr()
    });
    let y = layer.forward(&x)?;
    assert_eq!((Arc::strong_count(&alive), calls.load(Relaxed)), (1, 1));
    let gradients = y.backward()?;
    assert_eq!((Arc::strong_count(&alive), calls.load(Relaxed)), (1, 2));
    assert_close(gradients.get(&weight).unwrap(), &[54.0], 0.0);
    Ok(())
}

#[test]
fn running_statistics_move_once() -> Result<()> {
    for (device, dtype) in devices()
        .iter()
        .flat_map(|device| [(device, DType::F32), (device, DType::F64)])
    {
        let vb = VarBuilder::from_varmap(&VarMap::new(), dtype, device);
        let (plain, layer) = (
            batch_norm(3, 1e-5, vb.pp("a"))?,
            CheckpointedT::new(batch_norm(3, 1e-5, vb.pp("b"))?),
        );
        let x = variable(&random(0, (5, 3), dtype, device));
        for train in [true, true, false] {
            let slopes = |y: Tensor| values(&gradient(&y.exp().unwrap(), &x));
            assert_eq!(
                slopes(layer.forward_t(&x, train)?),
                slopes(plain.forward_t(&x, train)?)
            );
            assert_eq!(
                values(layer.inner().running_mean()),
                values(plain.running_mean())
            );
            assert_eq!(
                values(layer.inner().running_var()),
                values(plain.running_var())
            );
        }
        assert_ne!(values(plain.running_mean()), [0.0; 3]);
    }
    Ok(())
}

#[test]
fn several_inputs_and_outputs_of_which_some_are_unused() -> Result<()> {
    for device in devices() {
        let [a, b, unused, weight, aside, outside] =
            [2., 3., 5., 7., 11., 13.].map(|v| variable(&tensor(&[v], 1, DType::F32, device)));
        let (calls, ids) = (Arc::new(AtomicUsize::new(0)), Tensor::new(&[4u32], device)?);
        let (captured, counter) = (
            [weight.clone(), aside.clone(), outside.sqr()?],
            Arc::clone(&calls),
        );
        let outputs = checkpoint_many(&[&a.sqr()?, &b, &unused.sqr()?, &ids], move |x| {
            counter.fetch_add(1, Relaxed);
            let product = x[0].mul(&x[1])?.mul(&captured[0])?;
            Ok(vec![
                product.clone(),
                x[1].mul(&captured[1])?,
                x[3].clone(),
                (product + &captured[2])?,
                x[1].clone(),
            ])
        })?;
        assert_eq!(
            values(&Tensor::cat(&[&outputs[0], &outputs[1], &outputs[3]], 0)?),
            [84., 33., 253.]
        );
        assert!(!outputs[2].track_op() && values(&outputs[2]) == [4.0]);
        let total = ((&outputs[0] + (&outputs[3] * 2.0)?)? + (&outputs[4] + &weight)?)?;
        for call in 2..4 {
            let gradients = total.backward()?;
            let found = [&a, &b, &unused, &weight, &aside, &outside]
                .map(|leaf| gradients.get(leaf).map(|g| values(g)[0]));
            assert_eq!(
                found,
                [Some(252.), Some(85.), None, Some(37.), None, Some(52.)]
            );
            assert_eq!(calls.load(Relaxed), call);
        }
        assert!(!checkpoint(&a.detach(), Tensor::sqr)?.track_op());
    }
    Ok(())
}

/// The second backward pass goes through the first checkpoint, while the outer one is half-way there.
#[test]
fn a_captured_output_of_another_checkpoint() -> Result<()> {
    let x = variable(&Tensor::new(&[3f32], &Device::Cpu)?);
    let both = checkpoint_many(&[&x], |x| Ok(vec![x[0].sqr()?, (&x[0] * 10.0)?]))?;
    let (square, one) = (both[0].clone(), x.ones_like()?);
    let later = checkpoint(&one, move |one| one * (&square * 100.0)?)?;
    let terms = [&both[0], &both[1], &later];
    for order in [
        [0, 1, 2],
        [0, 2, 1],
        [1, 0, 2],
        [1, 2, 0],
        [2, 0, 1],
        [2, 1, 0],
    ] {
        let [a, b, c] = order.map(|i| terms[i]);
        assert_close(&gradient(&((a + b)? + c)?, &x), &[616.0], 0.0);
    }
    Ok(())
}

#[test]
fn a_function_that_changes_is_an_error() -> Result<()> {
    type Change = fn(&Tensor) -> Result<Tensor>;
    let x = variable(&Tensor::new(&[1f32, 2.0], &Device::Cpu)?);
    for (second, cause) in [
        (
            (|x| ops::dropout(x, 0.5)) as Change,
            "another number of dropout masks",
        ),
        (|x| Tensor::cat(&[x, x], 0), "other outputs"),
        (|x| x * variable(&x.detach()), "other variables"),
        (|x| x.sqr()? * 2.0, "other values in an output"),
        (|_| candle_core::bail!("its own failure"), "its own failure"),
    ] {
        let calls = AtomicUsize::new(0);
        let y = checkpoint(&x, move |x| {
            if calls.fetch_add(1, Relaxed) == 0 {
                x.sqr()
            } else {
                second(x)
            }
        })?;
        assert_error(y.backward(), &[cause]);
    }
    Ok(())
}

#[test]
fn random_numbers_from_candle_are_an_error() -> Result<()> {
    for (device, dtype) in own_devices()
        .iter()
        .flat_map(|d| ALL_DTYPES.map(|t| (d, t)))
    {
        for len in [64, 77] {
            let x = variable(&Tensor::ones(len, dtype, device)?);
            let noise = move |x: &Tensor| Tensor::rand(0f32, 1.0, len, x.device())?.to_dtype(dtype);
            let outcome = checkpoint(&x, move |x| x * noise(x)?)?.backward();
            if let Ok(gradients) = &outcome {
                assert!(
                    values(gradients.get(&x).unwrap())
                        .iter()
                        .any(|v| v.is_nan())
                );
            }
            assert_error(
                outcome.and_then(|_| check_indices(device)),
                &["checkpoint: the function must", "other values"],
            );

            // A NaN that comes both times is no change.
            let y = checkpoint(&x, |x| (x * 2.0)? + f64::NAN)?;
            assert_close(&gradient(&y, &x), &vec![2.0; len], 0.0);
            check_indices(device)?;
        }
    }
    Ok(())
}

#[test]
fn a_kv_cache_from_outside_is_an_error_and_one_inside_is_not() -> Result<()> {
    for device in devices() {
        let x = variable(&Tensor::new(&[3f32], device)?);
        let cache = Arc::new(Mutex::new(KvCache::new(0, 8)));
        let cached = |resets: bool| {
            let cache = Arc::clone(&cache);
            checkpoint(&x, move |x| {
                let mut cache = cache.lock().unwrap();
                if resets {
                    cache.reset();
                }
                cache.append(x, x)?;
                cache.append(x, x)?.0.narrow(0, 0, 2)?.sum_all()
            })
        };
        assert_error(cached(false)?.backward(), &["a second append", "KV cache"]);
        let keys = cache.lock().unwrap().k()?.unwrap();
        assert_eq!(keys.dims(), [2]);
        assert_error(keys.backward(), &["has left the function in another way"]);
        assert_close(&gradient(&cached(true)?, &x), &[2.0], 0.0);
    }
    Ok(())
}

#[test]
fn captured_residuals_cost_two_calls_each() -> Result<()> {
    type Join = fn(&Tensor, &Tensor) -> Result<Tensor>;
    let joins: [Join; 2] = [|y, residual| y + residual, ops::silu_mul];
    for (device, join) in devices().iter().flat_map(|d| joins.map(|join| (d, join))) {
        let leaves: Vec<_> = (0..17)
            .map(|i| variable(&random(i, (4, 4), DType::F32, device)))
            .collect();
        let calls = Arc::new(AtomicUsize::new(0));
        let run = |wrap: fn(Function) -> Function| {
            leaves[1..].iter().try_fold(leaves[0].clone(), |x, weight| {
                let (residual, weight, calls) = (x.clone(), weight.clone(), Arc::clone(&calls));
                let block = wrap(Arc::new(move |x| {
                    calls.fetch_add(1, Relaxed);
                    join(&ops::tanh(&ops::linear(x, &weight, None)?)?, &residual)
                }));
                block(&x.sin()?)? + &x
            })
        };
        let got = run(wrapped)?.backward()?;
        assert_eq!(calls.load(Relaxed), 32);
        let expected = run(|function| function)?.backward()?;
        for leaf in &leaves {
            let [got, expected] = [&got, &expected].map(|all| values(all.get(leaf).unwrap()));
            assert!(distance(&got, &expected) < 1e-4);
        }
    }
    Ok(())
}

/// A graph of `steps` more nodes on any of the `earlier` ones, of which some are checkpoints.
fn grow(
    seed: u64,
    earlier: &[Tensor],
    steps: usize,
    wrap: fn(Function) -> Function,
) -> Result<Tensor> {
    let (mut rng, mut nodes) = (SmallRng::seed_from_u64(seed), earlier.to_vec());
    for _ in 0..steps {
        let (last, other) = (
            &nodes[nodes.len() - 1],
            &nodes[rng.random_range(0..nodes.len())],
        );
        let next = match rng.random_range(0..if steps > 2 { 6 } else { 3 }) {
            0 => (last * other)?.sin()?,
            1 => ops::tanh(&ops::linear(last, other, None)?)?,
            2 => (last + other)?,
            _ => {
                let (seed, captured) = (rng.random(), nodes.clone());
                let inner = move |x: &Tensor| {
                    grow(
                        seed,
                        &[&captured[..], std::slice::from_ref(x)].concat(),
                        steps / 2,
                        wrap,
                    )
                };
                wrap(Arc::new(inner))(if rng.random() { last } else { other })?
            }
        };
        nodes.push(next);
    }
    &nodes[nodes.len() - 1] + &nodes[rng.random_range(0..nodes.len())]
}

#[test]
fn any_graph_of_nested_and_capturing_checkpoints_keeps_its_gradients() -> Result<()> {
    let everywhere = devices()
        .iter()
        .flat_map(|d| [(d, DType::F64, 1e-9), (d, DType::F16, 0.05)]);
    for (device, dtype, tolerance) in everywhere {
        for seed in 0..by_size([150, 10, 3]) {
            let draw = |i| variable(&(random(seed + i, (2, 2), dtype, device) * 0.3).unwrap());
            let (leaves, steps) = ([0, 1, 2].map(draw), if dtype == DType::F64 { 8 } else { 4 });
            let all = |gradients: candle_core::backprop::GradStore| {
                let of = |leaf| gradients.get(leaf).map_or(vec![0.0; 4], values);
                leaves.iter().flat_map(of).collect::<Vec<_>>()
            };
            let expected = all(grow(seed, &leaves, steps, |function| function)?.backward()?);
            let y = grow(seed, &leaves, steps, wrapped)?;
            for got in [y.backward()?, candle_fused::gradients(&y)?] {
                let error = distance(&all(got), &expected);
                assert!(error < tolerance, "seed {seed}, {dtype:?}: {error:e}");
            }
        }
    }
    Ok(())
}
