//! The profile: all that the loop needs to know about one model. `docs/profiles.md` has the format.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{
    Coverage, DataFile, Detector, Edit, EditKey, Features, HeadEdit, Mode, NEIGHBOURHOOD, OnFlag, Prior,
    SettingError, Settings,
};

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
    // Format 1 lacks the rest.
    /// Defaults for a request that names one of their modes, since each has its own best λ and flag.
    #[serde(default)]
    pub other_modes: Vec<Settings>,
    /// The paper's detector, where `detector` reads more than lookback ratios.
    #[serde(default)]
    pub lookback_detector: Option<Detector>,
    #[serde(default)]
    pub response_detector: Option<ResponseDetector>,
    #[serde(default)]
    pub coverage: Option<Coverage>,
    #[serde(default)]
    pub data: Vec<DataFile>,
    // Format 2 lacks the rest.
    /// The heads whose attention names a chunk's sources: layer-major indices, ascending.
    #[serde(default)]
    pub source_heads: Vec<usize>,
}

/// For responses that were written elsewhere, which a detector for the model's own text misreads.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ResponseDetector {
    pub detector: Detector,
    pub flag_below: f32,
    pub coverage: Option<Coverage>,
    /// Scores each chunk again, from its [neighbourhood](crate::neighbourhoods). Format 3 lacks it.
    #[serde(default)]
    pub neighbours: Option<Detector>,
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
    /// Format 1 lacks it.
    #[serde(default)]
    pub hidden_size: Option<usize>,
    pub fingerprint: Fingerprint,
}

impl ModelId {
    pub fn all_heads(&self) -> usize {
        self.layers.saturating_mul(self.heads)
    }

    pub fn feature_len(&self, features: Features) -> usize {
        features.len(self.all_heads(), self.hidden_size.unwrap_or(0))
    }

    pub fn features_of(&self, detector: &Detector) -> Option<Features> {
        let mut sets = <Features as strum::VariantArray>::VARIANTS.iter().copied();
        sets.find(|&features| self.feature_len(features) == detector.weights.len())
    }

    pub(crate) fn shape(&self) -> String {
        format!("{} layers of {} heads", self.layers, self.heads)
    }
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
    #[error("it has format {0}, and this release reads formats 1 to {current}", current = Profile::FORMAT)]
    Format(u64),
    #[error(transparent)]
    Setting(#[from] SettingError),
    #[error("it has {} layers of {} heads, and the model has {} layers of {} heads", .profile.0, .profile.1, .model.0, .model.1)]
    Shape { profile: (usize, usize), model: (usize, usize) },
    #[error("its detectors read hidden states of size {profile}, and the model's have size {model}")]
    HiddenSize { profile: usize, model: usize },
    #[error(
        "it was made for {fitted_on}, and this model differs in its {part}; pass --allow-transfer to use it anyway"
    )]
    OtherModel { fitted_on: String, part: &'static str },
}

pub(crate) fn from_json<T: DeserializeOwned>(json: &serde_json::Value) -> Result<T, ProfileError> {
    Ok(serde_path_to_error::deserialize(json)?)
}

impl Profile {
    pub const FORMAT: u32 = 4;

    /// A profile with one detector, and the paper's settings.
    pub fn new(model: ModelId, detector: Detector) -> Self {
        Self {
            format: Self::FORMAT,
            model,
            origin: String::new(),
            results: BTreeMap::new(),
            defaults: Settings::PAPER,
            retry_temperature: 0.7,
            detector,
            edited_detectors: Vec::new(),
            learned_edit: None,
            other_modes: Vec::new(),
            lookback_detector: None,
            response_detector: None,
            coverage: None,
            data: Vec::new(),
            source_heads: Vec::new(),
        }
    }

