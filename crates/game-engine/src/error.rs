use game_core::SettingError;

/// Why a request was refused, or ended early.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    /// `param` is the field's name in the HTTP API.
    #[error("{param} {problem}")]
    Invalid { param: String, problem: String },
    /// LiteLLM recognizes an overflow by these words.
    #[error("This model's maximum context length is {limit} tokens, but {problem}")]
    ContextLength { param: &'static str, limit: usize, problem: String },
    #[error("the queue is full; try again shortly")]
    Overloaded,
    #[error("the engine has stopped")]
    Stopped,
    #[error("generation failed: {0}")]
    Failed(String),
}

impl Error {
    pub fn invalid(param: impl Into<String>, problem: impl Into<String>) -> Self {
        Self::Invalid { param: param.into(), problem: problem.into() }
    }

    /// For a panic, whose own words are for the log alone.
    pub fn fault() -> Self {
        Self::Failed("the server met a fault of its own; please report it".into())
    }
}

impl From<SettingError> for Error {
    fn from(error: SettingError) -> Self {
        Self::invalid(error.name, error.problem)
    }
}

/// Why a model or a profile could not be loaded.
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(transparent)]
    Model(#[from] game_model::Error),
    #[error(transparent)]
    Kernel(#[from] game_kernels::Error),
    #[error(
        "there is no profile for {model}, so its answers cannot be guarded. Pass --profile with one made by \
         `game calibrate` or `game profile import`, or pass --mode off to serve it unguarded"
    )]
    NoProfile { model: String },
    #[error("{0}")]
    Options(String),
}
