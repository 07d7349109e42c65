//! Messages between the ranks' hosts.
//!
//! Any run of transfers begins with a message, which names its topic. So ranks that are out of step find out
//! before they send a tensor, and one that leaves can say why, whatever the others do next.

use std::sync::{Mutex, OnceLock};
use std::thread;
use std::time::Duration;

use candle_core::{Error, Result};

use crate::backend::collectives::{Collectives, InFlight, SLOT_BYTES, Slot, Transfer};
use crate::backend::lock;

const FAREWELL: &str = "leaving";
/// The others come within a step, if at all. torchrun kills what is left after 30 seconds.
const TIME_TO_LEAVE: Duration = Duration::from_secs(20);

pub(super) struct Link {
    collectives: Box<dyn Collectives>,
    rank: usize,
    pub timeout: Duration,
    /// Why nothing more can be sent.
    end: OnceLock<String>,
    /// It is held through all rounds of a message.
    turn: Mutex<()>,
}

/// A line with the payload's length and the topic, and then the payload.
fn frame(topic: &str, payload: &[u8]) -> Vec<u8> {
    [format!("{} {topic}\n", payload.len()).as_bytes(), payload].concat()
}

/// The topic, and where the payload lies in the frame that begins with `slot`.
fn header(slot: &Slot) -> Option<(&str, std::ops::Range<usize>)> {
    let end = slot.iter().position(|&byte| byte == b'\n')?;
    let (length, topic) = str::from_utf8(&slot[..end]).ok()?.split_once(' ')?;
    Some((
        topic,
        end + 1..end + 1 + length.parse::<u32>().ok()? as usize,
    ))
}

impl Link {
    pub fn new(collectives: Box<dyn Collectives>, rank: usize, timeout: Duration) -> Self {
        Self {
            collectives,
            rank,
            timeout,
            end: OnceLock::new(),
            turn: Mutex::default(),
        }
    }

    fn end_with(&self, cause: impl ToString) -> Error {
        Error::msg(self.end.get_or_init(|| cause.to_string()))
    }

    /// Runs `work` unless the link has ended, and ends it after an error.
    fn while_open<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        if let Some(cause) = self.end.get() {
            return Err(Error::msg(cause));
        }
        work().map_err(|error| self.end_with(error))
    }

    pub fn start(&self, transfers: Vec<Transfer>) -> Result<InFlight> {
        self.while_open(|| match transfers.is_empty() {
            true => Ok(Box::new(()) as InFlight),
            false => self.collectives.start(transfers),
        })
    }

    /// Every rank's payload. The topic completes "rank 3 is".
    pub fn exchange(&self, topic: &str, payload: &[u8]) -> Result<Vec<Vec<u8>>> {
        let (_turn, own) = (lock(&self.turn), frame(topic, payload));
        self.while_open(|| {
            let first = self.round(&own, 0, self.timeout)?;
            let payloads = self.payload_ranges(topic, &first)?;
            let mut frames = Vec::from_iter(first.iter().map(|slot| slot.to_vec()));
            while payloads.iter().any(|payload| payload.end > frames[0].len()) {
                let slots = self.round(&own, frames[0].len(), self.timeout)?;
                frames
                    .iter_mut()
                    .zip(slots)
                    .for_each(|(frame, slot)| frame.extend(slot));
            }
            Ok(frames
                .iter()
                .zip(payloads)
                .map(|(frame, payload)| frame[payload].to_vec())
                .collect())
        })
    }

    fn round(&self, frame: &[u8], start: usize, timeout: Duration) -> Result<Vec<Slot>> {
        let slot = std::array::from_fn(|i| frame.get(start + i).copied().unwrap_or(0));
        self.collectives.exchange(&slot, timeout)
    }

    /// Fails unless all ranks have this `topic`.
    fn payload_ranges(&self, topic: &str, slots: &[Slot]) -> Result<Vec<std::ops::Range<usize>>> {
        let headers = slots
            .iter()
            .map(|slot| header(slot).unwrap_or(("elsewhere", 0..0)));
        let headers = Vec::from_iter(headers);
        if let Some(rank) = headers.iter().position(|header| header.0 == FAREWELL) {
            let cause = &headers[rank].1;
            let cause =
                String::from_utf8_lossy(&slots[rank][cause.start..cause.end.min(SLOT_BYTES)]);
            return Err(Error::msg(match cause.is_empty() {
                true => format!("rank {rank} has ended while rank {} is {topic}", self.rank),
                false => format!("rank {rank} has failed: {cause}"),
            }));
        }
        if let Some(rank) = headers.iter().position(|header| header.0 != topic) {
            return Err(Error::msg(format!(
                "every rank must make the same calls, but rank {rank} is {} while rank {} is {topic}",
                headers[rank].0, self.rank
            )));
        }
        Ok(headers.into_iter().map(|header| header.1).collect())
    }

    /// Between two runs of transfers, tells the others the `cause`.
    pub fn leave(&self, cause: &str) {
        let (_turn, timeout) = (lock(&self.turn), self.timeout.min(TIME_TO_LEAVE));
        _ = self.while_open(|| self.round(&frame(FAREWELL, cause.as_bytes()), 0, timeout));
        self.end_with(format!("this rank has left: {cause}"));
    }

    /// Within a run of transfers, where a message would be taken for a tensor.
    pub fn abort(&self, cause: &str) {
        self.end_with(format!("this rank has left: {cause}"));
        self.collectives.abort();
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.leave(if thread::panicking() {
            "it has panicked"
        } else {
            ""
        });
    }
}
