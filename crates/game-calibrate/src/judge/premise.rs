//! The parts of a document that a sentence is checked against.

use std::collections::{BTreeSet, HashMap};

use crate::overlap;

/// Five or so sentences, which take a quarter of a window's time.
const EXCERPT_TOKENS: usize = 136;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scope {
    /// The whole document, in overlapping windows. This is what evaluation reports.
    Windows,
    /// Only the sentences that best cover its words, and a name or number that the document lacks
    /// fails it unread. Calibration judges so many drafts that it needs the speed.
    Excerpt,
}

/// A sentence, or a piece of a long one.
pub struct Piece {
    pub tokens: Vec<u32>,
    stems: BTreeSet<String>,
}

impl Piece {
    pub fn new(text: &str, tokens: Vec<u32>) -> Self {
        Self {
            tokens,
            stems: overlap::words(text).iter().map(|word| word.chars().take(5).collect()).collect(),
        }
    }
}

pub struct Document {
    pieces: Vec<Piece>,
    /// How many pieces have each stem. A rare one says more about where a sentence came from.
    counts: HashMap<String, f32>,
}

impl Document {
    pub fn new(pieces: Vec<Piece>) -> Self {
        let mut counts = HashMap::new();
        pieces
            .iter()
            .flat_map(|piece| &piece.stems)
            .for_each(|stem| *counts.entry(stem.clone()).or_default() += 1.0);
        Self { pieces, counts }
    }

    /// Premises of at most `room` tokens, likeliest to entail `claim` first.
    pub fn premises(&self, claim: &Piece, scope: Scope, room: usize) -> Vec<Vec<u32>> {
        let mut choices = match scope {
            Scope::Windows => self.windows(room),
            Scope::Excerpt => vec![self.excerpt(claim, room.min(EXCERPT_TOKENS))],
        };
        let shared = |choice: &[usize]| {
            let has = |stem: &&String| choice.iter().any(|&index| self.pieces[index].stems.contains(*stem));
            claim.stems.iter().filter(has).map(|stem| self.counts[stem].recip()).sum::<f32>()
        };
        choices.sort_by_cached_key(|choice| (-1e4 * shared(choice)) as i64);
        choices
            .iter()
            .map(|choice| choice.iter().flat_map(|&index| &self.pieces[index].tokens).copied().collect())
            .collect()
    }

    /// Each starts with up to a fifth of the one before, so that neighbouring sentences are seen together.
    fn windows(&self, room: usize) -> Vec<Vec<usize>> {
        let len =
            |window: &[usize]| window.iter().map(|&index| self.pieces[index].tokens.len()).sum::<usize>();
        let (mut windows, mut window) = (Vec::new(), Vec::new());
        for (index, piece) in self.pieces.iter().enumerate() {
            if len(&window) + piece.tokens.len() > room {
                windows.push(window.clone());
                while len(&window) > room / 5 {
                    window.remove(0);
                }
            }
            window.push(index);
        }
        windows.push(window);
        windows
    }

    fn excerpt(&self, claim: &Piece, mut room: usize) -> Vec<usize> {
        let (mut chosen, mut covered) = (Vec::new(), BTreeSet::new());
        loop {
            let gain = |&index: &usize| {
                let weight =
                    |stem| self.counts[stem].recip() * if covered.contains(stem) { 0.2 } else { 1.0 };
                (1e4 * self.pieces[index].stems.intersection(&claim.stems).map(weight).sum::<f32>()) as i64
            };
            let fits = |index: &usize| !chosen.contains(index) && self.pieces[*index].tokens.len() <= room;
            let Some(best) = (0..self.pieces.len()).rev().filter(fits).max_by_key(gain) else { break };
            room -= self.pieces[best].tokens.len();
            covered.extend(&self.pieces[best].stems);
            chosen.push(best);
        }
        chosen.sort_unstable();
        chosen
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sentence `i` is the word `w{i}`, and ten tokens of id `i`.
    fn premises(claim: &str, scope: Scope, room: usize) -> Vec<Vec<u32>> {
        let document =
            Document::new((0..12).map(|i| Piece::new(&format!("the w{i}"), vec![i; 10])).collect());
        let premises = document.premises(&Piece::new(claim, Vec::new()), scope, room);
        premises.into_iter().map(|tokens| tokens.into_iter().step_by(10).collect()).collect()
    }

    #[test]
    fn windows_overlap_cover_everything_and_start_with_the_likeliest() {
        assert_eq!(
            premises("the w6", Scope::Windows, 55),
            [vec![4, 5, 6, 7, 8], vec![0, 1, 2, 3, 4], vec![8, 9, 10, 11]]
        );
    }

    #[test]
    fn an_excerpt_joins_distant_sentences_in_order() {
        assert_eq!(premises("the w11 w3", Scope::Excerpt, 35), [[0, 3, 11]]);
    }
}
