//! The `tojson` filter of chat templates, which transformers defines as Python's `json.dumps`.

use std::io;

use minijinja::value::Kwargs;
use minijinja::{Error, ErrorKind, Value as Jinja};
use serde::Serialize;
use serde_json::ser::{Formatter, Serializer};

pub fn invalid(error: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, error.to_string())
}

/// minijinja's own filter escapes HTML and has other spaces, which would give other tokens.
pub fn to_json(value: &Jinja, arguments: Kwargs) -> Result<String, Error> {
    let mut value = serde_json::to_value(value).map_err(invalid)?;
    if arguments.get::<Option<bool>>("sort_keys")? == Some(true) {
        value.sort_all_objects();
    }
    let indent: Option<usize> = arguments.get("indent")?;
    let usual = [if indent.is_some() { "," } else { ", " }, ": "].map(String::from);
    let separators = match arguments.get::<Option<Vec<String>>>("separators")? {
        Some(given) => given
            .try_into()
            .map_err(|_| invalid("tojson takes two separators"))?,
        None => usual,
    };
    let style = PythonStyle {
        separators,
        indent,
        ensure_ascii: arguments.get::<Option<bool>>("ensure_ascii")? == Some(true),
        depth: 0,
        is_empty: true,
    };
    arguments.assert_all_used()?;
    let mut serializer = Serializer::with_formatter(Vec::new(), style);
    value.serialize(&mut serializer).map_err(invalid)?;
    String::from_utf8(serializer.into_inner()).map_err(invalid)
}

struct PythonStyle {
    /// Between items, and after a key.
    separators: [String; 2],
    indent: Option<usize>,
    ensure_ascii: bool,
    depth: usize,
    /// Whether the innermost array or object has no item yet.
    is_empty: bool,
}

impl PythonStyle {
    fn open<W: ?Sized + io::Write>(&mut self, out: &mut W, bracket: &str) -> io::Result<()> {
        (self.depth, self.is_empty) = (self.depth + 1, true);
        write!(out, "{bracket}")
    }

    fn item<W: ?Sized + io::Write>(&mut self, out: &mut W, is_first: bool) -> io::Result<()> {
        self.is_empty = false;
        let separator = if is_first { "" } else { &self.separators[0] };
        write!(out, "{separator}{}", self.new_line())
    }

    fn close<W: ?Sized + io::Write>(&mut self, out: &mut W, bracket: &str) -> io::Result<()> {
        self.depth -= 1;
        match std::mem::take(&mut self.is_empty) {
            true => write!(out, "{bracket}"),
            false => write!(out, "{}{bracket}", self.new_line()),
        }
    }

    fn new_line(&self) -> String {
        (self.indent).map_or(String::new(), |width| {
            format!("\n{}", " ".repeat(width * self.depth))
        })
    }
}

impl Formatter for PythonStyle {
    fn begin_array<W: ?Sized + io::Write>(&mut self, out: &mut W) -> io::Result<()> {
        self.open(out, "[")
    }

    fn begin_array_value<W: ?Sized + io::Write>(
        &mut self,
        out: &mut W,
        first: bool,
    ) -> io::Result<()> {
        self.item(out, first)
    }

    fn end_array<W: ?Sized + io::Write>(&mut self, out: &mut W) -> io::Result<()> {
        self.close(out, "]")
    }

    fn begin_object<W: ?Sized + io::Write>(&mut self, out: &mut W) -> io::Result<()> {
        self.open(out, "{")
    }

    fn begin_object_key<W: ?Sized + io::Write>(
        &mut self,
        out: &mut W,
        first: bool,
    ) -> io::Result<()> {
        self.item(out, first)
    }

    fn begin_object_value<W: ?Sized + io::Write>(&mut self, out: &mut W) -> io::Result<()> {
        write!(out, "{}", self.separators[1])
    }

    fn end_object<W: ?Sized + io::Write>(&mut self, out: &mut W) -> io::Result<()> {
        self.close(out, "}")
    }

    /// Python and Rust's `Debug` switch to an exponent at the same sizes, but Python's has a sign and two digits.
    fn write_f64<W: ?Sized + io::Write>(&mut self, out: &mut W, value: f64) -> io::Result<()> {
        let text = format!("{value:?}");
        match text
            .split_once('e')
            .and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?)))
        {
            Some((digits, power)) => write!(out, "{digits}e{power:+03}"),
            None => write!(out, "{text}"),
        }
    }

    fn write_string_fragment<W: ?Sized + io::Write>(
        &mut self,
        out: &mut W,
        text: &str,
    ) -> io::Result<()> {
        if !self.ensure_ascii {
            return write!(out, "{text}");
        }
        text.encode_utf16()
            .try_for_each(|unit| match u8::try_from(unit) {
                Ok(byte @ ..0x7f) => out.write_all(&[byte]),
                _ => write!(out, "\\u{unit:04x}"),
            })
    }
}
