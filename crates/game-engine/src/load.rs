//! Start-up: options, and the steps from a model's name to a running engine.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, mpsc};

use bytesize::ByteSize;
use game_core::Mode;
use game_kernels::{BLOCK_SIZE, Isa, Precision};
use game_model::{Checkpoint, Config, Model, ModelFiles, identify};
use tokio::sync::{Semaphore, watch};

use crate::backend::Backend;
use crate::blocks::Blocks;
use crate::engine::{Inner, spare_blocks};
use crate::scheduler::Scheduler;
use crate::text::{ChatTemplate, Frontend, Tokenizer};
use crate::{Engine, StartError, Stats, profiles};

pub const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-360M-Instruct";

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "lowercase")]
pub enum Device {
    Auto,
    Cpu,
    Cuda,
}

/// `docs/cli.md` describes each of these under its flag.
#[derive(Clone, Debug)]
pub struct Options {
    /// A folder or a Hub id.
    pub model: String,
    pub revision: Option<String>,
    pub profile: Option<PathBuf>,
    pub allow_transfer: bool,
    /// Replaces the profile's default mode.
    pub mode: Option<Mode>,
    pub device: Device,
    pub isa: Isa,
    pub weights: Precision,
    pub random_weights: bool,
    pub threads: usize,
    pub max_model_len: Option<usize>,
    /// On the CPU.
    pub kv_memory: ByteSize,
    /// The same on a GPU. `None` takes its free memory. `--kv-memory` sets both.
    pub gpu_kv_memory: Option<ByteSize>,
    pub prefix_cache_memory: ByteSize,
    pub max_running: usize,
    pub max_queue: usize,
    pub max_work: usize,
    pub draft: bool,
    /// On a GPU, the KV cache leaves room for the gradient of this many tokens.
    pub gradient_rows: usize,
    /// And this many bytes, for another model.
    pub spare_gpu_memory: u64,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            model: DEFAULT_MODEL.into(),
            revision: None,
            profile: None,
            allow_transfer: false,
            mode: None,
            device: Device::Auto,
            isa: Isa::best(),
            weights: Precision::Bf16,
            random_weights: false,
            // A core's second thread adds nothing to these kernels. `get` knows a container's quota.
            threads: num_cpus::get_physical().min(num_cpus::get()),
            max_model_len: None,
            kv_memory: ByteSize::gib(4),
            gpu_kv_memory: None,
            prefix_cache_memory: ByteSize::mib(160),
            gradient_rows: 0,
            spare_gpu_memory: 0,
            max_running: 64,
            max_queue: 1024,
            max_work: usize::MAX,
            draft: true,
        }
    }
}

