//! Which tokens a record becomes, and which of them are learned.

use serde_json::{Value, json};

use crate::support::{Desk, assert_close};

/// The fixtures' tokenizer has `<s>` as 0, `</s>` as 1, and `{|}~` as 92 to 95.
const BOS: i64 = 0;
const EOS: i64 = 1;

/// Only the tokens after the first `given` are learned.
fn labelled(tokens: &[i64], given: usize) -> Value {
    json!({"input_ids": tokens, "labels": ([&vec![-100; given], &tokens[given..]].concat())})
}

#[test]
fn only_a_completion_is_learned() {
    let desk = Desk::new("llama3");
    // The sum of the losses of one record's targets.
    let sum = |record: Value, targets: u8| desk.learn(&[record], "")[0] * f64::from(targets);
    let all = sum(json!({"prompt": "", "completion": "{|}~"}), 5);
    let last = sum(json!({"prompt": "{|", "completion": "}~"}), 3);
    let first = sum(json!({"input_ids": [BOS, 92, 93]}), 2);
    assert_close(&[first + last], &[all], 1e-5);
}

#[test]
fn labels_and_masks_are_obeyed() {
    let desk = Desk::new("llama3");
    let (tokens, mask) = ([BOS, 92, 93, 94, 95, EOS], [0, 0, 0, 1, 1, 1]);
    let expected = desk.learn(&[json!({"prompt": "{|", "completion": "}~"})], "");
    assert_ne!(desk.learn(&[json!({"input_ids": tokens})], ""), expected);
    for record in [
        labelled(&tokens, 3),
        json!({"input_ids": tokens, "completion_mask": mask, "text": "it is tokenised already"}),
        json!({"input_ids": tokens, "assistant_masks": mask, "labels": tokens}),
        json!({
            "input_ids": [7, 7, BOS, 92, 93, 94, 95, EOS, EOS],
            "attention_mask": [0, 0, 1, 1, 1, 1, 1, 1, 0],
            "labels": [7, 7, -100, -100, -100, 94, 95, EOS, EOS],
        }),
    ] {
        assert_eq!(
            desk.learn(std::slice::from_ref(&record), ""),
            expected,
            "{record}"
        );
    }
    // A label need not be the token in its place.
    let other = desk.learn(
        &[json!({"input_ids": [BOS, 92, 93], "labels": [-100, -100, 50]})],
        "",
    );
    assert_eq!(other, desk.learn(&[labelled(&[BOS, 92, 50], 2)], ""));
}

#[test]
fn a_prompt_and_its_completion_are_tokenised_together() {
    let desk = Desk::new("llama3");
    // As SentencePiece does, it starts each text with a space.
    let space = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"});
    let vocabulary = json!({"<s>": 0, "</s>": 1, "▁": 2, "2": 3, "+": 4, "=": 5, "4": 6, "▁4": 7});
    let model = json!({"type": "BPE", "vocab": vocabulary, "merges": [["▁", "4"]]});
    desk.write(
        "model/tokenizer.json",
        json!({"pre_tokenizer": space, "model": model}).to_string(),
    );
    let learn = |prompt: &str| desk.learn(&[json!({"prompt": prompt, "completion": "4"})], "");
    assert_eq!(
        learn("2+2="),
        desk.learn(&[labelled(&[2, 3, 4, 3, 5, 6, EOS], 5)], "")
    );
    // A token that spans the seam is learned.
    assert_eq!(
        learn("2+2= "),
        desk.learn(&[labelled(&[2, 3, 4, 3, 5, 7, EOS], 5)], "")
    );
}

#[test]
fn bos_and_eos_appear_once() {
    let desk = Desk::new("llama3");
    let check = || {
        let expected = desk.learn(&[json!({"input_ids": [BOS, 92, 93, EOS]})], "");
        for text in ["{|", "<s>{|", "{|</s>", "<s>{|</s>"] {
            assert_eq!(desk.learn(&[json!({"text": text})], ""), expected, "{text}");
        }
        let pair = json!({"prompt": "<s>{", "completion": "|</s>"});
        assert_eq!(
            desk.learn(&[pair], ""),
            desk.learn(&[labelled(&[BOS, 92, 93, EOS], 2)], "")
        );
    };
    check();
    // Some tokenizers add EOS themselves.
    let mut tokenizer = desk.json("model/tokenizer.json");
    let framing = &mut tokenizer["post_processor"];
    framing["single"]
        .as_array_mut()
        .unwrap()
        .push(json!({"SpecialToken": {"id": "</s>", "type_id": 0}}));
    framing["special_tokens"]["</s>"] = json!({"id": "</s>", "ids": [EOS], "tokens": ["</s>"]});
    desk.write("model/tokenizer.json", tokenizer.to_string());
    check();
}

#[test]
fn the_end_token_is_the_tokenizers() {
    for (file, token) in [
        ("tokenizer_config.json", json!("</s>")),
        (
            "tokenizer_config.json",
            json!({"__type": "AddedToken", "content": "</s>"}),
        ),
        ("special_tokens_map.json", json!({"content": "</s>"})),
    ] {
        let desk = Desk::new("llama3");
        desk.configure(json!({"eos_token_id": [280, 281, EOS]}));
        desk.write(
            &format!("model/{file}"),
            json!({"eos_token": token}).to_string(),
        );
        let expected = desk.learn(&[json!({"input_ids": [BOS, 92, EOS]})], "");
        assert_eq!(desk.learn(&[json!({"text": "{"})], ""), expected);
    }
}

#[test]
fn blank_lines_are_part_of_a_text() {
    let desk = Desk::new("llama3");
    let source = "def f():\n    pass\n\n\n \t\ndef g():\n    pass\n";
    desk.write("source.txt", source);
    let flags = "--random-init --model model/config.json";
    let expected = desk.learn(&[json!({"input_ids": source.as_bytes()})], flags);
    assert_eq!(desk.learn_file("source.txt", flags), expected);
}
