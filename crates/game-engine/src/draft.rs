//! Guesses at the next tokens. A guess is only ever checked, so it changes speed and never output.

use std::cmp::Reverse;

/// Of two equal matches, the better has more of the latest tokens among this many before it.
const NEARBY: usize = 8;

/// More tokens than this are seldom all right.
const MAX_DRAFT: usize = 12;

/// How often the token after a match is right, by its length from 1 up, in SmolLM2-360M's answers and summaries.
const HIT_RATES: [f32; 8] = [0.29, 0.5, 0.69, 0.7, 0.7, 0.76, 0.83, 0.83];

/// How often a greedy retry repeats the next token of the attempt before it.
const GREEDY_REPEAT_RATE: f32 = 0.93;
const SAMPLED_REPEAT_RATE: f32 = 0.65;

/// A token, and the chance that it is right if those before it are.
pub type Guess = (u32, f32);

/// What followed the longest earlier occurrence of the end of `tokens`. Grounded answers copy.
pub fn from_context(tokens: &[u32]) -> Vec<Guess> {
    let matched = |end: usize| {
        tokens[..end]
            .iter()
            .rev()
            .zip(tokens.iter().rev())
            .take(3 * HIT_RATES.len())
            .take_while(|(a, b)| a == b)
            .count()
    };
    let before = |end: usize| &tokens[end.saturating_sub(NEARBY)..end];
    let alike = |end: usize| before(end).iter().filter(|token| before(tokens.len()).contains(token)).count();
    let ends = (1..tokens.len()).filter(|&end| tokens.last() == Some(&tokens[end - 1]));
    let Some((len, _, Reverse(end))) = ends.map(|end| (matched(end), alike(end), Reverse(end))).max() else {
        return Vec::new();
    };
    // Running into the end means that the text repeats, so the guess does too.
    let following = tokens[end..].iter().cycle().take(MAX_DRAFT);
    following.zip(len..).map(|(&token, len)| (token, HIT_RATES[len.min(HIT_RATES.len()) - 1])).collect()
}

/// The rest of another attempt, for one that has matched it so far.
pub fn from_attempt(rest: &[u32], greedy: bool) -> Vec<Guess> {
    rest.iter().map(|&token| (token, if greedy { GREEDY_REPEAT_RATE } else { SAMPLED_REPEAT_RATE })).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn guessed(tokens: &[u32]) -> Vec<u32> {
        from_context(tokens).into_iter().take(3).map(|(token, _)| token).collect()
    }

    #[test]
    fn the_longest_match_wins() {
        assert_eq!(guessed(&[1, 2, 3, 4, 5, 9, 2, 7, 7, 1, 2]), [3, 4, 5]);
    }

    #[test]
    fn a_tie_goes_to_the_match_among_similar_tokens() {
        let unrelated = Vec::from_iter(20..30);
        assert_eq!(
            guessed(
                &[
                    &[2, 3, 4][..],
                    &unrelated,
                    &[8, 9, 2, 5, 6, 7],
                    &[40, 41, 42, 43, 44, 45, 46, 47, 8, 1, 2]
                ]
                .concat()
            ),
            [5, 6, 7]
        );
    }

    #[test]
    fn a_new_token_gives_no_guess() {
        assert!(guessed(&[1, 2, 3]).is_empty());
        assert!(guessed(&[1]).is_empty());
    }
}
