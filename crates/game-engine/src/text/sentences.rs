//! The sentences of a prompt that may be sources: where the user wrote each, and which tokens it became.

use std::ops::Range;

use game_core::sentences;

use super::tokenizer::{Spanned, Tokenizer};
use crate::{Error, Span};

/// Text of the user's: a prompt, or a message's content.
pub struct Passage<'a> {
    pub message: Option<usize>,
    pub text: &'a str,
    /// The byte of the tokenized text at which it starts, less its leading space. `None` if a template changed it.
    pub start: Option<usize>,
    /// An assistant's turn could hold an invention, which must not vouch for itself.
    pub trusted: bool,
}

/// What was tokenized.
pub struct Tokenized<'a> {
    pub text: &'a str,
    /// It escapes control tokens, and is in no passage.
    pub mark: Option<char>,
    /// Those of the context.
    pub tokens: &'a [Spanned],
}

fn check(documents: &[Span], passages: &[Passage]) -> Result<(), Error> {
    let lengths: Vec<_> = passages.iter().map(|passage| passage.text.chars().count()).collect();
    for (index, &Span { message, start, end }) in documents.iter().enumerate() {
        let invalid = |problem: String| Err(Error::invalid(format!("game.documents[{index}]"), problem));
        let at = message.unwrap_or(0);
        if passages.get(at).is_none_or(|passage| passage.message != message) {
            return invalid(match passages[0].message {
                Some(_) => format!("needs a message: the index of one of the {}", passages.len()),
                None => "cannot name a message, since the request has a prompt".into(),
            });
        }
        if start > end || end > lengths[at] {
            return invalid(format!("is {start} to {end}, and its text has {} code points", lengths[at]));
        }
    }
    Ok(())
}

/// The code points of `passage` to look in: ascending, and apart.
fn ranges(passage: &Passage, len: usize, documents: Option<&[Span]>) -> Vec<Range<usize>> {
    let Some(documents) = documents else { return Vec::from_iter(passage.trusted.then_some(0..len)) };
    let own = documents.iter().filter(|document| document.message == passage.message);
    let mut ranges: Vec<_> = own.map(|document| document.start..document.end).collect();
    ranges.sort_by_key(|range| range.start);
    ranges.dedup_by(|next, last| {
        let overlaps = next.start < last.end;
        if overlaps {
            last.end = last.end.max(next.end);
        }
        overlaps
    });
    ranges
}

/// Each sentence with its tokens, in the tokens' order.
pub fn find(
    tokenizer: &Tokenizer,
    Tokenized { text: whole, mark, tokens }: Tokenized,
    passages: &[Passage],
    documents: Option<&[Span]>,
) -> Result<Vec<(Span, Range<usize>)>, Error> {
    documents.map_or(Ok(()), |documents| check(documents, passages))?;
    let mut found = Vec::new();
    for passage @ &Passage { message, text, start, .. } in passages {
        let Some(start) = start else { continue };
        // For each code point, its byte in the passage, and past the leading space, its byte in the whole.
        let own: Vec<_> = text.char_indices().map(|(at, _)| at).chain([text.len()]).collect();
        let kept = whole[start..].char_indices().filter(|&(_, c)| Some(c) != mark).map(|(at, _)| start + at);
        let placed: Vec<_> = kept.chain([whole.len()]).take(own.len()).collect();
        let leading = text.chars().take_while(|c| c.is_whitespace()).count();
        for range in ranges(passage, own.len() - 1, documents) {
            let (from, part) = (own[range.start], &text[own[range.start]..own[range.end]]);
            // With no mark, control tokens are read as such, and are no part of a sentence.
            let pieces = if mark.is_some() {
                Vec::from_iter(Some(0..part.len()))
            } else {
                tokenizer.between_controls(part)
            };
            for piece in pieces {
                for sentence in sentences(&part[piece.clone()]) {
                    let [start, end] = [sentence.start, sentence.end]
                        .map(|at| own.partition_point(|&byte| byte < from + piece.start + at));
                    found
                        .push((Span { message, start, end }, placed[start - leading]..placed[end - leading]));
                }
            }
        }
    }
    // A template may move a message.
    found.sort_by_key(|(_, bytes)| bytes.start);
    Ok(with_tokens(found, tokens))
}

/// A token goes to the first sentence that it overlaps. The sink goes to none.
fn with_tokens(sentences: Vec<(Span, Range<usize>)>, tokens: &[Spanned]) -> Vec<(Span, Range<usize>)> {
    let spanned = tokens.iter().enumerate().skip(1).filter_map(|(index, (_, span))| Some((index, (*span)?)));
    let mut spanned = spanned.peekable();
    let take = |(span, bytes): (Span, Range<usize>)| {
        while spanned.next_if(|(_, (_, end))| *end <= bytes.start).is_some() {}
        let mut inside = std::iter::from_fn(|| spanned.next_if(|(_, (start, _))| *start < bytes.end));
        let (first, _) = inside.next()?;
        Some((span, first..inside.last().map_or(first, |(last, _)| last) + 1))
    };
    sentences.into_iter().filter_map(take).collect()
}
