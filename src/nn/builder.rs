//! What layers ask of a `VarBuilder` beside their own tensors.

use std::sync::Arc;

use candle_core::{DType, Device, Result};
use candle_nn::VarBuilder;

use crate::backend::check::fail;
use crate::backend::dtype::compute_dtype;
use crate::kernels::linear::Lora;
use crate::kernels::nf4::Nf4Weight;

/// PEFT's names for the two matrices, under their layer's.
pub(crate) const MATRIX_NAMES: [&str; 2] = ["lora_A.weight", "lora_B.weight"];

/// A `VarBuilder` can only hand over tensors, so it offers an adapter by having this one. It holds the
/// scale, the dropout probability, and 1 if tensors of the base model are changed too.
pub(crate) const SETTINGS_NAME: &str = "__lora_settings__";

/// A builder offers an NF4 weight by having one of these, without and with double quantisation. Asked for
/// in the weight's shape, it is the weight's whole allocation.
pub(crate) const NF4_NAMES: [&str; 2] = ["__nf4__", "__double_nf4__"];

/// Some builders, such as `VarBuilder::zeros`, claim to have every name.
pub(crate) fn really_contains(vb: &VarBuilder, name: &str) -> bool {
    vb.contains_tensor(name) && !vb.contains_tensor("__absent__")
}

/// The adapter that `vb` has for the layer at its prefix.
pub(crate) fn offered_adapter(vb: &VarBuilder) -> Result<Option<Lora>> {
    if !really_contains(vb, SETTINGS_NAME) {
        return Ok(None);
    }
    let dtype = compute_dtype(vb.dtype());
    let settings = vb.get_unchecked_dtype(SETTINGS_NAME, dtype)?;
    let settings = settings.to_device(&Device::Cpu)?.to_dtype(DType::F64)?;
    let [scale, dropout, changes_base] = settings.to_vec1::<f64>()?[..] else {
        return fail(
            "lora",
            SETTINGS_NAME,
            "have 3 elements",
            settings.elem_count(),
        );
    };
    let [a, b] = MATRIX_NAMES.map(|name| vb.get_unchecked_dtype(name, dtype));
    let lora = Lora::new(a?, b?, scale)?.with_dropout(dropout as f32)?;
    Ok(Some(lora.with_changed_base(changes_base != 0.0)))
}

/// The NF4 weight that `vb` has for the layer at its prefix.
pub(crate) fn offered_nf4(vb: &VarBuilder, dims: [usize; 2]) -> Result<Option<Arc<Nf4Weight>>> {
    let offered = NF4_NAMES.into_iter().find(|name| really_contains(vb, name));
    let take = |name| Nf4Weight::new(vb.get(&dims, name)?, name == NF4_NAMES[1], dims, vb.dtype());
    offered.map(take).transpose()
}
