//! The handle that callers hold, and the checks that a request passes before it is queued.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, mpsc};

use game_core::{Features, Mode, ModelId, OnFlag, Profile, ProfileError, SettingError, Settings};
use game_kernels::BLOCK_SIZE;
use tokio::sync::{Semaphore, watch};

use crate::choice::Choice;
use crate::job::{Job, Work};
use crate::sources::Sources;
use crate::text::Frontend;
use crate::{Device, Error, Generation, Options, Request, Response, StartError, Stats};

/// A running model. Clones share it, and it stops when the last of them and its last generation are gone.
#[derive(Clone)]
pub struct Engine(pub(crate) Arc<Inner>);

#[derive(Clone)]
pub(crate) struct Inner {
    pub frontend: Arc<Frontend>,
    pub profile: Option<Arc<Profile>>,
    /// Of a request that names none.
    pub mode: Mode,
    pub identity: ModelId,
    pub device: Device,
    pub max_model_len: usize,
    pub short_rope_len: Option<usize>,
    pub blocks: usize,
    pub max_work: usize,
    pub queue: Arc<Semaphore>,
    pub work_tx: mpsc::Sender<Work>,
    pub stats: Arc<Mutex<Stats>>,
    /// Closes when the model's thread ends.
    pub alive_rx: watch::Receiver<()>,
}

/// Blocks that a sequence needs beyond its own rows: a chunk's second attempt is held beside its
/// first, and a block that the prefix cache shares is copied.
pub(crate) fn spare_blocks(chunk_size: usize) -> usize {
    chunk_size.div_ceil(BLOCK_SIZE) + 2
}

/// The heads to probe, if the request wants sources. `profile` is the one that guards it.
fn source_heads<'a>(request: &Request, profile: Option<&'a Profile>) -> Result<Option<&'a [usize]>, Error> {
    let problem = match profile {
        _ if !request.sources => return Ok(None),
        Some(profile) if !profile.source_heads.is_empty() => return Ok(Some(&profile.source_heads)),
        Some(_) => "needs a profile with source heads; `game calibrate --profile` adds them to one",
        None => "cannot be true in mode off, which has no chunks",
    };
    Err(Error::invalid("game.sources", problem))
}

impl Engine {
    /// Loads the model, downloading it if need be. It blocks, so call it outside async code.
    pub fn start(options: Options) -> Result<Self, StartError> {
        crate::load::start(&options, |model| model)
    }

    /// A handle on the same model, queue and cache, which guards with another profile.
    pub fn with_profile(&self, profile: Profile) -> Result<Self, ProfileError> {
        profile.check()?;
        profile.fits_shape(&self.0.identity)?;
        let (mode, profile) = (profile.defaults.mode, Some(Arc::new(profile)));
        Ok(Self(Arc::new(Inner { profile, mode, ..Inner::clone(&self.0) })))
    }

