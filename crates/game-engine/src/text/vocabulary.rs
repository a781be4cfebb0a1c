//! Each token's bytes. Output is built from these, so decoding cannot fail or change earlier text.

use std::collections::HashMap;

use serde_json::Value;
use tokenizers::Tokenizer;

#[derive(Default)]
struct Entry {
    bytes: Box<[u8]>,
    special: bool,
}

pub struct Vocabulary {
    entries: Vec<Entry>,
    /// Whether decoding drops the space that begins a whole text, as SentencePiece does.
    pub strips_first_space: bool,
}

/// What a tokenizer's decoder does to each token.
#[derive(Default)]
struct Steps {
    byte_level: bool,
    byte_fallback: bool,
    joins_with_spaces: bool,
    strips_first_space: bool,
    replacements: Vec<(String, String)>,
}

impl Steps {
    fn add(&mut self, decoder: &Value) -> Result<(), String> {
        let text = |value: &Value| {
            value.as_str().map(str::to_owned).ok_or_else(|| format!("the decoder {decoder} is not supported"))
        };
        match decoder["type"].as_str() {
            None => (self.joins_with_spaces, self.strips_first_space) = (true, true),
            Some("Sequence") => {
                decoder["decoders"].as_array().into_iter().flatten().try_for_each(|step| self.add(step))?
            }
            Some("ByteLevel") => self.byte_level = true,
            Some("ByteFallback") => self.byte_fallback = true,
            Some("Fuse") => {}
            Some("Replace") => {
                self.replacements.push((text(&decoder["pattern"]["String"])?, text(&decoder["content"])?))
            }
            Some("Metaspace") => {
                self.replacements.push((text(&decoder["replacement"])?, " ".into()));
                self.strips_first_space = decoder["prepend_scheme"] != "never";
            }
            Some("Strip") if decoder["content"] == " " && decoder["start"] == 1 && decoder["stop"] == 0 => {
                self.strips_first_space = true
            }
            Some(other) => return Err(format!("the decoder {other} is not supported")),
        }
        Ok(())
    }

    fn bytes(&self, token: &str, added: bool, alphabet: &HashMap<char, u8>) -> Vec<u8> {
        let hex =
            token.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>')).filter(|_| self.byte_fallback);
        if let Some(byte) = hex.and_then(|hex| u8::from_str_radix(hex, 16).ok()) {
            return vec![byte];
        }
        if self.byte_level
            && !added
            && let Some(bytes) = token.chars().map(|c| alphabet.get(&c).copied()).collect()
        {
            return bytes;
        }
        let text = if self.joins_with_spaces { format!(" {token}") } else { token.to_owned() };
        self.replacements.iter().fold(text, |text, (from, to)| text.replace(from, to)).into_bytes()
    }
}

/// GPT-2's spelling of bytes: a visible Latin-1 character is itself, and the rest count up from U+0100.
fn byte_alphabet() -> HashMap<char, u8> {
    let (visible, hidden): (Vec<u8>, Vec<u8>) =
        (0..=255).partition(|byte| matches!(byte, b'!'..=b'~' | 0xA1..=0xAC | 0xAE..));
    visible.into_iter().map(|byte| (char::from(byte), byte)).chain(('\u{100}'..).zip(hidden)).collect()
}

impl Vocabulary {
    /// Covers ids up to `size`. Those that the tokenizer lacks are empty.
    pub fn new(tokenizer: &Tokenizer, size: usize) -> Result<Self, String> {
        let mut steps = Steps::default();
        steps.add(&serde_json::to_value(tokenizer.get_decoder()).map_err(|error| error.to_string())?)?;
        let (added, alphabet) = (tokenizer.get_added_tokens_decoder(), byte_alphabet());
        let entry = |id| {
            let token = tokenizer.id_to_token(id)?;
            let added = added.get(&id);
            Some(Entry {
                bytes: steps.bytes(&token, added.is_some(), &alphabet).into(),
                special: added.is_some_and(|token| token.special),
            })
        };
        let entries = (0..size as u32).map(|id| entry(id).unwrap_or_default()).collect();
        Ok(Self { entries, strips_first_space: steps.strips_first_space })
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn bytes(&self, token: u32) -> &[u8] {
        self.entries.get(token as usize).map_or(&[], |entry| &entry.bytes)
    }

    /// What the token adds to output.
    pub fn output(&self, token: u32, skip_special: bool) -> &[u8] {
        if skip_special && self.entries[token as usize].special { &[] } else { self.bytes(token) }
    }
}
