//! What one prompt's answers pull the edit towards.
//!
//! It is a preference loss, as DPO's is, over stretches of tokens: better ones gain likelihood over
//! the plain model, worse ones lose it, and each pull fades as it is satisfied. Where there is a gold
//! answer, its own tokens also have a cross-entropy loss.

use std::ops::Range;

use game_core::{sentences, sigmoid};
use game_engine::{Logprobs, Pull};

use super::restraint::{Measures, Prices};
use crate::answer::Answer;
use crate::case::{Case, Truth};
use crate::label::{Label, code_points};
use crate::statistics::mean;

/// DPO's β.
const BETA: f32 = 0.3;
/// For a term that is measured against the plain model, and need only stay ahead of it.
const HINGE: f32 = 1.5;
/// The weight of a sentence's end on the chance of stopping there.
const STOP: f32 = 2.0;
/// Added to the log-odds of stopping where going on can only harm, and taken from them where it would help.
const FORESIGHT: f32 = 0.5;

/// Each stands beside advantages of about 0.5.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Weights {
    /// Of a gold answer's tokens.
    pub gold: f32,
    /// Per token, of the divergence from the plain model.
    pub anchor: f32,
    /// Small models seldom decline of their own accord, so they are shown how: pulled towards it where the
    /// context lacks the answer, and away from it elsewhere.
    pub declines: [f32; 2],
}

pub struct Candidate<'a> {
    pub answer: &'a Answer,
    pub label: &'a Label,
    pub measures: Measures,
    pub case: &'a Case,
}

impl Candidate<'_> {
    /// Each sentence's tokens, and whether it is supported. A lead-in such as "Summary:" claims nothing,
    /// so it counts with what follows. A fragment that was cut off says little, so it is left out
    /// unless it is all there is.
    fn sentences(&self) -> Vec<(Range<usize>, Option<bool>)> {
        let (Answer { text, cut_off, .. }, mut found) = (self.answer, Vec::<(Range<usize>, _)>::new());
        let mut from = 0;
        for bytes in sentences(text) {
            if !text[..bytes.end].ends_with(':') || text[bytes.end..].trim().is_empty() {
                let (start, range) =
                    (found.last().map_or(0, |(tokens, _)| tokens.end), code_points(text, bytes));
                found.push((start..self.answer.tokens_before(range.end), self.label.of(from..range.end)));
                from = range.end;
            }
        }
        found.truncate(found.len().saturating_sub(usize::from(*cut_off)).max(1));
        found
    }

    fn gold_tokens(&self) -> Option<Range<usize>> {
        let Truth::Answers(answers) = &self.case.truth else { return None };
        self.answer.gold_tokens(answers)
    }

    /// For each of the first `len` tokens, whether it is in a run of words that the document has.
    fn copied(&self, len: usize) -> Vec<bool> {
        let (text, mut copied) = (&self.answer.text, vec![false; self.answer.tokens.len()]);
        for range in self.case.source.copies(text).into_iter().map(|bytes| code_points(text, bytes)) {
            let start = self.answer.tokens_before(range.start + 1).saturating_sub(1);
            copied[start..self.answer.tokens_before(range.end)].fill(true);
        }
        copied.truncate(len);
        copied
    }
}

struct Term {
    response: usize,
    tokens: Range<usize>,
    advantage: f32,
    /// Terms of one group are measured against each other. One with none is measured against the plain model.
    group: Option<usize>,
}

/// A token that follows a sentence, where the answer could have ended.
struct Stop {
    response: usize,
    token: usize,
    /// What to add to the plain model's log-odds of ending there.
    shift: f32,
}

#[derive(Default)]
pub struct Objective {
    pub responses: Vec<Vec<u32>>,
    terms: Vec<Term>,
    stops: Vec<Stop>,
    /// Each is a response, some of its tokens, and a pull on them that never fades.
    steady: Vec<(usize, Range<usize>, f32)>,
    weights: Weights,
}

impl Objective {
    /// Compares answers to a question. It is empty if they agree, and there are no gold tokens to pull on.
    ///
    /// Most of an answer's randomness comes after it has named something, and is only noise to the
    /// gradient. So a right answer counts up to its gold string, and a wrong one for its first sentence.
    pub fn by_answer(candidates: &[Candidate], prices: Prices, weights: Weights) -> Self {
        let (mut objective, mut rewards) = (Self { weights, ..Self::default() }, Vec::new());
        let golds: Vec<_> = candidates.iter().map(Candidate::gold_tokens).collect();
        let pulled = if weights.gold > 0.0 { golds.iter().flatten().count() } else { 0 };
        if pulled == 0 && candidates.iter().all(|other| other.measures.right == candidates[0].measures.right)
        {
            return objective;
        }
        for (response, (candidate, gold)) in candidates.iter().zip(golds).enumerate() {
            let (answered, right) = (gold.as_ref().map(|gold| gold.end), candidate.measures.right);
            let mut end = answered.unwrap_or(0);
            for (tokens, _) in candidate.sentences() {
                let done = tokens.end >= answered.unwrap_or(0);
                let foresight = if done && right { FORESIGHT } else { -FORESIGHT };
                objective.stops.push(Stop {
                    response,
                    token: tokens.end,
                    shift: prices.stopping + foresight,
                });
                if done {
                    end = tokens.end;
                    break;
                }
            }
            rewards.push((response, 0..answered.unwrap_or(end), f32::from(right) - prices.of_length(end)));
            if let Some(gold) = gold.filter(|_| pulled > 0) {
                objective.steady.push((response, gold, weights.gold / pulled as f32));
            }
            objective.add(candidate, end, prices);
        }
        objective.compare(0, rewards);
        objective
    }