    /// Checks, tokenizes and queues a request. Tokenizing takes time, so in async code use `spawn_blocking`.
    pub fn submit(&self, mut request: Request) -> Result<Generation, Error> {
        let Inner { frontend, max_model_len: limit, .. } = &*self.0;
        request.check(frontend.vocabulary().len())?;
        let guard = self.guard(&request)?;
        let place_in_queue = self.0.queue.clone().try_acquire_owned().map_err(|_| Error::Overloaded)?;

        let source_heads = source_heads(&request, guard.as_ref().map(|(profile, _)| &**profile))?;
        let forced = request
            .response
            .take()
            .map(|response| frontend.encode_response(&response, *limit))
            .transpose()?;
        if let Some(forced) = &forced {
            request.max_tokens = Some(forced.tokens.len());
        }
        let (choices, attempts) = (
            request.prompts.len() * request.n,
            guard.as_ref().map_or(1, |(_, settings)| settings.attempts()),
        );
        // Before any prompt is tokenized. An answer too long for the model is refused as that, below.
        self.check_work(choices, request.max_tokens.filter(|tokens| tokens <= limit).unwrap_or(0), attempts)?;
        // Largest first, so that one which is too long is refused before the others are tokenized.
        let mut given: Vec<_> = std::mem::take(&mut request.prompts).into_iter().enumerate().collect();
        given.sort_by_cached_key(|(_, prompt)| Reverse(prompt.size()));
        let mut prompts = BTreeMap::new();
        for (index, prompt) in given {
            let encoded = frontend.encode(&prompt, &request, *limit)?;
            let max_tokens = self.max_tokens(&request, prompt.param(), encoded.tokens.len())?;
            self.check_work(choices, max_tokens, attempts)?;
            let chunk_size = guard.as_ref().map_or(1, |(_, settings)| settings.chunk_size).min(max_tokens);
            if (encoded.tokens.len() + max_tokens).div_ceil(BLOCK_SIZE) + spare_blocks(chunk_size)
                > self.0.blocks
            {
                return Err(Error::invalid(
                    "game.chunk_size",
                    "is too large for this server's KV cache at this length; lower it or max_tokens",
                ));
            }
            let sources =
                source_heads.map(|heads| Sources::new(heads, &encoded.sentences, encoded.context_len));
            prompts.insert(index, (Arc::new(encoded), sources.map(Arc::new), max_tokens));
        }
        let lengths = prompts.values().map(|(prompt, ..)| prompt.tokens.len());
        let warn = |len| {
            let (profile, settings) = guard.as_ref()?;
            Some(
                profile
                    .coverage
                    .as_ref()?
                    .warnings(len, request.sampling.temperature, settings.chunk_size)
                    .collect(),
            )
        };
        let (prompt_tokens, warnings) =
            (lengths.clone().sum(), lengths.map(|len| warn(len).unwrap_or_default()).collect());

        if !request.ignore_eos {
            request.stop_token_ids.extend(&frontend.eos_tokens);
        }
        request.stop_token_ids.sort_unstable();
        request.stop_token_ids.dedup();
        // A greedy request's answer is repeatable even in a mode that samples.
        let seed = request
            .sampling
            .seed
            .unwrap_or_else(|| if request.sampling.temperature == 0.0 { 0 } else { rand::random() });
        let (event_tx, event_rx) = tokio::sync::mpsc::unbounded_channel();
        let n = request.n;
        let generation = Generation {
            event_rx,
            unread: Arc::default(),
            unfinished: choices,
            choices,
            prompt_tokens,
            guarded: guard.is_some(),
            warnings,
        };
        let reads_logprobs =
            guard.as_ref().is_some_and(|(profile, _)| profile.features() >= Features::Logprobs);

        let job = Arc::new(Job {
            logprobs: request.logprobs.or(reads_logprobs.then_some(0)),
            neighbours: self.profile().and_then(Profile::neighbours).filter(|_| forced.is_some()).cloned(),
            request,
            guard,
            forced,
            seed,
            short_rope_len: self.0.short_rope_len,
            frontend: frontend.clone(),
            event_tx,
            unread: generation.unread.clone(),
            _place_in_queue: place_in_queue,
        });
        let choice = |index| {
            let (prompt, sources, max_tokens) = Clone::clone(&prompts[&(index / n)]);
            Choice { job: job.clone(), prompt, sources, index, max_tokens }
        };
        self.0.work_tx.send(Work::Choices((0..choices).map(choice).collect())).map_err(|_| Error::Stopped)?;
        Ok(generation)
    }

    /// Counts a request's prompt tokens, and checks that its answers fit after them, without running it.
    pub fn prompt_tokens(&self, request: &Request) -> Result<usize, Error> {
        let response =
            request.response.as_ref().map(|response| self.response_tokens(response)).transpose()?;
        let max_tokens = response.map(|tokens| tokens.len()).or(request.max_tokens).unwrap_or(1);
        let count = |prompt: &crate::Prompt| {
            let len = self.0.frontend.encode(prompt, request, self.0.max_model_len)?.tokens.len();
            self.check_length(prompt.param(), len, max_tokens).map(|()| len)
        };
        request.prompts.iter().map(count).sum()
    }

    pub fn response_tokens(&self, response: &Response) -> Result<Vec<u32>, Error> {
        Ok(self.0.frontend.encode_response(response, self.0.max_model_len)?.tokens)
    }

