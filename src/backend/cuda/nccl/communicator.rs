//! A communicator that never blocks, and the watchdog that aborts it.
//!
//! NCCL's kernels wait for a dead peer for ever, and so would any thread that waits for the GPU. An abort
//! ends them, and leaves their outputs undefined, so the failure is recorded first.

use std::collections::VecDeque;
use std::ffi::CStr;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};
use std::{ptr, thread};

use candle_core::cuda::cudarc::driver::{CudaContext, CudaEvent};
use candle_core::cuda::cudarc::nccl::sys::{self, ncclComm_t, ncclResult_t as Code};
use candle_core::{Error, Result};

use crate::backend::lock;

const WATCHDOG_PERIOD: Duration = Duration::from_millis(20);
/// A wait within a step spins, as CUDA's own do. A longer one sleeps.
const SPIN_TIME: Duration = Duration::from_millis(500);

/// `ncclConfig_t` as of NCCL 2.14. Later versions give their further fields the defaults.
#[repr(C)]
struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: i32,
    unused: i32,
}

struct Handle(ncclComm_t);

// SAFETY: NCCL lets any one thread at a time use a communicator.
unsafe impl Send for Handle {}

pub(super) struct Communicator {
    /// `None` once it has been aborted.
    handle: Mutex<Option<Handle>>,
    failure: OnceLock<String>,
    /// The ends of the transfers that have been started, oldest first.
    unfinished: Mutex<VecDeque<Arc<CudaEvent>>>,
    pub timeout: Duration,
}

/// NCCL's words for `code`, with its last warning.
fn describe(code: Code) -> String {
    // SAFETY: both return static strings, and the second ignores its argument.
    let [kind, detail] = unsafe {
        [
            sys::ncclGetErrorString(code),
            sys::ncclGetLastError(ptr::null_mut()),
        ]
        .map(|text| CStr::from_ptr(text).to_string_lossy())
    };
    format!("NCCL says: {kind}. {detail}").trim_end().into()
}

fn is_failure(code: Code) -> bool {
    !matches!(code, Code::ncclSuccess | Code::ncclInProgress)
}

fn silence(timeout: Duration) -> String {
    format!(
        "another rank has died or hangs: it has not answered for {} s, which CANDLE_FUSED_TIMEOUT sets",
        timeout.as_secs()
    )
}

impl Communicator {
    /// Begins to connect at the address in `NCCL_COMM_ID`, on the thread's GPU.
    pub fn new(rank: usize, size: usize, timeout: Duration) -> Result<Self> {
        let mut config = Config {
            size: size_of::<Config>(),
            magic: 0xcafe_beef,
            version: 21400,
            blocking: 0,
            unused: 0,
        };
        let (mut id, mut handle) = (sys::ncclUniqueId { internal: [0; 128] }, ptr::null_mut());
        let check = |code| match is_failure(code) {
            true => Err(Error::msg(describe(code))),
            false => Ok(()),
        };
        // SAFETY: both get live places to fill, and NCCL reads no more of the configuration than its size.
        unsafe {
            check(sys::ncclGetUniqueId(&mut id))?;
            let config = (&raw mut config).cast();
            check(sys::ncclCommInitRankConfig(
                &mut handle,
                size as i32,
                id,
                rank as i32,
                config,
            ))?;
        }
        Ok(Self {
            handle: Mutex::new(Some(Handle(handle))),
            failure: OnceLock::new(),
            unfinished: Mutex::default(),
            timeout,
        })
    }

    /// The first cause stands. The watchdog then aborts.
    pub fn fail(&self, cause: String) -> Error {
        Error::msg(self.failure.get_or_init(|| cause))
    }

    fn check(&self) -> Result<()> {
        self.failure
            .get()
            .map_or(Ok(()), |cause| Err(Error::msg(cause)))
    }

    /// Whether `call` says that nothing is in progress.
    fn call(&self, call: impl FnOnce(ncclComm_t) -> Code) -> Result<bool> {
        let handle = lock(&self.handle);
        self.check()?;
        match handle
            .as_ref()
            .map_or(Code::ncclInvalidUsage, |handle| call(handle.0))
        {
            code @ (Code::ncclRemoteError | Code::ncclSystemError) => Err(self.fail(format!(
                "another rank has died, or the network has failed. {}",
                describe(code)
            ))),
            code if is_failure(code) => Err(self.fail(describe(code))),
            code => Ok(code == Code::ncclSuccess),
        }
    }

    fn is_idle(&self) -> Result<bool> {
        self.call(|handle| {
            let mut state = Code::ncclSuccess;
            // SAFETY: the handle is live while it is locked.
            let code = unsafe { sys::ncclCommGetAsyncError(handle, &mut state) };
            if is_failure(code) { code } else { state }
        })
    }

    /// Makes NCCL's `calls`, and waits until it has put them on their stream.
    pub fn run(&self, timeout: Duration, calls: impl FnOnce(ncclComm_t) -> Code) -> Result<()> {
        self.call(calls)?;
        self.wait_until(timeout, || self.is_idle())
    }

    /// [`Self::run`] for a group of calls, which NCCL launches as one kernel.
    pub fn run_group(&self, calls: impl FnOnce(ncclComm_t) -> Vec<Code>) -> Result<()> {
        self.run(self.timeout, |handle| {
            // SAFETY: every start has its end.
            let codes = unsafe {
                [
                    vec![sys::ncclGroupStart()],
                    calls(handle),
                    vec![sys::ncclGroupEnd()],
                ]
            };
            let failure = codes.concat().into_iter().find(|&code| is_failure(code));
            failure.unwrap_or(Code::ncclInProgress)
        })
    }

    pub fn wait_until(&self, timeout: Duration, is_done: impl Fn() -> Result<bool>) -> Result<()> {
        let start = Instant::now();
        while !is_done()? {
            self.check()?;
            match start.elapsed() {
                waited if waited > timeout => return Err(self.fail(silence(timeout))),
                waited if waited > SPIN_TIME => thread::sleep(Duration::from_millis(1)),
                _ => thread::yield_now(),
            }
        }
        self.check()
    }

    /// Has the watchdog see to it that `end` comes in time.
    pub fn expect(&self, end: Arc<CudaEvent>) {
        lock(&self.unfinished).push_back(end);
    }

    /// The watchdog's thread. It ends with the abort.
    pub fn watch(&self, context: &CudaContext) {
        _ = context.bind_to_thread();
        let mut last_progress = Instant::now();
        while self.is_idle().is_ok() {
            let oldest = lock(&self.unfinished).front().cloned();
            if oldest.as_ref().is_some_and(|end| end.is_complete()) {
                lock(&self.unfinished).pop_front();
                last_progress = Instant::now();
                continue;
            }
            if oldest.is_none() {
                last_progress = Instant::now();
            } else if last_progress.elapsed() > self.timeout {
                self.fail(silence(self.timeout));
            }
            thread::sleep(WATCHDOG_PERIOD);
        }
        let handle = lock(&self.handle).take();
        if let Some(Handle(handle)) = handle {
            // SAFETY: nothing else has the handle any more.
            unsafe { sys::ncclCommAbort(handle) };
        }
    }
}
