//! Chooses among the kernels that multiply matrices.

use std::sync::{LazyLock, OnceLock};

use candle_core::{Error, Result};

use super::Gpu;
use super::launch::allowed_shared_memory;

const SETTING: &str = "CANDLE_FUSED_GEMM";
static NAMED: LazyLock<String> = LazyLock::new(|| std::env::var(SETTING).unwrap_or_default());

/// The instruction that a kernel multiplies with, from the slowest.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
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

    /// The fastest that was built and that the driver serves, unless the environment names another.
    pub fn chosen(_gpu: &Gpu) -> Result<Self> {
        static CHOSEN: OnceLock<Instruction> = OnceLock::new();
        if let Some(&known) = CHOSEN.get() {
            return Ok(known);
        }
        #[cfg(hopper)]
        let fastest = if _gpu.takes_tensor_maps()? {
            Self::Wgmma
        } else {
            Self::Mma
        };
        #[cfg(not(hopper))]
        let fastest = if super::CAPABILITY < 80 {
            Self::Fma
        } else {
            Self::Mma
        };
        let chosen = fastest.or_slower(allowed_shared_memory()?, &NAMED)?;
        Ok(*CHOSEN.get_or_init(|| chosen))
    }

    /// Whether the environment has made the choice.
    pub fn is_named() -> bool {
        !NAMED.is_empty()
    }

    /// The fastest up to this one that fits in `room`, or the one of those that has this `name`.
    fn or_slower(self, room: usize, name: &str) -> Result<Self> {
        let all = [
            #[cfg(hopper)]
            ("wgmma", Self::Wgmma),
            ("mma", Self::Mma),
            ("fma", Self::Fma),
        ];
        let usable = all
            .into_iter()
            .filter(|(_, other)| *other <= self && other.shared_memory() <= room);
        let found = usable
            .clone()
            .find(|(known, _)| name.is_empty() || *known == name);
        found.map(|(_, instruction)| instruction).ok_or_else(|| {
            let names = Vec::from_iter(usable.map(|(name, _)| name)).join(", ");
            Error::msg(format!(
                "{SETTING} must be one of {names} in this build, got {name}"
            ))
        })
    }
}
