//! From a data file to batches: files hold records, records become tokens, and those are packed.

mod batches;
mod chat;
mod corpus;
mod csv;
mod format;
mod input;
mod json;
mod layout;
mod packing;
#[cfg(feature = "parquet")]
mod parquet;
mod record;
mod template;
mod text;
mod to_json;

pub use batches::Batches;
pub use corpus::check_tokens;
pub use layout::Batch;
pub use record::Encoder;
pub use template::ChatTemplate;

/// A target that the loss leaves out.
const IGNORED: u32 = u32::MAX;
/// A record is parsed and tokenised whole, which takes many times its size.
const MAX_RECORD_BYTES: usize = 16 << 20;
/// The refusal of a larger one.
const TOO_LARGE: &str = "it is over 16 MiB, the limit for one record";

/// A record's fields by name, whichever format they came from.
type Object = serde_json::Map<String, serde_json::Value>;

/// Where a record is in its file, such as line 3. It counts from 1.
#[derive(Clone, Copy, Debug)]
struct Location(&'static str, usize);

impl std::fmt::Display for Location {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{} {}", self.0, self.1)
    }
}

/// A record as a file's reader hands it on.
struct RawRecord {
    location: Location,
    fields: Object,
    bytes: usize,
}

/// Takes each record of a file in turn.
type Sink<'a> = &'a mut dyn FnMut(RawRecord) -> anyhow::Result<()>;
