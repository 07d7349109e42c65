//! Chooses among the kernels that multiply matrices.

use std::sync::LazyLock;

use candle_core::{Error, Result};

use super::CAPABILITY;
use super::launch::allowed_shared_memory;

/// The instruction that a kernel multiplies with, from the slowest.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum Instruction {
    Fma,
    Mma,
    #[cfg(hopper)]
    Wgmma,
}

impl Instruction {
    /// What a block can have on every GPU with this instruction, and so what its kernels may take.
    fn shared_memory(self) -> usize {
        match self {
            Self::Fma => 64 << 10,
            Self::Mma => 99 << 10,
            #[cfg(hopper)]
            Self::Wgmma => 227 << 10,
        }
    }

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
            let room = allowed_shared_memory().map_err(|error| error.to_string())?;
            let fits = |(_, instruction): &&(_, Instruction)| instruction.shared_memory() <= room;
            let built: Vec<_> = all[usize::from(CAPABILITY < 80)..]
                .iter()
                .filter(fits)
                .collect();
            let name = std::env::var(SETTING).unwrap_or_default();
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
