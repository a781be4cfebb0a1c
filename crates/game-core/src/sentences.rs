//! Where sentences start and end.

use std::ops::Range;

use unicode_segmentation::UnicodeSegmentation;

/// Those that usually come before a capital, where Unicode's rules would end a sentence.
const ABBREVIATIONS: [&str; 18] = [
    "Mr", "Mrs", "Ms", "Dr", "Prof", "St", "Mt", "Gen", "Gov", "Sen", "Rep", "Rev", "Lt", "Col", "Sgt",
    "Capt", "No", "vs",
];

/// The byte ranges of `text`'s sentences, without the space around them.
pub fn sentences(text: &str) -> Vec<Range<usize>> {
    let (mut ranges, mut open) = (Vec::<Range<usize>>::new(), false);
    for (start, piece) in text.split_sentence_bound_indices() {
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
                // A number alone marks an item of a list.
                is_initial || ABBREVIATIONS.contains(&word) || rest.parse::<u8>().is_ok()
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
}
