//! A data file as a stream of UTF-8 with `\n` line ends, and the progress of reading it.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};

use super::{MAX_RECORD_BYTES, TOO_LARGE};
use crate::console;
use crate::options::STDIN;
use crate::source::decode;

/// How much of a file's start shows its format.
const HEAD_BYTES: u64 = 1 << 16;
const TIME_BETWEEN_LINES: Duration = Duration::from_secs(10);

pub struct Input {
    /// The file's start, which `text` has too.
    pub head: Vec<u8>,
    pub text: Box<dyn BufRead>,
}

impl Input {
    pub fn open(path: &Path) -> Result<Self> {
        let (bytes, size): (Box<dyn Read>, _) = match path == Path::new(STDIN) {
            true => (Box::new(io::stdin()), 0),
            false => (Box::new(File::open(path)?), path.metadata()?.len()),
        };
        let meter = Meter::new(size)?;
        let mut text = UnixLineEnds {
            inner: decode(Metered { bytes, meter }),
            follows_cr: false,
        };
        let mut head = Vec::new();
        (&mut text).take(HEAD_BYTES).read_to_end(&mut head)?;
        let text = Box::new(BufReader::new(Cursor::new(head.clone()).chain(text)));
        Ok(Self { head, text })
    }
}

/// The refusal of a line in a legacy encoding.
pub fn not_utf8(line: usize) -> anyhow::Error {
    anyhow::anyhow!("line {line} is not UTF-8; save the file in that encoding")
}

/// Fails once a record's bytes pass the limit. The caller clears the count after each record.
pub struct Limited<'a, R>(pub R, pub &'a Cell<usize>);

impl<R: Read> Read for Limited<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.1.get() > MAX_RECORD_BYTES {
            return Err(io::Error::other(TOO_LARGE));
        }
        let count = self.0.read(buffer)?;
        self.1.set(self.1.get() + count);
        Ok(count)
    }
}

/// A progress bar, or a line now and then where no terminal shows one.
pub struct Meter {
    bar: ProgressBar,
    last_line: Instant,
}

impl Meter {
    /// A pipe's `size` is 0.
    pub fn new(size: u64) -> Result<Self> {
        let style = ProgressStyle::with_template(match size {
            0 => "reading {bytes}",
            _ => "reading {bar:30} {bytes}/{total_bytes}  {eta} left",
        })?;
        let bar = ProgressBar::new(size).with_style(style);
        Ok(Self {
            bar: bar.with_finish(ProgressFinish::AndClear),
            last_line: Instant::now(),
        })
    }

    pub fn advance(&mut self, bytes: u64) {
        self.bar.inc(bytes);
        if self.bar.is_hidden() && self.last_line.elapsed() > TIME_BETWEEN_LINES {
            console::log(format!("read {}", HumanBytes(self.bar.position())));
            self.last_line = Instant::now();
        }
    }
}

struct Metered {
    bytes: Box<dyn Read>,
    meter: Meter,
}

impl Read for Metered {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.bytes.read(buffer)?;
        self.meter.advance(count as u64);
        Ok(count)
    }
}

/// The model should learn the same tokens whichever system saved the file.
struct UnixLineEnds<R> {
    inner: R,
    follows_cr: bool,
}

impl<R: Read> Read for UnixLineEnds<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let (count, mut kept) = (self.inner.read(buffer)?, 0);
            for at in 0..count {
                let byte = buffer[at];
                if !(self.follows_cr && byte == b'\n') {
                    buffer[kept] = if byte == b'\r' { b'\n' } else { byte };
                    kept += 1;
                }
                self.follows_cr = byte == b'\r';
            }
            if kept > 0 || count == 0 {
                return Ok(kept);
            }
        }
    }
}
