//! Chooses among the kernels that multiply matrices.

use std::sync::LazyLock;

use candle_core::{Error, Result};

use super::CAPABILITY;

/// The instruction that a kernel multiplies with, from the slowest.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum Instruction {
    Fma,
    Mma,
    #[cfg(hopper)]
    Wgmma,
}

impl Instruction {
    /// The fastest that was built, unless the environment names another.
    pub fn chosen() -> Result<Self> {
        const SETTING: &str = "CANDLE_FUSED_GEMM";
        static CHOSEN: LazyLock<std::result::Result<Instruction, String>> = LazyLock::new(|| {
            let all = [
                #[cfg(hopper)]
                ("wgmma", Instruction::Wgmma),
                ("mma", Instruction::Mma),
                ("fma", Instruction::Fma),
            ];
            let (built, name) = (
                &all[usize::from(CAPABILITY < 80)..],
                std::env::var(SETTING).unwrap_or_default(),
            );
            let found = built
                .iter()
                .find(|(known, _)| name.is_empty() || *known == name);
            found.map(|(_, instruction)| *instruction).ok_or_else(|| {
                let names: Vec<_> = built.iter().map(|(name, _)| *name).collect();
                format!(
                    "{SETTING} must be one of {} in this build, got {name}",
                    names.join(", ")
                )
            })
        });
        CHOSEN.clone().map_err(Error::Msg)
    }
}
