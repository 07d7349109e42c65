//! Checkpointing against the same functions without it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use candle_core::{DType, Device, Module, ModuleT, Result, Tensor};
use candle_fused::{
    Checkpointed, CheckpointedT, Linear, VarBuilder, VarMap, batch_norm, checkpoint,
    checkpoint_many, ops, set_seed,
};

use crate::environment::rerun;
use crate::support::{
    KERNEL_DTYPES, assert_close, assert_error, devices, gradient, random, tensor, values, variable,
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
