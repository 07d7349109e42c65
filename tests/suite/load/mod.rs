//! Many threads, devices, steps and layers.

#[cfg(feature = "cuda")]
mod exhaustion;
mod model;

use std::thread;

use candle_core::{DType, Device, Result, Tensor};
use candle_fused::{Optimizer, ops, peak_memory, reset_peak_memory};
use rayon::ThreadPoolBuilder;
use testkit::{models, records};

use crate::drop_in::{self, SMALL};
use crate::environment::rerun;
use crate::harness::{Case, for_each};
use crate::operators::results;
use crate::sampling::{by_size, is_small, thinned};
use crate::support::{
    KERNEL_DTYPES, assert_close, assert_error, devices, gpus, own_devices, values, variable,
};
use crate::{calls, memory};
use model::Model;

const BATCH: [usize; 2] = [3, 50];

/// Eight threads at once give what this one gives, each for its own number.
fn assert_threads_agree<T: PartialEq + Send>(what: &str, work: impl Fn(usize) -> T + Sync) {
    let count = if is_small() { 2 } else { 8 };
    let (expected, work): (Vec<T>, _) = ((0..count).map(&work).collect(), &work);
    let got: Vec<T> = thread::scope(|scope| {
        let threads: Vec<_> = (0..count).map(|i| scope.spawn(move || work(i))).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .collect()
    });
    assert!(got == expected, "{what}");
}

#[test]
fn eight_threads_give_the_results_of_one() -> Result<()> {
    for device in devices() {
        let cases =
            thinned(records::all(), 8).map(|op| Case::new(op, &[4, 6, 520], DType::BF16, device));
        let (cases, shared): (Vec<_>, _) = (
            cases.collect(),
            Model::new(by_size([2, 2, 1]), 32, DType::BF16, device)?,
        );
        assert_threads_agree("operators", |i| {
            let mut order: Vec<_> = cases.iter().collect();
            order.rotate_left(i);
            order.into_iter().map(results).collect::<Vec<_>>()
        });
        assert_threads_agree("one model", |i| {
            shared.gradients(&shared.loss(i, BATCH).unwrap()).unwrap()
        });
        let (loss, _) = (shared.loss(0, BATCH)?, device.synchronize()?);
        assert_threads_agree("one graph", |_| shared.gradients(&loss).unwrap());
        let own: Vec<_> = (0..16)
            .map(|_| Model::new(1, 32, DType::BF16, device))
            .collect::<Result<_>>()?;
        let own = std::sync::Mutex::new(own);
        assert_threads_agree("training", |i| {
            let model = own.lock().unwrap().pop().unwrap();
            let mut optimizer = model.optimizer().unwrap();
            (i..i + by_size([5, 5, 1])).for_each(|step| {
                optimizer
                    .backward_step(&model.loss(step, BATCH).unwrap())
                    .unwrap()
            });
            model.values()
        });
    }
    Ok(())
}

#[test]
fn a_second_device_on_one_gpu_gives_the_same_bits() -> Result<()> {
    for (first, second) in devices().iter().zip(&own_devices()) {
        let [one, other] =
            [first, second].map(|device| Model::new(2, 32, DType::BF16, device).unwrap());
        let mut optimizers = [one.optimizer()?, other.optimizer()?];
        for step in 0..by_size([3, 3, 1]) {
            for (model, optimizer) in [&one, &other].into_iter().zip(&mut optimizers) {
                optimizer.backward_step(&model.loss(step, BATCH)?)?;
            }
        }
        assert!(one.values() == other.values());
    }
    Ok(())
}

/// A tensor that a call refuses on the CPU is one that it reads, and it refuses another `Device` too.
#[test]
fn mixing_devices_is_an_error() -> Result<()> {
    for gpu in gpus() {
        let second = Device::new_cuda(0)?;
        for call in calls::all(DType::F32, gpu) {
            let is_refused = |i: usize, device: &Device| {
                let mut arguments = call.arguments.clone();
                arguments[i] = arguments[i]
                    .to_device(&Device::Cpu)
                    .unwrap()
                    .to_device(device)
                    .unwrap();
                (call.run)(&arguments).is_err()
            };
            let refused = |device| {
                (0..call.arguments.len())
                    .map(|i| is_refused(i, device))
                    .collect::<Vec<_>>()
            };
            let (from_cpu, from_second) = (refused(&Device::Cpu), refused(&second));
            assert_eq!(from_cpu, from_second, "{}", call.name);
            let has_unread = ["backward", "dropout", "moe"]
                .iter()
                .any(|part| call.name.contains(part));
            assert!(
                has_unread || from_cpu.len() == 1 || !from_cpu.contains(&false),
                "{}",
                call.name
            );
        }
    }
    Ok(())
}

