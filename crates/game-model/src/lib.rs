//! Checkpoints, and the one decoder that runs them: (tokens, edits) in, requested outputs out.

mod checkpoint;
mod config;
mod deberta;
mod decoder;
mod files;
mod fingerprint;
mod hub;
mod rope;

use std::path::{Path, PathBuf};

pub use checkpoint::Checkpoint;
pub use config::Config;
pub use deberta::{Classifier, load_classifier};
pub use decoder::{Decoder, Model, Objective};
pub use files::{ModelFiles, read_text};
pub use fingerprint::identify;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A file that cannot be read, or that says something wrong or unsupported.
    #[error("{}: {problem}", path.display())]
    File { path: PathBuf, problem: String },
    #[error("model {model}: {problem}")]
    Model { model: String, problem: String },
    #[error(transparent)]
    Kernel(#[from] game_kernels::Error),
}

impl Error {
    pub fn file(path: &Path, problem: impl ToString) -> Self {
        Self::File { path: path.to_owned(), problem: problem.to_string() }
    }
}
