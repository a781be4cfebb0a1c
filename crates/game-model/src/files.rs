//! A model's files, in a folder or on the Hub.

use std::io::Read;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;

use crate::hub::Hub;
use crate::{Error, Result};

/// Reads a text file, in the encoding that its byte-order mark names.
pub fn read_text(path: &Path) -> Result<String> {
    let mut text = String::new();
    std::fs::File::open(path)
        .and_then(|file| encoding_rs_io::DecodeReaderBytes::new(file).read_to_string(&mut text))
        .map_err(|error| Error::file(path, error))?;
    Ok(text)
}

enum Location {
    Folder(PathBuf),
    Hub(Hub),
}

pub struct ModelFiles {
    name: String,
    location: Location,
}

impl ModelFiles {
    /// `model` is a folder if one exists by that name, and otherwise a Hub id.
    pub fn open(model: &str, revision: Option<&str>) -> Result<Self> {
        let fail = |problem: String| Error::Model { model: model.to_owned(), problem };
        let location = match (Path::new(model).is_dir(), revision) {
            (true, None) => Location::Folder(model.into()),
            (true, Some(_)) => return Err(fail("it is a folder, so it has no revisions".into())),
            (false, _) => Location::Hub(Hub::open(model, revision.unwrap_or("main")).map_err(fail)?),
        };
        Ok(Self { name: model.to_owned(), location })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// The file's path, after downloading it if need be. `None` if the model has no such file.
    pub fn find(&self, file: &str) -> Result<Option<PathBuf>> {
        match &self.location {
            Location::Folder(folder) => {
                Ok(Some(folder.join(file)).filter(|path| path.symlink_metadata().is_ok()))
            }
            Location::Hub(hub) => hub.find(file).map_err(|problem| self.error(problem)),
        }
    }

    pub fn require(&self, file: &str) -> Result<PathBuf> {
        self.find(file)?.ok_or_else(|| self.missing(file))
    }

    /// Parses a JSON file that the model may lack.
    pub fn json<T: DeserializeOwned>(&self, file: &str) -> Result<Option<T>> {
        self.find(file)?.map(|path| read_json(&path)).transpose()
    }

    pub fn missing(&self, file: &str) -> Error {
        self.error(match &self.location {
            Location::Hub(hub) if hub.is_offline() => {
                format!("{file} is not in the cache, and the Hub is not being reached")
            }
            _ => format!("it has no {file}"),
        })
    }

    fn error(&self, problem: String) -> Error {
        Error::Model { model: self.name.clone(), problem }
    }
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let json: serde_json::Value =
        serde_json::from_str(&read_text(path)?).map_err(|error| Error::file(path, error))?;
    serde_path_to_error::deserialize(json).map_err(|error| Error::file(path, error))
}
