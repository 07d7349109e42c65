//! Requests to stop early, which training obeys between steps so that it can save.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use candle_fused::World;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

use crate::console;

/// SIGPIPE's number.
pub const CLOSED_PIPE: usize = 13;
/// Wrappers such as `timeout` deliver one signal twice, which must not count as a second Ctrl-C.
const GRACE: Duration = Duration::from_secs(1);

/// The number of the signal that asked, or 0.
static SIGNAL: LazyLock<Arc<AtomicUsize>> = LazyLock::new(Arc::default);

static IS_AGREED: AtomicBool = AtomicBool::new(false);

/// From here on Ctrl-C and SIGTERM are requests. A second Ctrl-C ends the program at once.
pub fn catch_signals() -> Result<()> {
    let is_impatient = Arc::new(AtomicBool::new(false));
    flag::register_conditional_default(SIGINT, is_impatient.clone())?;
    for signal in [SIGINT, SIGTERM] {
        flag::register_usize(signal, SIGNAL.clone(), signal as usize)?;
    }
    thread::spawn(move || {
        while signal().is_none() {
            thread::sleep(GRACE / 10);
        }
        thread::sleep(GRACE);
        is_impatient.store(true, Ordering::SeqCst);
        if signal() == Some(SIGINT as usize) {
            console::log("finishing this step; another Ctrl-C loses the steps since the last save");
        }
    });
    Ok(())
}

/// The first request stands.
pub fn request(signal: usize) {
    let _ = SIGNAL.compare_exchange(0, signal, Ordering::SeqCst, Ordering::SeqCst);
}

/// The signal that has asked to stop, if any has.
pub fn signal() -> Option<usize> {
    Some(SIGNAL.load(Ordering::SeqCst)).filter(|&signal| signal != 0)
}

pub fn is_requested() -> bool {
    signal().is_some()
}

/// Passes any rank's request on to all, since signals reach them at different steps.
pub fn share(world: &World) -> Result<()> {
    if world.sum(&[is_requested().into()])?[0] > 0.0 {
        request(SIGTERM as usize);
        IS_AGREED.store(true, Ordering::SeqCst);
    }
    Ok(())
}

/// Whether all ranks know of a request.
pub fn is_agreed(world: &World) -> bool {
    IS_AGREED.load(Ordering::SeqCst) || (world.size() == 1 && is_requested())
}