    fn guard(&self, request: &Request) -> Result<Option<(Arc<Profile>, Settings)>, Error> {
        let in_game = |error: SettingError| Error::invalid(format!("game.{}", error.name), error.problem);
        if request.response.is_some() {
            let profile = self.0.profile.as_ref().and_then(|profile| profile.for_responses()).ok_or_else(|| {
                let remedy = "give `game calibrate` rows of {prompt, response, spans} to fit one";
                Error::invalid("response", format!("cannot be scored: the profile has no detector for text written elsewhere; {remedy}"))
            })?;
            let settings = profile.defaults.with(&request.game).map_err(in_game)?;
            if settings.mode != Mode::Detect {
                return Err(Error::invalid(
                    "game.mode",
                    "must be \"detect\" for a response that is already written",
                ));
            }
            if settings.on_flag == OnFlag::Stop {
                return Err(Error::invalid(
                    "game.on_flag",
                    "cannot be \"stop\" for a response that is already written",
                ));
            }
            return Ok(Some((Arc::new(profile), settings)));
        }
        let settings = self
            .defaults_in(request.game.mode.unwrap_or(self.0.mode))
            .with(&request.game)
            .map_err(in_game)?;
        if settings.mode == Mode::Off {
            return Ok(None);
        }
        let no_profile =
            || Error::invalid("game.mode", "must be \"off\": this server has no profile for its model");
        let profile = self.0.profile.clone().ok_or_else(no_profile)?;
        profile.supports(&settings).map_err(in_game)?;
        Ok(Some((profile, settings)))
    }

    fn max_tokens(&self, request: &Request, param: &'static str, prompt_len: usize) -> Result<usize, Error> {
        let limit = self.0.max_model_len;
        let max_tokens = request.max_tokens.unwrap_or(limit.saturating_sub(prompt_len).max(1));
        self.check_length(param, prompt_len, max_tokens)?;
        SettingError::check("min_tokens", request.min_tokens, 0..=max_tokens)?;
        Ok(max_tokens)
    }

    fn check_work(&self, choices: usize, tokens: usize, attempts: usize) -> Result<(), Error> {
        let (work, limit) = (choices.saturating_mul(tokens).saturating_mul(attempts), self.0.max_work);
        if work > limit {
            let product = format!("{choices} choices × {tokens} tokens × {attempts} attempts is {work}");
            return Err(Error::invalid(
                "max_tokens",
                format!("asks for too much work: {product}, and this server's --max-work is {limit}"),
            ));
        }
        Ok(())
    }

    pub(crate) fn check_length(
        &self,
        param: &'static str,
        prompt_len: usize,
        max_tokens: usize,
    ) -> Result<(), Error> {
        let limit = self.0.max_model_len;
        if prompt_len.saturating_add(max_tokens) > limit {
            let problem = format!("the prompt has {prompt_len} and the answer needs room for {max_tokens}");
            return Err(Error::ContextLength { param, limit, problem });
        }
        Ok(())
    }

    /// The most tokens that a prompt and its answer may have together.
    pub fn max_model_len(&self) -> usize {
        self.0.max_model_len
    }

    /// The settings of a request that changes none.
    pub fn defaults(&self) -> Settings {
        self.defaults_in(self.0.mode)
    }

    /// The settings of a request that names only its mode.
    pub fn defaults_in(&self, mode: Mode) -> Settings {
        self.profile().map_or(Settings { mode, ..Settings::PAPER }, |profile| profile.defaults_in(mode))
    }

    /// The model's name, shape and fingerprint.
    pub fn identity(&self) -> &ModelId {
        &self.0.identity
    }

    /// Where the model runs, which is never `auto`.
    pub fn device(&self) -> Device {
        self.0.device
    }

    pub fn profile(&self) -> Option<&Profile> {
        self.0.profile.as_deref()
    }

    /// Those that end an answer.
    pub fn end_tokens(&self) -> &[u32] {
        &self.0.frontend.eos_tokens
    }

    /// A token's bytes, which need not be whole characters.
    pub fn token_bytes(&self, token: u32) -> &[u8] {
        self.0.frontend.vocabulary().bytes(token)
    }

    pub fn stats(&self) -> Stats {
        *self.0.stats.lock().expect("no holder panics")
    }

    pub fn is_running(&self) -> bool {
        self.0.alive_rx.has_changed().is_ok()
    }

    /// Returns if the model's thread dies.
    pub async fn stopped(&self) {
        let _ = self.0.alive_rx.clone().changed().await;
    }
}
