//! The loop's settings: a profile's defaults, and a request's changes to them.

use std::fmt::Display;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

/// How chunks are drawn and retried.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
    strum::VariantNames,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Mode {
    /// Plain decoding, with no scores.
    Off,
    /// Plain decoding, scored.
    Detect,
    /// GAME: a chunk that scores under λ is written again under an edit.
    Edit,
    /// Every chunk is written under the edit.
    Steer,
    /// Lookback Lens: the best of several samples.
    Resample,
}

/// What fills an edit's columns.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
    strum::VariantNames,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Prior {
    /// A bias of `1/i` on the key at position `i`.
    Decay,
    /// The same bias on every context key.
    Uniform,
    /// The profile's learned edit.
    Learned,
}

/// What happens to a chunk that scores under `flag_below`.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
    strum::VariantNames,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum OnFlag {
    /// It is delivered, marked as flagged.
    Report,
    /// It is withheld, and the answer ends.
    Stop,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    pub mode: Mode,
    pub prior: Prior,
    /// Whether each head's edit follows the detector's gradient, or is positive everywhere.
    pub direction: bool,
    /// The edit's strength.
    pub eta: f32,
    /// A chunk that scores under this is worth a retry.
    pub lambda: f32,
    /// A head whose gradient is smaller than this is left alone.
    pub epsilon: f32,
    pub chunk_size: usize,
    pub max_attempts: usize,
    /// A chunk that scores under this is worth a reader's doubt.
    pub flag_below: f32,
    pub on_flag: OnFlag,
}

/// A request's changes to the default [`Settings`].
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Overrides {
    pub mode: Option<Mode>,
    pub prior: Option<Prior>,
    pub direction: Option<bool>,
    pub eta: Option<f32>,
    pub lambda: Option<f32>,
    pub epsilon: Option<f32>,
    pub chunk_size: Option<usize>,
    pub max_attempts: Option<usize>,
    pub flag_below: Option<f32>,
    pub on_flag: Option<OnFlag>,
}

/// The settings that name one exact edit.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct EditKey {
    pub prior: Prior,
    pub direction: bool,
    /// The strength applied, which for attempt `k` of mode `edit` is `η·k/2`.
    pub eta: f32,
    pub epsilon: f32,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{name} {problem}")]
pub struct SettingError {
    pub name: &'static str,
    pub problem: String,
}

impl SettingError {
    pub fn new(name: &'static str, problem: impl Into<String>) -> Self {
        Self { name, problem: problem.into() }
    }

    /// Fails unless `value` is in `range`, which a NaN never is.
    pub fn check<T: PartialOrd + Display>(
        name: &'static str,
        value: T,
        range: RangeInclusive<T>,
    ) -> Result<(), Self> {
        if range.contains(&value) {
            return Ok(());
        }
        Err(Self::new(name, format!("must be between {} and {}, not {value}", range.start(), range.end())))
    }
}

impl Settings {
    pub const MAX_CHUNK_SIZE: usize = 256;

    /// The paper's settings.
    pub const PAPER: Self = Self {
        mode: Mode::Edit,
        prior: Prior::Decay,
        direction: true,
        eta: 1.0,
        lambda: 0.9,
        epsilon: 1e-4,
        chunk_size: 8,
        max_attempts: 2,
        flag_below: 0.9,
        on_flag: OnFlag::Report,
    };

    /// These settings with a request's changes, checked.
    pub fn with(self, changes: &Overrides) -> Result<Self, SettingError> {
        let settings = Self {
            mode: changes.mode.unwrap_or(self.mode),
            prior: changes.prior.unwrap_or(self.prior),
            direction: changes.direction.unwrap_or(self.direction),
            eta: changes.eta.unwrap_or(self.eta),
            lambda: changes.lambda.unwrap_or(self.lambda),
            epsilon: changes.epsilon.unwrap_or(self.epsilon),
            chunk_size: changes.chunk_size.unwrap_or(self.chunk_size),
            max_attempts: changes.max_attempts.unwrap_or(self.max_attempts),
            flag_below: changes.flag_below.unwrap_or(self.flag_below),
            on_flag: changes.on_flag.unwrap_or(self.on_flag),
        };
        settings.check()?;
        if settings.mode == Mode::Off && changes.on_flag == Some(OnFlag::Stop) {
            return Err(SettingError::new("on_flag", "cannot be \"stop\" in mode off, which scores nothing"));
        }
        Ok(settings)
    }

    pub fn to_json(&self) -> serde_json::Map<String, serde_json::Value> {
        // Through text, since `to_value` would widen 0.7 to 0.699999988079071.
        serde_json::to_string(self)
            .and_then(|text| serde_json::from_str(&text))
            .expect("settings are an object")
    }

    pub(crate) fn check(&self) -> Result<(), SettingError> {
        SettingError::check("eta", self.eta, 0.0..=10.0)?;
        SettingError::check("lambda", self.lambda, 0.0..=1.0)?;
        SettingError::check("flag_below", self.flag_below, 0.0..=1.0)?;
        SettingError::check("epsilon", self.epsilon, 0.0..=f32::INFINITY)?;
        SettingError::check("chunk_size", self.chunk_size, 1..=Self::MAX_CHUNK_SIZE)?;
        SettingError::check("max_attempts", self.max_attempts, 1..=16)
    }

    /// The most attempts that a chunk may take.
    pub fn attempts(&self) -> usize {
        if matches!(self.mode, Mode::Off | Mode::Detect) { 1 } else { self.max_attempts }
    }

    pub fn edit_key(&self, eta: f32) -> EditKey {
        EditKey { prior: self.prior, direction: self.direction, eta, epsilon: self.epsilon }
    }
}
