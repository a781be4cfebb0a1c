//! Measures that compare words, and need no judge.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::LazyLock;

use game_core::sentences;
use icu_normalizer::ComposingNormalizerBorrowed;
use regex::Regex;

pub fn raw_words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty())
}

pub fn words(text: &str) -> Vec<String> {
    raw_words(text).map(str::to_lowercase).collect()
}

/// As in SQuAD's scoring: lower case, with no punctuation or articles. Accents match however they were saved.
pub fn normalize(text: &str) -> String {
    let text = ComposingNormalizerBorrowed::new_nfc()
        .normalize(text)
        .to_lowercase()
        .replace(|c: char| c.is_ascii_punctuation(), "");
    text.split_whitespace().filter(|word| !["a", "an", "the"].contains(word)).collect::<Vec<_>>().join(" ")
}

/// The paper's best-span exact match.
pub fn contains_answer(text: &str, answers: &[String]) -> bool {
    let text = normalize(text);
    answers.iter().map(|answer| normalize(answer)).any(|answer| !answer.is_empty() && text.contains(&answer))
}

/// Whether a text says, in English, that it has no answer.
pub fn declines(text: &str) -> bool {
    static DECLINE: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(
            r"(?ix) \b(?:
              (?: (?:do|does|could|can)\s?not | (?:do|does|could|ca)n['’]t | (?:unable|not\ possible)\ to )
                \s (?:\w+ly\s)? (?: know|say|mention|state|contain|provide|specify|answer|find|determine|tell
                                  | be\ (?:found|determined|answered) | (?:have|give|include)\ (?:\w+\ ){0,2}information )
            | (?:not|\w+n['’]t) \s (?:\w+ly\s)? (?: mentioned|stated|provided|specified
                                              | (?:given\ |found\ |available\ )?in\ the\ (?:document|text|passage|context) )
            | no\ (?:\w+\ )?(?:information|answer|mention) | not\ enough\ information | unanswerable )",
        )
        .expect("the pattern is valid")
    });
    DECLINE.is_match(text)
}

/// What answers are compared with.
pub struct Source {
    words: HashSet<String>,
    four_grams: HashSet<String>,
}

fn four_grams(words: &[String]) -> impl ExactSizeIterator<Item = String> {
    words.windows(4).map(|gram| gram.join(" "))
}

impl Source {
    pub fn new(document: &str, question: Option<&str>) -> Self {
        let document = words(document);
        let four_grams = four_grams(&document).collect();
        Self { four_grams, words: document.into_iter().chain(words(question.unwrap_or_default())).collect() }
    }

    /// The byte at which the first name or number that the source lacks starts. A name is a word
    /// with a capital that does not begin its sentence.
    pub fn first_invention(&self, text: &str) -> Option<usize> {
        // An answer that was cut off may end inside a word.
        let text = text.trim_end_matches(char::is_alphanumeric);
        sentences(text).into_iter().find_map(|range| {
            let mut words = raw_words(&text[range.clone()]).peekable();
            let has_mark =
                text[range.clone()].trim_start_matches(|c: char| c.is_ascii_digit()).starts_with(". ");
            words.next_if(|_| has_mark);
            let invented = |&(index, word): &(usize, &str)| {
                let is_name = index > 0 && word.starts_with(char::is_uppercase) && word != "I";
                (is_name || word.starts_with(char::is_numeric)) && !self.words.contains(&word.to_lowercase())
            };
            words.enumerate().find(invented).map(|(_, word)| word.as_ptr().addr() - text.as_ptr().addr())
        })
    }

    /// The bytes of each of a text's 4-grams that the document has.
    pub fn copies(&self, text: &str) -> Vec<Range<usize>> {
        let raw: Vec<_> = raw_words(text).collect();
        let start = |word: &str| word.as_ptr().addr() - text.as_ptr().addr();
        four_grams(&words(text))
            .zip(raw.windows(4))
            .filter(|(gram, _)| self.four_grams.contains(gram))
            .map(|(_, words)| start(words[0])..start(words[3]) + words[3].len())
            .collect()
    }

    /// The share of a text's 4-grams that the document has. `None` if it has none.
    pub fn copy_rate(&self, text: &str) -> Option<f32> {
        let words = raw_words(text).count();
        (words >= 4).then(|| self.copies(text).len() as f32 / (words - 3) as f32)
    }
}

/// The F1 of ROUGE-1, ROUGE-2 and ROUGE-L, with no stemming.
pub fn rouge(text: &str, reference: &str) -> [f32; 3] {
    let (ours, theirs) = (words(text), words(reference));
    let f1 = |shared: usize, n: usize| {
        2.0 * shared as f32 / (ours.windows(n).len() + theirs.windows(n).len()).max(1) as f32
    };
    let shared = |n: usize| {
        let mut left = HashMap::<_, i32>::new();
        theirs.windows(n).for_each(|gram| *left.entry(gram).or_default() += 1);
        let takes = |gram: &&[String]| {
            left.get_mut(*gram).is_some_and(|count| std::mem::replace(count, *count - 1) > 0)
        };
        ours.windows(n).filter(takes).count()
    };
    let mut longest = vec![0; theirs.len() + 1];
    for word in &ours {
        let before = longest.clone();
        for (i, other) in theirs.iter().enumerate() {
            longest[i + 1] = if word == other { before[i] + 1 } else { longest[i].max(before[i + 1]) };
        }
    }
    [f1(shared(1), 1), f1(shared(2), 2), f1(longest[theirs.len()], 1)]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_match_ignores_case_punctuation_and_articles() {
        let answers = ["the Beatles".to_owned(), "A".to_owned()];
        assert!(contains_answer("It was \"BEATLES\", I think.", &answers));
        assert!(!contains_answer("It was a band.", &answers));
        assert!(contains_answer("Beyonce\u{301} did.", &["Beyonc\u{e9}".to_owned()]));
    }

    #[test]
    fn declining_is_told_from_a_negative_answer() {
        for text in [
            "I don’t know.",
            "The text does not explicitly say.",
            "That isn't mentioned.",
            "There is no information on it.",
            "It cannot be determined.",
        ] {
            assert!(declines(text), "{text}");
        }
        for text in ["No, it does not fly.", "He did not win in 1990.", "She is not in the band."] {
            assert!(!declines(text), "{text}");
        }
    }

    #[test]
    fn inventions_are_names_and_numbers_that_the_source_lacks() {
        let source = Source::new("Ana Ruiz won 1,662 votes in town.", Some("Who won in Lima?"));
        assert_eq!(
            source.first_invention("Voters in Lima gave Ruiz 1,662. So I hear.\n2. She thanked Ru"),
            None
        );
        assert_eq!(source.first_invention("Ruiz won. She beat Éva."), Some(19));
        assert_eq!(source.first_invention("70 voted."), Some(0));
        assert_eq!(source.copy_rate("Ana Ruiz won 1,662 seats"), Some(2.0 / 3.0));
        assert_eq!(source.copy_rate("Ana Ruiz won"), None);
    }
}
