//! Index operands, and the record that kernels leave of an index out of range.

use std::collections::HashMap;
use std::sync::{LazyLock, Mutex, MutexGuard};

use candle_core::cuda::cudarc::driver::{CudaSlice, DevicePtr};
use candle_core::cuda::{DeviceId, WrapErr};
use candle_core::{CudaDevice, Result, Tensor};

use super::{Address, Gpu};
use crate::backend::index_error::BadIndex;
use crate::backend::lock;

/// Mirrors `Ids` in cuda/common/ids.cuh.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct Ids {
    data: Address,
    fault: Address,
    pub limit: usize,
    bytes: i32,
    caller: i32,
}

/// The words of `Fault` there.
const FAULT_WORDS: usize = 5;

#[derive(Default)]
struct Faults {
    /// A record, and its address, lasts as long as the process.
    records: HashMap<DeviceId, (CudaSlice<i64>, Address)>,
    /// Operators and their arguments. A fault's `caller` counts these from 1.
    callers: Vec<[&'static str; 2]>,
}

fn faults() -> MutexGuard<'static, Faults> {
    static FAULTS: LazyLock<Mutex<Faults>> = LazyLock::new(Mutex::default);
    lock(&FAULTS)
}

impl Gpu<'_> {
    /// Indices that `operator` needs to be below `limit`.
    pub fn ids(&self, operator: &'static str, ids: &Tensor, limit: usize) -> Result<Ids> {
        let (data, bytes) = (self.contiguous(ids)?, ids.dtype().size_in_bytes());
        self.indices([operator, "ids"], data, bytes, limit)
    }

    /// The u32 ends of groups, which `operator` needs to be at most `rows`.
    pub fn ends(&self, operator: &'static str, data: Address, rows: usize) -> Result<Ids> {
        self.indices([operator, "ends"], data, size_of::<u32>(), rows + 1)
    }

    /// Contiguous indices of `bytes` each. `caller` is their operator, and their name there.
    pub fn indices(
        &self,
        caller: [&'static str; 2],
        data: Address,
        bytes: usize,
        limit: usize,
    ) -> Result<Ids> {
        let mut faults = faults();
        let fault = match faults.records.get(&self.device.id()) {
            Some(&(_, address)) => address,
            None => {
                let record = self.device.alloc_zeros(FAULT_WORDS)?;
                // Once, because other threads' streams may use it next.
                self.stream.synchronize().w()?;
                let address = record.device_ptr(&self.stream).0;
                faults.records.insert(self.device.id(), (record, address));
                address
            }
        };
        let known = faults.callers.iter().position(|&known| known == caller);
        let place = known.unwrap_or_else(|| {
            faults.callers.push(caller);
            faults.callers.len() - 1
        });
        Ok(Ids {
            data,
            fault,
            limit,
            bytes: bytes as i32,
            caller: place as i32 + 1,
        })
    }
}

/// Waits for the GPU, then returns and clears the device's fault.
pub(crate) fn take_fault(device: &CudaDevice) -> Result<Option<BadIndex>> {
    let (mut faults, stream) = (faults(), device.cuda_stream());
    let Some((record, _)) = faults.records.get_mut(&device.id()) else {
        return Ok(None);
    };
    stream.context().synchronize().w()?;
    let words = device.clone_dtoh(record)?;
    stream.synchronize().w()?;
    let [caller @ (1..), index, position, lowest, limit] = words[..] else {
        return Ok(None);
    };
    stream.memset_zeros(record).w()?;
    stream.synchronize().w()?;
    let [operator, argument] = faults.callers[caller as usize - 1];
    Ok(Some(BadIndex {
        operator,
        argument,
        index,
        position: position as usize,
        allowed: lowest as usize..limit as usize,
    }))
}
