//! Converts weights, once for all the batches of an optimizer step if a scope says so.

use std::collections::HashMap;

use candle_core::{Result, Tensor, TensorId};

use super::{Quantised, Request};
use crate::autograd::node::carries_gradient;
use crate::autograd::versions::updated_at;
use crate::backend::clock::{Time, now};
use crate::backend::task_local::task_local;

/// By the weights that run as one product: when they were converted, and the result.
type Cache = HashMap<Vec<TensorId>, (Time, Quantised)>;

task_local!(static CACHE: Option<Cache>);

/// Runs `function`, and converts each trained weight to FP8 only the first time that a layer in an
/// [`fp8_autocast`](crate::fp8_autocast) uses it. Put the batches of a gradient accumulation inside.
///
/// The results have the same bits. The copies take two bytes for each element until `function`
/// returns, and a weight that changes is converted again. Only `cargo fused` shows every change, so
/// without it each batch converts for itself.
///
/// ```
/// use candle_core::{DType, Device, Module, Tensor, Var};
/// use candle_fused::{Fp8Options, Linear, fp8_autocast, gradients, reuse_fp8_weights};
///
/// let weight = Var::ones((16, 16), DType::F32, &Device::Cpu)?;
/// let (layer, options) = (Linear::new(weight.as_tensor().clone(), None), Fp8Options::new().with_min_size(0, 0));
/// let batches = [1f32, 2.].map(|value| Tensor::full(value, (4, 16), &Device::Cpu).unwrap());
/// let all = reuse_fp8_weights(|| batches.map(|x| gradients(&fp8_autocast(options, || layer.forward(&x))?)));
/// assert_eq!(all[1].as_ref().unwrap().get(&weight).unwrap().to_vec2::<f32>()?, [[8.; 16]; 16]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn reuse_fp8_weights<R>(function: impl FnOnce() -> R) -> R {
    CACHE.scoped(cfg!(patched).then(Cache::new), function)
}

/// Runs `function` outside any [`reuse_fp8_weights`]. A CUDA graph must record its own conversions.
#[cfg(feature = "cuda")]
pub(crate) fn without_reuse<R>(function: impl FnOnce() -> R) -> R {
    CACHE.scoped(None, function)
}

/// A weight that is trained is converted once for both passes. A frozen one is converted again in the
/// backward pass, since its copy would add half to the memory that it takes.
pub(super) fn convert(weights: &[Tensor], needs_output: bool) -> Result<Quantised> {
    let is_trained = weights.iter().any(carries_gradient);
    // What is computed from variables has a new identity in every batch.
    let recurs = |weight: &Tensor| weight.is_variable() || !weight.track_op();
    if !is_trained || !weights.iter().all(recurs) || CACHE.with(|cache| cache.is_none()) {
        return Quantised::new(weights, Request::e4m3(needs_output, is_trained));
    }
    let key = Vec::from_iter(weights.iter().map(Tensor::id));
    let known = CACHE.with(|cache| cache.as_ref()?.get(&key).cloned());
    let is_current = |time: Time| weights.iter().all(|weight| updated_at(weight) < time);
    if let Some((_, copies)) = known.filter(|(time, _)| is_current(*time)) {
        return Ok(copies);
    }
    let copies = Quantised::new(weights, Request::e4m3(true, true))?;
    CACHE.with(|cache| Some(cache.as_mut()?.insert(key, (now(), copies.clone()))));
    Ok(copies)
}

#[cfg(test)]
mod tests {
    use candle_core::{DType, Device, Var};

    use super::*;
    use crate::autograd::versions::mark_updated;

    #[test]
    fn a_weight_is_converted_once_in_a_scope_until_it_is_updated() -> Result<()> {
        let weights = [Var::ones((16, 16), DType::F32, &Device::Cpu)?.into_inner()];
        let conversion = || Result::Ok(convert(&weights, true)?.scale.id());
        assert_ne!(conversion()?, conversion()?);
        let last = CACHE.scoped(Some(Cache::new()), || {
            let first = conversion()?;
            assert_eq!(conversion()?, first);
            mark_updated("a test", &weights);
            let second = conversion()?;
            assert_ne!(second, first);
            assert_eq!(conversion()?, second);
            Result::Ok(second)
        })?;
        assert_ne!(CACHE.scoped(Some(Cache::new()), conversion)?, last);
        Ok(())
    }
}
