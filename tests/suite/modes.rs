//! `no_grad`, `without_adapters`, and LoRA's dropout.

use candle_core::{DType, Device, Module, Result, Tensor};
use candle_fused::kv_cache::ConcatKvCache;
use candle_fused::{
    Conv2d, LayerNorm, Linear, Lora, MoeConfig, RNN, RandomKey, VarBuilder, VarMap, checkpoint,
    forward, loss, no_grad, ops, set_seed, without_adapters,
};
use rayon::ThreadPoolBuilder;
use testkit::records;

use crate::environment::rerun;
use crate::harness::{Case, for_each};
use crate::memory::live_bytes;
use crate::sublayer::case::{self, LLAMA, Spec, assert_as_good};
use crate::support::{
    ALL_DTYPES, assert_close, assert_error, devices, everywhere, gradient, random, values, variable,
};

const ADAPTED: Spec = Spec {
    adapters: &[
        ("q", 4, 2.0),
        ("v", 8, 0.5),
        ("o", 4, 1.0),
        ("up", 8, 1.0),
        ("down", 3, 1.0),
    ],
    ..LLAMA
};

#[test]
fn no_operator_tracks_under_no_grad() {
    for_each(records::all(), &ALL_DTYPES, |operator, dtype, device| {
        let case = Case::new(operator, &[2, 3, 8], dtype, device);
        let variables: Vec<_> = case.arguments.iter().map(variable).collect();
        let outputs = no_grad(|| case.apply(&variables)).unwrap();
        assert!(!outputs.iter().any(Tensor::track_op));
        assert_eq!(
            values(&outputs[0]),
            values(&case.apply(&case.arguments).unwrap()[0])
        );

        // A backward pass is not switched off.
        let y = &case.apply(&variables).unwrap()[0];
        let expected = values(&gradient(y, &variables[0]));
        assert_eq!(values(&no_grad(|| gradient(y, &variables[0]))), expected);
        no_grad(|| case.check(&case.everything()));
    });
}

#[test]
fn no_layer_tracks_under_no_grad() -> Result<()> {
    for (device, dtype) in everywhere().filter(|(_, dtype)| *dtype != DType::BF16) {
        let vb = VarBuilder::from_varmap(&VarMap::new(), dtype, device);
        let draw = |dims: &[usize]| variable(&random(0, dims, dtype, device));
        let (x, heads, one) = (draw(&[2, 3, 8]), draw(&[1, 3, 2, 8]), draw(&[1]));
        let model = case::Case::new(ADAPTED, dtype, dtype, device);
        let experts = MoeConfig::qwen(8, 8, 2, 1).with_shared_expert(8);
        let moe = candle_fused::moe(experts, vb.pp("moe"))?;
        let lstm = candle_fused::lstm(8, 4, Default::default(), vb.pp("lstm"))?;
        let gru = candle_fused::gru(8, 4, Default::default(), vb.pp("gru"))?;
        let (ends, targets) = (
            Tensor::new(&[3u32], device)?,
            Tensor::new(&[0u32; 3], device)?,
        );
        let calls: [&dyn Fn() -> Result<Tensor>; 18] = [
            &|| model.stacked(),
            &|| (model.stack()).forward_cached(model.x(), &model.sequences(), &mut Vec::new()),
            &|| moe.forward(&x),
            &|| Ok(moe.forward_with_loss(&x)?.balance_loss),
            &|| ops::attention(&heads, &heads, &heads, 1.0, true),
            &|| {
                ops::sdpa(
                    &heads,
                    &heads,
                    &heads,
                    Some(&draw(&[2, 2])),
                    false,
                    1.0,
                    1.0,
                )
            },
            &|| ops::grouped_linear(&x.get(0)?, &draw(&[1, 8, 8]), None, &ends),
            &|| candle_fused::rotary_emb::rope_thd(&heads, &draw(&[3, 4]), &draw(&[3, 4])),
            &|| Linear::new(draw(&[8, 8]), Some(one.clone())).forward(&x),
            &|| LayerNorm::new(one.clone(), one.clone(), 1e-5).forward(&x),
            &|| Conv2d::new(draw(&[1, 3, 1, 1]), None, Default::default()).forward(&heads),
            &|| loss::nll(&x.get(0)?, &targets),
            &|| ops::replication_pad2d(&heads, 2),
            &|| ops::rms_norm_slow(&x, &one, 1e-5),
            &|| lstm.states_to_tensor(&lstm.seq(&x)?),
            &|| gru.states_to_tensor(&gru.seq(&x)?),
            &|| Ok(ConcatKvCache::new(1).append(&x, &x)?.0),
            &|| checkpoint(&x, ops::silu),
        ];
        for (index, call) in calls.into_iter().enumerate() {
            let (tracked, untracked) = (call()?, no_grad(call)?);
            assert!(
                tracked.track_op() && !untracked.track_op(),
                "{index}, {dtype:?}"
            );
            let error = case::distance(&values(&untracked), &values(&tracked));
            assert!(
                error < 10.0 * case::rounding(dtype),
                "{index}, {dtype:?}: {error:e}"
            );
        }
        let y = model.stacked()?;
        let expected = model.through_the_engine(Ok(y.clone()));
        let loss = model.loss(&y);
        assert_eq!(model.results(&y, &no_grad(|| loss.backward())?), expected);
    }
    Ok(())
}

