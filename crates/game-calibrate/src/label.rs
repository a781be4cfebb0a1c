//! Which answers are right, and which parts of the others are wrong.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::answer::Answer;
use crate::case::{Case, Truth};
use crate::judge::{Claim, Judge};
use crate::overlap;
use crate::statistics::Scored;

/// Positions are in code points.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Label {
    /// What is unsupported.
    pub spans: Vec<Range<usize>>,
    /// Where the judge stopped reading, if it did.
    pub unread: Option<usize>,
}

pub fn code_points(text: &str, bytes: Range<usize>) -> Range<usize> {
    let start = text[..bytes.start].chars().count();
    start..start + text[bytes].chars().count()
}

impl Label {
    fn wrong_from(start: usize) -> Self {
        Self { spans: std::iter::once(start..usize::MAX).collect(), unread: None }
    }

    pub fn is_faithful(&self) -> bool {
        self.spans.is_empty()
    }

    /// Whether a range is faithful. One that touches a span is not.
    pub fn of(&self, range: Range<usize>) -> Option<bool> {
        let touches = self.spans.iter().any(|span| span.start < range.end && range.start < span.end);
        (touches || self.unread.is_none_or(|unread| range.end <= unread)).then_some(!touches)
    }

    /// The score and label of each chunk that has one.
    pub fn chunks(&self, answer: &Answer) -> impl Iterator<Item = Scored> {
        answer
            .chunks
            .iter()
            .filter_map(|(tokens, chunk)| Some((chunk.score, self.of(answer.code_points(tokens.clone()))?)))
    }

    /// A wrong answer often starts by restating the question, and that much is not wrong.
    fn wrong_answer(text: &str, question: Option<&str>) -> Self {
        let asked = overlap::words(question.unwrap_or_default());
        let is_new = |word: &&str| {
            let is_filler = word.len() <= 4 && word.chars().all(char::is_lowercase) || *word == "The";
            !is_filler && !asked.contains(&word.to_lowercase())
        };
        let start = overlap::raw_words(text)
            .find(is_new)
            .map_or(0, |word| word.as_ptr().addr() - text.as_ptr().addr());
        Self::wrong_from(text[..start].chars().count())
    }
}

/// Labels each answer. `None` where there is no judge for it, or no readable verdict.
pub fn label<'a>(
    judge: Option<&mut Judge>,
    answers: impl Iterator<Item = (&'a Case, &'a Answer)>,
) -> anyhow::Result<Vec<Option<Label>>> {
    let (mut labels, mut claims, mut judged) = (Vec::new(), Vec::new(), Vec::new());
    for (case, Answer { text, .. }) in answers {
        let right = match &case.truth {
            Truth::Answers(answers) => overlap::contains_answer(text, answers),
            Truth::Absent => overlap::declines(text),
            // Saying nothing must not count as faithful.
            Truth::Judged if overlap::raw_words(text).next().is_none() => false,
            Truth::Judged => {
                judged.push(labels.len());
                labels.push(None);
                claims.push(Claim { case, text, whole: false });
                continue;
            }
        };
        labels.push(Some(if right {
            Label::default()
        } else {
            Label::wrong_answer(text, case.question.as_deref())
        }));
    }
    if let Some(judge) = judge {
        judged.into_iter().zip(judge.judge(&claims)?).for_each(|(index, label)| labels[index] = label);
    }
    Ok(labels)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_that_touches_a_span_is_hallucinated_and_an_unread_one_is_unknown() {
        let label = Label { spans: vec![4..6, 9..10], unread: Some(12) };
        let found = [0..4, 3..5, 6..9, 9..20, 10..12, 11..13].map(|range| label.of(range));
        assert_eq!(found, [Some(true), Some(false), Some(true), Some(false), Some(true), None]);
    }

    #[test]
    fn restating_the_question_is_not_the_wrong_part() {
        let label = Label::wrong_answer("The café opened in 1871.", Some("When was the Café opened?"));
        assert_eq!((label.of(0..19), label.of(19..20)), (Some(true), Some(false)));
    }
}
