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
/// Added to the log-odds of stopping before an unsupported sentence, and taken from them before a supported one.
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
    /// Each sentence's tokens, and whether it is supported. A fragment that was cut off says little,
    /// so it is left out unless it is all there is.
    fn sentences(&self) -> Vec<(Range<usize>, Option<bool>)> {
        let (Answer { text, cut_off, .. }, mut found) = (self.answer, Vec::<(Range<usize>, _)>::new());
        for range in sentences(text).into_iter().map(|bytes| code_points(text, bytes)) {
            let start = found.last().map_or(0, |(tokens, _)| tokens.end);
            found.push((start..self.answer.tokens_before(range.end), self.label.of(range)));
        }
        found.truncate(found.len().saturating_sub(usize::from(*cut_off)).max(1));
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
    /// Each is a response, and its tokens that are a gold answer.
    golds: Vec<(usize, Range<usize>)>,
    weights: Weights,
}

impl Objective {
    /// Compares whole answers. It is empty if they agree, and there are no gold tokens to pull on.
    pub fn by_answer(candidates: &[Candidate], prices: Prices, weights: Weights) -> Self {
        let gold = |(response, Candidate { answer, case, .. }): (usize, &Candidate)| match &case.truth {
            Truth::Answers(answers) if weights.gold > 0.0 => Some((response, answer.gold_tokens(answers)?)),
            _ => None,
        };
        let golds: Vec<_> = candidates.iter().enumerate().filter_map(gold).collect();
        if golds.is_empty()
            && candidates.iter().all(|other| other.measures.right == candidates[0].measures.right)
        {
            return Self { weights, ..Self::default() };
        }
        let (mut objective, mut rewards) = (Self { golds, weights, ..Self::default() }, Vec::new());
        for (response, Candidate { answer, measures, .. }) in candidates.iter().enumerate() {
            let cost = prices.of_length(measures) + prices.of_copying(measures.copied);
            rewards.push((response, 0..answer.tokens.len(), f32::from(measures.right) - cost));
            objective.responses.push(answer.ids());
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
            let (sentences, mut ids) = (candidate.sentences(), candidate.answer.ids());
            let mut end = 0;
            for (index, (tokens, supported)) in sentences.iter().enumerate() {
                let Some(supported) = *supported else { break };
                let copied = candidate.case.source.copy_rate(&candidate.answer.text_of(tokens.clone()));
                let reward = f32::from(supported) - prices.of_copying(copied.unwrap_or(0.0));
                groups[index.min(1)].push((response, tokens.clone(), reward));
                let next = sentences.get(index + 1).and_then(|next| next.1);
                let foresight = next.map_or(0.0, |supported| if supported { -FORESIGHT } else { FORESIGHT });
                objective.stops.push(Stop {
                    response,
                    token: tokens.end,
                    shift: prices.stopping + foresight,
                });
                (end, seen[usize::from(supported)]) = (tokens.end, true);
            }
            ids.truncate(end + 1);
            objective.responses.push(ids);
        }
        groups.into_iter().enumerate().for_each(|(group, rewards)| objective.compare(group, rewards));
        if seen == [true; 2] { objective } else { Self { weights, ..Self::default() } }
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
        for (response, tokens) in &self.golds {
            let weight = self.weights.gold / self.golds.len() as f32;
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
            source: Source::new("", None),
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
        let objective = compare(&candidates, Prices::default(), Weights { gold: 4.0, ..Weights::default() });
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
        let expected = [1.0, 1.0, -1.0, -1.0].map(|sign| sign * sigmoid(-BETA * 4.0));
        assert!(
            pulls.iter().zip(expected).all(|(pull, weight)| (pull.weight - weight).abs() < 1e-6),
            "{pulls:?}"
        );
    }

    #[test]
    fn a_supported_sentence_gains_in_a_summary_that_fails_and_should_have_ended_there() {
        let pulls = pulls([("Ab. Cd.", Some(4..7)), ("Gh.", Some(0..3))], true, [0.0; 2]);
        let weights: Vec<_> = pulls.iter().map(|pull| pull.weight).collect();
        assert_eq!(weights, [0.5, 0.5, 0.5, 0.0, 0.0, 0.0, 0.0, 0.0, -0.5, -0.5, -0.5, 0.0]);
        let ending = |token: usize| pulls[token].anchor.last().unwrap().1.exp();
        assert!((ending(3) - sigmoid(FORESIGHT)).abs() < 1e-6 && (ending(7) - 0.5).abs() < 1e-6);
    }

    #[test]
    fn the_first_gold_string_of_each_right_answer_is_pulled_up() {
        let pulls = pulls([("in Rome, Rome", None), ("ROME", None)], false, [0.0; 2]);
        let pulled = (0..pulls.len()).filter(|&token| pulls[token].weight == 2.0);
        assert_eq!(pulled.collect::<Vec<_>>(), [3, 4, 5, 6, 14, 15, 16, 17]);
    }

    #[test]
    fn answers_that_agree_teach_nothing() {
        for by_sentence in [false, true] {
            assert!(pulls([("a", None), ("b", None)], by_sentence, [0.0; 2]).is_empty());
        }
    }
}
