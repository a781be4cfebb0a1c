//! What one prompt's answers pull the edit towards.
//!
//! It is a preference loss, as DPO's is, over stretches of tokens: better ones gain likelihood over
//! the plain model, worse ones lose it, and each pull fades as it is satisfied.

use std::ops::Range;

use game_core::{sentences, sigmoid};
use game_engine::{Logprobs, Pull};

use super::restraint::{Measures, Prices};
use crate::answer::Answer;
use crate::label::{Label, code_points};
use crate::statistics::mean;

/// DPO's β.
const BETA: f32 = 0.3;
/// Per token, of the divergence from the plain model, beside advantages of about 0.5.
const ANCHOR: f32 = 0.025;

pub struct Candidate<'a> {
    pub answer: &'a Answer,
    pub label: &'a Label,
    pub measures: Measures,
}

impl Candidate<'_> {
    /// The tokens of each sentence up to the first unsupported one, and whether it is supported.
    /// Whatever follows that one cannot change the verdict.
    fn sentences(&self) -> Vec<(Range<usize>, bool)> {
        let (Answer { text, tokens, .. }, mut found) = (self.answer, Vec::<(Range<usize>, bool)>::new());
        for range in sentences(text).into_iter().map(|bytes| code_points(text, bytes)) {
            let start = found.last().map_or(0, |(tokens, _)| tokens.end);
            let supported = self.label.of(range.clone()) == Some(true);
            found.push((start..self.answer.tokens_before(range.end), supported));
            if !supported {
                break;
            }
        }
        found.retain(|(tokens, _)| !tokens.is_empty());
        if found.is_empty() {
            found.push((0..tokens.len(), self.label.is_faithful()));
        }
        found
    }
}

struct Term {
    response: usize,
    tokens: Range<usize>,
    advantage: f32,
    /// Terms of one group are measured against each other. One with none is measured against the plain model.
    group: Option<usize>,
}

#[derive(Default)]
pub struct Objective {
    pub responses: Vec<Vec<u32>>,
    terms: Vec<Term>,
}

impl Objective {
    /// Compares whole answers and, with `by_sentence`, their sentences too, which tells apart the
    /// good and the bad in one summary. It is empty if the labels show no difference.
    pub fn compare(candidates: &[Candidate], prices: Prices, by_sentence: bool) -> Self {
        let (mut objective, mut wholes, mut parts) = (Self::default(), Vec::new(), Vec::new());
        for (response, candidate) in candidates.iter().enumerate() {
            let (mut ids, measures) = (candidate.answer.ids(), &candidate.measures);
            if by_sentence {
                let sentences = candidate.sentences();
                if let Some((tokens, false)) = sentences.last() {
                    ids.truncate(tokens.end);
                }
                parts.extend(
                    sentences.into_iter().map(|(tokens, supported)| (response, tokens, f32::from(supported))),
                );
            }
            wholes.push((response, 0..ids.len(), f32::from(measures.right) - prices.cost(measures)));
            objective.responses.push(ids);
        }
        let answers_differ =
            candidates.iter().any(|other| other.measures.right != candidates[0].measures.right);
        if !answers_differ && parts.iter().all(|part| part.2 == parts[0].2) {
            return Self::default();
        }
        for (group, (rewards, weight)) in
            [(wholes, if by_sentence { 0.7 } else { 1.0 }), (parts, 0.5)].into_iter().enumerate()
        {
            let usual = mean(rewards.iter().map(|(.., reward)| *reward)).unwrap_or(0.0);
            let term = |(response, tokens, reward): (_, _, f32)| Term {
                response,
                tokens,
                advantage: weight * (reward - usual),
                group: Some(group),
            };
            objective.terms.extend(rewards.into_iter().map(term));
        }
        objective
    }

    /// Adds a response to make likelier than under the plain model or, with a negative `advantage`, less so.
    pub fn favour(&mut self, response: Vec<u32>, advantage: f32) {
        self.terms.push(Term {
            response: self.responses.len(),
            tokens: 0..response.len(),
            advantage,
            group: None,
        });
        self.responses.push(response);
    }

