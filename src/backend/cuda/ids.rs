//! Index operands, and the record that kernels leave of an index out of range.

use std::collections::HashMap;
use std::sync::{LazyLock, Mutex, MutexGuard};

use candle_core::cuda::cudarc::driver::{CudaSlice, DevicePtr};
use candle_core::cuda::{DeviceId, WrapErr};
use candle_core::{CudaDevice, Result, Tensor};

use super::{Address, Gpu};
use crate::backend::index_error::IndexError;
use crate::backend::lock;

/// Mirrors `Ids` in cuda/common/ids.cuh.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct Ids {
    data: Address,
    error_record: Address,
    pub limit: usize,
    bytes: i32,
    caller: i32,
}

/// The words of `IndexErrorRecord` there.
const RECORD_WORDS: usize = 5;

#[derive(Default)]
struct Records {
    /// A record, and its address, lasts as long as the process.
    records: HashMap<DeviceId, (CudaSlice<i64>, Address)>,
    /// Operators and their arguments. A fault's `caller` counts these from 1.
    callers: Vec<[&'static str; 2]>,
}

fn records() -> MutexGuard<'static, Records> {
    static RECORDS: LazyLock<Mutex<Records>> = LazyLock::new(Mutex::default);
    lock(&RECORDS)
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
        let mut records = records();
        let error_record = match records.records.get(&self.device.id()) {
            Some(&(_, address)) => address,
            None => {
                let record = self.device.alloc_zeros(RECORD_WORDS)?;
                // Once, because other threads' streams may use it next.
                self.stream.synchronize().w()?;
                let address = record.device_ptr(&self.stream).0;
                records.records.insert(self.device.id(), (record, address));
                address
            }
        };
        let known = records.callers.iter().position(|&known| known == caller);
        let place = known.unwrap_or_else(|| {
            records.callers.push(caller);
            records.callers.len() - 1
        });
        Ok(Ids {
            data,
            error_record,
            limit,
            bytes: bytes as i32,
            caller: place as i32 + 1,
        })
    }
}

/// Waits for the GPU, then returns and clears the device's fault.
pub(crate) fn take_index_error(device: &CudaDevice) -> Result<Option<IndexError>> {
    let (mut records, stream) = (records(), device.cuda_stream());
    let Some((record, _)) = records.records.get_mut(&device.id()) else {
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
    let [operator, argument] = records.callers[caller as usize - 1];
    Ok(Some(IndexError {
        operator,
        argument,
        index,
        position: position as usize,
        allowed: lowest as usize..limit as usize,
    }))
}
