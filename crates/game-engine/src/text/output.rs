//! Builds output text from tokens' bytes, holding back split characters and possible stop strings.

#[derive(Clone, Copy)]
pub struct Stops<'a> {
    pub strings: &'a [String],
    /// Whether the text keeps the stop string that ends it.
    pub include: bool,
}

impl Stops<'_> {
    pub const NONE: Self = Self { strings: &[], include: false };
}

/// Small, so that a rollback is a clone.
#[derive(Clone, Debug, Default)]
pub struct Detokenizer {
    /// The start of a character.
    partial: Vec<u8>,
    /// Text that could begin a stop string.
    held: String,
    offset: usize,
    strip_space: bool,
}

impl Detokenizer {
    /// `strip_space` drops a space that begins the text. Offsets count from `offset`.
    pub fn new(strip_space: bool, offset: usize) -> Self {
        Self { strip_space, offset, ..Self::default() }
    }

    /// Code points decoded so far, held ones included.
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// Takes a token's bytes, appends what can be released to `out`, and says whether a stop string
    /// ended the text. `last` releases everything.
    pub fn push(&mut self, mut bytes: &[u8], stops: Stops, last: bool, out: &mut String) -> bool {
        if self.strip_space && !bytes.is_empty() {
            self.strip_space = false;
            bytes = bytes.strip_prefix(b" ").unwrap_or(bytes);
        }
        self.partial.extend(bytes);
        let tail = self.partial.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_complete = !last && str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let whole = self.partial.len() - if may_complete { tail.len() } else { 0 };
        let text = String::from_utf8_lossy(&self.partial[..whole]);
        self.offset += text.chars().count();
        self.held += &text;
        self.partial.drain(..whole);

        // The string that is completed first wins, as it would if text came a character at a time.
        let found = stops
            .strings
            .iter()
            .filter_map(|stop| self.held.find(stop).map(|start| (start + stop.len(), start)));
        if let Some((end, start)) = found.min() {
            out.push_str(&self.held[..if stops.include { end } else { start }]);
            return true;
        }
        let could_stop =
            |&start: &usize| !last && stops.strings.iter().any(|stop| stop.starts_with(&self.held[start..]));
        let release =
            self.held.char_indices().map(|(start, _)| start).find(could_stop).unwrap_or(self.held.len());
        out.extend(self.held.drain(..release));
        false
    }
}

#[cfg(test)]
mod tests {
    use rand::seq::IndexedRandom;
    use rand::{Rng, SeedableRng};

    use super::*;

    /// What each token releases, and whether a stop string ended it.
    fn released(tokens: &[&[u8]], stops: &[String]) -> (Vec<String>, bool) {
        let (mut decoder, mut pieces) = (Detokenizer::default(), Vec::new());
        for (index, token) in tokens.iter().enumerate() {
            let mut piece = String::new();
            let stopped = decoder.push(
                token,
                Stops { strings: stops, include: false },
                index + 1 == tokens.len(),
                &mut piece,
            );
            pieces.push(piece);
            if stopped {
                return (pieces, true);
            }
        }
        (pieces, false)
    }

    #[test]
    fn a_split_character_waits_for_its_last_byte() {
        assert_eq!(released(&[b"a\xF0\x9F", b"\x8C", b"\x8Db"], &[]).0, ["a", "", "🌍b"]);
    }

    #[test]
    fn bytes_that_never_become_a_character_are_replaced() {
        assert_eq!(
            released(&[b"\xC3\xA9", b"\x80", b"\xF0\x9F", b"x", b"\xF0"], &[]).0,
            ["é", "\u{FFFD}", "", "\u{FFFD}x", "\u{FFFD}"]
        );
    }

    #[test]
    fn the_start_of_a_stop_string_is_held_until_it_fails_or_the_text_ends() {
        let stops = ["DEFG".to_owned()];
        assert_eq!(
            released(&[b"CD", b"E", b"X", b"DE"], &stops),
            (["C", "", "DEX", "DE"].map(String::from).to_vec(), false)
        );
        assert_eq!(
            released(&[b"CD", b"EF", b"GH", b"I"], &stops),
            (["C", "", ""].map(String::from).to_vec(), true)
        );
    }

    #[test]
    fn any_split_of_any_bytes_gives_the_lossy_text_up_to_its_first_stop() {
        let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(1);
        let parts: [&[u8]; 7] = [b"a", b"b", b"ab", "é".as_bytes(), "🌍".as_bytes(), b"\xF0\x9F", b"\x8C"];
        for _ in 0..5000 {
            let bytes: Vec<u8> =
                (0..12).flat_map(|_| parts.choose(&mut rng).unwrap().iter().copied()).collect();
            let stops: Vec<_> = ["aba", "bé", "🌍🌍", "baab", "aa"]
                .choose_multiple(&mut rng, 2)
                .map(|stop| stop.to_string())
                .collect();
            let tokens: Vec<_> = bytes.chunks(rng.random_range(1..7)).collect();

            let whole = String::from_utf8_lossy(&bytes);
            let prefixes = whole.char_indices().map(|(start, c)| &whole[..start + c.len_utf8()]);
            let cut = prefixes
                .filter_map(|prefix| stops.iter().filter_map(|stop| prefix.strip_suffix(stop)).min())
                .next();
            let (pieces, stopped) = released(&tokens, &stops);
            assert_eq!(
                (pieces.concat().as_str(), stopped),
                (cut.unwrap_or(&whole), cut.is_some()),
                "{tokens:?} {stops:?}"
            );
        }
    }
}