    /// Takes each token's log-probabilities under the plain model and under the edit.
    pub fn pulls(&self, plain: &[Vec<Logprobs>], edited: &[Vec<f32>]) -> Vec<Pull> {
        let gain = |Term { response, tokens, .. }: &Term| {
            tokens.clone().map(|i| edited[*response][i] - plain[*response][i].chosen).sum::<f32>()
        };
        let anchored = |(ids, plain): (&Vec<u32>, &Vec<Logprobs>)| {
            let pull = |(&token, plain): (_, &Logprobs)| Pull {
                token,
                weight: 0.0,
                anchor: plain.top.clone(),
                anchor_weight: ANCHOR,
            };
            ids.iter().zip(plain).map(pull).collect::<Vec<_>>()
        };
        let mut pulls: Vec<_> = self.responses.iter().zip(plain).map(anchored).collect();
        for term in &self.terms {
            let peers =
                || self.terms.iter().filter(|other| other.group.is_some() && other.group == term.group);
            let total = peers().map(|peer| peer.advantage.abs()).sum::<f32>().max(1e-6);
            let centre = peers().map(|peer| peer.advantage.abs() * gain(peer)).sum::<f32>() / total;
            // A pair's margin is twice either side's distance from their centre.
            let unmet = 2.0 * sigmoid(-2.0 * BETA * term.advantage.signum() * (gain(term) - centre));
            pulls[term.response][term.tokens.clone()]
                .iter_mut()
                .for_each(|pull| pull.weight += term.advantage * unmet);
        }
        pulls.concat()
    }
}

#[cfg(test)]
mod tests {
    use game_engine::Token;

    use super::*;

    /// A token for each character, and an end token.
    fn answer(text: &str) -> Answer {
        let tokens = (0..=text.len()).map(|offset| Token { id: offset as u32, offset, logprob: None });
        Answer { text: text.into(), tokens: tokens.collect(), ..Answer::default() }
    }

    fn weights(answers: [(&str, Option<Range<usize>>); 2], by_sentence: bool, gains: [f32; 2]) -> Vec<f32> {
        let answers =
            answers.map(|(text, span)| (answer(text), Label { spans: Vec::from_iter(span), unread: None }));
        let candidates = answers.each_ref().map(|(answer, label)| Candidate {
            answer,
            label,
            measures: Measures { right: label.is_faithful(), ..Measures::default() },
        });
        let objective = Objective::compare(&candidates, Prices::default(), by_sentence);
        let plain: Vec<_> = objective
            .responses
            .iter()
            .map(|ids| vec![Logprobs { chosen: -1.0, top: Vec::new() }; ids.len()])
            .collect();
        let edited: Vec<_> = objective
            .responses
            .iter()
            .zip(gains)
            .map(|(ids, gain)| vec![gain / ids.len() as f32 - 1.0; ids.len()])
            .collect();
        objective.pulls(&plain, &edited).iter().map(|pull| pull.weight).collect()
    }

    #[test]
    fn a_pair_has_the_gradient_of_dpo() {
        let weights = weights([("a", None), ("b", Some(0..1))], false, [3.0, -1.0]);
        let expected = sigmoid(-BETA * 4.0);
        assert!(
            weights
                .iter()
                .zip([1.0, 1.0, -1.0, -1.0])
                .all(|(weight, sign)| (weight - sign * expected).abs() < 1e-6),
            "{weights:?}"
        );
    }

    #[test]
    fn a_supported_sentence_gains_even_in_a_summary_that_fails() {
        let weights = weights([("Ab. Cd. Ef.", Some(4..7)), ("Gh. Ij.", Some(0..3))], true, [0.0; 2]);
        let signs: Vec<_> = weights.iter().map(|weight| weight.signum() as i32).collect();
        assert_eq!(signs, [1, 1, 1, -1, -1, -1, -1, -1, -1, -1]);
    }

    #[test]
    fn answers_that_agree_teach_nothing() {
        assert!(weights([("a", None), ("b", None)], false, [0.0; 2]).is_empty());
    }
}
