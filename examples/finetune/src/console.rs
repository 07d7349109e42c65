//! Prints without a panic, which is what `println!` makes of a closed pipe.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use crate::stop;

static IS_QUIET: AtomicBool = AtomicBool::new(false);

/// Of several ranks, all but the first print only their errors.
pub fn set_quiet(is_quiet: bool) {
    IS_QUIET.store(is_quiet, Ordering::Relaxed);
}

/// In one write, so that the lines of several ranks do not mix.
pub fn error(place: &str, error: &anyhow::Error) {
    _ = io::stderr().write_all(format!("error{place}: {error:#}\n").as_bytes());
}

/// A result, on standard output.
pub fn say(text: impl Display) {
    print(io::stdout(), text);
}

/// Progress, on standard error.
pub fn log(text: impl Display) {
    print(io::stderr(), text);
}

/// A full disk under a log is no reason to lose a run, so only a closed pipe stops it.
fn print(mut stream: impl Write, text: impl Display) {
    if IS_QUIET.load(Ordering::Relaxed) {
        return;
    }
    if writeln!(stream, "{text}").is_err_and(|error| error.kind() == ErrorKind::BrokenPipe) {
        stop::request(stop::CLOSED_PIPE);
    }
}