    /// Compares sentences, which tells apart the good and the bad in one summary. First sentences
    /// fare differently, and so are compared apart. It is empty if the labels show no difference.
    pub fn by_sentence(candidates: &[Candidate], prices: Prices, weights: Weights) -> Self {
        let (mut objective, mut groups) = (Self { weights, ..Self::default() }, [Vec::new(), Vec::new()]);
        let mut seen = [false; 2];
        for (response, candidate) in candidates.iter().enumerate() {
            let (sentences, mut end) = (candidate.sentences(), 0);
            for (index, (tokens, supported)) in sentences.iter().enumerate() {
                let Some(supported) = *supported else { break };
                groups[index.min(1)].push((response, tokens.clone(), f32::from(supported)));
                let next = sentences.get(index + 1).and_then(|next| next.1);
                let foresight = next.map_or(0.0, |supported| if supported { -FORESIGHT } else { FORESIGHT });
                objective.stops.push(Stop {
                    response,
                    token: tokens.end,
                    shift: prices.stopping + foresight,
                });
                (end, seen[usize::from(supported)]) = (tokens.end, true);
            }
            objective.add(candidate, end, prices);
        }
        groups.into_iter().enumerate().for_each(|(group, rewards)| objective.compare(group, rewards));
        if seen == [true; 2] { objective } else { Self { weights, ..Self::default() } }
    }

    /// Adds a candidate's first `len` tokens, and the next, where it could have ended. The very tokens
    /// that copy pay for it, which is far less noisy than a price on the whole.
    fn add(&mut self, candidate: &Candidate, len: usize, prices: Prices) {
        let (response, copied) = (self.responses.len(), candidate.copied(len));
        let usual = mean(copied.iter().map(|&copied| f32::from(copied))).unwrap_or(0.0);
        for (token, copied) in copied.into_iter().enumerate() {
            self.steady.push((response, token..token + 1, prices.copying * (usual - f32::from(copied))));
        }
        self.responses.push(candidate.answer.ids().into_iter().take(len + 1).collect());
    }

