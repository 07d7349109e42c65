//! Devices, data and comparisons for all tests.

use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use approx::abs_diff_eq;
use candle_core::{DType, Device, Shape, Tensor, Var};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rand_distr::StandardNormal;

use crate::sampling::is_small;

pub const KERNEL_DTYPES: [DType; 3] = [DType::F32, DType::F16, DType::BF16];
pub const ALL_DTYPES: [DType; 4] = [DType::F32, DType::F16, DType::BF16, DType::F64];

/// Set for reruns that only vary the CPU's behaviour.
pub const CPU_ONLY: &str = "CANDLE_FUSED_TEST_CPU_ONLY";
/// Set for reruns that only vary the GPU's.
const GPU_ONLY: &str = "CANDLE_FUSED_TEST_GPU_ONLY";

static DEVICES: LazyLock<Vec<Device>> = LazyLock::new(|| {
    let mut devices = vec![Device::Cpu];
    if cfg!(feature = "cuda") && std::env::var_os(CPU_ONLY).is_none() {
        let gpu = Device::new_cuda(0).expect("the tests of the cuda feature need a GPU");
        candle_fused::retain_freed_memory(&gpu).unwrap();
        if is_small() || std::env::var_os(GPU_ONLY).is_some() {
            devices.clear();
        }
        devices.push(gpu);
    }
    devices
});

pub fn devices() -> &'static [Device] {
    let devices = &**DEVICES;
    FINISHER.with(|_| ());
    devices
}

pub fn gpus() -> impl Iterator<Item = &'static Device> {
    devices().iter().filter(|device| device.is_cuda())
}

/// Tests that need tens of GB take turns.
pub fn hold_all_memory() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Every device with every dtype.
pub fn everywhere() -> impl Iterator<Item = (&'static Device, DType)> {
    devices()
        .iter()
        .flat_map(|device| ALL_DTYPES.map(|dtype| (device, dtype)))
}

/// The devices, but no other test shares their record of bad indices, or their cuBLAS handle.
/// A small run has one test at a time, and keeps them: a sanitizer is slow to load the kernels again.
pub fn own_devices() -> Vec<Device> {
    static KEPT: LazyLock<Vec<Device>> = LazyLock::new(new_devices);
    match is_small() {
        true => KEPT.clone(),
        false => new_devices(),
    }
}

fn new_devices() -> Vec<Device> {
    let own = |shared: &Device| {
        if shared.is_cuda() {
            Device::new_cuda(0).unwrap()
        } else {
            Device::Cpu
        }
    };
    devices().iter().map(own).collect()
}

/// For tests that run only candle's ops: see "Faults in candle-core" in docs/drop-in.md.
struct FinishesBeforeThreadEnds;

impl Drop for FinishesBeforeThreadEnds {
    fn drop(&mut self) {
        DEVICES.iter().for_each(|device| drop(device.synchronize()));
    }
}

thread_local!(static FINISHER: FinishesBeforeThreadEnds = const { FinishesBeforeThreadEnds });

pub fn random(seed: u64, shape: impl Into<Shape>, dtype: DType, device: &Device) -> Tensor {
    let (shape, mut rng) = (shape.into(), SmallRng::seed_from_u64(seed));
    let values = (0..shape.elem_count()).map(|_| rng.sample::<f32, _>(StandardNormal) + 0.25);
    tensor(&values.collect::<Vec<_>>(), shape, dtype, device)
}

pub fn tensor(values: &[f32], shape: impl Into<Shape>, dtype: DType, device: &Device) -> Tensor {
    let host = Tensor::from_slice(values, shape.into(), &Device::Cpu).unwrap();
    host.to_dtype(dtype).unwrap().to_device(device).unwrap()
}

pub fn variable(tensor: &Tensor) -> Tensor {
    if tensor.elem_count() == 0 {
        return Var::zeros(tensor.shape(), tensor.dtype(), tensor.device())
            .unwrap()
            .into_inner();
    }
    Var::from_tensor(tensor).unwrap().into_inner()
}

pub fn values(tensor: &Tensor) -> Vec<f64> {
    if tensor.elem_count() == 0 {
        return Vec::new();
    }
    let host = tensor.detach().to_device(&Device::Cpu).unwrap();
    host.to_dtype(DType::F64)
        .unwrap()
        .flatten_all()
        .unwrap()
        .to_vec1()
        .unwrap()
}

/// The gradient that `y.backward()` gives `x`.
pub fn gradient(y: &Tensor, x: &Tensor) -> Tensor {
    y.backward()
        .unwrap()
        .get(x)
        .expect("the gradient was cut")
        .clone()
}

#[track_caller]
pub fn assert_close(got: &Tensor, expected: &[f64], tolerance: f64) {
    let got = values(got);
    assert_eq!(got.len(), expected.len());
    for (i, (got, expected)) in got.iter().zip(expected).enumerate() {
        assert!(
            abs_diff_eq!(got, expected, epsilon = tolerance),
            "element {i}: {got} is not {expected}"
        );
    }
}

#[track_caller]
pub fn assert_error<T>(result: candle_core::Result<T>, parts: &[&str]) {
    let message = result.err().expect("expected an error").to_string();
    for part in parts {
        assert!(
            message.contains(part),
            "`{message}` does not mention `{part}`"
        );
    }
}

/// Central differences of `loss` around `point`.
pub fn finite_differences(point: &[f64], loss: impl Fn(&[f64]) -> f64) -> Vec<f64> {
    const STEP: f64 = 1e-6;
    let at = |i: usize, shift: f64| {
        let mut moved = point.to_vec();
        moved[i] += shift;
        loss(&moved)
    };
    (0..point.len())
        .map(|i| (at(i, STEP) - at(i, -STEP)) / (2.0 * STEP))
        .collect()
}
