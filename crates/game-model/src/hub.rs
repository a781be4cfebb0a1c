//! Downloads from the Hugging Face Hub, into the cache that its other clients share.

use std::cell::Cell;
use std::io::IsTerminal;
use std::path::PathBuf;

use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFError, HFRepositorySync, RepoTypeModel};
use indicatif::{ProgressBar, ProgressStyle};

pub struct Hub {
    repository: HFRepositorySync<RepoTypeModel>,
    revision: String,
    offline: Cell<bool>,
}

impl Hub {
    pub fn open(id: &str, revision: &str) -> Result<Self, String> {
        let is_name = |part: &str| {
            part.starts_with(char::is_alphanumeric)
                && part.chars().all(|c| c.is_alphanumeric() || "-_.".contains(c))
        };
        let (owner, name) = id
            .split_once('/')
            .filter(|(owner, name)| is_name(owner) && is_name(name))
            .ok_or("it is neither a folder nor a Hub id of the form owner/name")?;
        let client =
            HFClient::builder().retry_max_attempts(2).build_sync().map_err(|error| error.to_string())?;
        // hf-hub reads the other HF_* variables itself. These are the values that huggingface_hub takes as true.
        let offline = std::env::var("HF_HUB_OFFLINE")
            .is_ok_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()));
        let mut hub = Self {
            repository: client.model(owner, name),
            revision: revision.to_owned(),
            offline: offline.into(),
        };

        let config = hub.fetch("config.json").map_err(|error| match error {
            HFError::LocalEntryNotFound { .. } => "it is not a folder, nor in the cache, and HF_HUB_OFFLINE is set".to_owned(),
            error => format!("it is not a folder, and the Hub did not give its config.json (a gated or private model needs HF_TOKEN): {error}"),
        })?;
        // A cached file's folder is named for its commit. Every other file must come from the same one.
        if let Some(commit) = config.parent().and_then(|folder| folder.file_name()) {
            hub.revision = commit.to_string_lossy().into_owned();
        }
        Ok(hub)
    }

    pub fn is_offline(&self) -> bool {
        self.offline.get()
    }

    pub fn find(&self, file: &str) -> Result<Option<PathBuf>, String> {
        match self.fetch(file) {
            Ok(path) => Ok(Some(path)),
            Err(HFError::EntryNotFound { .. } | HFError::LocalEntryNotFound { .. }) => Ok(None),
            // A model that is all in the cache must start with no network.
            Err(HFError::Request { source, .. }) if source.is_connect() => {
                tracing::warn!("cannot reach the Hub for {file}, so using only cached files");
                self.offline.set(true);
                Ok(None)
            }
            Err(error) => Err(format!("cannot download {file}: {error}")),
        }
    }

    /// The cache comes first, so a start is quick and a model never changes under its profile.
    fn fetch(&self, file: &str) -> Result<PathBuf, HFError> {
        let request = || self.repository.download_file().filename(file).revision(&self.revision);
        match request().local_files_only(true).send() {
            Err(HFError::LocalEntryNotFound { .. }) if !self.is_offline() => {
                request().progress(Bar::new(file)).send()
            }
            cached => cached,
        }
    }
}

struct Bar(ProgressBar);

impl Bar {
    fn new(file: &str) -> Self {
        let style =
            ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}");
        Self(
            ProgressBar::no_length()
                .with_style(style.expect("the template is valid"))
                .with_message(file.to_owned()),
        )
    }
}

impl ProgressHandler for Bar {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        match event {
            DownloadEvent::Start { total_bytes, .. } => {
                self.0.set_length(*total_bytes);
                // The bar draws only on a terminal.
                if !std::io::stderr().is_terminal() {
                    tracing::info!(
                        "downloading {} ({})",
                        self.0.message(),
                        indicatif::HumanBytes(*total_bytes)
                    );
                }
            }
            DownloadEvent::Progress { files } => {
                files.iter().for_each(|file| self.0.set_position(file.bytes_completed))
            }
            DownloadEvent::AggregateProgress { bytes_completed, .. } => self.0.set_position(*bytes_completed),
            DownloadEvent::Complete => self.0.finish(),
        }
    }
}
