//! Detectors, edits, profiles, and the loop that detects, edits and regenerates.
//!
//! This crate knows no tensors and does no I/O: it is told what attention reported, and says
//! what to run next.

mod attention;
mod coverage;
mod detector;
mod features;
mod guard;
mod lens;
mod neighbours;
mod profile;
mod sentences;
mod settings;

pub use attention::{Edit, HeadEdit, HeadStats};
pub use coverage::{Coverage, DataFile};
pub use detector::{Detector, logit, sigmoid};
pub use features::{Features, Reading};
pub use guard::{Guard, Next, Plan, Verdict};
pub use lens::Lens;
pub use neighbours::{NEIGHBOURHOOD, neighbourhoods};
pub use profile::{EditedDetector, Fingerprint, ModelId, Profile, ProfileError, ResponseDetector};
pub use sentences::sentences;
pub use settings::{EditKey, Mode, OnFlag, Overrides, Prior, SettingError, Settings};
