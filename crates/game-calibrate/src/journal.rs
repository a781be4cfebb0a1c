//! Finished steps, kept on disk so that a run which was cut off goes on where it stopped.

use std::path::{Path, PathBuf};

use anyhow::Context;
use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};

use crate::dataset::hex;

pub struct Journal {
    folder: PathBuf,
}

pub fn digest(text: &str) -> String {
    hex(&Sha256::digest(text)[..12])
}

impl Journal {
    /// `key` holds all that the entries depend on, so another run's are never taken for this one's.
    pub fn open(work: &Path, key: &str) -> anyhow::Result<Self> {
        let folder = work.join(digest(key));
        std::fs::create_dir_all(&folder).with_context(|| format!("cannot make {}", folder.display()))?;
        Ok(Self { folder })
    }

    /// `None` for an entry that is absent or damaged, which only means doing its work again.
    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        postcard::from_bytes(&std::fs::read(self.folder.join(name)).ok()?).ok()
    }

    pub fn put(&self, name: &str, value: &impl Serialize) -> anyhow::Result<()> {
        Ok(game_engine::write_whole(&self.folder.join(name), &postcard::to_stdvec(value)?)?)
    }

    pub fn entry<T: Serialize + DeserializeOwned>(
        &self,
        name: &str,
        work: impl FnOnce() -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        if let Some(value) = self.get(name) {
            return Ok(value);
        }
        let value = work()?;
        self.put(name, &value)?;
        Ok(value)
    }

    /// Removes its own folder, and the one above if that leaves it empty.
    pub fn remove(self) {
        if let Err(error) = std::fs::remove_dir_all(&self.folder) {
            tracing::warn!("cannot remove {}: {error}", self.folder.display());
        }
        let _ = self.folder.parent().map(std::fs::remove_dir);
    }
}
