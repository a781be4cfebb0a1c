//! Finds the parts of a text that its document does not support.

mod entailment;
mod premise;
mod remote;

use game_engine::{Engine, Options};

use self::entailment::Entailment;
pub use self::premise::Scope;
use self::remote::Remote;
use crate::Setup;
use crate::case::Case;
use crate::label::Label;

pub const DEFAULT_JUDGE: &str = "cross-encoder/nli-deberta-v3-base";

#[derive(Clone)]
pub struct JudgeOptions {
    /// An entailment model's Hub id or folder, or an OpenAI-compatible base URL.
    pub name: String,
    /// The rest are for a URL.
    pub model: Option<String>,
    pub api_key: Option<String>,
    pub concurrency: usize,
}

impl JudgeOptions {
    pub(crate) fn is_remote(&self) -> bool {
        let name = self.name.to_lowercase();
        name.starts_with("http://") || name.starts_with("https://")
    }
}

impl std::fmt::Debug for JudgeOptions {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("JudgeOptions").field("model", &self.model).finish_non_exhaustive()
    }
}

pub struct Claim<'a> {
    pub case: &'a Case,
    pub text: &'a str,
    /// Whether to read on past the first unsupported sentence.
    pub whole: bool,
}

pub enum Judge {
    Entailment(Box<Entailment>),
    Remote(Box<Remote>),
}

impl Judge {
    /// A local one runs where `engine` does.
    pub fn load(setup: &Setup, engine: &Engine, scope: Scope) -> anyhow::Result<Self> {
        Ok(if setup.judge.is_remote() {
            Self::Remote(Box::new(Remote::new(&setup.judge, &setup.work)?))
        } else {
            let options = Options { device: engine.device(), ..setup.engine.clone() };
            Self::Entailment(Box::new(Entailment::load(&setup.judge.name, &options, scope)?))
        })
    }

    /// The model's name. A URL is left out, as it may be private.
    pub fn name(&self) -> &str {
        match self {
            Self::Entailment(judge) => &judge.name,
            Self::Remote(judge) => &judge.model,
        }
    }

    /// `None` stands for a verdict that could not be read.
    pub fn judge(&mut self, claims: &[Claim]) -> anyhow::Result<Vec<Option<Label>>> {
        match self {
            Self::Entailment(judge) => Ok(judge.judge(claims)?.into_iter().map(Some).collect()),
            Self::Remote(judge) => judge.judge(claims),
        }
    }
}
