//! Prints without a panic, which is what `println!` makes of a closed pipe.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};

use crate::stop;

/// A result, on standard output.
pub fn say(text: impl Display) {
    print(io::stdout(), text);
}

/// Progress or an error, on standard error.
pub fn log(text: impl Display) {
    print(io::stderr(), text);
}

/// A full disk under a log is no reason to lose a run, so only a closed pipe stops it.
fn print(mut stream: impl Write, text: impl Display) {
    if writeln!(stream, "{text}").is_err_and(|error| error.kind() == ErrorKind::BrokenPipe) {
        stop::request(stop::CLOSED_PIPE);
    }
}
