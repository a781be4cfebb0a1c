//! The parts of a document that a sentence is checked against.
//!
//! Entailment models learn from premises of a sentence or two. Given a long one, they call even a
//! verbatim copy neutral, so each premise is short, and several are tried.

use std::collections::{BTreeSet, HashMap};

use crate::overlap;

/// The most sentences in a premise.
const LONGEST: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scope {
    /// Up to seven premises a sentence. This is what evaluation reports.
    Thorough,
    /// The same, and a name or number that the document lacks fails a sentence unread. For calibration.
    Strict,
    /// As strict, with up to three premises. A CPU that judges so many drafts needs the speed.
    Quick,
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

    /// Premises, likeliest to entail `claim` first: the one, two and three sentences that best cover
    /// its words, and then the windows of two neighbours that share most with it.
    pub fn premises(&self, claim: &Piece, scope: Scope) -> Vec<Vec<u32>> {
        let (mut choices, mut cover) = (Vec::new(), Vec::new());
        for _ in 0..LONGEST.min(self.pieces.len()) {
            let others = (0..self.pieces.len()).rev().filter(|index| !cover.contains(index));
            let best = others.max_by_key(|&index| {
                (self.shared(claim, &[&cover[..], &[index]].concat()), self.shared(claim, &[index]))
            });
            cover.extend(best);
            cover.sort_unstable();
            choices.push(cover.clone());
        }
        if scope != Scope::Quick {
            let mut windows: Vec<_> = (1..self.pieces.len()).map(|end| vec![end - 1, end]).collect();
            windows.retain(|window| !choices.contains(window));
            windows.sort_by_cached_key(|window| -self.shared(claim, window));
            choices.extend(windows.into_iter().take(4));
        }
        let tokens = |choice: &Vec<usize>| {
            choice.iter().flat_map(|&index| &self.pieces[index].tokens).copied().collect()
        };
        choices.iter().map(tokens).collect()
    }

    /// How much of `claim` these pieces have.
    fn shared(&self, claim: &Piece, pieces: &[usize]) -> i64 {
        let has = |stem: &&String| pieces.iter().any(|&index| self.pieces[index].stems.contains(*stem));
        (1e4 * claim.stems.iter().filter(has).map(|stem| self.counts[stem].recip()).sum::<f32>()) as i64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn premises_join_distant_sentences_in_order_and_then_try_neighbours() {
        // Sentence `i` has the word `w{i}`, and the one token `i`.
        let document = Document::new((0..12).map(|i| Piece::new(&format!("the w{i}"), vec![i])).collect());
        let premises = |scope| document.premises(&Piece::new("the w11 w3", Vec::new()), scope);
        assert_eq!(premises(Scope::Quick), [vec![3], vec![3, 11], vec![0, 3, 11]]);
        assert_eq!(premises(Scope::Thorough)[3..], [[2, 3], [3, 4], [10, 11], [0, 1]]);
    }
}