#[test]
fn a_mode_ends_with_its_function_and_stays_on_its_thread() {
    let x = variable(&Tensor::new(&[1f32], &Device::Cpu).unwrap());
    let tracks = || ops::relu(&x).unwrap().track_op();
    no_grad(|| {
        no_grad(|| ());
        assert!(!tracks() && !without_adapters(tracks));
        assert!(std::thread::scope(|scope| scope
            .spawn(tracks)
            .join()
            .unwrap()));
    });
    assert!(
        std::panic::catch_unwind(|| no_grad(|| std::panic::resume_unwind(Box::new(())))).is_err()
    );
    assert!(tracks());
}

#[test]
fn generation_and_evaluation_take_the_frozen_models_memory() -> Result<()> {
    let held = |trained| {
        let model = case::Case::new(
            Spec { trained, ..ADAPTED },
            DType::F32,
            DType::F32,
            &Device::Cpu,
        );
        let (stack, sequences, mut caches) = (model.stack(), model.sequences(), Vec::new());
        let head = random(0, (500, 48), DType::F32, &Device::Cpu);
        let head = if trained.is_empty() {
            head
        } else {
            variable(&head)
        };
        let targets = Tensor::zeros(2, DType::U32, &Device::Cpu)?;
        let (before, mut total) = (live_bytes(), Tensor::new(0f32, &Device::Cpu)?);
        for token in 0..16 {
            let x = model.x().narrow(1, token, 1)?;
            let hidden =
                no_grad(|| stack.forward_cached(&x, &sequences, &mut caches))?.squeeze(1)?;
            total = (total + no_grad(|| loss::linear_cross_entropy(&hidden, &head, &targets))?)?;
        }
        Result::Ok(live_bytes().wrapping_sub(before))
    };
    let one_thread = ThreadPoolBuilder::new().num_threads(1).build().unwrap();
    one_thread.install(|| {
        // The first run fills the libraries' caches.
        held(&[])?;
        assert_eq!(held(&["lora"])?, held(&[])?);
        Ok(())
    })
}

#[test]
fn without_adapters_a_model_is_its_base() -> Result<()> {
    for (device, dtype) in everywhere() {
        let adapted = case::Case::new(ADAPTED, dtype, dtype, device);
        let mut base = case::Case::new(ADAPTED, dtype, dtype, device);
        base.spec.adapters = &[];
        for run in [case::Case::stacked, case::Case::in_single_operators] {
            let (got, expected) = (without_adapters(|| run(&adapted))?, run(&base)?);
            assert_eq!(values(&got), values(&expected));
            assert_ne!(values(&run(&adapted)?), values(&expected));
            let gradients = got.backward()?;
            assert_eq!(
                values(gradients.get(adapted.x()).unwrap()),
                values(&gradient(&expected, base.x()))
            );
            assert!(gradients.get(&adapted.tensors["0.q.lora_a"]).is_none());
        }
        // A checkpoint's second run has the mode of its first.
        let (layer, x) = (adapted.linear(0, "q"), adapted.x());
        let y = without_adapters(|| checkpoint(x, move |x| layer.forward(x)))?;
        let expected = gradient(&base.linear(0, "q").forward(x)?, x);
        assert_eq!(values(&gradient(&y, x)), values(&expected));
    }
    Ok(())
}

