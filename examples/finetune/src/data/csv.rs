//! Reads CSV and TSV as spreadsheets save them.

use std::cell::Cell;
use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use csv::{ByteRecord, Reader, ReaderBuilder};
use serde_json::Value;

use super::input::{Input, Limited, not_utf8};
use super::record::{WANTED_FIELDS, is_read, names_record};
use super::{Location, Object, RawRecord, Sink};

/// Spreadsheets save semicolons where the comma is the decimal mark.
const DELIMITERS: [u8; 3] = *b",;\t";
/// A row that is added after the file's last. The parser accepts an unclosed quote, which takes it in.
const LAST_ROW: &[u8] = b"\n\0";

fn parser<R: Read>(text: R, delimiter: u8) -> Reader<R> {
    (ReaderBuilder::new().delimiter(delimiter))
        .has_headers(false)
        .flexible(true)
        .from_reader(text)
}

fn is_blank(cell: &[u8]) -> bool {
    cell.trim_ascii().is_empty()
}

/// The first row that is not empty, in lower case.
fn header(head: &[u8], delimiter: u8) -> Vec<String> {
    let mut rows = parser(head, delimiter).into_byte_records().flatten();
    let row = rows.find(|row| !row.iter().all(is_blank));
    let name = |cell| String::from_utf8_lossy(cell).trim().to_lowercase();
    row.iter().flatten().map(name).collect()
}

/// The delimiter under which the header names a record's fields, and those names.
fn dialect(head: &[u8]) -> Option<(u8, Vec<String>)> {
    let headers = DELIMITERS.map(|delimiter| (delimiter, header(head, delimiter)));
    headers.into_iter().find(|(_, names)| names_record(names))
}

/// Prose may start with a line such as "Text", or have the word between commas.
pub fn starts_with_table(head: &[u8]) -> bool {
    dialect(head).is_some_and(|(delimiter, names)| {
        let mut rows = parser(head, delimiter).into_byte_records().flatten();
        names.len() > 1 && rows.nth(1).is_some_and(|row| row.len() == names.len())
    })
}

pub fn read(input: Input, sink: Sink) -> Result<()> {
    let Some((delimiter, names)) = dialect(&input.head) else {
        let found: String = header(&input.head, b',')
            .join(",")
            .chars()
            .take(200)
            .collect();
        ensure!(!found.is_empty(), "it is empty");
        bail!("its first row must be a header that names {WANTED_FIELDS}, but is {found:?}");
    };
    for (column, name) in names.iter().enumerate().filter(|(_, name)| is_read(name)) {
        let is_repeated = names[..column].contains(name);
        ensure!(!is_repeated, "its header has two columns named {name:?}");
    }
    let bytes = Cell::new(0);
    let mut rows = parser(Limited(input.text.chain(LAST_ROW), &bytes), delimiter);
    let (mut row, mut header_row) = (ByteRecord::new(), None);
    loop {
        let next = Location("line", rows.position().line() as usize);
        if !rows.read_byte_record(&mut row).context(next)? {
            return Ok(());
        }
        bytes.set(0);
        // The parser's own start of a row counts the empty lines before it.
        let breaks = row.as_slice().iter().filter(|&&byte| byte == b'\n').count();
        let is_last = row.as_slice().ends_with(b"\0");
        let line = rows.position().line() as usize - breaks - usize::from(!is_last);
        let location = Location("line", line);
        if is_last {
            ensure!(
                row.as_slice() == b"\0",
                "{location}: a quote is never closed"
            );
        } else if !row.iter().all(is_blank) {
            let Some(header_row) = &header_row else {
                header_row = Some(row.clone());
                continue;
            };
            check_spacing(header_row, &row).context(location)?;
            let cells: Result<Vec<_>, _> = row.iter().map(str::from_utf8).collect();
            let cells = cells.map_err(|_| not_utf8(line))?;
            sink(RawRecord {
                location,
                fields: fields(&names, &cells).context(location)?,
                bytes: row.as_slice().len(),
            })?;
        }
    }
}

/// Under a header such as `prompt, completion`, a cell's first space may be a typist's habit, or
/// the start of a completion.
fn check_spacing(header: &ByteRecord, row: &ByteRecord) -> Result<()> {
    let is_spaced = |cell: &[u8]| cell.starts_with(b" ");
    let has_habit = header.len() > 1 && header.iter().skip(1).all(is_spaced);
    ensure!(
        !(has_habit && row.iter().skip(1).any(is_spaced)),
        "a cell starts with a space, as its column's name does: remove the spaces after the \
         delimiters, or only the header's if the cells' are part of the text"
    );
    Ok(())
}

fn fields(names: &[String], cells: &[&str]) -> Result<Object> {
    let filled = cells.iter().rposition(|cell| !is_blank(cell.as_bytes()));
    ensure!(
        filled < Some(names.len())
            && cells.len()
                >= names
                    .iter()
                    .rposition(|n| !n.is_empty())
                    .map_or(0, |last| last + 1),
        "it has {} cells, and the header {}; a cell with the delimiter or a line end needs quotes",
        cells.len(),
        names.len()
    );
    let named = names.iter().zip(cells);
    Ok((named.map(|(name, cell)| (name.clone(), Value::from(*cell)))).collect())
}
