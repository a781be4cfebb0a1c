//! The profile: all that the loop needs to know about one model. `docs/profiles.md` has the format.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Detector, Edit, EditKey, HeadEdit, Prior, SettingError, Settings};

/// Scores are a few tens at most, so a larger edit is a mistake in the file.
const MAX_EDIT: f32 = 100.0;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Profile {
    pub format: u32,
    pub model: ModelId,
    /// How the profile was made, in words.
    pub origin: String,
    /// Figures measured when it was made, by name.
    pub results: BTreeMap<String, f64>,
    pub defaults: Settings,
    /// Used where a mode must sample and the request is greedy.
    pub retry_temperature: f32,
    /// Fitted on unedited attention.
    pub detector: Detector,
    pub edited_detectors: Vec<EditedDetector>,
    /// Indexed by layer, then by query head.
    pub learned_edit: Option<Vec<Vec<HeadEdit>>>,
}

/// A detector fitted under one exact edit.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct EditedDetector {
    pub edit: EditKey,
    pub detector: Detector,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ModelId {
    pub name: String,
    pub layers: usize,
    pub heads: usize,
    pub fingerprint: Fingerprint,
}

/// Hashes that tell apart models of one shape. A part is absent where the model's folder lacked it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Fingerprint {
    pub config: String,
    pub chat_template: Option<String>,
    pub weights: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum ProfileError {
    #[error(transparent)]
    Json(#[from] serde_path_to_error::Error<serde_json::Error>),
    #[error("it is not valid JSON: {0}")]
    Syntax(#[from] serde_json::Error),
    #[error(
        "it has no \"format\", so it is not a profile; `game profile import` makes one from plain weights"
    )]
    NoFormat,
    #[error("it has format {0}, and this release reads format {current}", current = Profile::FORMAT)]
    Format(u64),
    #[error(transparent)]
    Setting(#[from] SettingError),
    #[error("it has {} layers of {} heads, and the model has {} layers of {} heads", .profile.0, .profile.1, .model.0, .model.1)]
    Shape { profile: (usize, usize), model: (usize, usize) },
    #[error(
        "it was made for {fitted_on}, and this model differs in its {part}; pass --allow-transfer to use it anyway"
    )]
    OtherModel { fitted_on: String, part: &'static str },
}

pub(crate) fn from_json<T: DeserializeOwned>(json: &serde_json::Value) -> Result<T, ProfileError> {
    Ok(serde_path_to_error::deserialize(json)?)
}

impl Profile {
    pub const FORMAT: u32 = 1;

    pub fn from_json(text: &str) -> Result<Self, ProfileError> {
        let json: serde_json::Value = serde_json::from_str(text)?;
        match json["format"].as_u64() {
            None => return Err(ProfileError::NoFormat),
            Some(format) if format != u64::from(Self::FORMAT) => return Err(ProfileError::Format(format)),
            Some(_) => {}
        }
        let profile: Self = from_json(&json)?;
        profile.check()?;
        Ok(profile)
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("a profile has only string keys") + "\n"
    }

    /// Checks that the parts agree with each other.
    pub fn check(&self) -> Result<(), SettingError> {
        let ModelId { layers, heads, .. } = self.model;
        let shape = format!("{layers} layers of {heads} heads");
        for detector in self.edited_detectors.iter().map(|edited| &edited.detector).chain([&self.detector]) {
            let found = detector.weights.len();
            if Some(found) != layers.checked_mul(heads) {
                return Err(SettingError::new(
                    "weights",
                    format!("has {found} numbers, but needs one for each head of {shape}"),
                ));
            }
            if !detector.weights.iter().chain([&detector.intercept]).all(|x| x.is_finite()) {
                return Err(SettingError::new("weights", "and intercept must be finite"));
            }
        }
        if let Some(edit) = &self.learned_edit {
            if edit.len() != layers || edit.iter().any(|layer| layer.len() != heads) {
                return Err(SettingError::new("edit", format!("must have {shape}")));
            }
            for value in edit.iter().flatten().flat_map(|&head| <[f32; 4]>::from(head)) {
                SettingError::check("edit", value, -MAX_EDIT..=MAX_EDIT)?;
            }
        }
        SettingError::check("retry_temperature", self.retry_temperature, 0.01..=2.0)?;
        self.defaults.check()?;
        self.supports(&self.defaults)
    }

    /// Checks that the profile holds what these settings need.
    pub fn supports(&self, settings: &Settings) -> Result<(), SettingError> {
        if settings.prior == Prior::Learned && self.learned_edit.is_none() {
            return Err(SettingError::new("prior", "cannot be \"learned\": the profile has no learned edit"));
        }
        Ok(())
    }

    /// Checks that the profile has one weight for each of the model's heads.
    pub fn fits_shape(&self, model: &ModelId) -> Result<(), ProfileError> {
        let (profile, model) = ((self.model.layers, self.model.heads), (model.layers, model.heads));
        if profile == model { Ok(()) } else { Err(ProfileError::Shape { profile, model }) }
    }

    /// Checks that the profile was made for this very model, as far as its fingerprint can tell.
    pub fn fits(&self, model: &ModelId) -> Result<(), ProfileError> {
        self.fits_shape(model)?;
        let (ours, theirs) = (&self.model.fingerprint, &model.fingerprint);
        let differs = |ours: &Option<String>, theirs| ours.is_some() && ours != theirs;
        let part = if ours.config != theirs.config {
            "config"
        } else if differs(&ours.chat_template, &theirs.chat_template) {
            "chat template"
        } else if differs(&ours.weights, &theirs.weights) {
            "weights"
        } else {
            return Ok(());
        };
        Err(ProfileError::OtherModel { fitted_on: self.model.name.clone(), part })
    }

    /// The edit that `key` names, with Δ taken at `score`. `None` if it would change nothing.
    pub(crate) fn edit(&self, key: EditKey, score: f32) -> Option<Edit> {
        let biases = self
            .detector
            .direction(score, key.epsilon)
            .map(|sign| key.eta * if key.direction { sign } else { 1.0 });
        let edit: Edit = match key.prior {
            Prior::Decay => biases.map(|decay| HeadEdit { decay, ..HeadEdit::default() }).collect(),
            Prior::Uniform => {
                biases.map(|bias| HeadEdit { flat: bias, sink: bias, ..HeadEdit::default() }).collect()
            }
            Prior::Learned => {
                let heads = self.learned_edit.iter().flatten().flatten();
                heads.map(|&head| <[f32; 4]>::from(head).map(|column| key.eta * column).into()).collect()
            }
        };
        edit.iter().any(|head| *head != HeadEdit::default()).then_some(edit)
    }

    pub(crate) fn detector_under(&self, key: EditKey) -> Option<&Detector> {
        self.edited_detectors.iter().find(|edited| edited.edit == key).map(|edited| &edited.detector)
    }
}
