//! What a detector reads of a chunk. Profiles hold weights in this order, so it must not change.

use crate::HeadStats;

/// Keeps the log of an empty set's mass finite.
const FLOOR: f32 = 1e-4;

/// What the model showed as it predicted one token.
#[derive(Clone, Debug, Default)]
pub struct Reading {
    /// Layer-major.
    pub heads: Vec<HeadStats>,
    pub hidden: Vec<f32>,
    /// Of the token.
    pub logprob: f32,
}

/// Each set extends the one before it, so a detector's number of weights says which it reads.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    strum::Display,
    strum::EnumString,
    strum::VariantNames,
    strum::VariantArray,
)]
#[strum(serialize_all = "lowercase")]
pub enum Features {
    /// Each head's mean lookback ratio, as in the paper.
    Lookback,
    /// The logs of each head's mean sink mass, then of its context mass, then of its peak.
    Attention,
    /// The mean and the lowest log-probability.
    Logprobs,
    /// The mean hidden state, each token's scaled to a root mean square of 1.
    Hidden,
}

impl Features {
    /// `heads` counts those of all layers.
    pub fn len(self, heads: usize, hidden_size: usize) -> usize {
        match self {
            Self::Lookback => heads,
            Self::Attention => heads.saturating_mul(4),
            Self::Logprobs => Self::Attention.len(heads, 0).saturating_add(2),
            Self::Hidden => Self::Logprobs.len(heads, 0).saturating_add(hidden_size),
        }
    }

    pub fn of(self, chunk: &[Reading]) -> Vec<f32> {
        let mean = |len: usize, add: &dyn Fn(&Reading, &mut [f32])| {
            let mut sums = vec![0.0; len];
            chunk.iter().for_each(|reading| add(reading, &mut sums));
            sums.into_iter().map(|sum| sum / chunk.len() as f32)
        };
        let per_head = |of: fn(&HeadStats) -> f32| {
            mean(chunk[0].heads.len(), &|reading, sums| {
                sums.iter_mut().zip(&reading.heads).for_each(|(sum, head)| *sum += of(head));
            })
        };
        let mut features: Vec<_> = per_head(|head| head.lookback).collect();
        if self >= Self::Attention {
            let masses =
                [per_head(|head| head.sink), per_head(|head| head.context), per_head(|head| head.peak)];
            features.extend(masses.into_iter().flatten().map(|mass| (mass + FLOOR).ln()));
        }
        if self >= Self::Logprobs {
            features.extend(mean(1, &|reading, sum| sum[0] += reading.logprob));
            features.push(chunk.iter().map(|reading| reading.logprob).fold(0.0, f32::min));
        }
        if self >= Self::Hidden {
            features.extend(mean(chunk[0].hidden.len(), &|Reading { hidden, .. }, sums| {
                let factor =
                    (hidden.iter().map(|x| x * x).sum::<f32>() / hidden.len() as f32 + 1e-12).sqrt().recip();
                sums.iter_mut().zip(hidden).for_each(|(sum, x)| *sum += x * factor);
            }));
        }
        features
    }
}
