//! Any bytes, split into any tokens, give their lossy text up to the first stop string.

#![no_main]

// The module is private to its crate, and stands alone.
#[allow(dead_code)]
#[path = "../../crates/game-engine/src/text/output.rs"]
mod output;

use output::{Detokenizer, Stops};

libfuzzer_sys::fuzz_target!(|input: (Vec<Vec<u8>>, Vec<String>, bool)| {
    let (tokens, mut strings, include) = input;
    strings.retain(|stop| !stop.is_empty());
    let (mut decoder, mut text) = (Detokenizer::default(), String::new());
    let stopped = tokens.iter().enumerate().any(|(index, token)| {
        decoder.push(token, Stops { strings: &strings, include }, index + 1 == tokens.len(), &mut text)
    });

    let whole = String::from_utf8_lossy(&tokens.concat()).into_owned();
    let mut prefixes = whole.char_indices().map(|(start, c)| &whole[..start + c.len_utf8()]);
    let cut = prefixes.find_map(|prefix| {
        let before = strings.iter().filter_map(|stop| prefix.strip_suffix(stop)).min()?;
        Some(if include { prefix } else { before })
    });
    assert_eq!((text.as_str(), stopped), (cut.unwrap_or(&whole), cut.is_some()));
});
