//! Data files, as people save them.

use std::fs::File;

use serde_json::{Value, json};

use crate::support::Desk;

const PAIRS: [[&str; 2]; 3] = [
    ["Say \"é\", twice;", "é, é"],
    ["Two\nlines\t", " 007"],
    ["=1+1", "null"],
];

fn records() -> Vec<Value> {
    PAIRS
        .map(|[prompt, completion]| json!({"prompt": prompt, "completion": completion}))
        .into()
}

fn table(delimiter: &str) -> String {
    let row = |pair: &[&str; 2]| {
        pair.map(|cell| format!("\"{}\"", cell.replace('"', "\"\"")))
            .join(delimiter)
    };
    let rows: Vec<String> = PAIRS
        .iter()
        .map(|pair| format!("7{delimiter}{}", row(pair)))
        .collect();
    format!(
        "ID{delimiter}Prompt{delimiter} COMPLETION\n{}\n",
        rows.join(&format!("\n{delimiter}{delimiter}\n\n"))
    )
}

/// The same text, as different systems save it.
fn encodings(text: &str) -> [Vec<u8>; 6] {
    let marked = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    [
        text.into(),
        text.trim_end().into(),
        text.replace('\n', "\r").into(),
        marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        marked.into(),
    ]
}

#[test]
fn every_format_and_encoding_gives_the_same_records() {
    let desk = Desk::new("llama3");
    let expected = desk.learn(&records(), "");
    let lines = desk.read("learned.jsonl").replace('\n', "\n \n");
    for (name, text) in [
        ("a.jsonl", lines.clone()),
        ("a.JSONLINES", lines.clone()),
        ("lines.json", lines),
        ("array.json", format!("{:#}\n", Value::from(records()))),
        ("a.csv", table(",")),
        ("semicolons.csv", table(";")),
        ("a.tsv", table("\t")),
    ] {
        for bytes in encodings(&text) {
            desk.write(name, &bytes);
            assert_eq!(desk.learn_file(name, ""), expected, "{name}: {bytes:?}");
        }
    }
}

#[test]
fn a_text_is_the_same_in_every_encoding() {
    let desk = Desk::new("llama3");
    let expected = desk.learn_file("text.txt", "");
    for bytes in encodings(&desk.read("text.txt")) {
        desk.write("a.txt", bytes);
        assert_eq!(desk.learn_file("a.txt", ""), expected);
    }
}

#[cfg(feature = "parquet")]
#[test]
fn parquet_gives_the_same_records() {
    let desk = Desk::new("llama3");
    desk.copy("pairs.parquet", "pairs.parquet");
    let pair = |line: &str| json!({"prompt": line[..9], "completion": line[9..30]});
    let records: Vec<Value> = desk.read("text.txt").lines().map(pair).collect();
    assert_eq!(
        desk.learn_file("pairs.parquet", ""),
        desk.learn(&records, "")
    );

    desk.copy("pairs.parquet", "pairs.bin");
    desk.fails("--data pairs.bin", "--format parquet");
    desk.fails("--data text.txt --format parquet", "text.txt");
}

#[test]
fn records_are_never_learned_as_a_text_unasked() {
    let desk = Desk::new("llama3");
    let expected = desk.learn(&records(), "");
    for (format, text) in [("json", desk.read("learned.jsonl")), ("csv", table(","))] {
        for name in ["a.txt", "a.text"] {
            desk.write(name, &text);
            desk.fails(
                &format!("--data {name}"),
                &format!("holds records: pass --format {format}"),
            );
        }
        assert_eq!(
            desk.learn_file("a.txt", &format!("--format {format}")),
            expected
        );
        assert_ne!(desk.learn_file("a.txt", "--format text"), expected);

        let mut piped =
            desk.command("--data - --steps 2 --batch 16 !--sequence --validation 0 --in-order");
        piped.stdin(File::open(desk.path("a.txt")).unwrap());
        assert_eq!(desk.outcome(&mut piped).unwrap().losses, expected);
    }
}

#[test]
fn a_broken_line_is_named() {
    let desk = Desk::new("llama3");
    for (line, expected) in [
        (
            &br#"{"text": "cut"#[..],
            "line 3: each line must be one JSON object",
        ),
        (br#"["text"]"#, "line 3: each line must be one JSON object"),
        (br#"{"text": 5}"#, "line 3: `text`: invalid type"),
        (br#"{"prompt": "alone"}"#, r#"line 3: it must have "text""#),
        (
            br#"{"input_ids": [1, 9000]}"#,
            "line 3: token 9000 is outside",
        ),
        (
            br#"{"input_ids": [1, 2], "labels": [1, 9000]}"#,
            "line 3: token 9000 is outside",
        ),
        (
            br#"{"input_ids": [1, 2], "labels": [2]}"#,
            "line 3: `labels` has 1 values",
        ),
        (
            br#"{"input_ids": [1, 2], "labels": [1, -1]}"#,
            "line 3: `labels` has -1",
        ),
        (b"{\"text\": \"\xe9t\xe9\"}", "line 3 is not UTF-8"),
        (b"{\0\"\0", "it has zero bytes"),
    ] {
        desk.write("a.jsonl", [b"{\"text\": \"good\"}\r\n\r\n", line].concat());
        desk.fails("--data a.jsonl", &format!("a.jsonl: {expected}"));
    }
    for (name, contents, expected) in [
        ("a.txt", &b"\xef\xbb\xbf\n \n"[..], "it is empty"),
        ("a.txt", b"one\n\xe9t\xe9\n", "line 2 is not UTF-8"),
        ("a.json", br#"[{"text": "a"}, {"text": "#, "record 2"),
        (
            "a.json",
            br#"[{"text": "a"}] [{"text": "b"}]"#,
            "more follows the JSON array",
        ),
        (
            "a.csv",
            b"question,answer\na,b\n",
            "its first row must be a header",
        ),
        (
            "a.csv",
            b"text\n\"two\nlines\"\n\none, two\n",
            "line 5: it has 2 cells, and the header 1",
        ),
        (
            "a.csv",
            b"text\na\n\"open\nb\n",
            "line 3: a quote is never closed",
        ),
        (
            "a.csv",
            b"prompt, completion\na,b\nc, \"d\"\n",
            "line 3: a cell starts with a space",
        ),
        ("a.csv", b"text,Text\na,b\n", "its header has two columns"),
    ] {
        desk.write(name, contents);
        desk.fails(&format!("--data {name}"), &format!("{name}: {expected}"));
    }
}

#[test]
fn a_record_past_the_limit_is_refused() {
    let desk = Desk::new("llama3");
    let text = "a".repeat(17 << 20);
    for (name, contents, place) in [
        ("a.jsonl", format!("{{\"text\": \"{text}\"}}"), "line 1"),
        ("a.json", format!("[{{\"text\": \"{text}\"}}]"), "record 1"),
        ("a.csv", format!("text\n{text}"), "line 2"),
    ] {
        desk.write(name, contents);
        desk.fails(
            &format!("--data {name}"),
            &format!("{place}: it is over 16 MiB"),
        );
    }
}