    pub fn from_json(text: &str) -> Result<Self, ProfileError> {
        let json: serde_json::Value = serde_json::from_str(text)?;
        match json["format"].as_u64() {
            None => return Err(ProfileError::NoFormat),
            Some(format) if !(1..=Self::FORMAT.into()).contains(&format) => {
                return Err(ProfileError::Format(format));
            }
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
        let shape = self.model.shape();
        for detector in self.detectors() {
            if self.model.features_of(detector).is_none() {
                let (found, heads) = (detector.weights.len(), self.model.all_heads());
                return Err(SettingError::new(
                    "weights",
                    format!(
                        "has {found} numbers, but needs one for each head of {shape} ({heads}), or for each feature of a larger set"
                    ),
                ));
            }
            if !detector.weights.iter().chain([&detector.intercept]).all(|x| x.is_finite()) {
                return Err(SettingError::new("weights", "and intercept must be finite"));
            }
        }
        if let Some(Detector { weights, intercept, .. }) = self.neighbours()
            && (weights.len() != NEIGHBOURHOOD || !weights.iter().chain([intercept]).all(|x| x.is_finite()))
        {
            let problem = format!("needs {NEIGHBOURHOOD} weights and an intercept, all finite");
            return Err(SettingError::new("response_detector.neighbours", problem));
        }
        if let Some(edit) = &self.learned_edit {
            if edit.len() != layers || edit.iter().any(|layer| layer.len() != heads) {
                return Err(SettingError::new("edit", format!("must have {shape}")));
            }
            for value in edit.iter().flatten().flat_map(|&head| <[f32; 4]>::from(head)) {
                SettingError::check("edit", value, -MAX_EDIT..=MAX_EDIT)?;
            }
        }
        if !self.source_heads.iter().chain([&self.model.all_heads()]).is_sorted_by(|a, b| a < b) {
            return Err(SettingError::new(
                "source_heads",
                format!("must ascend, among the heads of {shape}"),
            ));
        }
        SettingError::check("retry_temperature", self.retry_temperature, 0.01..=2.0)?;
        let response_flag = self.response_detector.as_ref().map_or(0.0, |response| response.flag_below);
        SettingError::check("response_detector.flag_below", response_flag, 0.0..=1.0)?;
        self.other_modes
            .iter()
            .chain([&self.defaults])
            .try_for_each(|settings| settings.check().and(self.supports(settings)))
    }

    pub fn defaults_in(&self, mode: Mode) -> Settings {
        let own =
            [&self.defaults].into_iter().chain(&self.other_modes).find(|settings| settings.mode == mode);
        Settings { mode, ..*own.unwrap_or(&self.defaults) }
    }

    fn detectors(&self) -> impl Iterator<Item = &Detector> {
        let edited = self.edited_detectors.iter().map(|edited| &edited.detector);
        let all = edited
            .chain([&self.detector])
            .chain(&self.lookback_detector)
            .chain(self.response_detector.as_ref().map(|response| &response.detector));
        all.flat_map(|detector| std::iter::successors(Some(detector), |detector| detector.answer.as_deref()))
    }

    /// The largest set that any of its detectors reads.
    pub fn features(&self) -> Features {
        self.detectors()
            .filter_map(|detector| self.model.features_of(detector))
            .max()
            .unwrap_or(Features::Lookback)
    }

    /// The paper's detector and settings.
    pub fn as_in_paper(&self) -> Self {
        let detector = self.lookback_detector.as_ref().unwrap_or(&self.detector).clone();
        Self { learned_edit: self.learned_edit.clone(), ..Self::new(self.model.clone(), detector) }
    }

    pub fn neighbours(&self) -> Option<&Detector> {
        self.response_detector.as_ref()?.neighbours.as_ref()
    }

    /// The profile under which to read a response that was written elsewhere.
    pub fn for_responses(&self) -> Option<Self> {
        let ResponseDetector { detector, flag_below, coverage, .. } = self.response_detector.clone()?;
        let defaults = Settings {
            mode: Mode::Detect,
            prior: Prior::Decay,
            flag_below,
            on_flag: OnFlag::Report,
            ..self.defaults
        };
        Some(Self {
            defaults,
            coverage,
            source_heads: self.source_heads.clone(),
            ..Self::new(self.model.clone(), detector)
        })
    }

    /// Checks that the profile holds what these settings need.
    pub fn supports(&self, settings: &Settings) -> Result<(), SettingError> {
        if settings.prior == Prior::Learned && self.learned_edit.is_none() {
            return Err(SettingError::new("prior", "cannot be \"learned\": the profile has no learned edit"));
        }
        Ok(())
    }

    /// Checks that the profile has one weight for each of the model's features.
    pub fn fits_shape(&self, model: &ModelId) -> Result<(), ProfileError> {
        let [ours, theirs] = [&self.model, model].map(|model| (model.layers, model.heads));
        if ours != theirs {
            return Err(ProfileError::Shape { profile: ours, model: theirs });
        }
        match self.model.hidden_size.zip(model.hidden_size) {
            Some((profile, model)) if profile != model && self.features() == Features::Hidden => {
                Err(ProfileError::HiddenSize { profile, model })
            }
            _ => Ok(()),
        }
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
            .take(self.model.all_heads())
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
