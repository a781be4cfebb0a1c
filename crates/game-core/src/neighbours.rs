//! A written response is there whole, so its chunks can be scored beside each other.
//!
//! The next chunk says most: it is the first to have read all of this one's tokens.

use crate::detector::logit;

/// The features that [`neighbourhoods`] gives each chunk.
pub const NEIGHBOURHOOD: usize = 4;

/// For each of a response's scores, as log-odds: itself, the one before, the one after, and the mean
/// of them all. At either end, a chunk stands in for its missing neighbour.
pub fn neighbourhoods(scores: impl IntoIterator<Item = f32>) -> Vec<[f32; NEIGHBOURHOOD]> {
    let logits: Vec<_> = scores.into_iter().map(logit).collect();
    let mean = logits.iter().sum::<f32>() / logits.len() as f32;
    let around = |(index, &own): (usize, &f32)| {
        [own, logits[index.saturating_sub(1)], *logits.get(index + 1).unwrap_or(&own), mean]
    };
    logits.iter().enumerate().map(around).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sigmoid;

    #[test]
    fn ends_stand_in_for_their_neighbours_and_certainty_stays_finite() {
        let found = neighbourhoods([1.0, -2.0, 4.0].map(sigmoid)).concat();
        let expected = [1.0, 1.0, -2.0, 1.0, -2.0, 1.0, 4.0, 1.0, 4.0, -2.0, 4.0, 1.0];
        assert!(found.iter().zip(expected).all(|(found, expected)| (found - expected).abs() < 1e-4));
        assert!(neighbourhoods([0.0, 1.0]).concat().iter().all(|x| x.is_finite()));
    }
}