/// `wrap` stands between the model and the scheduler, so that tests can make it fail.
pub fn start(options: &Options, wrap: fn(Box<dyn Model>) -> Box<dyn Model>) -> Result<Engine, StartError> {
    Backend::check_build(options.device)?;
    for (flag, value) in [
        ("threads", options.threads),
        ("max-running", options.max_running),
        ("max-model-len", options.max_model_len.unwrap_or(1)),
    ] {
        if value == 0 {
            return Err(StartError::Options(format!("--{flag} must be at least 1")));
        }
    }
    // What is quick to refuse comes before the weights, which may be a long download.
    let given_profile = options.profile.as_deref().map(profiles::read).transpose()?;
    let files = ModelFiles::open(&options.model, options.revision.as_deref())?;
    let config = Config::load(&files)?;
    let template = ChatTemplate::source(&files)?;
    let backend = Backend::choose(options, &config)?;
    let blocks = (backend.kv_memory.as_u64() / backend.block_bytes).min(u32::MAX.into()) as usize;
    let max_model_len = max_model_len(options, &config, blocks, &backend)?;
    profiles::choose(options, given_profile.clone(), &identify(files.name(), &config, None, None)?, false)?;
    let tokenizer = match files.find("tokenizer.json")? {
        Some(path) => Tokenizer::load(&path, config.vocab_size)?,
        None if options.random_weights => Tokenizer::made_up(config.vocab_size),
        None => return Err(files.missing("tokenizer.json").into()),
    };
    let frontend = Frontend::load(&files, tokenizer, template.as_deref())?;

    let checkpoint = if options.random_weights { Checkpoint::random() } else { Checkpoint::open(&files)? };
    let identity = identify(files.name(), &config, template.as_deref(), Some(&checkpoint))?;
    let profile = profiles::choose(options, given_profile, &identity, !options.random_weights)?;
    let mode = options.mode.or(profile.as_ref().map(|profile| profile.defaults.mode)).unwrap_or(Mode::Off);

    let pool = rayon::ThreadPoolBuilder::new()
        .num_threads(options.threads)
        .thread_name(|index| format!("game-model-{index}"));
    // The panic has been printed. Callers learn of it as their channels close.
    let pool = pool
        .panic_handler(drop)
        .build()
        .map_err(|error| StartError::Options(format!("cannot start {} threads: {error}", options.threads)))?;
    let model = pool.install(|| (backend.load)(&config, &checkpoint, blocks))?;
    tracing::info!(
        "loaded {} on {} with {} weights; mode {}, context {max_model_len} tokens",
        options.model,
        backend.name,
        options.weights,
        mode
    );

    if let Some(profile) = &profile {
        tracing::info!(origin = ?profile.origin, "using the profile for {:?}", profile.model.name);
    }

    let max_idle = (backend.prefix_cache_memory.as_u64() / backend.block_bytes) as usize;
    let scheduler = Scheduler::new(
        wrap(model),
        Blocks::new(blocks, max_idle),
        backend.pace,
        options.max_running,
        options.draft,
    );
    let (work_tx, work_rx) = mpsc::channel();
    let (alive_tx, alive_rx) = watch::channel(());
    let stats = Arc::new(Mutex::new(Stats { blocks, ..Stats::default() }));
    let engine = Engine(Arc::new(Inner {
        frontend: Arc::new(frontend),
        profile: profile.map(Arc::new),
        mode,
        identity,
        device: backend.device,
        max_model_len,
        short_rope_len: config.short_rope_len,
        blocks,
        max_work: options.max_work,
        queue: Arc::new(Semaphore::new(
            options.max_running.saturating_add(options.max_queue).min(Semaphore::MAX_PERMITS),
        )),
        work_tx,
        stats: stats.clone(),
        alive_rx,
    }));
    // The scheduler is one of the pool's threads, so handing out a kernel's work costs no wake-up.
    // The pool lasts until it returns.
    pool.spawn(move || {
        let _alive_tx = alive_tx;
        scheduler.run(work_rx, &stats);
    });
    Ok(engine)
}

/// The longest sequence to accept. Any that is accepted fits in the cache alone.
fn max_model_len(
    options: &Options,
    config: &Config,
    blocks: usize,
    backend: &Backend,
) -> Result<usize, StartError> {
    let spare = spare_blocks(BLOCK_SIZE);
    let fits = blocks.saturating_sub(spare) * BLOCK_SIZE;
    let wanted = options.max_model_len.unwrap_or(config.max_positions);
    if wanted > config.max_positions {
        return Err(StartError::Options(format!(
            "--max-model-len is {wanted}, and the model has only {} positions",
            config.max_positions
        )));
    }
    if wanted <= fits {
        return Ok(wanted);
    }
    let needed = ByteSize((wanted.div_ceil(BLOCK_SIZE) + spare) as u64 * backend.block_bytes);
    let problem = format!(
        "{} holds a sequence of {fits} tokens, and one of {wanted} needs {needed}",
        backend.kv_source
    );
    if options.max_model_len.is_some() || fits == 0 {
        return Err(StartError::Options(problem));
    }
    tracing::warn!("{problem}, so longer requests will be refused");
    Ok(fits)
}
