//! Profile files, and the choice of one for a model.

use std::io::Write;
use std::path::Path;

use game_core::{Lens, Mode, ModelId, Profile};
use game_model::{Checkpoint, Config, Error, ModelFiles, identify, read_text};

use crate::text::ChatTemplate;
use crate::{Options, StartError};

const BUILT_IN: [&str; 1] = [include_str!("../profiles/smollm2-360m-instruct.json")];

/// The profiles inside the binary.
pub fn built_in() -> impl Iterator<Item = Profile> {
    BUILT_IN.into_iter().map(|json| Profile::from_json(json).expect("built-in profiles are valid"))
}

pub fn read(path: &Path) -> Result<Profile, StartError> {
    Ok(Profile::from_json(&read_text(path)?).map_err(|error| Error::file(path, error))?)
}

pub fn write(profile: &Profile, path: &Path) -> Result<(), StartError> {
    write_whole(path, profile.to_json().as_bytes())
}

/// Writes the whole file or none of it.
pub fn write_whole(path: &Path, bytes: &[u8]) -> Result<(), StartError> {
    let write = || -> std::io::Result<()> {
        // Not `NamedTempFile::new_in`, whose files only their owner can read.
        let mut file = tempfile::Builder::new()
            .make_in(path.parent().unwrap_or(path), |path| std::fs::File::create_new(path))?;
        file.write_all(bytes)?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        Ok(())
    };
    Ok(write().map_err(|error| Error::file(path, error))?)
}

/// Makes a profile for `model` from a file of plain detector weights. The model needs only its config.
pub fn import(path: &Path, model: &str, revision: Option<&str>) -> Result<Profile, StartError> {
    let lens = Lens::from_json(&read_text(path)?).map_err(|error| Error::file(path, error))?;
    let files = ModelFiles::open(model, revision)?;
    let config = Config::load(&files)?;
    let origin = format!("Imported from {}.", path.file_name().unwrap_or_default().display());
    // Checked before the weights, which may be a long download.
    let mut profile = lens
        .into_profile(identify(model, &config, None, None)?, origin)
        .map_err(|error| Error::file(path, error))?;
    profile.model = identify(
        model,
        &config,
        ChatTemplate::source(&files)?.as_deref(),
        Checkpoint::find(&files)?.as_ref(),
    )?;
    Ok(profile)
}

/// The given profile if it suits the model, or else a built-in one. With `exact` unset, only shapes are compared.
pub(crate) fn choose(
    options: &Options,
    given: Option<Profile>,
    model: &ModelId,
    exact: bool,
) -> Result<Option<Profile>, StartError> {
    let suits = |profile: &Profile| {
        if exact && !options.allow_transfer { profile.fits(model) } else { profile.fits_shape(model) }
    };
    if let (Some(profile), Some(path)) = (given, &options.profile) {
        suits(&profile).map_err(|error| Error::file(path, error))?;
        return Ok(Some(profile));
    }
    match built_in().find(|profile| suits(profile).is_ok()) {
        None if options.mode != Some(Mode::Off) => Err(StartError::NoProfile { model: model.name.clone() }),
        profile => Ok(profile),
    }
}
