//! Reads JSON Lines, or a JSON array, one record at a time.

use std::cell::Cell;
use std::io::{BufRead, Read};

use anyhow::{Context, Result, anyhow, ensure};
use serde::de::{self, Deserializer as _, SeqAccess, Visitor};

use super::input::{Input, Limited, not_utf8};
use super::{Location, MAX_RECORD_BYTES, RawRecord, Sink, TOO_LARGE};

pub fn read(input: Input, sink: Sink) -> Result<()> {
    match input.head.trim_ascii_start().first() {
        Some(b'[') => read_array(input.text, sink),
        _ => read_lines(input.text, sink),
    }
}

fn read_lines(mut text: impl BufRead, sink: Sink) -> Result<()> {
    let mut line = Vec::new();
    for number in 1.. {
        let location = Location("line", number);
        line.clear();
        let mut limited = (&mut text).take(MAX_RECORD_BYTES as u64 + 1);
        let bytes = limited.read_until(b'\n', &mut line)?;
        if bytes == 0 {
            break;
        }
        ensure!(bytes <= MAX_RECORD_BYTES, "{location}: {TOO_LARGE}");
        let line = str::from_utf8(&line).map_err(|_| not_utf8(number))?;
        if line.trim().is_empty() {
            continue;
        }
        let fields = serde_json::from_str(line.trim_end()).map_err(|error| {
            let message = error.to_string().replace(" at line 1 column", " at column");
            anyhow!("{location}: each line must be one JSON object: {message}")
        })?;
        sink(RawRecord {
            location,
            fields,
            bytes,
        })?;
    }
    Ok(())
}

fn read_array(text: impl BufRead, sink: Sink) -> Result<()> {
    let (bytes, mut refusal) = (Cell::new(0), None);
    let mut parser = serde_json::Deserializer::from_reader(Limited(text, &bytes));
    let mut elements = Elements {
        count: 0,
        take: |location, fields| {
            let record = RawRecord {
                location,
                fields,
                bytes: bytes.take(),
            };
            sink(record).map_err(|error| refusal = Some(error)).is_ok()
        },
    };
    let parsed = parser.deserialize_seq(&mut elements);
    let location = Location("record", elements.count + 1);
    if let Some(error) = refusal {
        return Err(error);
    }
    parsed.context(location)?;
    parser.end().context("more follows the JSON array")
}

/// Hands on an array's objects as they are parsed, until `take` refuses one.
struct Elements<F> {
    count: usize,
    take: F,
}

impl<'de, F: FnMut(Location, super::Object) -> bool> Visitor<'de> for &mut Elements<F> {
    type Value = ();

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("an array of objects")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut array: A) -> Result<(), A::Error> {
        while let Some(fields) = array.next_element()? {
            self.count += 1;
            if !(self.take)(Location("record", self.count), fields) {
                return Err(de::Error::custom("a record was refused"));
            }
        }
        Ok(())
    }
}
