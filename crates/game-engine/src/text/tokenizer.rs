//! Encoding, with a way to keep users' text from becoming control tokens.

use std::ops::Range;
use std::path::Path;

use aho_corasick::AhoCorasick;
use game_model::{Error, read_text};
use tokenizers::{Encoding, Model, OffsetType, PreTokenizer};

use super::vocabulary::Vocabulary;

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    control_tokens: AhoCorasick,
    pub vocabulary: Vocabulary,
}

/// A token, with the byte range that it came from. One that the tokenizer added has none.
pub type Spanned = (u32, Option<(usize, usize)>);

impl Tokenizer {
    pub fn load(path: &Path, vocab_size: usize) -> Result<Self, Error> {
        Self::parse(&read_text(path)?, vocab_size).map_err(|error| Error::file(path, error))
    }

    /// For random weights that come with no tokenizer: each word is a token, and each token a number.
    pub fn made_up(vocab_size: usize) -> Self {
        let vocab: serde_json::Map<_, _> = (0..vocab_size).map(|id| (id.to_string(), id.into())).collect();
        let json = serde_json::json!({
            "model": {"type": "WordLevel", "vocab": vocab, "unk_token": "0"},
            "pre_tokenizer": {"type": "WhitespaceSplit"},
        });
        Self::parse(&json.to_string(), vocab_size).expect("the tokenizer is valid")
    }

    fn parse(json: &str, vocab_size: usize) -> tokenizers::Result<Self> {
        let mut inner: tokenizers::Tokenizer = json.parse()?;
        // A file may ask for these, and either would change a prompt in silence.
        inner.with_truncation(None)?.with_padding(None);
        let added = inner.get_added_tokens_decoder();
        let control_tokens =
            AhoCorasick::new(added.values().filter(|token| token.special).map(|token| &token.content))?;
        Ok(Self { vocabulary: Vocabulary::new(&inner, vocab_size)?, control_tokens, inner })
    }

    pub fn id(&self, token: &str) -> Option<u32> {
        self.inner.token_to_id(token)
    }

    /// Puts `mark` inside each control token in `text`, so that [`Self::encode`] reads it as plain text.
    pub fn escape(&self, text: &str, mark: char) -> String {
        let mut starts: Vec<_> =
            self.control_tokens.find_overlapping_iter(text).map(|found| found.start()).collect();
        starts.sort_unstable();
        starts.dedup();
        let (mut escaped, mut done) = (String::new(), 0);
        for start in starts {
            let split = text.ceil_char_boundary(start + 1);
            escaped.push_str(&text[done..split]);
            escaped.push(mark);
            done = split;
        }
        escaped + &text[done..]
    }

    /// The bytes of `text` that are no control token's.
    pub fn between_controls(&self, text: &str) -> Vec<Range<usize>> {
        let controls = self.control_tokens.find_iter(text).flat_map(|found| [found.start(), found.end()]);
        let edges: Vec<_> = [0].into_iter().chain(controls).chain([text.len()]).collect();
        edges.chunks(2).map(|pair| pair[0]..pair[1]).collect()
    }

    /// The tokenizer's own pipeline, except that `mark` is dropped once control tokens have been found.
    pub fn encode(
        &self,
        text: &str,
        mark: Option<char>,
        add_special_tokens: bool,
    ) -> tokenizers::Result<Vec<Spanned>> {
        let mut splits =
            self.inner.get_added_vocabulary().extract_and_normalize(self.inner.get_normalizer(), text);
        if let Some(mark) = mark.filter(|&mark| text.contains(mark)) {
            splits.normalize(|split| {
                split.filter(|c| c != mark);
                Ok(())
            })?;
        }
        if let Some(pre_tokenizer) = self.inner.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut splits)?;
        }
        splits.tokenize(|split| self.inner.get_model().tokenize(split.get()))?;
        let encoding: Encoding = splits.into_encoding(None, 0, OffsetType::Byte)?;
        // Taken now, because post-processing trims whitespace from them.
        let mut spans = encoding.get_offsets().to_vec().into_iter();
        let encoding = self.inner.post_process(encoding, None, add_special_tokens)?;
        let tokens = encoding.get_ids().iter().zip(encoding.get_special_tokens_mask());
        Ok(tokens.map(|(&id, &added)| (id, if added == 1 { None } else { spans.next() })).collect())
    }

    /// If `text` is far over `limit` tokens, a count that it reaches, found without encoding it all.
    pub fn far_over(&self, text: &str, limit: usize) -> Option<usize> {
        const PIECE: usize = 32 << 10;
        /// More than a cut between pieces can add.
        const SLACK: usize = 16;
        if text.len() <= PIECE.max(6 * limit) {
            return None;
        }
        let (mut rest, mut count) = (text, 0);
        while !rest.is_empty() && count <= limit {
            let piece;
            (piece, rest) = rest.split_at(rest.floor_char_boundary(PIECE));
            count += self.inner.encode_fast(piece, false).ok()?.len().saturating_sub(SLACK);
        }
        (count > limit).then_some(count)
    }
}
