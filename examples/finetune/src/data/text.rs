//! Tokenises a long text in windows, since a tokenizer takes about 100 bytes for each one it is given.

use std::io::Read;
use std::ops::Range;

use anyhow::Result;
use rayon::prelude::*;

use super::input::not_utf8;
use crate::vocabulary::Vocabulary;

const WINDOW_BYTES: usize = 1 << 15;
/// A window sees this much of both neighbours, so that its edges get the tokens of the whole text.
const CONTEXT_BYTES: usize = 1 << 9;
/// Enough windows for all threads.
const BLOCK_BYTES: u64 = 1 << 22;

/// The tokens that start within a range of the text.
struct Window {
    ids: Vec<u32>,
    /// Where the first of them starts, and where the token after the last does.
    span: Range<usize>,
}

impl Window {
    /// The tokenizer sees the text from `context` on.
    fn new(
        vocabulary: &Vocabulary,
        text: &str,
        context: usize,
        range: Range<usize>,
    ) -> Result<Self> {
        let from = text.floor_char_boundary(context);
        let to = text.ceil_char_boundary(range.end.max(range.start) + CONTEXT_BYTES);
        let (ids, spans) = vocabulary.encode(&text[from..to])?;
        let index = |at| spans.partition_point(|(start, _)| from + start < at);
        let start_of = |index: usize| spans.get(index).map_or(to, |(start, _)| from + start);
        let (first, end) = (index(range.start), index(range.end.max(range.start)));
        Ok(Self {
            ids: ids[first..end].into(),
            span: start_of(first)..start_of(end),
        })
    }
}

/// Appends the tokens that start in `range`, and returns where the next one does.
fn encode_range(
    vocabulary: &Vocabulary,
    text: &str,
    range: Range<usize>,
    ids: &mut Vec<u32>,
) -> Result<usize> {
    let starts: Vec<usize> = range.clone().step_by(WINDOW_BYTES).collect();
    let end_of = |start: usize| range.end.min(start + WINDOW_BYTES);
    let windows = starts.par_iter().map(|&start| {
        let context = start.saturating_sub(CONTEXT_BYTES);
        Window::new(vocabulary, text, context, start..end_of(start))
    });
    let mut next = range.start;
    for (&start, mut window) in starts.iter().zip(windows.collect::<Result<Vec<_>>>()?) {
        // In a long run of digits or of one character, neighbours may disagree on where tokens start.
        if window.span.start != next && start > 0 {
            window = Window::new(vocabulary, text, next, next..end_of(start))?;
        }
        ids.extend(window.ids);
        next = window.span.end;
    }
    Ok(next)
}

/// The tokens of a text that is in memory.
pub fn encode(vocabulary: &Vocabulary, text: &str) -> Result<Vec<u32>> {
    let mut ids = Vec::new();
    encode_range(vocabulary, text, 0..text.len(), &mut ids)?;
    Ok(ids)
}

/// Appends a stream's tokens, and returns whether it had anything but white space.
pub fn encode_stream(
    vocabulary: &Vocabulary,
    mut stream: impl Read,
    ids: &mut Vec<u32>,
) -> Result<bool> {
    let (mut block, mut next, mut lines, mut has_words) = (Vec::new(), 0, 0, false);
    let count_lines = |bytes: &[u8]| bytes.iter().filter(|&&byte| byte == b'\n').count();
    loop {
        let is_last = (&mut stream).take(BLOCK_BYTES).read_to_end(&mut block)? == 0;
        if is_last && block.last().is_some_and(|&byte| byte != b'\n') {
            block.push(b'\n');
        }
        let text = match str::from_utf8(&block) {
            Ok(text) => text,
            // A block may end inside a character.
            Err(error) if error.error_len().is_none() => {
                str::from_utf8(&block[..error.valid_up_to()])?
            }
            Err(error) => {
                return Err(not_utf8(
                    lines + count_lines(&block[..error.valid_up_to()]) + 1,
                ));
            }
        };
        has_words |= !text.trim().is_empty();
        let end = text
            .len()
            .saturating_sub(if is_last { 0 } else { CONTEXT_BYTES });
        next = encode_range(vocabulary, text, next..end, ids)?;
        if is_last {
            return Ok(has_words);
        }
        let done = text.floor_char_boundary(next.saturating_sub(CONTEXT_BYTES));
        lines += count_lines(&block[..done]);
        block.drain(..done);
        next -= done;
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use rand::SeedableRng;
    use rand::seq::IndexedRandom;

    use super::*;

    fn vocabulary() -> Vocabulary {
        Vocabulary::from_file(Path::new("tests/data/tokenizer.json")).unwrap()
    }

    #[test]
    fn windows_and_blocks_give_the_tokens_of_the_whole() {
        let parts = [
            "the", " the", " a", "\n", "\n\n", "  ", "é", "漢字", "🙂", "</s>", "er",
        ];
        let (mut rng, mut text) = (rand_chacha::ChaCha8Rng::seed_from_u64(0), String::new());
        while text.len() < BLOCK_BYTES as usize + 3 * WINDOW_BYTES {
            text += parts.choose(&mut rng).unwrap();
        }
        text += "\n";
        let (vocabulary, mut streamed) = (vocabulary(), Vec::new());
        assert!(encode_stream(&vocabulary, text.as_bytes(), &mut streamed).unwrap());
        assert!(streamed == vocabulary.encode(&text).unwrap().0);
    }

    #[test]
    fn a_run_longer_than_the_context_loses_nothing() {
        // This tokenizer cuts a run of "a" into threes, from wherever it starts reading.
        let json = r#"{"pre_tokenizer": {"type": "FixedLength", "length": 3}, "model":
            {"type": "WordLevel", "unk_token": "a", "vocab": {"a": 1, "aa": 2, "aaa": 3}}}"#;
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, json).unwrap();
        let vocabulary = Vocabulary::from_file(file.path()).unwrap();
        let ids = encode(&vocabulary, &"a".repeat(3 * 40_000)).unwrap();
        assert!(ids == [3; 40_000]);
    }
}
