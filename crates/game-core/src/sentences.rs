//! Where sentences start and end.

use std::ops::{Range, RangeInclusive};

use unicode_segmentation::UnicodeSegmentation;

/// Those that usually come before a capital, where Unicode's rules would end a sentence.
const ABBREVIATIONS: [&str; 18] = [
    "Mr", "Mrs", "Ms", "Dr", "Prof", "St", "Mt", "Gen", "Gov", "Sen", "Rep", "Rev", "Lt", "Col", "Sgt",
    "Capt", "No", "vs",
];

/// The lengths of a line that was probably wrapped, in characters. Headings and fields are mostly shorter.
const WRAPPED: RangeInclusive<usize> = 40..=120;

/// A number alone marks an item of a list.
fn is_list_mark(text: &str) -> bool {
    text.strip_suffix(['.', ')']).is_some_and(|number| number.parse::<u8>().is_ok())
}

/// `text`, with spaces for the line breaks that only wrap a sentence. Offsets stay as they are.
fn unwrapped(text: &str) -> String {
    let (mut lines, mut out) = (text.split_inclusive('\n').peekable(), String::with_capacity(text.len()));
    while let Some(line) = lines.next() {
        let (words, next) = (line.trim_end(), lines.peek().map_or("", |next| next.trim()));
        let wraps = WRAPPED.contains(&words.chars().count())
            && words.ends_with(|c: char| c.is_alphanumeric() || ",;".contains(c))
            && next.chars().count() <= *WRAPPED.end()
            && next.split_whitespace().next().is_some_and(|word| {
                !word.starts_with(['-', '*', '•', '#', '|']) && !word.ends_with(':') && !is_list_mark(word)
            });
        if wraps {
            out += words;
            out.extend(std::iter::repeat_n(' ', line.len() - words.len()));
        } else {
            out += line;
        }
    }
    out
}

/// The byte ranges of `text`'s sentences, without the space around them.
pub fn sentences(text: &str) -> Vec<Range<usize>> {
    let (mut ranges, mut open) = (Vec::<Range<usize>>::new(), false);
    for (start, piece) in unwrapped(text).split_sentence_bound_indices() {
        let (sentence, end) = (piece.trim(), start + piece.trim_end().len());
        match ranges.last_mut() {
            _ if sentence.is_empty() => {}
            Some(last) if open => last.end = end,
            _ => ranges.push(end - sentence.len()..end),
        }
        open = !piece.contains('\n')
            && sentence.strip_suffix('.').is_some_and(|rest| {
                let word = rest.rsplit(|c: char| !c.is_alphanumeric()).next().unwrap_or_default();
                let is_initial = word.chars().count() == 1 && word.starts_with(char::is_uppercase);
                is_initial || ABBREVIATIONS.contains(&word) || is_list_mark(sentence)
            });
    }
    ranges
}

#[cfg(test)]
mod tests {
    #[test]
    fn titles_initials_and_list_marks_end_no_sentence() {
        let text =
            " Mr. Ito met J.K. Rowling in 2007. It cost 3.2 million!\r\n\r\n1. Plan B.\n2. 東京です。大阪🌍";
        let found: Vec<_> = super::sentences(text).into_iter().map(|range| &text[range]).collect();
        assert_eq!(
            found,
            [
                "Mr. Ito met J.K. Rowling in 2007.",
                "It cost 3.2 million!",
                "1. Plan B.",
                "2. 東京です。",
                "大阪🌍"
            ]
        );
    }

    #[test]
    fn a_wrapped_sentence_is_whole_and_headings_lists_and_fields_stay_apart() {
        let expected = [
            "Pool closure",
            "The council voted on Tuesday to close the café and\nMill Street pool for two years, at a cost of at least\n3.2 million.",
            "Engineers found that its roof had corroded\n  badly.",
            "- The swimming club will train in a nearby school",
            "- A bus will run twice a day to the coast and back",
            "2. Staff will be offered work at the town's library",
            "Question: When will the pool on Mill Street open\nagain?",
        ];
        for line_end in ["\n", "\r\n"] {
            let expected = expected.map(|sentence| sentence.replace('\n', line_end));
            let text = expected.join(line_end);
            assert_eq!(
                super::sentences(&text).into_iter().map(|range| &text[range]).collect::<Vec<_>>(),
                expected
            );
        }
    }
}