#[test]
fn two_backward_calls_on_one_graph_agree() -> Result<()> {
    for_each(records::all(), &KERNEL_DTYPES, |operator, dtype, device| {
        let case = Case::new(operator, &[3, 4, 40], dtype, device);
        let leaves: Vec<_> = case.arguments.iter().map(variable).collect();
        let loss = (&case.apply(&leaves).unwrap()[0] * &case.dys[0]).unwrap();
        let [first, second] = [(); 2].map(|()| loss.backward().unwrap());
        for leaf in &leaves {
            assert_eq!(
                values(first.get(leaf).unwrap()),
                values(second.get(leaf).unwrap())
            );
        }
    });
    for (device, dtype) in devices()
        .iter()
        .flat_map(|d| thinned(KERNEL_DTYPES, 3).map(move |t| (d, t)))
    {
        let model = Model::new(2, 32, dtype, device)?;
        let loss = model.loss(0, BATCH)?;
        assert!(
            model.gradients(&loss)? == model.gradients(&loss)?,
            "{dtype:?}"
        );
    }
    Ok(())
}

#[test]
fn an_output_that_no_memory_holds_is_an_error() -> Result<()> {
    for device in devices().iter().filter(|_| !is_small()) {
        let row = Tensor::ones(1 << 20, DType::F32, device)?;
        let x = row.broadcast_as((1 << 30, 1 << 20))?;
        let cause = if device.is_cuda() {
            "OUT_OF_MEMORY"
        } else {
            "cannot allocate"
        };
        assert_error(ops::rms_norm(&x, &row, 1e-5), &[cause]);
        assert_error(ops::softmax(&x, 1), &[cause]);
        assert_close(&ops::relu(&row.narrow(0, 0, 2)?)?, &[1.0; 2], 0.0);
    }
    Ok(())
}

/// Alone, because all threads share the GPU's pool.
#[test]
fn memory_is_flat_over_5000_steps() {
    rerun(&["load::every_thousand_steps_hold_the_same"], &[]);
}

#[test]
#[ignore = "run by memory_is_flat_over_5000_steps"]
fn every_thousand_steps_hold_the_same() -> Result<()> {
    let one_thread = ThreadPoolBuilder::new().num_threads(1).build().unwrap();
    let steps = by_size([1000, 4, 1]);
    one_thread.install(|| {
        for device in devices() {
            let model = Model::new(1, 16, DType::BF16, device)?;
            let mut optimizer = model.optimizer()?;
            let mut held_after_more_steps = || {
                reset_peak_memory(device)?;
                for step in 0..steps {
                    optimizer.backward_step(&model.loss(step, [1, 3 + step % 4])?)?;
                }
                device.synchronize()?;
                Result::Ok((memory::live_bytes(), peak_memory(device)?))
            };
            held_after_more_steps()?;
            let first = held_after_more_steps()?;
            for _ in 0..4 {
                assert_eq!(held_after_more_steps()?, first, "{device:?}");
            }
        }
        Ok(())
    })
}

/// On a stack of 2 MB, which is what a spawned thread gets.
#[test]
fn a_hundred_layers_fit_the_stack() {
    let layers = if is_small() { 3 } else { 100 };
    let work = move || {
        for device in &own_devices() {
            let model = Model::new(layers, 16, DType::F32, device)?;
            let before = model.values();
            model.optimizer()?.backward_step(&model.loss(0, [1, 4])?)?;
            assert!(
                model
                    .values()
                    .iter()
                    .zip(before)
                    .all(|(new, old)| *new != old)
            );

            for name in &models::MODELS[..4] {
                let size = models::Size { layers, ..SMALL };
                let gradients = drop_in::gradients(models::fused, name, size, device)?;
                assert!(gradients.values().all(Option::is_some), "{name}");
            }
        }
        Result::Ok(())
    };
    let thread = thread::Builder::new().stack_size(2 << 20).spawn(work);
    thread.unwrap().join().unwrap().unwrap();
}
