//! A user's crate, which knows this one as candle-nn. scripts/check-package runs `cargo fused` on it,
//! and builds it.

use candle_core::{DType, Device, Module, Result, Tensor, Var};
use candle_nn::{AdamW, Embedding, Init, Optimizer, VarBuilder, VarMap};

/// The engine is in place before any function of candle-fused has run. candle's own gives 0.25.
fn check_engine(device: &Device) -> Result<()> {
    let image = Var::new(&[[[[1f32, 2.], [3., 4.]]]], device)?;
    let gradients = image.max_pool2d(2)?.backward()?;
    let gradient = gradients.get(&image).expect("a gradient").flatten_all()?;
    assert_eq!(gradient.to_vec1::<f32>()?, [0., 0., 0., 1.]);
    Ok(())
}

fn main() -> Result<()> {
    let device = &Device::cuda_if_available(0)?;
    check_engine(device)?;

    let variables = VarMap::new();
    let vb = VarBuilder::from_varmap(&variables, DType::F32, device);
    // From zeros, the run repeats, and nothing is learnt unless the norm passes gradients.
    let embedding = Embedding::new(vb.get_with_hints((8, 8), "table", Init::Const(0.0))?, 8);
    let norm = candle_nn::rms_norm(8, 1e-5, vb.pp("norm"))?;
    let mut optimizer = AdamW::new_lr(variables.all_vars(), 0.1)?;
    let ids = Tensor::arange(0u32, 8, device)?;
    let loss = || candle_nn::loss::cross_entropy(&norm.forward(&embedding.forward(&ids)?)?, &ids);
    for _ in 0..100 {
        optimizer.step(&loss()?.backward()?)?;
    }
    let last = loss()?.to_scalar::<f32>()?;
    assert!(last < 0.01, "the loss stayed at {last}");
    println!("trained on {device:?} to a loss of {last:.1e}");
    Ok(())
}
