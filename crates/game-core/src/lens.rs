//! Plain detector weights, as Lookback Lens publishes them, and their import.

use serde::Deserialize;

use crate::profile::from_json;
use crate::{Detector, HeadEdit, ModelId, Profile, ProfileError, SettingError, Settings};

/// A detector with no model attached. Unknown keys are refused, so that a misspelt `edit` is not lost.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Lens {
    pub weights: Vec<f32>,
    pub intercept: f32,
    pub threshold: f32,
    pub edit: Option<Vec<Vec<HeadEdit>>>,
}

impl Lens {
    pub fn from_json(text: &str) -> Result<Self, ProfileError> {
        from_json(&serde_json::from_str(text)?)
    }

    /// A profile with the paper's settings, which retries and flags under the lens's threshold.
    pub fn into_profile(self, model: ModelId, origin: String) -> Result<Profile, ProfileError> {
        SettingError::check("threshold", self.threshold, 0.0..=1.0)?;
        let heads = model.all_heads();
        if self.weights.len() != heads {
            let problem = format!(
                "has {} numbers, but needs one for each head of {}",
                self.weights.len(),
                model.shape()
            );
            return Err(SettingError::new("weights", problem).into());
        }
        let profile = Profile {
            origin,
            defaults: Settings { lambda: self.threshold, flag_below: self.threshold, ..Settings::PAPER },
            learned_edit: self.edit,
            ..Profile::new(model, Detector { weights: self.weights, intercept: self.intercept, answer: None })
        };
        profile.check()?;
        Ok(profile)
    }
}