    fn compare(&mut self, group: usize, rewards: Vec<(usize, Range<usize>, f32)>) {
        let usual = mean(rewards.iter().map(|(.., reward)| *reward)).unwrap_or(0.0);
        let term = |(response, tokens, reward): (_, _, f32)| Term {
            response,
            tokens,
            advantage: reward - usual,
            group: Some(group),
        };
        self.terms.extend(rewards.into_iter().map(term));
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
    pub fn pulls(&self, plain: &[Vec<Logprobs>], edited: &[Vec<f32>], end_tokens: &[u32]) -> Vec<Pull> {
        let gain = |Term { response, tokens, .. }: &Term| {
            tokens.clone().map(|i| edited[*response][i] - plain[*response][i].chosen).sum::<f32>()
        };
        let anchored = |(ids, plain): (&Vec<u32>, &Vec<Logprobs>)| {
            let pull = |(&token, plain): (_, &Logprobs)| Pull {
                token,
                weight: 0.0,
                anchor: plain.top.clone(),
                anchor_weight: self.weights.anchor,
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
            let steepness = if term.group.is_some() { 2.0 * BETA } else { HINGE };
            let unmet = 2.0 * sigmoid(-steepness * term.advantage.signum() * (gain(term) - centre));
            pulls[term.response][term.tokens.clone()]
                .iter_mut()
                .for_each(|pull| pull.weight += term.advantage * unmet);
        }
        for (response, tokens, weight) in &self.steady {
            pulls[*response][tokens.clone()].iter_mut().for_each(|pull| pull.weight += weight);
        }
        // Draws seldom show the other side of this choice, so it is pulled on directly. Where the plain
        // model would hardly think of ending, as when asked for more, it is left alone.
        for &Stop { response, token, shift } in &self.stops {
            if let Some(pull) = pulls[response].get_mut(token)
                && let Some(&(end, logprob)) =
                    pull.anchor.iter().find(|(token, _)| end_tokens.contains(token))
            {
                let log_odds = logprob - (-logprob.exp()).ln_1p();
                (pull.anchor, pull.anchor_weight) = (vec![(end, sigmoid(log_odds + shift).ln())], STOP);
            }
        }
        pulls.concat()
    }
}

#[cfg(test)]
mod tests {
    use game_engine::{Prompt, Request, Token};

    use super::*;
    use crate::overlap::Source;

    /// A token for each character, and an end token.
    fn answer(text: &str) -> Answer {
        let tokens = (0..=text.len()).map(|offset| Token { id: offset as u32, offset, logprob: None });
        Answer { text: text.into(), tokens: tokens.collect(), ..Answer::default() }
    }

    fn pulls(answers: [(&str, Option<Range<usize>>); 2], by_sentence: bool, gains: [f32; 2]) -> Vec<Pull> {
        let answers =
            answers.map(|(text, span)| (answer(text), Label { spans: Vec::from_iter(span), unread: None }));
        let case = Case {
            request: Request::new(Prompt::Tokens(Vec::new())),
            document: String::new(),
            question: None,
            source: Source::new("a b c d", None),
            truth: Truth::Answers(vec!["Rome".into()]),
            prompt_tokens: 0,
            hint: None,
        };
        let candidates = answers.each_ref().map(|(answer, label)| Candidate {
            answer,
            label,
            case: &case,
            measures: Measures { right: label.is_faithful(), ..Measures::default() },
        });
        let compare = if by_sentence { Objective::by_sentence } else { Objective::by_answer };
        let prices = Prices { copying: 1.0, ..Prices::default() };
        let objective = compare(&candidates, prices, Weights { gold: 4.0, ..Weights::default() });
        let plain: Vec<_> = objective
            .responses
            .iter()
            .map(|ids| vec![Logprobs { chosen: -1.0, top: vec![(5, -1.0), (99, 0.5_f32.ln())] }; ids.len()])
            .collect();
        let edited: Vec<_> = objective
            .responses
            .iter()
            .zip(gains)
            .map(|(ids, gain)| vec![gain / ids.len() as f32 - 1.0; ids.len()])
            .collect();
        objective.pulls(&plain, &edited, &[99])
    }

    #[test]
    fn a_pair_has_the_gradient_of_dpo() {
        let pulls = pulls([("a", None), ("b", Some(0..1))], false, [3.0, -1.0]);
        let expected = [1.0, 0.0, -1.0, 0.0].map(|sign| sign * sigmoid(-BETA * 2.0));
        assert!(
            pulls.iter().zip(expected).all(|(pull, weight)| (pull.weight - weight).abs() < 1e-6),
            "{pulls:?}"
        );
    }

    #[test]
    fn a_supported_sentence_gains_in_a_summary_that_fails_and_should_have_ended_there() {
        let pulls = pulls([("Ab. Cd.", Some(4..7)), ("Gh.", Some(0..3))], true, [0.0; 2]);
        assert_eq!(weights(pulls.clone()), [0.5, 0.5, 0.5, 0.0, 0.0, 0.0, 0.0, 0.0, -0.5, -0.5, -0.5, 0.0]);
        let ending = |token: usize| pulls[token].anchor.last().unwrap().1.exp();
        assert!((ending(3) - sigmoid(FORESIGHT)).abs() < 1e-6 && (ending(7) - 0.5).abs() < 1e-6);
    }

    #[test]
    fn the_first_gold_string_of_each_right_answer_is_pulled_up() {
        let pulls = pulls([("in Rome, Rome", None), ("ROME", None)], false, [0.0; 2]);
        let pulled = (0..pulls.len()).filter(|&token| pulls[token].weight == 2.0);
        assert_eq!(pulled.collect::<Vec<_>>(), [3, 4, 5, 6, 14, 15, 16, 17]);
    }

    fn weights(pulls: Vec<Pull>) -> Vec<f32> {
        pulls.iter().map(|pull| pull.weight).collect()
    }

    #[test]
    fn what_follows_the_gold_string_or_a_wrong_sentence_does_not_count() {
        let found = weights(pulls([("Rome ok. More.", None), ("Ur. More.", Some(0..9))], false, [0.0; 2]));
        assert_eq!(found, [4.5, 4.5, 4.5, 4.5, 0.0, 0.0, 0.0, 0.0, 0.0, -0.5, -0.5, -0.5, 0.0]);
    }

    #[test]
    fn a_lead_in_earns_nothing_for_an_unsupported_sentence() {
        let found = weights(pulls([("S:\nAb", Some(3..5)), ("C", None)], true, [0.0; 2]));
        assert_eq!(found, [-0.5, -0.5, -0.5, -0.5, -0.5, 0.0, 0.5, 0.0]);
    }

    #[test]
    fn copied_tokens_pay_what_the_others_gain() {
        let found = weights(pulls([("xyzxyz a b c d", None), ("No", Some(0..2))], true, [0.0; 2]));
        assert_eq!(found[..14], [[1.0; 7], [0.0; 7]].concat());
    }

    #[test]
    fn answers_that_agree_teach_nothing() {
        for by_sentence in [false, true] {
            assert!(pulls([("a", None), ("b", None)], by_sentence, [0.0; 2]).is_empty());
        }
    }
}
