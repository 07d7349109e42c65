//! Chooses a data file's reader.

use std::io::BufRead;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use clap::ValueEnum;
use serde_json::{Deserializer, Value};

use super::input::Input;
use super::{Sink, csv, json};
use crate::options::Format;

pub enum Contents {
    /// Its records have gone to the sink.
    Records,
    Text(Box<dyn BufRead>),
}

/// The format is `given`, or the extension's. A pipe has neither, so its first bytes decide.
pub fn read(path: &Path, given: Option<Format>, sink: Sink) -> Result<Contents> {
    let extension = path.extension().map(|name| name.to_string_lossy());
    let named = (extension.as_ref()).and_then(|name| Format::from_str(name, true).ok());
    let format = given.or(named.filter(|&format| format != Format::Text));
    if format == Some(Format::Parquet) {
        #[cfg(feature = "parquet")]
        return super::parquet::read(path, sink).map(|()| Contents::Records);
        #[cfg(not(feature = "parquet"))]
        bail!("reading Parquet needs the `parquet` feature");
    }
    let input = Input::open(path)?;
    ensure!(
        !(input.head.starts_with(b"PAR1") && input.head.contains(&0)),
        "it is Parquet: pass it as a file, with --format parquet"
    );
    ensure!(
        !input.head.contains(&0),
        "it has zero bytes; if it is compressed, unpack it, and if it is text, save it as UTF-8"
    );
    let format = match (format, records_in(&input.head)) {
        (Some(format), _) => format,
        (None, None) => Format::Text,
        (None, Some((format, _))) if extension.is_none() => format,
        (None, Some((_, name))) => bail!(
            "it is named as a text, but holds records: pass --format {name} to read those, or \
             --format text to learn it as it is"
        ),
    };
    match format {
        Format::Text => return Ok(Contents::Text(input.text)),
        Format::Csv | Format::Tsv => csv::read(input, sink)?,
        _ => json::read(input, sink)?,
    }
    Ok(Contents::Records)
}

/// The format of the records that a file plainly starts with, and its name.
fn records_in(head: &[u8]) -> Option<(Format, &'static str)> {
    let mut marks = head.iter().filter(|byte| !byte.is_ascii_whitespace());
    let opens_object = matches!(
        (marks.next(), marks.next()),
        (Some(b'{'), Some(b'"')) | (Some(b'['), Some(b'{'))
    );
    let first = Deserializer::from_slice(head).into_iter::<Value>().next();
    // The head may end inside the first value.
    if opens_object && first.is_some_and(|value| value.map_or_else(|e| e.is_eof(), |_| true)) {
        return Some((Format::Json, "json"));
    }
    csv::starts_with_table(head).then_some((Format::Csv, "csv"))
}