#[test]
fn lora_dropout() {
    rerun(&["modes::dropout_masks_the_adapters_input"], &[]);
    rerun(&["modes::sublayers_give_each_adapter_its_own_mask"], &[]);
}

#[test]
#[ignore = "run by lora_dropout, because it sets the seed"]
fn dropout_masks_the_adapters_input() -> Result<()> {
    for (device, dtype) in devices()
        .iter()
        .flat_map(|d| [(d, DType::F32), (d, DType::F64)])
    {
        let draw = |seed, dims: &[usize]| variable(&random(seed, dims, dtype, device));
        let leaves = [
            draw(0, &[16, 6]),
            draw(1, &[5, 16]),
            draw(2, &[3, 16]),
            draw(3, &[5, 3]),
        ];
        let [stored, weight, a, b] = &leaves;
        let (x, plain) = (stored.t()?, Lora::new(a.clone(), b.clone(), 2.0)?);
        let lora = plain.clone().with_dropout(0.25)?;
        let layer = Linear::new(weight.clone(), None).with_lora(lora.clone())?;

        let dropped = ops::dropout_with_key(&x, 0.25, RandomKey::new(7, 0))?;
        let adapter = (dropped.matmul(&a.t()?)?.matmul(&b.t()?)? * 2.0)?;
        let expected = (x.matmul(&weight.t()?)? + adapter)?.sqr()?;
        let captured = layer.clone();
        let calls: [&dyn Fn() -> Result<Tensor>; 2] = [&|| layer.forward(&x), &|| {
            let layer = captured.clone();
            checkpoint(&x, move |x| layer.forward(x))
        }];
        for call in calls {
            set_seed(7);
            let got = call()?.sqr()?;
            assert!(case::distance(&values(&got), &values(&expected)) < 1e-5);
            for leaf in &leaves {
                let [got, expected] = [&got, &expected].map(|y| values(&gradient(y, leaf)));
                assert!(case::distance(&got, &expected) < 1e-5);
            }
            assert_ne!(values(&call()?.sqr()?), values(&got));
        }
        let undropped = values(&ops::lora_linear(&x, weight, None, &plain)?);
        assert_close(&no_grad(|| layer.forward(&x))?, &undropped, 1e-12);
        assert_error(
            forward::lora_linear(&x, weight, None, &lora),
            &["no dropout outside the graph"],
        );
        assert_error(
            plain.with_dropout(1.5),
            &["dropout must be between 0 and 1, got 1.5"],
        );
    }
    Ok(())
}

#[test]
#[ignore = "run by lora_dropout, because it sets the seed"]
fn sublayers_give_each_adapter_its_own_mask() {
    for (device, dtype) in everywhere().filter(|(_, dtype)| *dtype != DType::F64) {
        for (checkpointing, trained) in [(false, LLAMA.trained), (true, &["lora"][..])] {
            let spec = Spec {
                dropout: 0.3,
                checkpointing,
                trained,
                ..ADAPTED
            };
            let run = |stored, device, forward: fn(&case::Case) -> Result<Tensor>| {
                let model = case::Case::new(spec, dtype, stored, device);
                set_seed(5);
                model.through_the_engine(forward(&model))
            };
            let single = run(dtype, device, case::Case::in_single_operators);
            let exact = run(DType::F64, &Device::Cpu, case::Case::in_single_operators);
            let what = format!("{dtype:?}, {device:?}");
            assert_as_good(
                &run(dtype, device, case::Case::stacked),
                &single,
                &exact,
                dtype,
                &what,
            );
        }
    }
}

/// A worker that waits for its own kernel's threads runs other tasks meanwhile.
#[test]
fn a_stolen_task_is_outside_its_threads_modes() -> Result<()> {
    let x = &variable(&random(0, (1024, 1024), DType::F32, &Device::Cpu));
    let pool = &ThreadPoolBuilder::new().num_threads(2).build().unwrap();
    let work = || (0..300).try_for_each(|_| no_grad(|| ops::gelu(x)).map(drop));
    let probe = || ops::relu(&x.get(0)?).map(|y| y.track_op());
    std::thread::scope(|scope| {
        // Both workers are in the kernel, so a probe runs on the first that has nothing left to do.
        let busy = scope.spawn(move || pool.install(work));
        while !busy.is_finished() {
            assert!(pool.install(probe)?);
        }
        busy.join().unwrap()
    })
}
