//! Conversations, and chat templates.

use std::fs;
use std::slice::from_ref;

use serde_json::{Value, json};

use crate::support::{Desk, assert_close};

/// The token that ends a turn. It is not EOS, just as in Gemma.
const CLOSE: u32 = 281;

/// A model with the template `name`, and its cases from tests/data/make_chat.py.
fn desk_with(name: &str) -> (Desk, Vec<Value>) {
    let desk = Desk::new("llama3");
    desk.configure(json!({"max_position_embeddings": 1024}));
    desk.copy("chat/tokenizer.json", "model/tokenizer.json");
    desk.copy(&format!("chat/{name}.jinja"), "model/chat_template.jinja");
    desk.copy(&format!("chat/{name}.jsonl"), "cases.jsonl");
    let cases = desk.records("cases.jsonl");
    (desk, cases)
}

fn turns(texts: &[&str]) -> Vec<Value> {
    let roles = ["user", "assistant"].into_iter().cycle();
    roles
        .zip(texts)
        .map(|(role, text)| json!({"role": role, "content": text}))
        .collect()
}

#[test]
fn tokens_and_labels_are_those_of_transformers() {
    for name in ["headers", "reasoning", "alternating"] {
        let (desk, cases) = desk_with(name);
        for case in cases {
            let got = desk.learn(from_ref(&case["record"]), "--date 2031-02-03");
            assert_eq!(
                got,
                desk.learn(from_ref(&case["tokens"]), ""),
                "{name}: {}",
                case["record"]
            );
        }
    }
}

#[test]
fn an_answer_that_the_template_opens_unasked_is_not_learned() {
    let (desk, cases) = desk_with("alternating");
    let record = from_ref(&cases[1]["record"]);
    let expected = desk.learn(record, "");
    let name = "model/chat_template.jinja";
    let template = fs::read_to_string(desk.path(name)).unwrap();
    desk.write(
        name,
        template.replace("if add_generation_prompt", "if true"),
    );
    assert_close(&desk.learn(record, ""), &expected, 1e-5);
}

#[test]
fn every_layout_is_the_same_conversation() {
    let (desk, _) = desk_with("reasoning");
    let mut messages = vec![json!({"role": "system", "content": "Add."})];
    messages.extend(turns(&["1+1", "2", "Add\n\n2+2", "4"]));
    let expected = desk.learn(&[json!({"messages": messages})], "");
    let shared = [
        ("human", "1+1"),
        ("gpt", "2"),
        ("human", "Add\n\n2+2"),
        ("gpt", "4"),
    ];
    let shared = shared.map(|(from, value)| json!({"from": from, "value": value}));
    let in_parts = |message: &Value| json!({"role": message["role"], "content": [{"type": "text", "text": message["content"]}]});
    for record in [
        json!({"system": "Add.", "conversations": shared}),
        json!({"system": "Add.", "history": [["1+1", "2"]], "instruction": "Add", "input": "2+2", "output": "4"}),
        json!({"prompt": messages[..2], "completion": messages[2..]}),
        json!({"messages": messages.iter().map(in_parts).collect::<Vec<_>>(), "tools": null}),
        json!({"messages": json!(messages).to_string()}),
    ] {
        assert_eq!(desk.learn(from_ref(&record), ""), expected, "{record}");
    }

    // An assistant's turn in the prompt, or with a weight of 0, is not learned.
    let last = desk.learn(
        &[json!({"prompt": messages[..4], "completion": messages[4..]})],
        "",
    );
    messages[2]["weight"] = json!(0);
    assert_eq!(desk.learn(&[json!({"messages": messages})], ""), last);
    assert_ne!(last, expected);
}

#[cfg(feature = "parquet")]
#[test]
fn parquet_holds_conversations() {
    let (desk, cases) = desk_with("alternating");
    desk.copy("chat/talks.parquet", "talks.parquet");
    let tokens: Vec<Value> = cases.iter().map(|case| case["tokens"].clone()).collect();
    assert_eq!(
        desk.learn_file("talks.parquet", ""),
        desk.learn(&tokens, "")
    );
}

#[test]
fn the_template_may_be_in_the_tokenizers_configuration_or_a_file() {
    let (desk, cases) = desk_with("alternating");
    let record = from_ref(&cases[1]["record"]);
    let (expected, template) = (
        desk.learn(record, ""),
        desk.read("model/chat_template.jinja"),
    );
    std::fs::remove_file(desk.path("model/chat_template.jinja")).unwrap();
    desk.fails(
        "--data learned.jsonl",
        "pass an instruct model to --model, or a Jinja file to --chat-template",
    );

    let named =
        json!([{"name": "rag", "template": "other"}, {"name": "default", "template": template}]);
    for value in [json!(template), named] {
        desk.write(
            "model/tokenizer_config.json",
            json!({"chat_template": value}).to_string(),
        );
        assert_eq!(desk.learn(record, ""), expected);
    }
    desk.write(
        "model/tokenizer_config.json",
        json!({"chat_template": "{% broken"}).to_string(),
    );
    desk.fails("--data learned.jsonl", "the chat template is broken");
    desk.run("--steps 1");

    desk.write(
        "own.jinja",
        format!("\u{feff}{}", template.replace('\n', "\r\n")),
    );
    assert_eq!(
        desk.learn(record, "--chat-template own.jinja --lr 0.01 --output saved"),
        expected
    );
    // What was saved has the template, and stops where it has learned to.
    desk.learn(record, "--model saved");
    assert_eq!(
        desk.json("saved/config.json")["eos_token_id"],
        json!([1, CLOSE])
    );
}

#[test]
fn a_model_learns_to_answer_and_to_stop() {
    let (desk, _) = desk_with("reasoning");
    let record = |pair: [&str; 2]| json!({"messages": turns(&pair)});
    desk.write_records(
        "a.jsonl",
        [["Sky?", "Blue."], ["Leaf?", "Green."]].map(record),
    );
    let flags = "--data a.jsonl --validation 0 !--sequence --steps 150 --lr 0.03 --sample 30";
    let samples = desk.run(&format!("{flags} --prompt Leaf?")).samples;
    assert_eq!(samples[1], "user\nLeaf?\nassistant\nGreen.");
}

#[test]
fn a_bad_conversation_is_named() {
    let (desk, _) = desk_with("alternating");
    let answer = json!({"role": "assistant", "content": "a"});
    for (messages, expected) in [
        (
            json!(turns(&["alone"])),
            "it has no turn with the role \"assistant\"",
        ),
        (json!([answer]), "the roles must alternate"),
        (
            json!([{"role": "narrator", "content": "a"}]),
            "message 1: its role is \"narrator\"",
        ),
        (
            json!([{"role": "user"}, answer]),
            "message 1: it has no `content`",
        ),
        (
            json!([{"role": "user", "content": [{"type": "image"}]}, answer]),
            "a part that is not text",
        ),
        (
            json!(turns(&[&"{".repeat(40), "a"])),
            "tokens, and --sequence is 32",
        ),
    ] {
        desk.write_records(
            "a.jsonl",
            [
                json!({"messages": turns(&["a", "b"])}),
                json!({"messages": messages}),
            ],
        );
        desk.fails("--data a.jsonl", "a.jsonl: line 2: ");
        desk.fails("--data a.jsonl", expected);
    }
}
