//! The data file.

use std::fs;

use serde_json::json;

use crate::support::{Desk, assert_close};

#[test]
fn marks_line_ends_and_blank_lines_change_nothing() {
    let desk = Desk::new("llama3");
    let text = fs::read_to_string(desk.path("text.txt")).unwrap();
    let records = text
        .lines()
        .map(|line| format!("{}\n", json!({ "text": line })));
    for (name, plain) in [("a.txt", text.clone()), ("a.jsonl", records.collect())] {
        let run = |contents: &str| {
            desk.write(name, contents);
            desk.run(&format!("--data {name} --steps 2"))
        };
        let expected = run(&plain);
        for variant in [
            format!("\u{feff}{}", plain.replace('\n', "\r\n")),
            plain.replace('\n', "\r"),
            format!("\n{}", plain.replace('\n', "\n\n \t\n")),
            plain.trim_end().into(),
        ] {
            assert_eq!(run(&variant), expected, "{variant:?}");
        }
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
        (
            br#"{"prompt": "alone"}"#,
            r#"line 3: it must have either "text""#,
        ),
        (
            br#"{"text": "a", "input_ids": [1]}"#,
            "line 3: it must have either",
        ),
        (
            br#"{"input_ids": [1, 9000]}"#,
            "line 3: token 9000 is outside",
        ),
        (b"{\"text\": \"\xe9t\xe9\"}", "line 3 is not UTF-8"),
        (b"{\0\"\0", "line 3 has a zero byte"),
    ] {
        desk.write("a.jsonl", [b"{\"text\": \"good\"}\r\n\r\n", line].concat());
        desk.fails("--data a.jsonl", &format!("a.jsonl: {expected}"));
    }
    desk.write("a.txt", "\u{feff}\n \n");
    desk.fails("--data a.txt", "a.txt: it is empty");
}

#[test]
fn only_a_completion_is_learned() {
    let desk = Desk::new("llama3");
    // The sum of the losses of one record's `targets` last tokens, the end token among them.
    let sum = |prompt: &str, completion: &str| {
        let record = json!({ "prompt": prompt, "completion": completion });
        desk.write("a.jsonl", record.to_string());
        let report = desk.run("--data a.jsonl --validation 0 --steps 1");
        report.losses[0] * (completion.len() + 1) as f64
    };
    // No two of these make one token. Without `{|` and the end, the rest is the same.
    let (all, last) = (sum("", "{|}~"), sum("{|", "}~"));
    desk.write("a.jsonl", json!({ "input_ids": [0, 92, 93] }).to_string());
    let first = 2.0 * desk.run("--data a.jsonl --validation 0 --steps 1").losses[0];
    assert_close(&[first + last], &[all], 1e-5);
}
