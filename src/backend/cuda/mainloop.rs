//! Launches the GEMMs that are built on cuda/tile/mainloop.cuh.

use candle_core::Result;
use candle_core::cuda::cudarc::driver::LaunchConfig;

use super::{Gpu, config};

impl Gpu<'_> {
    /// The launch for so many `items`, each of which is the two tiles of a cluster.
    pub fn mainloop_config(&self, items: usize) -> Result<LaunchConfig> {
        let mut config = config(2 * items.min(self.sm_count()? / 2), (384, 1))?;
        config.shared_mem_bytes = 227 << 10;
        Ok(config)
    }
}
