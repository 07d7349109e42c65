//! Lets a checkpoint recompute a function without its side effects: it gets the same RNG keys, and
//! leaves running statistics alone.

use candle_core::Result;

use super::RandomKey;
use crate::backend::clock::{Time, now};
use crate::backend::index_error::not_repeatable;
use crate::backend::task_local::task_local;

/// The keys that a function drew.
pub(crate) struct Tape(Vec<RandomKey>);

enum Frame {
    Recording(Vec<RandomKey>),
    /// The keys, how many have been asked for, and when the recomputation began.
    Recomputing(Vec<RandomKey>, usize, Time),
}

task_local! {
    /// The innermost is last.
    static FRAMES: Vec<Frame>
}

/// Runs `function` in `frame`, and returns that as it has become.
fn within<R>(frame: Frame, function: impl FnOnce() -> R) -> (R, Option<Frame>) {
    /// Also leaves the frame in a panic.
    struct Depth(usize);

    impl Drop for Depth {
        fn drop(&mut self) {
            FRAMES.with(|frames| frames.truncate(self.0));
        }
    }

    let _depth = Depth(FRAMES.with(|frames| frames.len()));
    FRAMES.with(|frames| frames.push(frame));
    (function(), FRAMES.with(Vec::pop))
}

impl Tape {
    pub fn record<R>(function: impl FnOnce() -> R) -> (R, Self) {
        match within(Frame::Recording(Vec::new()), function) {
            (result, Some(Frame::Recording(keys))) => (result, Self(keys)),
            (result, _) => (result, Self(Vec::new())),
        }
    }

    #[cfg(feature = "cuda")]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Also says whether `function` drew as many keys as before.
    pub fn recompute<R>(&self, function: impl FnOnce() -> R) -> (R, bool) {
        let (result, frame) = within(Frame::Recomputing(self.0.clone(), 0, now()), function);
        (
            result,
            matches!(frame, Some(Frame::Recomputing(keys, asked, _)) if asked == keys.len()),
        )
    }
}

pub(crate) fn is_recomputing() -> bool {
    FRAMES.with(|frames| {
        frames
            .iter()
            .any(|frame| matches!(frame, Frame::Recomputing(..)))
    })
}

/// The innermost recomputation's next key, or else a `fresh` one. The recordings inside it note the
/// key.
pub(crate) fn next_key(fresh: impl FnOnce() -> RandomKey) -> RandomKey {
    FRAMES.with(|frames| {
        let (mut recordings, mut replayed) = (Vec::new(), None);
        for frame in frames.iter_mut().rev() {
            match frame {
                Frame::Recording(keys) => recordings.push(keys),
                Frame::Recomputing(keys, asked, _) => {
                    // Any key will do past the end, because the recomputation then fails.
                    replayed = Some(keys.get(*asked).copied().unwrap_or(RandomKey::new(0, 0)));
                    *asked += 1;
                    break;
                }
            }
        }
        let key = replayed.unwrap_or_else(fresh);
        recordings.into_iter().for_each(|keys| keys.push(key));
        key
    })
}

/// When a cache was last appended to, if that was under a checkpoint.
#[derive(Clone, Debug, Default)]
pub(crate) struct LastAppend(Option<Time>);

impl LastAppend {
    /// Notes another append, unless it repeats one of an earlier run.
    pub fn note(&mut self) -> Result<()> {
        FRAMES.with(|frames| {
            let is_repeated = |frame: &Frame| {
                matches!((frame, self.0), (Frame::Recomputing(.., began), Some(last)) if last < *began)
            };
            if frames.iter().any(is_repeated) {
                                let got = "a second append of the same entries to a KV cache";
return not_repeatable(got);
            }
            self.0 = (!frames.is_empty()).then(now);
            Ok(())
        })
    }
}
