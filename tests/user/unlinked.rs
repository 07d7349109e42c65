//! A program of the same crate that never names candle-fused, so Rust does not link it. It still
//! computes, and `backward()` says what to do.

use candle_core::{Device, Result, Var};

fn main() -> Result<()> {
    let y = Var::new(3f32, &Device::Cpu)?.sqr()?;
    assert_eq!(y.to_scalar::<f32>()?, 9.0);
    assert!(
        y.backward()
            .unwrap_err()
            .to_string()
            .contains("use candle_fused as _;")
    );
    Ok(())
}
