//! Picks the heads whose attention best says which sentence a chunk came from.
//!
//! No one labels sources. A chunk that completes a gold answer came from a sentence that holds it, one
//! that shares rare words with a single sentence came from that, and any other came from the document.

use std::collections::HashSet;
use std::ops::Range;

use game_engine::{Prompt, Source, Span};
use serde::{Deserialize, Serialize};

use crate::answer::Answer;
use crate::case::{Case, Truth};
use crate::overlap::{contains_answer, words};
use crate::statistics::mean;

/// More add little, and on a GPU each may cost a launch.
const MAX_HEADS: usize = 8;
/// The weight of a chunk of which it is known only that it came from the document.
const VAGUE: f32 = 0.25;
/// Added to a share before its log is taken, so that a few wrong labels decide nothing.
const FLOOR: f32 = 0.05;

/// One chunk. Masses are by head.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Example {
    /// On the sentences that it came from, and on every sentence of the prompt, the question's included.
    right: Vec<f32>,
    all: Vec<f32>,
    /// Whether `right` is narrower than the whole document.
    exact: bool,
}

fn text_of(prompt: &Prompt, Span { message, start, end }: Span) -> String {
    let text = match (prompt, message) {
        (Prompt::Chat { messages, .. }, Some(index)) => &messages[index].content,
        (Prompt::Text(text), _) => text,
        _ => unreachable!("a row's prompt is text or chat"),
    };
    text.chars().skip(start).take(end - start).collect()
}

struct Sentence {
    span: Span,
    text: String,
    words: HashSet<String>,
}

/// The one sentence that has most of the chunk's words, rare ones counting more, if it stands out.
fn lexical_match<'a>(chunk: &str, asked: &[String], sentences: &'a [Sentence]) -> Option<&'a Sentence> {
    let mut scores = vec![0.0; sentences.len()];
    for word in words(chunk).iter().filter(|word| !asked.contains(word)) {
        let holders: Vec<_> =
            (0..sentences.len()).filter(|&index| sentences[index].words.contains(word)).collect();
        holders.iter().for_each(|&index| scores[index] += (holders.len() as f32).powi(-2));
    }
    let best = (0..scores.len()).max_by(|&a, &b| scores[a].total_cmp(&scores[b]))?;
    let stands_out = |index| index == best || scores[best] >= 2.0 * scores[index];
    (scores[best] >= 1.5 && (0..scores.len()).all(stands_out)).then_some(&sentences[best])
}

/// The answer's chunks must list every sentence, with each head's mass.
pub fn examples(case: &Case, answer: &Answer) -> Vec<Example> {
    let listed = answer.chunks.iter().filter_map(|(tokens, chunk)| Some((tokens, chunk.sources.as_ref()?)));
    let sentence = |source: &Source| {
        let text = text_of(&case.request.prompts[0], source.span);
        // The first may start with a label, such as "Context: ".
        let given = case.document.contains(text.split_once(": ").map_or(&*text, |(_, rest)| rest));
        given.then(|| Sentence { span: source.span, words: words(&text).into_iter().collect(), text })
    };
    let document: Vec<_> =
        listed.clone().take(1).flat_map(|(_, sources)| sources).filter_map(sentence).collect();
    let asked = words(case.question.as_deref().unwrap_or_default());
    let gold = if let Truth::Answers(gold) = &case.truth { &gold[..] } else { &[] };
    let gold_end = answer.gold_tokens(gold).map(|tokens| tokens.end - 1);

    let example = |(tokens, sources): (&Range<usize>, &Vec<Source>)| {
        let right: Vec<_> = match gold_end.filter(|end| tokens.contains(end)) {
            Some(_) => document.iter().filter(|sentence| contains_answer(&sentence.text, gold)).collect(),
            None => Vec::from_iter(lexical_match(&answer.text_of(tokens.clone()), &asked, &document)),
        };
        let exact = !right.is_empty();
        let right = if exact { right } else { document.iter().collect() };
        let sum = |keep: &dyn Fn(&Source) -> bool| {
            let masses =
                sources.iter().filter(|source| keep(source)).filter_map(|source| source.heads.clone());
            masses.reduce(|sum, masses| sum.iter().zip(masses).map(|(a, b)| a + b).collect())
        };
        let right = sum(&|source| right.iter().any(|sentence| sentence.span == source.span))?;
        Some(Example { right, all: sum(&|_| true)?, exact })
    };
    listed.filter_map(example).collect()
}

impl Example {
    /// The share of these heads' attention that is in the right place.
    fn share(&self, heads: &[usize]) -> f32 {
        let sum = |masses: &[f32]| heads.iter().map(|&head| masses[head]).sum::<f32>();
        sum(&self.right) / sum(&self.all).max(f32::MIN_POSITIVE)
    }
}

/// Adds the head that helps most, for as long as one does. They come back ascending.
pub fn choose(examples: &[Example]) -> Vec<usize> {
    let merit = |heads: &[usize]| {
        let term =
            |example: &Example| (example.share(heads) + FLOOR).ln() * if example.exact { 1.0 } else { VAGUE };
        examples.iter().map(term).sum::<f32>()
    };
    let (count, mut chosen, mut best) =
        (examples.first().map_or(0, |example| example.all.len()), Vec::new(), f32::MIN);
    while chosen.len() < MAX_HEADS {
        let others = (0..count).filter(|head| !chosen.contains(head));
        let next = others
            .map(|head| (merit(&[&chosen[..], &[head]].concat()), head))
            .max_by(|a, b| a.0.total_cmp(&b.0));
        let Some((merit, head)) = next.filter(|(merit, _)| *merit > best) else { break };
        best = merit;
        chosen.push(head);
    }
    chosen.sort_unstable();
    chosen
}

/// Over chunks whose source is known, the mean share of the heads' attention that is on it.
pub fn share_on_source(examples: &[Example], heads: &[usize]) -> Option<f32> {
    mean(examples.iter().filter(|example| example.exact).map(|example| example.share(heads)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn heads_that_complete_each_other_are_chosen_and_one_that_looks_elsewhere_is_not() {
        // Head 0 spreads its attention. Heads 1 and 3 each wake for half of the chunks. Head 2 reads the question.
        let example = |awake: usize| {
            let (mut right, mut all) = (vec![0.1, 0.0, 0.0, 0.0], vec![1.0, 0.01, 1.0, 0.01]);
            (right[awake], all[awake]) = (0.9, 1.0);
            Example { right, all, exact: true }
        };
        assert_eq!(choose(&[1, 3, 1, 3].map(example)), [1, 3]);
    }

    #[test]
    fn only_rare_words_that_the_question_lacks_name_a_sentence() {
        let sentences = ["The pool shut in 1998.", "The lido opened in May."].map(|text| Sentence {
            span: Span { message: None, start: 0, end: 0 },
            text: text.into(),
            words: words(text).into_iter().collect(),
        });
        let found =
            |chunk, asked| lexical_match(chunk, &words(asked), &sentences).map(|sentence| &*sentence.text);
        assert_eq!(found("it shut in 1998", ""), Some("The pool shut in 1998."));
        assert_eq!(
            [found("in the", ""), found("pool shut, lido opened", ""), found("the pool shut", "pool shut?")],
            [None; 3]
        );
    }
}
