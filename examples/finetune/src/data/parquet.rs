//! Reads a Parquet file's rows.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::{Field, Row};
use parquet::schema::types::Type;
use serde_json::Value;

use super::input::Meter;
use super::record::{WANTED_FIELDS, is_read, names_record};
use super::{Location, MAX_RECORD_BYTES, Object, RawRecord, Sink, TOO_LARGE};

pub fn read(path: &Path, sink: Sink) -> Result<()> {
    ensure!(path.is_file(), "Parquet cannot be read from a pipe");
    let file = SerializedFileReader::new(File::open(path)?)?;
    let metadata = file.metadata().file_metadata();
    let mut columns = metadata.schema().get_fields().to_vec();
    let names: Vec<String> = columns.iter().map(|c| c.name().into()).collect();
    ensure!(
        names_record(&names),
        "its columns must include {WANTED_FIELDS}, but are {names:?}"
    );
    // The others may be large, as images are.
    columns.retain(|column| is_read(column.name()));
    let projection = Type::group_type_builder(metadata.schema().name()).with_fields(columns);
    let size = path.metadata()?.len();
    let (mut meter, row_size) = (Meter::new(size)?, size / metadata.num_rows().max(1) as u64);
    for (number, row) in (1..).zip(file.get_row_iter(Some(projection.build()?))?) {
        let (location, mut bytes) = (Location("row", number), 0);
        let fields = object(&row.context(location)?, &mut bytes).context(location)?;
        meter.advance(row_size);
        sink(RawRecord {
            location,
            fields,
            bytes,
        })?;
    }
    Ok(())
}

/// Parquet fills in a null for each field that only other rows have.
fn object(row: &Row, bytes: &mut usize) -> Result<Object> {
    let present = (row.get_column_iter()).filter(|(_, field)| **field != Field::Null);
    (present.map(|(name, field)| Ok((name.clone(), value(field, bytes)?)))).collect()
}

fn value(field: &Field, bytes: &mut usize) -> Result<Value> {
    *bytes += match field {
        Field::Str(text) => text.len(),
        Field::Bytes(text) => text.len(),
        _ => size_of::<u32>(),
    };
    ensure!(*bytes <= MAX_RECORD_BYTES, TOO_LARGE);
    Ok(match field {
        Field::Group(row) => object(row, bytes)?.into(),
        Field::ListInternal(list) => {
            let items = list.elements().iter().map(|item| value(item, bytes));
            items.collect::<Result<_>>()?
        }
        // Some writers store text as binary, which the library's JSON would have in Base64.
        Field::Bytes(text) => text.as_utf8()?.into(),
        other => other.to_json_value(),
    })
}
