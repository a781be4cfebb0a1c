//! A running estimate of what a step costs, which sizes prefill pieces and drafts.
//!
//! Work is counted in rows: 1 is a prompt token at position 0.

use std::ops::RangeInclusive;
use std::time::Duration;

use game_model::Config;

/// Seconds per step beside running streams, so that a chunk of eight arrives within a second.
const SHARED_STEP: f32 = 0.08;
/// With none, a step still ends soon enough to see new requests and hang-ups.
const LONE_STEP: f32 = 0.7;
/// The weight of a new measurement.
const SMOOTHING: f32 = 0.2;

pub struct Pace {
    per_key: f32,
    per_pick: f32,
    max_keys: usize,
    seconds_per_row: f32,
    /// The time to read the weights once, in rows. Smaller steps cost about the same.
    ridge: f32,
    ridge_range: RangeInclusive<f32>,
    /// Past this, larger products are no faster.
    max_work: f32,
}

impl Pace {
    /// Starts from a guess, which the first steps correct.
    pub fn cpu(config: &Config, threads: usize) -> Self {
        let geometry = &config.geometry;
        let parameters = config.layer_parameters() as f32;
        Self {
            // Attention runs in f32, at about 0.4 of the products' rate.
            per_key: 5.0 * (geometry.layers() * geometry.heads * geometry.head_dim) as f32 / parameters,
            per_pick: (config.vocab_size * config.hidden_size) as f32 / parameters,
            max_keys: geometry.windows.iter().map(|window| window.unwrap_or(usize::MAX)).max().unwrap_or(0),
            seconds_per_row: parameters / (6e10 * threads as f32),
            ridge: 10.0,
            ridge_range: 3.0..=64.0,
            max_work: 384.0,
        }
    }

    /// The guess is from an A100's data sheet: two thirds of 312 TFLOP/s, against 2 TB/s.
    #[cfg(feature = "cuda")]
    pub fn gpu(config: &Config) -> Self {
        Self {
            seconds_per_row: config.layer_parameters() as f32 / 1e14,
            ridge: 100.0,
            // A small model's step is bound by its launches, which puts its ridge high.
            ridge_range: 32.0..=512.0,
            max_work: 2048.0,
            ..Self::cpu(config, 1)
        }
    }

    #[cfg(feature = "cuda")]
    pub fn max_work(&self) -> usize {
        self.max_work as usize
    }

    pub fn work(&self, position: usize, picks: bool) -> f32 {
        1.0 + self.per_key * position.min(self.max_keys) as f32 + if picks { self.per_pick } else { 0.0 }
    }

    /// A step's time in rows: the larger of its work and the ridge, with the corner rounded.
    pub fn time(&self, work: f32) -> f32 {
        (work.powi(3) + self.ridge.powi(3)).cbrt()
    }

    /// How much prefill to add to a step that already has this much decoding.
    pub fn prefill_budget(&self, decoding: f32) -> f32 {
        let seconds = if decoding > 0.0 { SHARED_STEP } else { LONE_STEP };
        let step = (seconds / self.seconds_per_row).max(2.5 * self.ridge).min(self.max_work);
        (step - decoding).max(step / 2.0)
    }

    pub fn record(&mut self, work: f32, elapsed: Duration) {
        // One slow step, as when the process was descheduled, must not move an estimate far.
        let blend = |old: f32, new: f32| old + SMOOTHING * (new.min(2.0 * old) - old);
        let seconds = elapsed.as_secs_f32();
        if work > 2.0 * self.ridge {
            self.seconds_per_row = blend(self.seconds_per_row, seconds / self.time(work));
        } else if work < self.ridge {
            self.ridge = blend(self.ridge, self.ridge * seconds / self.seconds_per_row / self.time(work))
                .clamp(*self.ridge_range.start(), *self.ridge_range.end());
        }
    }
}
